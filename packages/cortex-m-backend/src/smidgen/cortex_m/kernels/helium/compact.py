"""One routine of a few hundred bytes for all of a model's int8 layers with weights.

It reads the layer's shape from flash. For each output pixel it copies the
window to scratch, and then computes four channels at a time: as four dot products or, for a
depthwise layer, as four lanes. Nothing is padded, and a channel's parameters take seven bytes.

    r1       the output              r8 r9      the image and the scratch
    r2       the layer's `_Shape`    r10 r11    the window's row and column
    q0       four sums               q1 q2      operands
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import (
    LR,
    Q1,
    Q2,
    Q3,
    R0,
    R3,
    R4,
    R5,
    R6,
    R7,
    R12,
    QReg,
    Reg,
    Routine,
)
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.isa import (
    BYTES,
    OVERREAD,
    VECTOR_BYTES,
    WORDS,
    Access,
    HeliumAssembler,
    vectors_for,
)
from smidgen.cortex_m.kernels.helium.rescaling import LEAST_SHIFT, QUAD
from smidgen.cortex_m.kernels.kernel import Call, Data, Kernel, Layer, Loop, Scratch
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.weights import Channels, groups_of
from smidgen.ir import ops

_OUTPUT, _SHAPE = Reg(1, "output"), Reg(2, "shape")
_IMAGE, _SCRATCH = Reg(8, "image"), Reg(9, "scratch")
_Y, _X = Reg(10, "row"), Reg(11, "column")
_SUMS, _OPERANDS = QReg(0, "sums"), (Q1, Q2, Q3)
_SPARE = R0


class _Shape(NamedTuple):
    """Halfwords, all unsigned but the zero points and limits.

    Attributes:
        top: The padding above; positions count from there, so that they are never negative.
        row_end: The position after the last output row's.
        lane_taps: The taps of a depthwise layer, and 0 for any other.
        record_bytes: Of all quads' records, which the weights follow.
    """

    height: int
    width: int
    depth: int
    channels: int
    kernel_rows: int
    kernel_columns: int
    window_bytes: int
    lane_taps: int
    record_bytes: int
    top: int
    left: int
    row_end: int
    column_end: int
    row_stride: int
    column_stride: int
    row_dilation: int
    column_dilation: int
    input_zero_point: int
    zero_point: int
    low: int
    high: int


_RESCALES = Record(bias=Words(QUAD), multiplier=Words(QUAD, width=2), shift=Words(QUAD, width=1))
"""Of a quad. The shift is how far it lies below `LEAST_SHIFT`."""

_SIGNED_FIELDS = _Shape._fields[-4:]
_SHAPE_FORMAT = struct.Struct(f"<{len(_Shape._fields) - 4}H4h2x")


def compact(layer: Layer, op: ops.Conv2d | ops.Linear, channels: Channels) -> Iterator[Kernel]:
    (x,) = layer.inputs
    groups = groups_of(op)
    geometry = Geometry.of_layer(layer)
    depthwise = groups == geometry.depth == geometry.channels
    if not (x.dtype == layer.output.dtype == torch.int8 and (groups == 1 or depthwise)):
        return
    rows, columns = geometry.rows, geometry.columns
    quads = ceil_div(len(channels), QUAD)
    shape = _Shape(
        rows.extent,
        columns.extent,
        geometry.depth,
        geometry.channels,
        rows.kernel,
        columns.kernel,
        geometry.taps * geometry.depth,
        geometry.taps if depthwise else 0,
        quads * _RESCALES.nbytes,
        rows.before,
        columns.before,
        rows.size * rows.stride,
        columns.size * columns.stride,
        rows.stride,
        columns.stride,
        rows.dilation,
        columns.dilation,
        channels.input_zero_point,
        channels.zero_point,
        *channels.limits,
    )
    if max(shape) > 0xFFFF:
        return
    weights = Codes(quads * QUAD * geometry.taps if depthwise else channels.values.numel(), span=1)
    packed = Record(rescales=Words(shape.record_bytes, width=1), weights=weights).data(
        1, lambda: {"rescales": _rescales(channels), "weights": _weights(channels, depthwise)}
    )
    counts = {
        "rows": rows.size,
        "columns": columns.size,
        "rows of taps": rows.kernel,
        "columns of taps": columns.kernel,
        "taps": geometry.taps,
        "beyond the height": 1 - rows.inside_share,
        "beyond the width": 1 - columns.inside_share,
        "vectors of a tap": vectors_for(geometry.depth),
        "vectors of a window": vectors_for(shape.window_bytes),
        "quads": quads,
        "channels of a quad": len(channels) / quads,
        "dense": float(not depthwise),
    }
    arguments = (
        *geometry.images,
        Data(_SHAPE_FORMAT.pack(*shape), "shape"),
        Scratch(),
        packed,
    )
    calls = (Loop(geometry.batch, (Call(_routine(), arguments, counts=counts),)),)
    lead = geometry.lead(buffered=True)
    yield Kernel("helium compact", calls, shape.window_bytes, (lead,), OVERREAD)


def _rescales(channels: Channels) -> Tensor:
    fields = torch.stack([channels.bias, channels.multipliers, LEAST_SHIFT - channels.shifts])
    bias, multiplier, shift = torch.nn.functional.pad(fields, (0, -len(channels) % QUAD))
    return _RESCALES.pack(bias=bias, multiplier=multiplier, shift=shift)


def _weights(channels: Channels, depthwise: bool) -> Tensor:
    """Per quad: tap by tap if depthwise, or else from its last channel to its first."""
    rows = channels.values.flatten(1)
    if depthwise:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % QUAD))
    return torch.cat(
        [(quad.T if depthwise else quad.flip(0)).flatten() for quad in rows.split(QUAD)]
    )


class _Assembler(HeliumAssembler):
    def field(self, target: Reg, name: str) -> Reg:
        load = self.ldrsh if name in _SIGNED_FIELDS else self.ldrh
        load(target, _SHAPE[2 * _Shape._fields.index(name)])
        return target

    def add_field(self, target: Reg, name: str) -> None:
        self.add(target, target, self.field(_SPARE, name))

    @contextmanager
    def positions(self, position: Reg, axis: str) -> Iterator[None]:
        self.constant(position, 0)
        again = self.place(axis)
        yield
        self.add_field(position, f"{axis}_stride")
        self.cmp(position, self.field(_SPARE, f"{axis}_end"))
        self.branch(again, "ne", turns=f"{axis}s")


@cache
def _routine() -> Routine:
    asm = _Assembler("compact", "(image, output, shape, scratch, weights)")
    asm.mov(_IMAGE, R0)
    asm.mov(_SCRATCH, R3)
    with asm.positions(_Y, "row"), asm.positions(_X, "column"):
        _copy_window(asm)
        _all_channels(asm)
    return asm.finish()


def _copy_window(asm: _Assembler) -> None:
    target, y, rows, x, columns, source = R3, R4, R5, R6, R7, R12
    asm.comment("fill the window with padding, then copy the taps that are inside")
    asm.lanewise("vdup.", 1, _SUMS, asm.field(_SPARE, "input_zero_point"))
    asm.mov(target, _SCRATCH)
    with asm.element_loop(1, asm.field(_SPARE, "window_bytes"), "vectors of a window"):
        asm.store(BYTES, _SUMS, target.post(VECTOR_BYTES))
    asm.mov(target, _SCRATCH)
    asm.sub(y, _Y, asm.field(_SPARE, "top"))
    with asm.loop(asm.field(rows, "kernel_rows"), turns="rows of taps"):
        asm.sub(x, _X, asm.field(_SPARE, "left"))
        with asm.loop(asm.field(columns, "kernel_columns"), turns="columns of taps"):
            outside = asm.label("outside")
            for position, extent in (y, "height"), (x, "width"):
                asm.cmp(position, asm.field(_SPARE, extent))
                asm.branch(outside, "hs", taken=f"beyond the {extent}")
            asm.mla(source, y, _SPARE, x)
            asm.mla(source, source, asm.field(LR, "depth"), _IMAGE)
            asm.mov(_SPARE, target)
            with asm.element_loop(1, LR, "vectors of a tap"):
                asm.load(BYTES, _SUMS, source.post(VECTOR_BYTES))
                asm.store(BYTES, _SUMS, _SPARE.post(VECTOR_BYTES))
            asm.place(outside)
            asm.add_field(target, "depth")
            asm.add_field(x, "column_dilation")
        asm.add_field(y, "row_dilation")


def _all_channels(asm: _Assembler) -> None:
    records, weights, remaining = Reg(3, "records"), Reg(4, "weights"), Reg(5, "channels")
    dense, summed = asm.label("dense"), asm.label("summed")
    asm.ldr(records, asm.argument(4))
    asm.add(weights, asm.field(weights, "record_bytes"), records)
    asm.field(remaining, "channels")
    again = asm.place("quad")
    asm.branch_with("cbz", asm.field(R7, "lane_taps"), dense, taken="dense")
    _sum_lanes(asm, weights, remaining, taps=R7)
    asm.branch(summed)
    asm.place(dense)
    _sum_dot_products(asm, weights, remaining)
    asm.place(summed)
    _rescale(asm, records)
    asm.lanewise("vctp.", 4, remaining)
    with asm.predicated():
        asm.store(Access(1, 4), _SUMS, _OUTPUT.post(QUAD))
    asm.subs(remaining, remaining, QUAD)
    asm.branch(again, "gt", turns="quads")
    asm.add(_OUTPUT, _OUTPUT, remaining)


def _sum_lanes(asm: _Assembler, weights: Reg, remaining: Reg, taps: Reg) -> None:
    window, (inputs, factors, _) = R6, _OPERANDS
    asm.subs(window, asm.field(_SPARE, "depth"), remaining)
    asm.add(window, window, _SCRATCH)
    asm.vmov_i8(_SUMS, 0)
    with asm.hardware_loop(taps, "taps"):
        asm.load(Access(1, 4), factors, weights.post(QUAD))
        asm.load(Access(1, 4), inputs, window[0])
        asm.vmul_i32(inputs, inputs, factors)
        asm.add(window, window, _SPARE)
        asm.vadd_i32(_SUMS, _SUMS, inputs)


def _sum_dot_products(asm: _Assembler, weights: Reg, remaining: Reg) -> None:
    """Each sum is shifted into the lowest lane."""
    total, lanes, window, place, (inputs, factors, _) = R0, R6, R7, R12, _OPERANDS
    asm.mov(lanes, remaining)
    asm.cmp(lanes, QUAD)
    with asm.skip_if("lt", taken=0):
        asm.constant(lanes, QUAD)
    with asm.loop(lanes, turns="channels of a quad"):
        asm.mov(window, _SCRATCH)
        asm.mov(place, weights)
        asm.add(weights, weights, asm.field(LR, "window_bytes"))
        asm.constant(total, 0)
        with asm.element_loop(1, LR, "vectors of a window"):
            asm.load(BYTES, inputs, window.post(VECTOR_BYTES))
            asm.load(BYTES, factors, place.post(VECTOR_BYTES))
            asm.emit("vmladava.s8", total, inputs, factors)
        asm.emit("vshlc", _SUMS, total, 32)


def _rescale(asm: _Assembler, records: Reg) -> None:
    """The general way of `rescaling`, with both of its shifts derived from one byte."""
    parameter, shift, up = _OPERANDS
    asm.load(WORDS, parameter, records.post(4 * QUAD))
    asm.vadd_i32(_SUMS, _SUMS, parameter)
    asm.load(Access(2, 4), parameter, records.post(2 * QUAD))
    asm.lanewise("vshl.i", 4, parameter, parameter, 16)
    asm.load(Access(1, 4), shift, records.post(QUAD))
    asm.vmov_i8(up, 0)
    asm.lanewise("vmax.s", 4, up, up, shift)
    asm.vqshl_s32(_SUMS, _SUMS, up)
    asm.vqdmulh_s32(_SUMS, _SUMS, parameter)
    asm.emit("vmvn", up, up)
    asm.vadd_i32(shift, shift, up)  # the rest of the shift, and one more
    asm.vrshl_s32(_SUMS, _SUMS, shift)
    asm.vadd_i32(_SUMS, _SUMS, asm.field(_SPARE, "zero_point"))
    for mnemonic, limit in ("vmax.s", "low"), ("vmin.s", "high"):
        asm.lanewise("vdup.", 4, parameter, asm.field(_SPARE, limit))
        asm.lanewise(mnemonic, 4, _SUMS, _SUMS, parameter)
