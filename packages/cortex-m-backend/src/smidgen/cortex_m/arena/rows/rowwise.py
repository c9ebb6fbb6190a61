"""Which layers can run by rows, and which rows of their inputs they then read.

A tensor's rows lie along its first axis that is longer than 1: an image's height, or the length of
a signal.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import torch

from smidgen.cortex_m.arena.program import Step
from smidgen.cortex_m.kernels.kernel import Data, Kernel, Layer, SelfCompiling
from smidgen.cortex_m.kernels.portable.accumulating import accumulating_kernel, state_bytes
from smidgen.cortex_m.selection import Candidates, Priced, layer_of, priced
from smidgen.cortex_m.targets import Target
from smidgen.ir import TensorType, operands, ops, origin_of, type_of
from smidgen.ir.reads import Same, Sliding, Whole
from smidgen.ir.types import with_extent


class Rows(NamedTuple):
    """A tensor as so many rows, of `nbytes` each."""

    number: int
    nbytes: int


def row_axis(x: TensorType) -> int | None:
    return next((axis for axis, size in enumerate(x.shape[:-1]) if size > 1), None)


def rows_of(x: TensorType) -> Rows | None:
    axis = row_axis(x)
    return None if axis is None else Rows(x.shape[axis], x.nbytes // x.shape[axis])


@dataclass(frozen=True, kw_only=True)
class RowWindow(Sliding):
    """What a layer reads of an input's `rows`. `padding` has the bytes of its `fill`."""

    rows: Rows
    padding: bytes | None = None


@dataclass(frozen=True, eq=False)
class Rowwise:
    """A step that can run by rows.

    Attributes:
        layer: None for the step that fetches the model's input.
        rows: Those of its output or, if it accumulates, of its input.
        windows: For each input; None for one that every band reads whole.
        state_bytes: If it sums all rows into one result, what it keeps from band to band.
    """

    step: Step
    layer: Layer | None
    rows: Rows
    windows: tuple[RowWindow | None, ...] = ()
    state_bytes: int = 0
    _candidates: dict[int, Candidates] = field(default_factory=dict)

    @property
    def accumulates(self) -> bool:
        return self.state_bytes > 0

    def kernels(self, band: int) -> list[Priced]:
        """The candidates for a band of so many rows. A step that fetches has none."""
        if self.layer is None:
            return []
        if self.accumulates:
            return [priced(self.portable(band), self.layer.target)]
        found = self.candidates(band)
        return found.of_family(found.best_family)

    def portable(self, band: int) -> Kernel:
        """The kernel in C for a band. A layer that accumulates has no other."""
        assert self.layer is not None
        if self.accumulates:
            elements = band * self.layer.inputs[0].numel // self.rows.number
            return accumulating_kernel(self.layer, elements)
        return self.candidates(band).portable_kernel

    def candidates(self, band: int) -> Candidates:
        if band not in self._candidates:
            self._candidates[band] = Candidates(self._band_layer(band), origin_of(self.step.node))
        return self._candidates[band]

    def _band_layer(self, band: int) -> Layer:
        assert self.layer is not None
        layer, axis = self.layer, row_axis(self.layer.output)
        assert axis is not None
        inputs = [*layer.inputs]
        for index, window in enumerate(self.windows):
            if window:
                shape = with_extent(inputs[index].shape, axis, window.span(band))
                inputs[index] = inputs[index].with_shape(shape)
        op = layer.op.restricted(axis, band)
        output = op.infer(*inputs)
        assert output.shape == with_extent(layer.output.shape, axis, band)
        return replace(layer, op=op, inputs=tuple(inputs), output=output)


def rowwise(step: Step, target: Target) -> Rowwise | None:
    """How a step runs by rows, if it can."""
    if step.role == "fetch":
        rows = rows_of(type_of(step.node))
        return rows and Rowwise(step, None, rows)
    if (
        step.role != "layer"
        or len(step.outputs) > 1
        or step.body
        or isinstance(step.node.target, SelfCompiling)
    ):
        return None
    layer = layer_of(step.node, target)
    axis, rows = row_axis(layer.output), rows_of(layer.output)
    if axis is None or rows is None:
        return _accumulating(step, layer)
    if not layer.inputs or any(x.rank != layer.output.rank for x in layer.inputs):
        return None
    reads = layer.op.reads(axis, *layer.inputs)
    moves_rows = any(isinstance(read, Same) and read.axis != axis for read in reads)
    if moves_rows or any(math.prod(x.shape[:axis]) > 1 for x in layer.inputs):
        return None
    windows = tuple(
        None if isinstance(read, Whole) else _window(read, x, axis)
        for read, x in zip(reads, layer.inputs, strict=True)
    )
    return Rowwise(step, layer, rows, windows) if any(windows) else None


def _window(read: Same | Sliding, x: TensorType, axis: int) -> RowWindow:
    rows = Rows(x.shape[axis], x.nbytes // x.shape[axis])
    if isinstance(read, Same):
        return RowWindow(rows=rows)
    padding = None if read.fill is None else _element(x, read.fill)
    return RowWindow(**asdict(read), rows=rows, padding=padding)


def _accumulating(step: Step, layer: Layer) -> Rowwise | None:
    """A global pool, or a linear layer on a flattened tensor."""
    nbytes = state_bytes(layer)
    if not nbytes:
        return None
    (source,) = operands(step.node)
    while rows_of(type_of(source)) is None and isinstance(source.target, ops.Reshape):
        (source,) = operands(source)
    rows = rows_of(type_of(source))
    return rows and Rowwise(step, layer, rows, (RowWindow(rows=rows),), state_bytes=nbytes)


def _element(x: TensorType, value: float) -> bytes:
    return bytes(Data.of(torch.tensor([value], dtype=x.dtype)).content)
