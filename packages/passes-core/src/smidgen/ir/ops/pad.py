"""Padding with a constant."""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from smidgen.ir.op import Op, require
from smidgen.ir.ops.permute import reorder
from smidgen.ir.types import Pair, Shape, TensorType, Value


@dataclass(frozen=True, eq=False)
class Pad(Op):
    """Adds `(before, after)` elements of the real number `value` along each axis."""

    amounts: tuple[Pair, ...]
    value: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.amounts) == x.rank, f"it needs one pair of amounts per axis of {x}")
        require(min(map(min, self.amounts)) >= 0, "an amount is negative")
        return x.with_shape(tuple(n + sum(p) for n, p in zip(x.shape, self.amounts, strict=True)))

    def fill(self, x: TensorType) -> float:
        """What is stored in the new elements: a code, or the float itself."""
        return x.quant.code(self.value) if x.quant else self.value

    def compute(self, x: Value) -> Tensor:
        amounts = [amount for pair in reversed(self.amounts) for amount in pair]
        return F.pad(x.data, amounts, value=self.fill(x.type))

    def permuted(self, order: Shape) -> Pad:
        return Pad(reorder(self.amounts, order), self.value)
