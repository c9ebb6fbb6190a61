"""Softmax and normalization: three passes over each row, with a scalar step before the last.

r0 r1    the row and the output           r7       the output's zero point
r2       a table                          r8       the row's length
r3       the place in the row             r9-r11   the rows left
r4       a maximum, a sum, then a factor  r12      a shift
r5 r6    the mask's row, the place in it
q0 q1    values                           q2       the maximum or the mean
q3       a constant                       q4 q5    multipliers
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from smidgen.cortex_m.assembler import (
    LR,
    Q0,
    Q1,
    Q2,
    Q3,
    Q4,
    Q5,
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    R10,
    R11,
    R12,
    Mem,
    Reg,
)
from smidgen.cortex_m.kernels.helium.isa import VECTOR_BYTES, Access, HeliumAssembler
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, Narrowing, TensorRescaler
from smidgen.cortex_m.kernels.helium.walking import walk
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Output
from smidgen.cortex_m.kernels.strides import broadcast_axes, elementwise_leads, merged
from smidgen.cortex_m.kernels.tables import drop_powers
from smidgen.ir import Rescale, ops
from smidgen.ir.fixed_point import TABLE_FRACTION_BITS
from smidgen.ir.op import Rescaling
from smidgen.ir.ops.normalize import RSQRT, NormalizePlan
from smidgen.ir.ops.softmax import PROBABILITY_BITS, RECIPROCAL

_ROW, _OUTPUT, _TABLE = R0.named("row"), R1.named("output"), R2.named("table")
_PLACE, _TOTAL = R3.named("place"), R4.named("total, factor")
_MASK_ROW, _MASK_PLACE = R5.named("mask"), R6.named("place in the mask")
_ZERO_POINT, _LENGTH, _SHIFT = R7.named("zero point"), R8.named("length"), R12.named("shift")
_COUNTERS = R9, R10, R11
_CODES, _VALUES, _CENTER, _CONSTANT = Q0, Q1, Q2.named("maximum, mean"), Q3
_MULTIPLIER, _MEAN_MULTIPLIER = Q4.named("multiplier"), Q5.named("multiplier")


@dataclass(frozen=True)
class _Passes:
    """The loops over one row."""

    asm: HeliumAssembler
    layer: Layer
    rescaler: TensorRescaler
    narrowing: Narrowing

    @classmethod
    def start(
        cls, asm: HeliumAssembler, layer: Layer, op: Rescaling, rescale: Rescale, peak: int
    ) -> _Passes:
        rescaler = TensorRescaler(rescale, op.q.zero_point, _MULTIPLIER, _ZERO_POINT)
        rescaler.prepare(asm)
        asm.constant(_LENGTH, layer.output.shape[-1])
        narrowing = Narrowing(op.q.dtype.itemsize, op.limits, rescaler.is_short(peak))
        return cls(asm, layer, rescaler, narrowing)

    @property
    def masked(self) -> bool:
        return len(self.layer.inputs) > 1

    @contextmanager
    def over_row(self, lane: int) -> Iterator[None]:
        """Run the block on each vector of `_CODES`, with a mask's elements as the predicate."""
        asm, width, lanes = self.asm, self.layer.inputs[0].dtype.itemsize, VECTOR_BYTES // lane
        asm.mov(_PLACE, _ROW)
        if self.masked:
            asm.mov(_MASK_PLACE, _MASK_ROW)
        with asm.element_loop(lane, _LENGTH):
            if self.masked:
                asm.load_next(Access(1, lane), _VALUES, _MASK_PLACE, lanes)
                asm.lanewise("vcmp.i", lane, "ne", _VALUES, "zr")
            asm.load_next(Access(width, lane), _CODES, _PLACE, lanes * width)
            yield

    def scale_and_store(self) -> None:
        """Multiply `_VALUES` by the row's factor, shift, rescale, and write them."""
        asm, width = self.asm, self.narrowing.width
        asm.vmul_i32(_VALUES, _VALUES, _TOTAL)
        asm.emit("vrshl.s32", _VALUES, _SHIFT)
        self.rescaler.apply(asm, _VALUES)
        self.narrowing.saturate(asm, _VALUES)
        self.narrowing.clamp(asm, [_VALUES], _CODES, _LENGTH)
        asm.store_next(self.narrowing.access, _VALUES, _OUTPUT, QUAD * width)

    def end_row(self) -> None:
        length = self.layer.output.shape[-1]
        self.asm.add_constant(_OUTPUT, _OUTPUT, -(-length % QUAD) * self.narrowing.width)
        if self.narrowing.clamps:
            self.asm.constant(_LENGTH, length)


def _interpolate(asm: HeliumAssembler, table: Mem, code: Reg) -> None:
    """Look up an unsigned 16-bit `code` in an int16 table, in place."""
    base, rise = _PLACE, LR
    asm.ldr(rise, table)
    asm.lsrs(base, code, TABLE_FRACTION_BITS)
    asm.add(rise, rise, base.lsl(1))
    asm.ldrsh(base, rise[0])
    asm.ldrsh(rise, rise[2])
    asm.sub(rise, rise, base)
    asm.and_(code, code, (1 << TABLE_FRACTION_BITS) - 1)
    asm.mul(code, code, rise)
    asm.adds(code, code, 1 << (TABLE_FRACTION_BITS - 1))
    asm.add(code, base, code.asr(TABLE_FRACTION_BITS))


def softmax(layer: Layer, op: ops.Softmax) -> Kernel | None:
    x = layer.inputs[0]
    *outer, row = broadcast_axes(x.shape, *(each.shape for each in layer.inputs))
    loops = merged(outer)
    spread_mask = row.size > 1 and 0 in row.steps
    if x.dtype != torch.int8 or spread_mask or len(loops) > len(_COUNTERS):
        return None
    powers = drop_powers(op, x)
    powers = powers[: int((powers > 0).sum()) + 1]  # they only fall, so one zero is enough
    asm = HeliumAssembler("softmax", f"(input, output, powers, reciprocals): rows of {row.size}.")
    reciprocals = asm.local()
    asm.str_(R3, reciprocals)
    passes = _Passes.start(asm, layer, op, op.rescale(), 2 << PROBABILITY_BITS)
    if passes.masked:
        asm.ldr(_MASK_ROW, asm.argument(4))
    pointers = (_ROW, _MASK_ROW)[: len(layer.inputs)]

    def one_row() -> list[int]:
        _softmax_row(passes, len(powers), reciprocals)
        return [0] * len(pointers)

    walk(asm, loops, pointers, _COUNTERS, one_row)
    tables = Data.of(powers, "powers"), Data.of(RECIPROCAL, "reciprocals")
    call = Call(asm.finish(), (Input(), Output(), *tables, *[Input(1)] * passes.masked))
    return Kernel("helium softmax", (call,), leads=elementwise_leads(layer)[:1])


def _softmax_row(passes: _Passes, entries: int, reciprocals: Mem) -> None:
    asm = passes.asm

    def set_up_powers(lane: int) -> None:
        asm.broadcast(_CONSTANT, lane, entries - 1, _PLACE)

    def look_up_powers(lane: int) -> None:
        asm.lanewise("vsub.i", lane, _CODES, _CENTER, _CODES)
        asm.lanewise("vmin.u", lane, _CODES, _CODES, _CONSTANT)
        with asm.predicated(passes.masked):
            asm.lanewise("vldrh.u", lane, _VALUES, _TABLE[_CODES.uxtw(1)])

    asm.comment("the largest code")
    asm.constant(_TOTAL, -128)
    with passes.over_row(1), asm.predicated(passes.masked):
        asm.emit("vmaxv.s8", _TOTAL, _CODES)

    asm.comment("the sum of the powers")
    asm.lanewise("vdup.", 2, _CENTER, _TOTAL)
    set_up_powers(2)
    asm.constant(_TOTAL, 0)
    with passes.over_row(2):
        look_up_powers(2)
        asm.emit("vaddva.u16", _TOTAL, _VALUES)

    asm.comment("its reciprocal, as a factor and a shift")
    if passes.masked:
        asm.cmp(_TOTAL, 0)
        asm.when("eq", "movw", _TOTAL, 32767)
    asm.clz(_SHIFT, _TOTAL)
    asm.lsl(_TOTAL, _TOTAL, _SHIFT)
    asm.ubfx(_TOTAL, _TOTAL, 15, 16)
    _interpolate(asm, reciprocals, _TOTAL)
    asm.sub(_SHIFT, _SHIFT, 46 - PROBABILITY_BITS)

    asm.comment("the probabilities")
    asm.vmovlb_s16(_CENTER, _CENTER)
    set_up_powers(4)
    with passes.over_row(4):
        look_up_powers(4)
        passes.scale_and_store()
    passes.end_row()


def normalize(layer: Layer, op: ops.Normalize) -> Kernel:
    (x,) = layer.inputs
    plan, length = op.plan(x), x.shape[-1]
    asm = HeliumAssembler("normalize", f"(input, output, inverse roots): rows of {length}.")
    roots = asm.local()
    asm.str_(R2, roots)
    passes = _Passes.start(asm, layer, op, plan.output, 2**31 - 1)
    with asm.loop(_COUNTERS[0], x.numel // length):
        _find_center(passes, plan, op.center)
        _normalize_row(passes, plan, roots)
        asm.add_constant(_ROW, _ROW, length * x.dtype.itemsize)
    call = Call(asm.finish(), (Input(), Output(), Data.of(RSQRT, "inverse_roots")))
    return Kernel("helium normalize", (call,), leads=elementwise_leads(layer))


_SPREAD_BITS = 7
"""`NormalizePlan.spread` is this shift up for int8, and a rounding halving for int16."""


def _find_center(passes: _Passes, plan: NormalizePlan, center: bool) -> None:
    """What to subtract from a spread code to get its deviation."""
    asm, x = passes.asm, passes.layer.inputs[0]
    spread_zero = x.q.zero_point << _SPREAD_BITS
    if not center:
        asm.broadcast(_CENTER, 4, spread_zero, _TOTAL)
        return
    asm.comment("the mean")
    asm.constant(_TOTAL, -x.q.zero_point * x.shape[-1])
    with passes.over_row(x.dtype.itemsize):
        asm.lanewise("vaddva.s", x.dtype.itemsize, _TOTAL, _CODES)
    asm.lanewise("vdup.", 4, _CENTER, _TOTAL)
    mean = TensorRescaler(plan.mean, spread_zero, _MEAN_MULTIPLIER, _TOTAL)
    mean.prepare(asm)
    mean.apply(asm, _CENTER)


def _normalize_row(passes: _Passes, plan: NormalizePlan, roots: Mem) -> None:
    asm = passes.asm

    def deviate() -> None:
        if passes.layer.inputs[0].dtype == torch.int8:
            asm.lanewise("vshl.i", 4, _VALUES, _CODES, _SPREAD_BITS)
        else:
            asm.vrshr_s32(_VALUES, _CODES, 1)
        asm.vsub_i32(_VALUES, _VALUES, _CENTER)

    asm.comment("the sum of the squares")
    asm.constant(_TOTAL, plan.epsilon)
    with passes.over_row(4):
        deviate()
        asm.vmul_i32(_VALUES, _VALUES, _VALUES)
        if plan.square_shift:
            asm.vrshr_s32(_VALUES, _VALUES, plan.square_shift)
        asm.emit("vaddva.s32", _TOTAL, _VALUES)

    asm.comment("its inverse root, as a factor and a shift")
    asm.clz(_SHIFT, _TOTAL)
    asm.sub(_SHIFT, _SHIFT, 1)
    asm.bic(_SHIFT, _SHIFT, 1)
    asm.lsl(_TOTAL, _TOTAL, _SHIFT)
    asm.lsrs(_TOTAL, _TOTAL, 15)
    _interpolate(asm, roots, _TOTAL)
    asm.lsr(_SHIFT, _SHIFT, 1)
    asm.sub(_SHIFT, _SHIFT, 15)

    asm.comment("the results")
    with passes.over_row(4):
        deviate()
        passes.scale_and_store()
    passes.end_row()
