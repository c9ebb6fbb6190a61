"""Strided parts of a tensor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from torch import Tensor
from torch.fx import Node

from smidgen.ir.graph import Builder, type_of
from smidgen.ir.op import Op, require
from smidgen.ir.ops.permute import reorder
from smidgen.ir.reads import Reads, Same, Whole
from smidgen.ir.types import Shape, TensorType, Value, with_extent


@dataclass(frozen=True, eq=False)
class Slice(Op):
    """Along each axis, `size` elements from `start` on, `step` apart. Steps are positive."""

    exact: ClassVar[bool] = True
    monotonic: ClassVar[bool] = True
    starts: Shape
    sizes: Shape
    steps: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.starts) == len(self.sizes) == len(self.steps) == x.rank, "wrong rank")
        require(all(self.sizes), "it selects no elements")
        for part, extent in zip(self._parts, x.shape, strict=True):
            require(0 <= part.start < part.stop <= extent and part.step > 0, f"it leaves {x}")
        return x.with_shape(self.sizes)

    def compute(self, x: Value) -> Tensor:
        return x.data[self._parts]

    def permuted(self, order: Shape) -> Slice:
        return Slice(*(reorder(field, order) for field in (self.starts, self.sizes, self.steps)))

    @cached_property
    def _parts(self) -> tuple[slice, ...]:
        axes = zip(self.starts, self.sizes, self.steps, strict=True)
        return tuple(
            slice(start, start + (size - 1) * step + 1, step) for start, size, step in axes
        )

    def reads(self, axis: int, *inputs: TensorType) -> Reads:
        return (Same(axis) if self.sizes[axis] == inputs[0].shape[axis] else Whole(),)

    def restricted(self, axis: int, count: int) -> Slice:
        return replace(self, sizes=with_extent(self.sizes, axis, count))


def narrow(b: Builder, x: Node, parts: dict[int, range]) -> Node:
    """The given positions along some axes of `x`; adds nothing if that is all of it."""
    shape = type_of(x).shape
    ranges = [parts.get(axis, range(extent)) for axis, extent in enumerate(shape)]
    sizes = tuple(map(len, ranges))
    if sizes == shape:
        return x
    steps = tuple(part.step if len(part) > 1 else 1 for part in ranges)
    return b.add(Slice(tuple(part.start for part in ranges), sizes, steps), x)
