"""Convolutions and pools in three dimensions, made of those in two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from smidgen.aten.call import Call
from smidgen.aten.registry import Role, decomposes, spells
from smidgen.aten.spellings.convolution import output_quant, padded_sides
from smidgen.aten.spellings.planes import require_modest, slide
from smidgen.aten.toolkit import shape_of
from smidgen.ir.graph import type_of
from smidgen.ir.ops import Conv2d, Pad, Window
from smidgen.ir.ops.concat import concat
from smidgen.ir.ops.permute import permute
from smidgen.ir.ops.reshape import reshape, with_rank
from smidgen.ir.ops.slice import narrow

Sizes = Sequence[int]


def _three(sizes: Sizes | int) -> list[int]:
    """An ATen size argument, which may give one number for all axes."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * (3 // len(listed))


@spells(Role.WEIGHTED, "conv3d")
def _conv3d(call: Call, source: Node, weight: Node, bias: Node | None, *geometry: Any) -> Node:
    """The planes that one output plane reads are joined as the channels of a 2-D convolution."""
    b, kernel, groups = call.b, shape_of(weight)[2:], geometry[3]
    stride, dilation = _three(geometry[0]), _three(geometry[2])
    padding = geometry[1] if isinstance(geometry[1], str) else _three(geometry[1])
    depths, rows, columns = padded_sides(padding, kernel, dilation)
    x = permute(b, with_rank(b, call.real(source), 5), (0, 2, 3, 4, 1))
    batch, depth, height, width, channels = type_of(x).shape
    count = call.shape[-3]
    require_modest(batch, max(depth + sum(depths), count * kernel[0]), height, width, channels)
    x = reshape(b, x, (batch, depth, height * width * groups, channels // groups))
    if any(depths):
        x = b.add(Pad(((0, 0), depths, (0, 0), (0, 0))), x)
    starts = range(0, kernel[0] * dilation[0], dilation[0])
    planes = [narrow(b, x, {1: range(i, i + count * stride[0], stride[0])}) for i in starts]
    x = reshape(b, concat(b, planes, 3), (batch * count, height, width, channels * kernel[0]))
    weights = call.weights(x, weight, bias, lambda w: w.permute(0, 3, 4, 2, 1).flatten(3))
    window = Window(
        (kernel[1], kernel[2]), (stride[1], stride[2]), rows + columns, (dilation[1], dilation[2])
    )
    conv = Conv2d(weights, window, groups, quant=output_quant(call.quant, x, weights))
    result = slide(b, conv, x)
    result = reshape(b, result, (batch, count, *type_of(result).shape[1:]))
    return permute(b, result, (0, 4, 1, 2, 3))


@decomposes("conv_transpose3d")
def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Along the depth it is a plain convolution of the planes with zeros between them."""
    groups = geometry[3]
    stride, padding, extra, dilation = (_three(geometry[i]) for i in (0, 1, 2, 4))
    volumes, taps = x.reshape(-1, *x.shape[-4:]), weight.shape[2]
    spaced = F.pad(volumes.unsqueeze(3), (0, 0, 0, 0, 0, stride[0] - 1)).flatten(2, 3)
    reach = (taps - 1) * dilation[0]
    before = reach - padding[0]
    spaced = F.pad(spaced, (0, 0, 0, 0, before, before + extra[0] - (stride[0] - 1)))
    count = spaced.shape[2] - reach
    planes = torch.stack([spaced.narrow(2, i * dilation[0], count) for i in range(taps)], 2)
    result = torch.conv_transpose2d(
        planes.flatten(1, 2).transpose(1, 2).flatten(0, 1),
        weight.flip(2).transpose(1, 2).flatten(0, 1),
        bias, stride[1:], padding[1:], extra[1:], groups, dilation[1:],
    )  # fmt: skip
    result = torch.unflatten(result, 0, (-1, count)).transpose(1, 2)
    return result.reshape(*x.shape[:-4], *result.shape[1:])


def _in_two_steps(x: Tensor, pool: Callable[[Tensor, Callable[..., Any]], Tensor]) -> Tensor:
    """Pool each plane, and then along the depth, with the channels last as windows want them.

    `pool` takes the planes, and a function from an argument's three sizes to this step's two.
    """
    volumes = x.reshape(-1, *x.shape[-4:]).permute(0, 2, 3, 4, 1)
    batch, depth, _, _, channels = volumes.shape
    planes = pool(volumes.flatten(0, 1).permute(0, 3, 1, 2), lambda sizes, _: _three(sizes)[1:])
    lines = planes.permute(0, 2, 3, 1).reshape(batch, depth, -1, channels).permute(0, 3, 1, 2)
    lines = pool(lines, lambda sizes, neutral: [_three(sizes)[0], neutral])
    result = torch.unflatten(lines.permute(0, 2, 3, 1), 2, planes.shape[2:]).permute(0, 4, 1, 2, 3)
    return result.reshape(*x.shape[:-3], *result.shape[2:])


@decomposes("max_pool3d")
def _max_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *rest: Any) -> Tensor:
    def pool(planes: Tensor, two: Callable[..., Any]) -> Tensor:
        sizes = two(kernel, 1), two(stride or kernel, 1), two(padding, 0), two(rest[0], 1)
        return torch.max_pool2d(planes, *sizes, rest[1])

    return _in_two_steps(x, pool)


@decomposes("avg_pool3d")
def _average_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *rest: Any) -> Tensor:
    ceil_mode, counts_padding, divisor = rest
    divisors = iter((divisor, divisor and 1))

    def pool(planes: Tensor, two: Callable[..., Any]) -> Tensor:
        sizes = two(kernel, 1), two(stride or kernel, 1), two(padding, 0)
        return F.avg_pool2d(planes, *sizes, ceil_mode, counts_padding, next(divisors))

    return _in_two_steps(x, pool)


@decomposes("adaptive_avg_pool3d", "_adaptive_avg_pool3d")
def _adaptive_average(x: Tensor, size: Sizes) -> Tensor:
    return _in_two_steps(x, lambda y, two: F.adaptive_avg_pool2d(y, two(size, y.shape[3])))


@decomposes("adaptive_max_pool3d")
def _adaptive_max(x: Tensor, size: Sizes) -> tuple[Tensor, None]:
    return _in_two_steps(x, lambda y, two: F.adaptive_max_pool2d(y, two(size, y.shape[3]))), None


decomposes("max_pool3d_with_indices")(lambda *args: (_max_pool(*args), None))
