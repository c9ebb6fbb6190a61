"""Which layers can run by rows, and which rows of their inputs they then read.

A tensor's rows lie along its first axis that is longer than 1: an image's height, or the length of
a signal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from smidgen.cortex_m.arena.program import Step
from smidgen.cortex_m.cost.cycles import work_of
from smidgen.cortex_m.kernels.kernel import Data, Layer, SelfCompiling
from smidgen.cortex_m.kernels.portable.accumulating import accumulating_kernel, state_bytes
from smidgen.cortex_m.kernels.selection import Candidates, Priced, layer_of
from smidgen.cortex_m.targets import Target
from smidgen.ir import Op, TensorType, operands, ops, origin_of, type_of

_T = TypeVar("_T")


class Rows(NamedTuple):
    """A tensor as so many rows, of `nbytes` each."""

    number: int
    nbytes: int


def row_axis(x: TensorType) -> int | None:
    return next((axis for axis, size in enumerate(x.shape[:-1]) if size > 1), None)


def rows_of(x: TensorType) -> Rows | None:
    axis = row_axis(x)
    return None if axis is None else Rows(x.shape[axis], x.nbytes // x.shape[axis])


@dataclass(frozen=True)
class RowWindow:
    """Output row `r` reads `height` rows of an input, from `r // repeat * stride - above`.

    Attributes:
        padding: The bytes of an element outside the input; None if no row that counts reads one.
        clamped: A row outside the input is its first or its last row instead.
    """

    rows: Rows
    height: int = 1
    stride: int = 1
    above: int = 0
    repeat: int = 1
    padding: bytes | None = None
    clamped: bool = False

    def start(self, row: int) -> int:
        return row // self.repeat * self.stride - self.above

    def advance(self, band: int) -> int:
        return band // self.repeat * self.stride

    def span(self, band: int) -> int:
        return self.advance(band) - self.stride + self.height


@dataclass(frozen=True, eq=False)
class Rowwise:
    """A step that can run by rows.

    Attributes:
        layer: None for the step that fetches the model's input.
        rows: Those of its output or, if it accumulates, of its input.
        windows: For each input; None for one that every band reads whole.
        band_op: Its op for a band of so many rows.
        state_bytes: If it sums all rows into one result, what it keeps from band to band.
    """

    step: Step
    layer: Layer | None
    rows: Rows
    windows: tuple[RowWindow | None, ...] = ()
    band_op: Callable[[int], Op] | None = None
    state_bytes: int = 0
    _candidates: dict[int, Candidates] = field(default_factory=dict)

    @property
    def accumulates(self) -> bool:
        return self.state_bytes > 0

    def kernels(self, band: int, *, portable: bool = False) -> list[Priced]:
        """The candidates for a band of so many rows. A step that fetches has none."""
        if self.layer is None:
            return []
        if self.accumulates:
            elements = band * self.layer.inputs[0].numel // self.rows.number
            kernel = accumulating_kernel(self.layer, elements)
            return [Priced(kernel, work_of(kernel, self.layer.target).cycles)]
        found = self.candidates(band)
        return [found.portable] if portable else found.of_family(found.best_family)

    def candidates(self, band: int) -> Candidates:
        if band not in self._candidates:
            self._candidates[band] = Candidates(self._band_layer(band), origin_of(self.step.node))
        return self._candidates[band]

    def _band_layer(self, band: int) -> Layer:
        assert self.layer is not None
        layer, axis = self.layer, row_axis(self.layer.output)
        assert axis is not None
        inputs, constants = [*layer.inputs], [*layer.constants]
        for index, window in enumerate(self.windows):
            if window:
                shape = _with(inputs[index].shape, axis, window.span(band))
                inputs[index], constants[index] = inputs[index].with_shape(shape), None
        op = self.band_op(band) if self.band_op else layer.op
        output = op.infer(*inputs)
        assert output.shape == _with(layer.output.shape, axis, band)
        return replace(
            layer, op=op, inputs=tuple(inputs), output=output, constants=tuple(constants)
        )


def rowwise(step: Step, target: Target) -> Rowwise | None:
    """How a step runs by rows, if it can."""
    if step.role == "fetch":
        rows = rows_of(type_of(step.node))
        return rows and Rowwise(step, None, rows)
    if step.role != "layer" or step.body or isinstance(step.node.target, SelfCompiling):
        return None
    layer = layer_of(step.node, target)
    axis, rows = row_axis(layer.output), rows_of(layer.output)
    if axis is None or rows is None:
        return _accumulating(step, layer)
    if not layer.inputs or any(x.rank != layer.output.rank for x in layer.inputs):
        return None
    found = _windows(layer, axis)
    if found is None or not any(found[0]):
        return None
    return Rowwise(step, layer, rows, *found)


_Windows = tuple[tuple[RowWindow | None, ...], Callable[[int], Op] | None]


def _windows(layer: Layer, axis: int) -> _Windows | None:
    op, x, count = layer.op, layer.inputs[0], layer.output.shape[axis]
    if any(math.prod(each.shape[:axis]) > 1 for each in layer.inputs):
        return None
    plain = tuple(
        RowWindow(Rows(count, each.nbytes // count)) if each.shape[axis] == count else None
        for each in layer.inputs
    )
    source = Rows(x.shape[axis], x.nbytes // x.shape[axis])
    match op:
        case ops.Conv2d() | ops.MaxPool2d() | ops.AvgPool2d() if axis in (1, 2):
            return _sliding(op, x, source, axis - 1)
        case ops.Concat() if op.axis > axis:
            return plain, None
        case ops.Permute() if op.order[: axis + 1] == tuple(range(axis + 1)):
            return plain, None
        case ops.Slice() if op.sizes[axis] == x.shape[axis] and op.steps[axis] == 1:
            return plain, lambda band: replace(op, sizes=_with(op.sizes, axis, band))
        case ops.Pad():
            before, after = op.amounts[axis]
            padding = _element(x, op.fill(x)) if before or after else None
            sideways = replace(op, amounts=_with(op.amounts, axis, (0, 0)))
            return (RowWindow(source, above=before, padding=padding),), lambda _: sideways
        case ops.ResizeBilinear() if axis in (1, 2):
            return _interpolating(op, source, "rows" if axis == 1 else "columns")
        case ops.Take():
            return _repeating(op, source, axis)
    return (plain, None) if op.elementwise or op.rowwise else None


def _sliding(
    op: ops.Conv2d | ops.MaxPool2d | ops.AvgPool2d, x: TensorType, source: Rows, side: int
) -> _Windows | None:
    window = op.window
    above, below = window.padding[2 * side : 2 * side + 2]
    if isinstance(op, ops.MaxPool2d):
        outside = x.q.limits[0] if x.quant else -math.inf
    else:
        outside = x.q.zero_point if x.quant else 0
    padding = _element(x, outside) if above or below else None
    top, bottom, left, right = window.padding
    sideways = (top, bottom, 0, 0) if side else (0, 0, left, right)
    band_op = replace(op, window=replace(window, padding=sideways))
    rows = RowWindow(source, window.reach[side], window.stride[side], above, padding=padding)
    return (rows,), lambda _: band_op


def _repeating(op: ops.Take, source: Rows, axis: int) -> _Windows | None:
    """Nearest upsampling by a whole factor, or any picks that leave the rows alone."""
    picks = op.indices[axis]
    if picks is None:
        return (RowWindow(source),), None
    repeat = len(picks) // source.number
    if not repeat or picks != tuple(row // repeat for row in range(repeat * source.number)):
        return None

    def band_op(band: int) -> Op:
        return ops.Take(_with(op.indices, axis, tuple(row // repeat for row in range(band))))

    return (RowWindow(source, repeat=repeat),), band_op


def _interpolating(op: ops.ResizeBilinear, source: Rows, side: str) -> _Windows | None:
    """Bilinear upsampling by a whole factor."""
    sampling: ops.Sampling = getattr(op, side)
    if sampling.step <= 0 or sampling.unit % sampling.step:
        return None
    repeat, above = sampling.unit // sampling.step, -(sampling.offset // sampling.unit)
    if sampling.size != repeat * source.number:
        return None
    offset = sampling.offset + above * sampling.unit
    height = ((repeat - 1) * sampling.step + offset) // sampling.unit + 2

    def band_op(band: int) -> Op:
        changed: dict[str, Any] = {side: replace(sampling, size=band, offset=offset)}
        return replace(op, **changed)

    return (RowWindow(source, height, 1, above, repeat, clamped=True),), band_op


def _accumulating(step: Step, layer: Layer) -> Rowwise | None:
    """A global pool, or a linear layer on a flattened tensor."""
    nbytes = state_bytes(layer)
    if not nbytes:
        return None
    (source,) = operands(step.node)
    while rows_of(type_of(source)) is None and isinstance(source.target, ops.Reshape):
        (source,) = operands(source)
    rows = rows_of(type_of(source))
    return rows and Rowwise(step, layer, rows, (RowWindow(rows),), state_bytes=nbytes)


def _element(x: TensorType, value: float) -> bytes:
    return bytes(Data.of(torch.tensor([value], dtype=x.dtype)).content)


def _with(values: Sequence[_T], index: int, value: _T) -> tuple[_T, ...]:
    return (*values[:index], value, *values[index + 1 :])
