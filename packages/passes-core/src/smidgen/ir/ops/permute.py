"""Changes of axis order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from torch import Tensor
from torch.fx import Node

from smidgen.ir.graph import Builder
from smidgen.ir.op import Op, require
from smidgen.ir.reads import Reads, Same
from smidgen.ir.types import Shape, TensorType, Value

T = TypeVar("T")

TO_CHANNELS_LAST = (0, 2, 3, 1)
TO_CHANNELS_FIRST = (0, 3, 1, 2)


@dataclass(frozen=True, eq=False)
class Permute(Op):
    """Output axis `i` is input axis `order[i]`. It moves the bytes."""

    exact: ClassVar[bool] = True
    monotonic: ClassVar[bool] = True
    order: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.order) == list(range(x.rank)), f"{self.order} is no order for {x}")
        return x.with_shape(reorder(x.shape, self.order))

    def compute(self, x: Value) -> Tensor:
        return x.data.permute(self.order)  # a view: before the layout pass, most are undone at once

    def reads(self, axis: int, *inputs: TensorType) -> Reads:
        return (Same(self.order[axis]),)


def reorder(per_axis: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    """What is known per axis of `x`, for `x.permute(order)`."""
    return tuple(per_axis[axis] for axis in order)


def inverse(order: Sequence[int]) -> Shape:
    """The order that undoes `order`."""
    return tuple(order.index(axis) for axis in range(len(order)))


def permute(b: Builder, x: Node, order: Sequence[int]) -> Node:
    """`x.permute(order)`; adds nothing for the identity."""
    return x if list(order) == sorted(order) else b.add(Permute(tuple(order)), x)


def axis_to_end(rank: int, axis: int) -> Shape:
    """The order that makes `axis` the last one."""
    return (*(other for other in range(rank) if other != axis), axis)
