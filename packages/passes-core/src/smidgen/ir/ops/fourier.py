"""The Fourier transform of real signals, in float, along the last axis.

A spectrum of `length // 2 + 1` bins is stored as all its real parts and then all its imaginary
ones.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from smidgen.ir.op import Op, require
from smidgen.ir.types import TensorType, Value

PRIMES = 2, 3, 5


def is_smooth(length: int) -> bool:
    """Whether a length has no factors but `PRIMES`."""
    for prime in PRIMES:
        while length % prime == 0:
            length //= prime
    return length == 1


def _check(x: TensorType, length: int) -> None:
    require(x.is_float, "its input is not float")
    fits = length >= 4 and length % 2 == 0 and is_smooth(length)
    require(fits, f"its length of {length} is not an even product of 2, 3 and 5 from 4 on")


@dataclass(frozen=True, eq=False)
class RealFft(Op):
    """`torch.fft.rfft`. With `power` it gives each bin's squared magnitude instead."""

    rowwise: ClassVar[bool] = True
    power: bool = False

    def infer(self, x: TensorType) -> TensorType:
        _check(x, x.shape[-1])
        bins = x.shape[-1] // 2 + 1
        return x.with_shape((*x.shape[:-1], bins if self.power else 2 * bins))

    def compute(self, x: Value) -> Tensor:
        spectrum: Tensor = torch.fft.rfft(x.real)
        if self.power:
            return (spectrum.real.square() + spectrum.imag.square()).float()
        return torch.cat([spectrum.real, spectrum.imag], -1).float()


@dataclass(frozen=True, eq=False)
class InverseRealFft(Op):
    """`torch.fft.irfft`, which ignores the imaginary parts of the first bin and the last."""

    rowwise: ClassVar[bool] = True

    def infer(self, x: TensorType) -> TensorType:
        _check(x, x.shape[-1] - 2)
        return x.with_shape((*x.shape[:-1], x.shape[-1] - 2))

    def compute(self, x: Value) -> Tensor:
        signal: Tensor = torch.fft.irfft(torch.complex(*x.real.chunk(2, -1)))
        return signal.float()
