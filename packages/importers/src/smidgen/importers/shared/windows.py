"""Convolutions and pools on channels-first tensors, with any padding on each side."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.importers.quantization import between_steps
from smidgen.importers.refusals import damaged, unsupported
from smidgen.importers.shared.movement import padded
from smidgen.ir.types import Pair

Sizes = Sequence[int]


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. `padding` is (before, after)."""

    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    padding: Sequence[Pair]

    @classmethod
    def of(cls, kernel: Sizes, stride: Sizes | None, dilation: Sizes | None) -> Window:
        """Without padding."""
        ones = [1] * len(kernel)
        window = cls(
            list(kernel), list(stride or ones), list(dilation or ones), [(0, 0)] * len(ones)
        )
        if not 1 <= len(kernel) <= 3:
            raise unsupported(f"it has {len(kernel)} spatial axes")
        for sizes in (window.kernel, window.stride, window.dilation):
            if len(sizes) != len(kernel) or min(sizes) < 1:
                raise damaged(f"a window's kernel, stride or dilation is {sizes}")
        return window

    @property
    def reach(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]

    @property
    def before(self) -> list[int]:
        return [before for before, _ in self.padding]

    @property
    def is_symmetric(self) -> bool:
        return all(before == after >= 0 for before, after in self.padding)

    def same(self, extents: Sizes, *, odd_before: bool = False) -> Window:
        """Padded so that there is a window at every stride. An odd element goes after."""
        padding = []
        for extent, stride, reach in zip(extents, self.stride, self.reach, strict=True):
            total = max(0, (math.ceil(extent / stride) - 1) * stride + reach - extent)
            before = (total + odd_before) // 2
            padding.append((before, total - before))
        return replace(self, padding=padding)

    def counts(self, extents: Sizes, *, ceil: bool = False) -> list[int]:
        """The windows along each axis. With `ceil` the last may overhang, if it starts inside."""
        counts = []
        for extent, stride, reach, (before, after) in zip(
            extents, self.stride, self.reach, self.padding, strict=True
        ):
            whole, left_over = divmod(before + extent + after - reach, stride)
            overhangs = ceil and left_over > 0 and (whole + 1) * stride < before + extent
            counts.append(whole + 1 + overhangs)
        return counts

    def reaching(self, extents: Sizes, counts: Sizes) -> Window:
        """Padded after each axis exactly as far as the last of `counts` windows reaches."""
        axes = zip(extents, counts, self.stride, self.reach, self.before, strict=True)
        padding = [
            (before, max(0, (count - 1) * stride + reach - before - extent))
            for extent, count, stride, reach, before in axes
        ]
        return replace(self, padding=padding)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    """`weight` is `[outputs, inputs of a group, *kernel]`."""
    _require_rank(x, window)
    padding = window.before
    if not window.is_symmetric:
        x, padding = padded(x, window.padding), [0] * len(padding)
    function = getattr(torch, f"conv{len(padding)}d")
    result: Tensor = function(x, weight, bias, window.stride, padding, window.dilation, groups)
    return result


def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int, sizes: Sizes
) -> Tensor:
    """`weight` is `[inputs, outputs of a group, *kernel]`.

    The result starts `window.before` into all that the windows reach, and has `sizes` from there.
    """
    _require_rank(x, window)
    padding, extra, starts = [], [], []
    for axis, (full, size) in enumerate(zip(transposed_sizes(x, window), sizes, strict=True)):
        before, stride = window.before[axis], window.stride[axis]
        if before < 0 or before + size - full >= stride:
            raise unsupported("its result is larger than what its windows reach")
        # PyTorch crops both sides alike, and gives back less than a stride at the end.
        cropped = before if size - (full - 2 * before) < stride and full > 2 * before else 0
        padding.append(cropped)
        starts.append(before - cropped)
        extra.append(max(0, starts[-1] + size - (full - 2 * cropped)))
    function = getattr(torch, f"conv_transpose{len(sizes)}d")
    result: Tensor = function(
        x, weight, bias, window.stride, padding, extra, groups, window.dilation
    )
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        result = result.narrow(2 + axis, start, size)
    return result


def transposed_sizes(x: Tensor, window: Window) -> list[int]:
    """How far the windows of a transposed convolution reach along each axis."""
    axes = zip(x.shape[2:], window.stride, window.reach, strict=True)
    return [(extent - 1) * stride + reach for extent, stride, reach in axes]


def max_pool(x: Tensor, window: Window, *, ceil: bool = False) -> Tensor:
    _require_rank(x, window)
    pool = getattr(torch, f"max_pool{len(window.kernel)}d")
    counts = window.counts(x.shape[2:], ceil=ceil)
    padding, ceil_mode = window.before, _ceil_mode_for(x, window, counts)
    if ceil_mode is None:
        x = padded(x, window.reaching(x.shape[2:], counts).padding, value=-math.inf)
        padding, ceil_mode = [0] * len(counts), False
    result: Tensor = pool(x, window.kernel, window.stride, padding, window.dilation, ceil_mode)
    return result


def average_pool(
    x: Tensor, window: Window, *, ceil: bool = False, count_padding: bool = False
) -> Tensor:
    _require_rank(x, window)
    if max(window.dilation) > 1:
        raise unsupported("it is a dilated average pool")
    pool: Callable[..., Tensor] = getattr(F, f"avg_pool{len(window.kernel)}d")
    counts, geometry = window.counts(x.shape[2:], ceil=ceil), (window.kernel, window.stride)
    ceil_mode = _ceil_mode_for(x, window, counts)
    if ceil_mode is not None and (window.is_symmetric or not count_padding):
        return pool(x, *geometry, window.before, ceil_mode, count_padding)
    # Average with zeros all around, then make up for those that should not have counted.
    padding = window.reaching(x.shape[2:], counts).padding
    counted = padded(torch.ones(1, 1, *x.shape[2:]), window.padding, value=float(count_padding))
    sides = zip(padding, window.padding, strict=True)
    overhang = [(0, max(0, reached - after)) for (_, reached), (_, after) in sides]
    share = pool(padded(counted, overhang), *geometry)
    result = pool(padded(x, padding), *geometry)
    return result if bool((share == 1).all()) else between_steps(result, x) * share.reciprocal()


def _ceil_mode_for(x: Tensor, window: Window, counts: Sizes) -> bool | None:
    """The mode in which PyTorch, which pads both sides alike, has these windows; else None."""
    if not all(0 <= 2 * pad <= k for pad, k in zip(window.before, window.kernel, strict=True)):
        return None
    symmetric = replace(window, padding=[(before, before) for before in window.before])
    modes = (mode for mode in (False, True) if symmetric.counts(x.shape[2:], ceil=mode) == counts)
    return next(modes, None)


def _require_rank(x: Tensor, window: Window) -> None:
    """PyTorch would take one axis fewer as a tensor without a batch."""
    if x.dim() != len(window.kernel) + 2:
        raise damaged(f"a window of {len(window.kernel)} axes slides over {tuple(x.shape)}")
