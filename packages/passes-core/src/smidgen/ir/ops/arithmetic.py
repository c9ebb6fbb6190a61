"""Elementwise ops on two tensors of equal rank, whose unit axes broadcast."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from smidgen.ir.fixed_point import Rescale, round_shift
from smidgen.ir.op import Op, Rescaling, require
from smidgen.ir.types import Shape, TensorType, Value


def broadcast_shape(a: TensorType, b: TensorType) -> Shape:
    require(a.rank == b.rank, f"{a} and {b} differ in rank")
    pairs = list(zip(a.shape, b.shape, strict=True))
    require(all(m == n or 1 in (m, n) for m, n in pairs), f"{a} and {b} do not broadcast")
    return tuple(map(max, pairs))


class AddPlan(NamedTuple):
    """`out = round_shift((a - za) * a_multiplier + (b - zb) * b_multiplier, shift)`.

    Both multipliers are below `2**15` in magnitude, so the sum fits 32 bits and is one `smlad`.
    Only `b_multiplier` can be negative.
    """

    a_multiplier: int
    b_multiplier: int
    shift: int


@lru_cache(maxsize=4096)  # the reference asks again at each step of a loop
def _add_plan(a_factor: float, b_factor: float) -> AddPlan:
    shift = Rescale.of(max(abs(a_factor), abs(b_factor))).shift
    return AddPlan(round(a_factor * 2**shift), round(b_factor * 2**shift), shift)


@dataclass(frozen=True, eq=False)
class Add(Rescaling):
    """`a + alpha * b`; subtraction is `alpha=-1`."""

    monotonic: ClassVar[bool] = True
    elementwise: ClassVar[bool] = True
    alpha: float = 1.0

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        output = self._output(broadcast_shape(a, b), a, b)
        if self.quant:
            self.plan(a, b)
        return output

    def plan(self, a: TensorType, b: TensorType) -> AddPlan:
        return _add_plan(a.q.scale / self.q.scale, self.alpha * b.q.scale / self.q.scale)

    def compute(self, a: Value, b: Value) -> Tensor:
        if self.quant is None:
            return a.data + (b.data if self.alpha == 1 else self.alpha * b.data)
        plan = self.plan(a.type, b.type)
        total = torch.add(a.centered * plan.a_multiplier, b.centered, alpha=plan.b_multiplier)
        return self._saturate(round_shift(total, plan.shift))


@dataclass(frozen=True, eq=False)
class Mul(Rescaling):
    """`rescale((a - za) * (b - zb))`."""

    monotonic: ClassVar[bool] = True
    elementwise: ClassVar[bool] = True

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        output = self._output(broadcast_shape(a, b), a, b)
        if self.quant:
            self.rescale(a, b)
        return output

    def rescale(self, a: TensorType, b: TensorType) -> Rescale:
        return self._rescale(a.q.scale * b.q.scale)

    def compute(self, a: Value, b: Value) -> Tensor:
        product = a.centered * b.centered
        return self._saturate(self.rescale(a.type, b.type)(product)) if self.quant else product


@dataclass(frozen=True, eq=False)
class Extremum(Op):
    """The larger or the smaller of two values that share one quantization."""

    monotonic: ClassVar[bool] = True
    elementwise: ClassVar[bool] = True
    largest: bool

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require((a.dtype, a.quant) == (b.dtype, b.quant), "its inputs differ in quantization")
        return a.with_shape(broadcast_shape(a, b))

    def compute(self, a: Value, b: Value) -> Tensor:
        return (torch.maximum if self.largest else torch.minimum)(a.data, b.data)
