"""Operators that copy elements from fixed places.

Each is run once on a tensor of positions, which shows where every element comes from. So
PyTorch's own rules for mirroring, rounding and wrapping hold without being written again.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from smidgen.aten.call import Call
from smidgen.aten.grid import along
from smidgen.aten.registry import Role, spells
from smidgen.aten.toolkit import shape_of
from smidgen.errors import UnsupportedError
from smidgen.ir.ops import Pad
from smidgen.ir.ops.reshape import reshape, with_rank
from smidgen.ir.ops.take import take

MOST_SCATTERED = 2**18
"""A copy that does not go axis by axis stores one index per element."""


@spells(
    Role.SHARED,
    *("flip", "roll", "repeat", "tile", "repeat_interleave.self_int", "index_select", "gather"),
    *("index.Tensor", "reflection_pad1d", "reflection_pad2d", "replication_pad1d"),
    *("replication_pad2d", "_pad_circular", "upsample_nearest1d", "upsample_nearest2d"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "channel_shuffle", "diagonal"),
    *("diagonal_copy", "tril", "triu", "reflection_pad3d", "replication_pad3d"),
    *("upsample_nearest3d", "_upsample_nearest_exact3d"),
)
def _gather(call: Call, source: Node, *others: Any) -> Node:
    node, shape = call.node, shape_of(source)
    args, kwargs = call.constant((node.args[1:], node.kwargs))
    x = call.tensor(source)
    # Positions count from 1, which tells them from the zeros that some operators fill in.
    positions = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64).reshape(shape)
    found = node.target(positions, *args, **kwargs).long().reshape(call.shape) - 1  # type: ignore[operator]
    if found.dim() >= len(shape) and found.min() >= 0:
        wide = (1,) * (found.dim() - len(shape)) + shape
        if (picks := _per_axis(found, wide)) is not None:
            return take(call.b, with_rank(call.b, x, found.dim()), picks)
    if found.numel() > MOST_SCATTERED:
        raise UnsupportedError(
            f"it gathers more than {MOST_SCATTERED:,} scattered elements",
            "write it with slices, permutes or a convolution",
        )
    x = reshape(call.b, x, (math.prod(shape),))
    if found.min() < 0:
        x, found = call.b.add(Pad(((1, 0),)), x), found + 1
    return take(call.b, x, {0: found.flatten().tolist()})


def _per_axis(found: torch.Tensor, shape: tuple[int, ...]) -> dict[int, list[int]] | None:
    """Each axis's indices, if an element's place along an axis depends on that axis alone."""
    picks = {}
    for axis, extent in enumerate(shape):
        indices = found // math.prod(shape[axis + 1 :]) % extent
        line = indices.movedim(axis, 0).reshape(found.shape[axis], -1)[:, 0]
        if (indices != along(line, axis, found.dim())).any():
            return None
        picks[axis] = line.tolist()
    return picks
