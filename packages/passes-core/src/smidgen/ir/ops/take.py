"""Data movement by fixed indices: flips, repeats, mirrored padding and nearest upsampling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.ir.graph import Builder, type_of
from smidgen.ir.op import Op, require
from smidgen.ir.ops.permute import reorder
from smidgen.ir.types import Shape, TensorType, Value


@dataclass(frozen=True, eq=False)
class Take(Op):
    """`out[i, j, ...] = x[indices[0][i], indices[1][j], ...]`; None leaves an axis as it is."""

    indices: tuple[Shape | None, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.indices) == x.rank, f"it needs one entry per axis of {x}")
        axes = list(zip(self.indices, x.shape, strict=True))
        for picks, extent in axes:
            require(picks is None or 0 <= min(picks) <= max(picks) < extent, f"it leaves {x}")
        return x.with_shape(tuple(n if picks is None else len(picks) for picks, n in axes))

    def compute(self, x: Value) -> Tensor:
        data = x.data
        for axis, picks in enumerate(self.indices):
            if picks is not None:
                data = data.index_select(axis, torch.tensor(picks))
        return data

    def permuted(self, order: Shape) -> Take:
        return Take(reorder(self.indices, order))


def take(b: Builder, x: Node, picks: Mapping[int, Sequence[int]]) -> Node:
    """`x` with the given positions along some axes; adds nothing if that changes nothing."""
    indices = tuple(
        tuple(picks[axis]) if axis in picks and list(picks[axis]) != list(range(extent)) else None
        for axis, extent in enumerate(type_of(x).shape)
    )
    return b.add(Take(indices), x) if any(indices) else x


def broadcast(b: Builder, x: Node, shape: Shape) -> Node:
    """`x`, which has the rank of `shape`, with its unit axes repeated to fill it."""
    extents = type_of(x).shape
    return take(b, x, {axis: [0] * n for axis, n in enumerate(shape) if extents[axis] != n})
