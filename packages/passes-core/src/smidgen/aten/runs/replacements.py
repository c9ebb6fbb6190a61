"""The ops that can stand for a run of elementwise steps, fitted to its curves."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.aten.runs.curves import VIEWS, Curves, Run, axes_after
from smidgen.aten.spellings.convolution import on_channels
from smidgen.errors import UnsupportedError
from smidgen.ir import Builder, Op, Quant, op_of, operands, ops, origin_of, type_of
from smidgen.ir.types import Pair

_TOLERANCE = 0.01
"""In codes of the result. A curve that is further from a form is not of that form."""

_LEAST_LOOKUPS = 256
"""A table is not worth its bytes for fewer elements than it has entries."""


class _Lines(NamedTuple):
    """For each channel, `slope * x + offset`, held between `low` and `high`. All are real."""

    slope: Tensor
    offset: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, curves: Curves) -> _Lines:
        """Through each curve's steepest stretch, at the end of it that has not saturated."""
        x, y = curves.inputs, curves.results
        low, high, rises = y.amin(0), y.amax(0), y.diff(dim=0)
        at = rises.abs().argmax(0, keepdim=True)
        slope = rises.gather(0, at)[0] / (x[1] - x[0])
        first, second = ((y.gather(0, end) - (low + high) / 2).abs() for end in (at, at + 1))
        at += second < first
        return cls(slope, y.gather(0, at)[0] - slope * x[at[0], 0], low, high)

    def __call__(self, x: Tensor) -> Tensor:
        return self.slope * x + self.offset


def replace_run(run: Run, curves: Curves) -> Node | None:
    """Add ops that give the run's result in fewer passes over the tensor, if there are such."""
    passes = sum(map(_takes_a_pass, run.steps))
    source, quant = type_of(run.source), type_of(run.end).q
    if not passes or torch.uint8 in (source.dtype, quant.dtype):
        return None
    # A form whose multipliers or sums are out of range is no form of the run.
    with Builder.before(run.end) as b, suppress(UnsupportedError):
        if curves.axis is None:
            result = _table(b, run, curves) if passes > 1 else None
        else:
            result = _straight(b, run, curves, passes)
            result = result or (_bent(b, run, curves) if passes > 1 else None)
        return result and _viewed_like_the_end(b, run, result)
    return None


def _takes_a_pass(node: Node) -> bool:
    """Views cost nothing, and a plain clamp becomes the bounds of what computes its input."""
    if isinstance(node.target, (*VIEWS, ops.Relabel)):
        return False
    x = operands(node)[0]
    return not (op_of(node, ops.Clamp) and type_of(x) == type_of(node) and len(x.users) == 1)


def _table(b: Builder, run: Run, curves: Curves) -> Node | None:
    source, quant = type_of(run.source), type_of(run.end).q
    if not source.dtype == quant.dtype == torch.int8 or source.numel < _LEAST_LOOKUPS:
        return None
    return b.add(ops.Table((), quant, quant.quantize(curves.results[:, 0])), run.source)


def _bent(b: Builder, run: Run, curves: Curves) -> Node | None:
    """A PReLU, after a gain for all channels, which only changes the meaning of the codes."""
    source, quant = type_of(run.source).q, type_of(run.end).q
    x, y = curves.inputs, curves.results
    zero = int(x.abs().argmin())
    if source.dtype != quant.dtype or not 0 < zero < len(x) - 1:
        return None
    below, gain = y[zero - 1] / x[zero - 1], float(y[zero + 1, 0] / x[zero + 1])
    if gain <= 0 or not _agree(torch.where(x < 0, x * below, x * gain), curves, quant):
        return None
    gained = run.source
    if not math.isclose(gain, 1):
        gained = b.add(ops.Relabel(replace(source, scale=source.scale * gain)), gained)
    assert curves.axis is not None
    prelu = ops.Prelu(below / gain, quant=quant, bounds=_bounds(curves, quant))
    return on_channels(b, gained, curves.axis, prelu)


def _straight(b: Builder, run: Run, curves: Curves, passes: int) -> Node | None:
    """Lines become part of the layer before them, or else one depthwise convolution.

    Where each channel saturates at a value of its own, the layer before is scaled so that it
    saturates at just those places, which it does for nothing.
    """
    lines, quant, x = _Lines.of(curves), type_of(run.end).q, run.source
    if not _agree(lines(curves.inputs).clamp(lines.low, lines.high), curves, quant):
        return None
    assert curves.axis is not None
    bounds, path = _bounds(curves, quant), _path_from_layer(run, curves.axis)
    # An end of the source's range that a channel does not saturate at is itself a limit.
    past_the_ends = torch.stack([-lines.slope, lines.slope]).sign() * torch.finfo(torch.float32).max
    ends = Curves(curves.inputs, curves.results[[0, -1]], curves.axis)
    if path and (lines.slope > 0).all() and _agree(past_the_ends, ends, quant):
        return _with_changed_layer(b, path, lines.slope, lines.offset, quant, bounds)
    if passes < 2:
        return None
    slope, offset = lines.slope, lines.offset
    if not _agree(lines(curves.inputs), curves, quant):
        if not path:
            return None
        stretch, shift = _spreading(lines, type_of(x).q)
        x = _with_changed_layer(b, path, stretch, shift, type_of(x).q, None)
        slope, offset = slope / stretch, offset - slope * shift / stretch
    weights = ops.Weights.of(slope.reshape(-1, 1, 1, 1), offset, type_of(x).q)
    scaling = ops.Conv2d(weights, ops.Window((1, 1)), len(slope), quant=quant, bounds=bounds)
    return on_channels(b, x, curves.axis, scaling)


def _spreading(lines: _Lines, source: Quant) -> tuple[Tensor, Tensor]:
    """The gain and the shift that spread each line's unsaturated inputs over the whole range."""
    lowest, highest = source.range
    edges = (torch.stack([lines.low, lines.high]) - lines.offset) / lines.slope
    first = edges.amin(0).where(lines.slope != 0, lowest)
    last = edges.amax(0).where(lines.slope != 0, highest)
    stretch = (highest - lowest) / (last - first)
    return stretch, lowest - first * stretch


def _path_from_layer(run: Run, axis: int) -> list[Node]:
    """The layer whose channels the run scales, and the nodes from it to the run's source.

    It is empty unless the layer can change: all between must keep the order of values, and
    nothing else may read them.
    """
    path = [run.source]
    if any(user not in run.steps for user in run.source.users):
        return []
    while isinstance(path[0].target, (*VIEWS, ops.MaxPool2d)) or _is_idle_clamp(path[0]):
        (x,) = operands(path[0])
        if len(x.users) > 1:
            return []
        path.insert(0, x)
    layer, rank = op_of(path[0], ops.Weighted), type_of(path[0]).rank
    if layer is None or layer.limits != layer.q.limits:
        return []
    axes: tuple[int | None, ...] | None = tuple(range(rank))
    for node in path[1:]:
        if pool := op_of(node, ops.MaxPool2d):
            if any(pool.window.padding) or not axes or axes[-1] != rank - 1:
                return []
        elif axes:
            axes = axes_after(node, operands(node)[0], axes)
    return path if axes and axes[axis] == rank - 1 else []


def _is_idle_clamp(node: Node) -> bool:
    """Such as a ReLU after a layer whose lowest code is zero already."""
    clamp = op_of(node, ops.Clamp)
    return bool(
        clamp and type_of(operands(node)[0]) == type_of(node) and not clamp.in_codes().bounds
    )


def _with_changed_layer(
    b: Builder, path: list[Node], gain: Tensor, shift: Tensor, quant: Quant, bounds: Pair | None
) -> Node:
    """A copy of the path, whose layer gives `gain * y + shift`. Its weights keep their codes."""
    layer, (x,) = op_of(path[0], ops.Weighted), operands(path[0])
    assert layer is not None and layer.weights.scales is not None
    scales = layer.weights.scales * gain
    bias = layer.weights.bias + (shift / (type_of(x).q.scale * scales)).round().long()
    weights = replace(layer.weights, bias=bias, scales=scales)
    changed = replace(layer, weights=weights, quant=quant, bounds=bounds)
    x = Builder(b.graph, origin_of(path[0])).add(changed, x)
    for node in path[1:]:
        if isinstance(node.target, Op) and not _is_idle_clamp(node):
            x = Builder(b.graph, origin_of(node)).add(node.target, x)
    return x


def _bounds(curves: Curves, quant: Quant) -> Pair | None:
    codes = quant.code(float(curves.results.min())), quant.code(float(curves.results.max()))
    return None if codes == quant.limits else codes


def _agree(fitted: Tensor, curves: Curves, quant: Quant) -> bool:
    """Whether `fitted` gives the curves, once it saturates at the lowest and highest of them."""
    low, high = _bounds(curves, quant) or quant.limits
    # All that is within half a step of a bound rounds to it.
    edges = quant.dequantize(torch.tensor([low + 0.5, max(high - 0.5, low + 0.5)])).tolist()
    error = (fitted.clamp(*edges) - curves.results.clamp(*edges)).abs().max()
    return bool(error <= _TOLERANCE * quant.scale)


def _viewed_like_the_end(b: Builder, run: Run, x: Node) -> Node:
    """`x`, which is laid out like the run's source, through the run's views."""
    views, node = [], run.end
    while node is not run.source:
        if isinstance(node.target, VIEWS):
            views.append(node.target)
        node = next(y for y in operands(node) if y in run.steps or y is run.source)
    for view in reversed(views):
        x = b.add(view, x)
    return x
