"""PyTorch's channels-first planes as the NHWC tensors that windows slide over."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch.fx import Node

from smidgen.aten.static import MOST_ELEMENTS
from smidgen.errors import UnsupportedError
from smidgen.ir.graph import Builder, type_of
from smidgen.ir.ops import AvgPool2d, Conv2d, MaxPool2d
from smidgen.ir.ops.permute import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, permute
from smidgen.ir.ops.reshape import reshape
from smidgen.ir.types import Pair


def to_nhwc(b: Builder, x: Node, spatial_axes: int) -> Node:
    """`[..., C, H, W]` or `[..., C, W]` as NHWC; a 1-D signal is one row."""
    if spatial_axes > 2:
        raise UnsupportedError("it has three spatial axes", "use 1-D or 2-D layers")
    shape = type_of(x).shape
    *batch, channels = shape[:-spatial_axes]
    plane = (1, *shape[-spatial_axes:])[-2:]
    return permute(b, reshape(b, x, (math.prod(batch), channels, *plane)), TO_CHANNELS_LAST)


def to_nchw(b: Builder, x: Node) -> Node:
    return permute(b, x, TO_CHANNELS_FIRST)


def require_modest(*sizes: int) -> None:
    """Refuse a window whose padding, stride or dilation spans a tensor of these sizes."""
    if math.prod(sizes) > MOST_ELEMENTS:
        raise UnsupportedError(
            f"its padding, stride or dilation spans {math.prod(sizes):,} elements, above the limit "
            f"of {MOST_ELEMENTS:,}",
            "use smaller ones",
        )


def slide(b: Builder, op: Conv2d | MaxPool2d | AvgPool2d, x: Node) -> Node:
    """Add an op whose window slides over `x`."""
    batch, height, width, channels = type_of(x).shape
    top, bottom, left, right = op.window.padding
    require_modest(batch, top + height + bottom, left + width + right, channels)
    return b.add(op, x)


def pair(values: Sequence[int] | int, spatial_axes: int, neutral: int) -> Pair:
    """(height, width) from an ATen size argument; `neutral` is the height's for a 1-D layer."""
    listed = [values] if isinstance(values, int) else list(values)
    return (neutral if spatial_axes == 1 else listed[0]), listed[-1]
