"""What a value is: its shape, its element type and the meaning of its integer codes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Shape: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[int, int]


def dtype_name(dtype: torch.dtype) -> str:
    """`"int8"` for `torch.int8`."""
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Quant:
    """`real = (code - zero_point) * scale`, for a whole tensor.

    `dtype` is int8 or int16; uint8 occurs only at a graph's inputs and outputs. As in TOSA,
    int16 values have a zero point of 0.
    """

    scale: float
    zero_point: int = 0
    dtype: torch.dtype = torch.int8

    @classmethod
    def covering(cls, low: float, high: float, dtype: torch.dtype = torch.int8) -> Quant:
        """The finest quantization that holds `low`, `high` and an exact zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        if low == high:
            return cls(1.0, 0, dtype)
        limits = torch.iinfo(dtype)
        if dtype == torch.int16:
            return cls(max(-low, high) / limits.max, 0, dtype)
        scale = (high - low) / (limits.max - limits.min)
        return cls(scale, limits.min - round(low / scale), dtype)

    @cached_property
    def limits(self) -> Pair:
        """The lowest and the highest code."""
        info = torch.iinfo(self.dtype)
        return info.min, info.max

    @property
    def span(self) -> int:
        """The largest `abs(code - zero_point)`."""
        return max(abs(code - self.zero_point) for code in self.limits)

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest real value."""
        low, high = self.limits
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale

    def widened(self) -> Quant:
        """An int16 quantization that holds each of this one's values exactly."""
        return self if self.dtype == torch.int16 else Quant(self.scale / 128, 0, torch.int16)

    def quantize(self, real: Tensor) -> Tensor:
        """The nearest codes, saturating."""
        codes = torch.round(real.double() / self.scale) + self.zero_point
        return codes.clamp(*self.limits).to(self.dtype)

    def code(self, real: float) -> int:
        """The nearest code to one number, saturating."""
        return int(self.quantize(torch.tensor(real, dtype=torch.float64)))

    def dequantize(self, codes: Tensor) -> Tensor:
        """The real values, in float64."""
        return (codes.double() - self.zero_point) * self.scale


BOOLEAN = Quant(1.0, 0)
"""Truth values are the int8 codes 0 and 1, so no target needs a bool type."""


@dataclass(frozen=True)
class TensorType:
    """A dense row-major tensor of rank 1 or more.

    Without `quant` it is float32, or int32 for indices.
    """

    shape: Shape
    dtype: torch.dtype
    quant: Quant | None = None

    @classmethod
    def of(cls, shape: Shape, quant: Quant | None) -> TensorType:
        """A quantized type, or float32 when `quant` is None."""
        return cls(tuple(shape), quant.dtype if quant else torch.float32, quant)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype == torch.float32

    @property
    def q(self) -> Quant:
        """`quant`, for code that only sees quantized values."""
        if self.quant is None:
            raise TypeError(f"{self} is not quantized")
        return self.quant

    def stored(self, real: float) -> float:
        """What an element holds for a real number: its code, or the float itself."""
        return self.quant.code(real) if self.quant else real

    def with_shape(self, shape: Shape) -> TensorType:
        return replace(self, shape=tuple(shape))

    def __str__(self) -> str:
        text = f"{dtype_name(self.dtype)}[{'x'.join(map(str, self.shape))}]"
        return text + (f"{{{self.q.scale:.6g}, {self.q.zero_point}}}" if self.quant else "")


NodeType: TypeAlias = TensorType | tuple[TensorType, ...]
"""A node with several results has a tuple of types, and only `Item` nodes use it."""


class Value(NamedTuple):
    """A tensor in a running graph: codes with their meaning, or plain numbers."""

    data: Tensor
    quant: Quant | None = None

    @classmethod
    def from_real(cls, real: Tensor, quant: Quant | None) -> Value:
        return cls(quant.quantize(real) if quant else real.float(), quant)

    @property
    def type(self) -> TensorType:
        return TensorType(tuple(self.data.shape), self.data.dtype, self.quant)

    @property
    def real(self) -> Tensor:
        """The numbers that the value stands for, in float64."""
        return self.quant.dequantize(self.data) if self.quant else self.data.double()

    @property
    def centered(self) -> Tensor:
        """`code - zero_point` in int64, or the float data."""
        if self.quant is None:
            return self.data
        codes = self.data.long()
        return codes - self.quant.zero_point if self.quant.zero_point else codes


def with_extent(per_axis: tuple[T, ...], axis: int, value: T) -> tuple[T, ...]:
    """A shape, or whatever else has an entry for each axis, with one entry replaced."""
    return (*per_axis[:axis], value, *per_axis[axis + 1 :])
