"""Cutting a tensor into windows and putting them back, and sampling it at fixed places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.aten.registry import decomposes
from smidgen.errors import UnsupportedError

Sizes = Sequence[int]

_MOST_SLICES = 16
"""Windows take one strided copy for each tap or for each window, if those are so few."""

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_REACH = {_BILINEAR: 2, _NEAREST: 1, _BICUBIC: 4}
"""How many neighbouring rows, and columns, one sample reads."""


def _windows(
    x: Tensor, axis: int, size: int, stride: int, dilation: int = 1, most_slices: int = _MOST_SLICES
) -> Tensor:
    """`axis` as two: the windows along it, and each window's taps."""
    reach = (size - 1) * dilation + 1
    count = (x.shape[axis] - reach) // stride + 1

    def part(start: int, length: int, step: int) -> Tensor:
        return x[(*[slice(None)] * axis, slice(start, start + (length - 1) * step + 1, step))]

    if stride == size == reach:
        return torch.unflatten(part(0, count * size, 1), axis, (count, size))
    if min(count, size) > most_slices:
        places = torch.arange(count)[:, None] * stride + torch.arange(size) * dilation
        return torch.unflatten(x.index_select(axis, places.flatten()), axis, (count, size))
    if count <= size:
        return torch.stack([part(i * stride, size, dilation) for i in range(count)], axis)
    return torch.stack([part(tap * dilation, count, stride) for tap in range(size)], axis + 1)


@decomposes("unfold", "unfold_copy", when=lambda constants, x, *rest: x.meta["val"].dim())
def _unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    """Frames of a signal, as one copy along its axis, which can also stream."""
    axis %= x.dim()
    return _windows(x, axis, size, step, most_slices=0).movedim(axis + 1, -1)


@decomposes("im2col")
def _im2col(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    planes = x.reshape(-1, *x.shape[-3:])
    if any(padding):
        planes = F.pad(planes, (padding[1], padding[1], padding[0], padding[0]))
    columns = _windows(planes, 3, kernel[1], stride[1], dilation[1])
    both = _windows(columns, 2, kernel[0], stride[0], dilation[0])
    patches = both.permute(0, 1, 3, 5, 2, 4)
    return patches.reshape(*x.shape[:-3], x.shape[-3] * kernel[0] * kernel[1], -1)


@decomposes("col2im")
def _col2im(x: Tensor, size: Sizes, kernel: Sizes, *geometry: Sizes) -> Tensor:
    """Windows that overlap are summed by a transposed convolution whose weights are 0 and 1."""
    dilation, padding, stride = geometry
    taps = kernel[0] * kernel[1]
    room = [size[i] + 2 * padding[i] - (kernel[i] - 1) * dilation[i] - 1 for i in (0, 1)]
    (rows, low), (columns, right) = map(divmod, room, stride)
    channels = x.shape[-2] // taps
    patches = x.reshape(-1, channels * taps, rows + 1, columns + 1)
    if [*stride] == [*kernel] and [*dilation] == [1, 1] and not any([*padding, low, right]):
        planes = torch.unflatten(patches, 1, (channels, *kernel)).permute(0, 1, 4, 2, 5, 3)
    else:
        weight = torch.eye(taps, dtype=x.dtype).reshape(taps, 1, *kernel).repeat(channels, 1, 1, 1)
        planes = torch.conv_transpose2d(
            patches, weight, None, stride, padding, (low, right), channels, dilation
        )
    return planes.reshape(*x.shape[:-2], channels, *size)


def _has_fixed_grid(constants: Any, x: Any, grid: Any, *options: Any) -> bool:
    if grid not in constants or grid.meta["val"].dim() != 4:
        raise UnsupportedError(
            "its grid depends on the model's input, or has three axes",
            "make the grid a buffer, and sample planes",
        )
    return True


@decomposes("grid_sampler", "grid_sampler_2d", when=_has_fixed_grid)
def _grid_sample(x: Tensor, grid: Tensor, mode: int, *options: Any) -> Tensor:
    """A weighted sum of fixed pixels.

    Colour the pixels so that no sample reads two of one colour. Sampling each colour alone gives
    its weight, and sampling it times the pixels' positions then gives its place. So PyTorch's own
    rules for edges and rounding hold.
    """
    batch, channels, height, width = x.shape
    reach = _REACH[mode]
    rows, columns = torch.arange(height)[:, None], torch.arange(width)
    colours = (rows % reach) * reach + columns % reach
    # A tie between two nearest pixels must fall as it does in the model's own dtype.
    dtype = grid.dtype if mode == _NEAREST else torch.float64
    coloured = (colours == torch.arange(reach**2)[:, None, None]).to(dtype)

    def sampled(planes: Tensor) -> Tensor:
        found = torch.grid_sampler(planes.expand(batch, -1, -1, -1), grid.to(dtype), mode, *options)
        return found.flatten(2).transpose(0, 1)

    weights = sampled(coloured)
    places = (sampled(coloured * (rows * width + columns)) / weights).nan_to_num(0, 0, 0).round()
    places = places.clamp(0, height * width - 1).long()
    places = places + torch.arange(batch)[:, None] * (height * width)
    pixels = x.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, places.flatten())
    terms = pixels.reshape(reach**2, -1, channels) * weights.reshape(reach**2, -1, 1).to(x.dtype)
    total = terms.sum(0) if reach > 1 else terms
    return total.reshape(batch, *grid.shape[1:3], channels).permute(0, 3, 1, 2)
