"""Softmax over rows of int8 codes, with or without a mask. `rows` has the registers."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from smidgen.cortex_m.assembler import R3, Mem
from smidgen.cortex_m.kernels.helium.isa import HeliumAssembler
from smidgen.cortex_m.kernels.helium.rows import (
    CENTER,
    CODES,
    CONSTANT,
    COUNTERS,
    MASK_ROW,
    PLACE,
    ROW,
    SHIFT,
    TABLE,
    TOTAL,
    VALUES,
    Passes,
    interpolate,
)
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Data,
    Declined,
    Input,
    Kernel,
    Layer,
    Offer,
    Output,
)
from smidgen.cortex_m.kernels.loop_nest import loop_nest
from smidgen.cortex_m.kernels.strides import broadcast_axes, elementwise_leads, merged
from smidgen.cortex_m.kernels.tables import drop_powers
from smidgen.ir import ops
from smidgen.ir.ops.softmax import PROBABILITY_BITS, PRODUCT_SHIFT, RECIPROCAL


def softmax(layer: Layer, op: ops.Softmax) -> Iterator[Offer]:
    x = layer.inputs[0]
    *outer, row = broadcast_axes(x.shape, *(each.shape for each in layer.inputs))
    loops = merged(outer)
    spread_mask = row.size > 1 and 0 in row.steps
    if x.dtype != torch.int8:
        yield Declined("its input is not int8")
        return
    if spread_mask or len(loops) > len(COUNTERS):
        yield Declined("its mask is broadcast along its rows, or along too many axes")
        return
    powers = drop_powers(op, x)
    powers = powers[: int((powers > 0).sum()) + 1]  # they only fall, so one zero is enough
    asm = HeliumAssembler("softmax", f"(input, output, powers, reciprocals): rows of {row.size}.")
    reciprocals = asm.local()
    asm.str_(R3, reciprocals)
    passes = Passes.start(asm, layer, op, op.rescale(), 2 << PROBABILITY_BITS)
    if passes.masked:
        asm.ldr(MASK_ROW, asm.argument(4))
    pointers = (ROW, MASK_ROW)[: len(layer.inputs)]

    def one_row() -> list[int]:
        _softmax_row(passes, len(powers), reciprocals)
        return [0] * len(pointers)

    loop_nest(asm, loops, pointers, one_row, counters=COUNTERS)
    tables = Data.of(powers, "powers"), Data.of(RECIPROCAL, "reciprocals")
    mask = [Input(1)] if passes.masked else []
    call = Call(asm.finish(), (Input(), Output(), *tables, *mask))
    yield Kernel("helium softmax", (call,), leads=elementwise_leads(layer)[:1])


def _softmax_row(passes: Passes, entries: int, reciprocals: Mem) -> None:
    asm = passes.asm

    def set_up_powers(lane: int) -> None:
        asm.broadcast(CONSTANT, lane, entries - 1, PLACE)

    def look_up_powers(lane: int) -> None:
        asm.lanewise("vsub.i", lane, CODES, CENTER, CODES)
        asm.lanewise("vmin.u", lane, CODES, CODES, CONSTANT)
        with asm.predicated(passes.masked):
            asm.lanewise("vldrh.u", lane, VALUES, TABLE[CODES.uxtw(1)])

    asm.comment("the largest code")
    asm.constant(TOTAL, -128)
    with passes.over_row(1), asm.predicated(passes.masked):
        asm.emit("vmaxv.s8", TOTAL, CODES)

    asm.comment("the sum of the powers")
    asm.lanewise("vdup.", 2, CENTER, TOTAL)
    set_up_powers(2)
    asm.constant(TOTAL, 0)
    with passes.over_row(2):
        look_up_powers(2)
        asm.emit("vaddva.u16", TOTAL, VALUES)

    asm.comment("its reciprocal, as a factor and a shift")
    if passes.masked:
        asm.cmp(TOTAL, 0)
        asm.when("eq", "movw", TOTAL, 32767)
    asm.clz(SHIFT, TOTAL)
    asm.lsl(TOTAL, TOTAL, SHIFT)
    asm.ubfx(TOTAL, TOTAL, 15, 16)
    interpolate(asm, reciprocals, TOTAL)
    asm.sub(SHIFT, SHIFT, PRODUCT_SHIFT)

    asm.comment("the probabilities")
    asm.vmovlb_s16(CENTER, CENTER)
    set_up_powers(4)
    with passes.over_row(4):
        look_up_powers(4)
        passes.scale_and_store()
    passes.end_row()
