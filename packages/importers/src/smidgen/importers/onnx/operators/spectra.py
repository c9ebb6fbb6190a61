"""Fourier transforms. The last axis holds the real part, and the imaginary one if there is any."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from smidgen.importers.recorder import integer, known
from smidgen.importers.shared.movement import axis_of
from smidgen.importers.table import Table
from smidgen.importers.walk import Place

table = Table()


def _numbers(x: Tensor) -> Tensor:
    real, *imaginary = (x.select(-1, part) for part in range(min(x.shape[-1], 2)))
    return torch.complex(real, *imaginary) if imaginary else real


@table.add("DFT")
def _dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Any = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    at: Place,
) -> Tensor:
    usual = 1 if at.layer.opset < 20 else -2
    along = axis_of(x, usual if axis is None else integer(axis, "axis"))
    count = None if length is None else integer(length, "length")
    if inverse and onesided:
        signal: Tensor = torch.fft.irfft(_numbers(x), count, along)
        return signal.unsqueeze(-1)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(_numbers(x), count, along))


@table.add("STFT")
def _stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if window is None:
        window = torch.ones(integer(frame_length, "length"))
    spectra = torch.stft(
        _numbers(signal) if signal.dim() == 3 else signal,
        len(window),
        integer(frame_step, "step"),
        window=known(window, "window"),
        center=False,
        onesided=bool(onesided),
        return_complex=True,
    )
    return torch.view_as_real(spectra).transpose(1, 2)
