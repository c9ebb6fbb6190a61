"""Pools and bilinear resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from smidgen.aten.call import Call, step_of
from smidgen.aten.registry import Role, decomposes, spells
from smidgen.aten.spellings.planes import pair, slide, to_nchw, to_nhwc
from smidgen.aten.toolkit import names_of
from smidgen.ir.graph import type_of
from smidgen.ir.ops import (
    AdaptivePool2d,
    AvgPool2d,
    MaxPool2d,
    Mul,
    ResizeBilinear,
    Sampling,
    Window,
)
from smidgen.ir.ops.constant import constant, fitting_quant
from smidgen.ir.types import Pair

Sizes = Sequence[int]
_GREATEST_DRIFT = 1e-4
"""How far a resize's last sample may lie from its place, in input elements."""

decomposes("max_pool1d_with_indices")(lambda *args: (torch.max_pool1d(*args), None))
decomposes("max_pool2d_with_indices")(lambda *args: (torch.max_pool2d(*args), None))


def _spatial_axes(call: Call) -> int:
    return 1 if names_of(call.node)[1].endswith("1d") else 2


def _output_size(call: Call) -> Pair:
    axes = _spatial_axes(call)
    return pair(call.shape[-axes:], axes, 1)


def _window(call: Call, x: Node, kernel: Sizes, stride: Sizes, pad: Sizes, dilation: Any) -> Window:
    """The far sides are padded as far as the last window reaches, which covers `ceil_mode`."""
    axes = _spatial_axes(call)
    window = Window(pair(kernel, axes, 1), pair(stride or kernel, axes, 1))
    window = replace(window, dilation=pair(dilation, axes, 1))
    sides = []
    for axis, before in enumerate(pair(pad, axes, 0)):
        reached = (_output_size(call)[axis] - 1) * window.stride[axis] + window.reach[axis]
        sides += [before, max(0, reached - before - type_of(x).shape[1 + axis])]
    return replace(window, padding=(sides[0], sides[1], sides[2], sides[3]))


@spells(Role.SHARED, "max_pool1d", "max_pool2d")
def _max_pool(call: Call, source: Node, *geometry: Any) -> Node:
    x = to_nhwc(call.b, call.real(source), _spatial_axes(call))
    return to_nchw(call.b, slide(call.b, MaxPool2d(_window(call, x, *geometry[:4])), x))


@spells(Role.COMPUTE, "avg_pool1d", "avg_pool2d")
def _average_pool(
    call: Call, source: Node, kernel: Sizes, stride: Sizes, padding: Sizes, *options: Any
) -> Node:
    b, axes = call.b, _spatial_axes(call)
    x = to_nhwc(b, call.real(source), axes)
    window = _window(call, x, kernel, stride, padding, 1)
    ones = torch.ones(1, 1, *type_of(x).shape[1:3], dtype=torch.float64)
    geometry = ones, window.kernel, window.stride, pair(padding, axes, 0)
    sums = F.avg_pool2d(*geometry, options[0], divisor_override=1)
    divisors = (sums / F.avg_pool2d(*geometry, *options)).round().permute(0, 2, 3, 1)
    divisor, quant = int(divisors.max()), type_of(x).quant
    result = call.quant_for(step_of(x) / divisors.min().item())
    if (divisors == divisor).all():
        return to_nchw(b, slide(b, AvgPool2d(window, divisor, quant=result), x))
    # Windows at the edges divide by less: correct them after pooling with eight bits to spare.
    means = slide(b, AvgPool2d(window, divisor, quant=quant and quant.widened()), x)
    factors = divisor / divisors
    correction = constant(b, factors, quant and fitting_quant(factors, torch.int16))
    return to_nchw(b, b.add(Mul(quant=result), means, correction))


@spells(Role.COMPUTE, "adaptive_avg_pool1d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def _adaptive_average(call: Call, source: Node, size: Sizes) -> Node:
    x = to_nhwc(call.b, call.real(source), _spatial_axes(call))
    result = call.quant_for(step_of(x))
    return to_nchw(call.b, call.b.add(AdaptivePool2d(_output_size(call), quant=result), x))


@spells(Role.COMPUTE, "adaptive_max_pool1d", "adaptive_max_pool2d", ties=((0, 0),))
def _adaptive_max(call: Call, source: Node, size: Sizes) -> list[Node]:
    axes = _spatial_axes(call)
    pool = AdaptivePool2d(pair(size, axes, 1), average=False)
    return [to_nchw(call.b, call.b.add(pool, to_nhwc(call.b, call.real(source), axes)))]


@spells(Role.COMPUTE, "upsample_linear1d", "upsample_bilinear2d")
def _bilinear(call: Call, source: Node, size: Any, align_corners: bool, *factors: Any) -> Node:
    axes = _spatial_axes(call)
    x = to_nhwc(call.b, call.real(source), axes)
    given = factors[0] if isinstance(factors[0], list) else factors
    per_axis = zip(
        type_of(x).shape[1:3], _output_size(call), [None, None, *given][-2:], strict=True
    )
    rows, columns = (_sampling(*axis, align_corners) for axis in per_axis)
    return to_nchw(call.b, call.b.add(ResizeBilinear(rows, columns, quant=call.quant), x))


def _sampling(extent: int, size: int, factor: float | None, align_corners: bool) -> Sampling:
    if extent == size:  # PyTorch copies, whatever the factor
        return Sampling(size, 1, 0, 1)
    if align_corners:
        step, offset = Fraction(extent - 1, max(size - 1, 1)), Fraction(0)
    else:
        step = _simple_fraction(1 / factor, size) if factor else Fraction(extent, size)
        offset = (step - 1) / 2
    unit = math.lcm(step.denominator, offset.denominator)
    return Sampling(size, int(step * unit), int(offset * unit), unit)


def _simple_fraction(step: float, count: int) -> Fraction:
    """A fraction with a small denominator that stays with `step` over `count` steps."""
    denominator = 16
    while (
        abs((found := Fraction(step).limit_denominator(denominator)) - step) * count
        > _GREATEST_DRIFT
    ):
        denominator *= 2
    return found
