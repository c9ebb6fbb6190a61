"""Max and average pools over NHWC tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor

from smidgen.errors import UnsupportedError
from smidgen.ir.fixed_point import Rescale
from smidgen.ir.op import Op, Rescaling, require
from smidgen.ir.ops.window import Window
from smidgen.ir.reads import Reads
from smidgen.ir.types import TensorType, Value


def sum_fits(x: TensorType, count: int) -> bool:
    """Whether 32 bits hold any sum of `count` elements."""
    return x.quant is None or count * x.q.span < 2**31


def check_sum_fits(x: TensorType, count: int) -> None:
    """Refuse a sum of `count` elements that 32 bits might not hold."""
    if not sum_fits(x, count):
        raise UnsupportedError(
            f"its 32-bit accumulator could overflow: it sums {count:,} values",
            "reduce in two steps, for example over one axis at a time",
        )


@dataclass(frozen=True, eq=False)
class MaxPool2d(Op):
    """The largest value in each window. Padding never wins."""

    monotonic: ClassVar[bool] = True
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        size = self.window.output_size(x)
        return x.with_shape((x.shape[0], *size, x.shape[3]))

    def compute(self, x: Value) -> Tensor:
        lowest = x.quant.limits[0] if x.quant else -math.inf
        return reduce(torch.maximum, self.window.taps(x.data, lowest))

    def reads(self, axis: int, *inputs: TensorType) -> Reads:
        return (self.window.read(axis, inputs[0].stored(-math.inf)),)

    def restricted(self, axis: int, count: int) -> MaxPool2d:
        return replace(self, window=self.window.unpadded(axis))


@dataclass(frozen=True, eq=False)
class AvgPool2d(Rescaling):
    """`rescale(sum(x - zero_point))` over each window, where the rescale divides by `divisor`.

    Padding is real zero and every window has the same divisor. Unlike TOSA's AVG_POOL2D it
    rounds once, to a quantization of its own: a mean's range is far narrower than its input's.
    """

    monotonic: ClassVar[bool] = True
    window: Window
    divisor: int

    def infer(self, x: TensorType) -> TensorType:
        size = self.window.output_size(x)
        require(self.window.dilation == (1, 1) and self.divisor > 0, "it is no average pool")
        check_sum_fits(x, math.prod(self.window.kernel))
        output = self._output((x.shape[0], *size, x.shape[3]), x)
        if self.quant:
            self.rescale(x)
        return output

    def rescale(self, x: TensorType) -> Rescale:
        return self._rescale(x.q.scale / self.divisor)

    def compute(self, x: Value) -> Tensor:
        terms = x.centered if x.quant else x.real
        if self.window.kernel == x.type.shape[1:3] and not any(self.window.padding):
            sums = terms.sum((1, 2), keepdim=True)
        else:
            sums = reduce(torch.add, self.window.taps(terms, 0))
        if self.quant is None:
            return (sums / self.divisor).float()
        return self._saturate(self.rescale(x.type)(sums))

    def reads(self, axis: int, *inputs: TensorType) -> Reads:
        return (self.window.read(axis, inputs[0].stored(0.0)),)

    def restricted(self, axis: int, count: int) -> AvgPool2d:
        return replace(self, window=self.window.unpadded(axis))
