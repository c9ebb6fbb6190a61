"""Resizing, given for each axis where in the source each element of the result lies."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.aten.grid import along
from smidgen.importers.quantization import between_steps
from smidgen.importers.shared.movement import gather, padded

_MODES = {3: "linear", 4: "bilinear"}


def from_corners(extent: int, size: int) -> Tensor:
    """The first and the last elements of both lie on each other."""
    return _counted(size) * (extent - 1) / max(size - 1, 1)


def from_centres(size: int, factor: float) -> Tensor:
    """Elements are cells, and the outer edges of the first ones lie on each other."""
    return (_counted(size) + 0.5) / factor - 0.5


def from_starts(size: int, factor: float) -> Tensor:
    """The first elements lie on each other."""
    return _counted(size) / factor


def resize_nearest(x: Tensor, places: Mapping[int, Tensor]) -> Tensor:
    """`places` are whole numbers, which may lie outside."""
    picks = {axis: at.long().clamp(0, x.shape[axis] - 1) for axis, at in places.items()}
    sizes = [len(picks[axis]) if axis in picks else extent for axis, extent in enumerate(x.shape)]
    repeats = all(
        sizes[axis] % x.shape[axis] == 0
        and torch.equal(at, torch.arange(len(at)) // (sizes[axis] // x.shape[axis]))
        for axis, at in picks.items()
    )
    if repeats and x.dim() == 4 and list(x.shape[:2]) == sizes[:2] and x.is_floating_point():
        result: Tensor = F.interpolate(x, sizes[2:], mode="nearest")
        return result
    for axis, at in picks.items():
        x = gather(x, at, axis)
    return x


def resize_linear(x: Tensor, places: Mapping[int, Tensor]) -> Tensor:
    """A place outside the source has the value of its edge."""
    moved = {
        axis: at.clamp(0, x.shape[axis] - 1)
        for axis, at in places.items()
        if len(at) != x.shape[axis] or not torch.allclose(at, _counted(len(at)))
    }
    if moved and x.dim() in _MODES and min(moved) >= 2:
        result = _interpolate(x, moved)
        if result is not None:
            return result
    source = x
    for axis, at in moved.items():
        share = along((at - at.floor()).float(), axis, x.dim())
        below = between_steps(gather(x, at.floor(), axis) * (1 - share), source)
        above = between_steps(gather(x, at.ceil(), axis) * share, source)
        x = between_steps(below + above, source)
    return x


def _interpolate(x: Tensor, places: Mapping[int, Tensor]) -> Tensor | None:
    """By PyTorch's own operator, if that can sample these places."""
    extents = x.shape[2:]
    wanted = [places.get(axis, _counted(extent)) for axis, extent in enumerate(extents, 2)]
    sizes = [len(at) for at in wanted]

    def samples(candidates: list[Tensor]) -> bool:
        return all(
            torch.allclose(at, candidate.clamp(0, extent - 1), rtol=0, atol=1e-4)
            for at, candidate, extent in zip(wanted, candidates, extents, strict=True)
        )

    axes, mode = list(zip(extents, sizes, strict=True)), _MODES[x.dim()]
    result: Tensor | None = None
    if samples([from_centres(size, size / extent) for extent, size in axes]):
        result = F.interpolate(x, sizes, mode=mode, align_corners=False)
    elif samples([from_corners(extent, size) for extent, size in axes]):
        result = F.interpolate(x, sizes, mode=mode, align_corners=True)
    elif samples([from_starts(size, size / extent) for extent, size in axes]):
        # With one more element at the end of both, it is their corners that lie on each other.
        longer = padded(x, [(0, 1)] * len(sizes), "edge")
        whole = F.interpolate(longer, [size + 1 for size in sizes], mode=mode, align_corners=True)
        result = whole
        for axis, size in enumerate(sizes, 2):
            result = result.narrow(axis, 0, size)
    return result


def _counted(size: int) -> Tensor:
    return torch.arange(size, dtype=torch.float64)
