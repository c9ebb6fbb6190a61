"""Fourier transforms on real tensors. `complex_values` writes PyTorch's own in terms of these."""

from __future__ import annotations

import math
from itertools import count
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from smidgen.aten.call import Call
from smidgen.aten.constants import Constants
from smidgen.aten.library import float_op
from smidgen.aten.registry import Role, decomposes, spells
from smidgen.aten.toolkit import is_op, shape_of
from smidgen.errors import UnsupportedError
from smidgen.ir.op import Op
from smidgen.ir.ops import InverseRealFft, RealFft
from smidgen.ir.ops.fourier import is_smooth
from smidgen.ir.ops.requantize import requantize

TRANSFORMS = "smidgen::real_fft", "smidgen::inverse_real_fft"

_SHORTEST = 4
_LONGEST_MATRIX = 128
"""A length without a fast transform is a matrix, which up to here takes 66 kB of flash."""


class Parts(NamedTuple):
    """A complex tensor."""

    real: Tensor
    imag: Tensor


@float_op
def real_fft(x: Tensor, power: bool) -> Tensor:
    """As `ops.RealFft`."""
    spectrum: Tensor = torch.fft.rfft(x)
    if power:
        return spectrum.real.square() + spectrum.imag.square()
    return torch.cat([spectrum.real, spectrum.imag], -1)


@float_op
def inverse_real_fft(x: Tensor) -> Tensor:
    """As `ops.InverseRealFft`."""
    signal: Tensor = torch.fft.irfft(torch.complex(*x.chunk(2, -1)))
    return signal


def _in_float(call: Call, op: Op, source: Node) -> Node:
    """Also in a graph that another tool has quantized all through."""
    result = call.b.add(op, requantize(call.b, call.real(source), None))
    return requantize(call.b, result, call.quant)


@spells(Role.COMPUTE, "smidgen::real_fft")
def _real_fft(call: Call, source: Node, power: bool) -> Node:
    return _in_float(call, RealFft(power), source)


@spells(Role.COMPUTE, "smidgen::inverse_real_fft")
def _inverse_real_fft(call: Call, source: Node) -> Node:
    return _in_float(call, InverseRealFft(), source)


def _is_fast(length: int) -> bool:
    """Whether the FFT takes this length. A long one that it does not take is refused."""
    if length >= _SHORTEST and is_smooth(length):
        return True
    if length > _LONGEST_MATRIX:
        longer = next(n for n in count(length) if n % 2 == 0 and is_smooth(n))
        raise UnsupportedError(
            f"its transform has a length of {length}, which is not a product of 2, 3 and 5",
            f"use {longer}: a shorter window is padded to it",
        )
    return False


def _angles(length: int) -> Tensor:
    """`[bin, sample]`"""
    steps = torch.arange(length // 2 + 1)[:, None] * torch.arange(length) % length
    return steps.double() * (2 * math.pi / length)


def spectrum_of(x: Tensor, *, power: bool) -> Tensor | Parts:
    """The one-sided spectrum along the last axis, or only its squared magnitudes."""
    length = x.shape[-1]
    if not _is_fast(length):
        angles = _angles(length)
        real, imag = F.linear(x, angles.cos().to(x.dtype)), F.linear(x, -angles.sin().to(x.dtype))
        return real * real + imag * imag if power else Parts(real, imag)
    # An odd length has every other bin of the signal with as many zeros after it.
    spacing = 1 + length % 2
    result: Tensor = real_fft(F.pad(x, (0, length)) if spacing > 1 else x, power)
    if power:
        return result[..., ::spacing] if spacing > 1 else result
    bins = result.shape[-1] // 2
    return Parts(result[..., :bins:spacing], result[..., bins::spacing])


def signal_of(spectrum: Parts, length: int) -> Tensor:
    """The inverse of `spectrum_of`, from its `length // 2 + 1` bins."""
    if not _is_fast(length):
        angles = _angles(length)
        bins = torch.arange(len(angles))[:, None]
        weights = (2 - (bins == 0).double() - (2 * bins == length).double()) / length
        basis = torch.cat([weights * angles.cos(), -weights * angles.sin()])
        return F.linear(torch.cat(spectrum, -1), basis.T.to(spectrum.real.dtype))
    if length % 2 == 0:
        signal: Tensor = inverse_real_fft(torch.cat(spectrum, -1))
        return signal
    spaced = [F.pad(part[..., None], (0, 1)).flatten(-2) for part in spectrum]
    twice: Tensor = inverse_real_fft(torch.cat(spaced, -1))
    return twice[..., :length] * 2


def _is_bank_on_the_left(constants: Constants, a: Node, b: Node) -> bool:
    """Whether it is `filters @ spectrogram`, in a graph with a transform."""
    if a not in constants or len(shape_of(a)) != 2 or len(shape_of(b)) < 2:
        return False
    return any(is_op(node, *TRANSFORMS) for node in a.graph.nodes)


@decomposes("matmul", "mm", when=_is_bank_on_the_left)
def _as_linear(a: Tensor, b: Tensor) -> Tensor:
    return F.linear(b.transpose(-1, -2), a).transpose(-1, -2)
