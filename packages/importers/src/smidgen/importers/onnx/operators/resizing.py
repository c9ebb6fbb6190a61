"""Resizing and sampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.importers.recorder import integers, known
from smidgen.importers.refusals import unsupported
from smidgen.importers.shared import resizing
from smidgen.importers.shared.movement import axis_of
from smidgen.importers.table import Table
from smidgen.importers.walk import Place

table = Table()

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}
_BEFORE_OPSET_11 = "simple"
"""The standard named no rounding then. ONNX Runtime rounds up where it shrinks, and else down."""

_SURE_DECIMALS = 9
"""Of a place. The later ones are float64's own error, by which 0 could be rounded up to 1."""


@table.add("Upsample", keeps_codes=True)
def _upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    axes = _by_scales(x, range(x.dim()), scales)
    return _resized(x, axes, mode.removeprefix("bi"), "asymmetric", _BEFORE_OPSET_11)


@table.add("Resize", keeps_codes=True)
def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    at: Place,
) -> Tensor:
    if at.layer.opset < 11:  # its second input was the scales
        return _upsample(x, roi, mode=mode)
    if coordinate_transformation_mode == "tf_crop_and_resize":  # also where no size changes
        raise unsupported("it crops as it resizes", "slice the tensor, and then resize it")
    chosen = [axis_of(x, axis) for axis in axes or range(x.dim())]
    if sizes is None or not sizes.numel():
        resized = _by_scales(x, chosen, scales)
    else:
        resized = _by_sizes(x, chosen, integers(sizes, "sizes"), keep_aspect_ratio_policy)
    if antialias and mode != "nearest" and any(factor < 1 for _, factor in resized.values()):
        raise unsupported("it filters against aliasing")
    return _resized(x, resized, mode, coordinate_transformation_mode, nearest_mode)


_Axes = dict[int, tuple[int, float]]
"""By axis, the new size and the factor."""


def _by_scales(x: Tensor, axes: Sequence[int], scales: Any) -> _Axes:
    factors = zip(axes, known(scales, "scales").float(), strict=True)
    return {axis: (int(factor * x.shape[axis]), float(factor)) for axis, factor in factors}


def _by_sizes(x: Tensor, axes: Sequence[int], sizes: Sequence[int], policy: str) -> _Axes:
    found = {axis: (size, size / x.shape[axis]) for axis, size in zip(axes, sizes, strict=True)}
    if policy == "stretch":
        return found
    common = (min if policy == "not_larger" else max)(factor for _, factor in found.values())
    return {axis: (int(common * x.shape[axis] + 0.5), common) for axis in axes}


def _resized(x: Tensor, axes: _Axes, mode: str, transformation: str, rounding: str) -> Tensor:
    # ONNX Runtime copies if no size changes, whatever the factors. The standard would resample.
    if all(size == x.shape[axis] for axis, (size, _) in axes.items()):
        return x
    places = {
        axis: _places(x.shape[axis], size, factor, transformation)
        for axis, (size, factor) in axes.items()
        if factor != 1
    }
    if mode == "linear":
        return resizing.resize_linear(x, places)
    if mode != "nearest":
        raise unsupported(f"its mode is '{mode}'", "resize by 'nearest' or 'linear'")
    picks = {}
    for axis, at in places.items():
        by_direction = "ceil" if axes[axis][1] < 1 else "floor"
        nearest = _ROUNDINGS[by_direction if rounding == _BEFORE_OPSET_11 else rounding]
        # A file's factors are float32, so a place that float32 cannot tell from a tie is one.
        picks[axis] = nearest(at.round(decimals=_SURE_DECIMALS).float())
    return resizing.resize_nearest(x, picks)


def _places(extent: int, size: int, factor: float, transformation: str) -> Tensor:
    centres = resizing.from_centres(size, factor)
    match transformation:
        case "half_pixel":
            return centres
        case "pytorch_half_pixel":
            return centres if size > 1 else torch.zeros_like(centres)
        case "half_pixel_symmetric":
            return centres + (extent - size / factor) / 2
        case "tf_half_pixel_for_nn":
            return centres + 0.5
        case "align_corners":
            return resizing.from_corners(extent, size)
        case "asymmetric":
            return resizing.from_starts(size, factor)
    raise unsupported(f"its coordinate transformation is '{transformation}'")


@table.add("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if mode not in ("linear", "bilinear", "nearest"):
        raise unsupported(f"its mode is '{mode}'", "sample by 'nearest' or 'linear'")
    kind = "nearest" if mode == "nearest" else "bilinear"
    return F.grid_sample(x, known(grid, "grid"), kind, padding_mode, bool(align_corners))
