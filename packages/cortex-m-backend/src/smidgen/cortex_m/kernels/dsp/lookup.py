"""Tables on int16. One load fetches two neighbouring entries, and one `smlad` blends them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import torch

from smidgen.cortex_m.assembler import Reg, Routine, registers
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Layer, Offer, Output
from smidgen.cortex_m.kernels.tables import centered_table
from smidgen.cortex_m.kernels.timing import unaligned
from smidgen.cortex_m.targets import Target
from smidgen.ir import ops
from smidgen.ir.fixed_point import TABLE_FRACTION_BITS

_UNROLL = 4
_POOL = registers("", 4, 5, 8, 9, 10, 11)


def table(layer: Layer, op: ops.Table) -> Iterator[Offer]:
    (x,) = layer.inputs
    if x.dtype != torch.int16:
        return
    entries = centered_table(op, x)
    for unroll in (_UNROLL, 1) if x.numel % _UNROLL == 0 else (1,):
        turns = x.numel // unroll
        call = Call(
            _routine(unroll, layer.target),
            (Input(), Output(), turns, entries),
            counts={"turns": turns},
            names=("turns",),
            work=unaligned(x.numel, 2, layer.target),
        )
        yield Kernel(kernel_name("table", compact=unroll == 1), (call,), leads=(0,))


@cache
def _routine(unroll: int, core: Target) -> Routine:
    asm = DspAssembler(
        "interpolate", "(input, output, turns, the table's middle): int16 codes.", core
    )
    source, target, entries = Reg(0, "input"), Reg(1, "output"), Reg(3, "table")
    spread, whole, half = Reg(6, "65535"), Reg(7, "128"), Reg(12, "64")
    unit = 1 << TABLE_FRACTION_BITS
    for register, value in ((spread, 0xFFFF), (whole, unit), (half, unit // 2)):
        asm.constant(register, value)
    asm.comment("blend the two entries around each code")
    with asm.loop(Reg(2, "turns"), turns="turns"), asm.scheduled(_POOL):
        for _ in range(0, unroll, 2):  # two at a time, so that neither waits for its entries
            codes = [asm.value("code, weights") for _ in range(min(unroll, 2))]
            pairs = [asm.value("two entries") for _ in codes]
            for code in codes:
                asm.ldrsh(code, source.post(2))
            for code, knots in zip(codes, pairs, strict=True):
                asm.asrs(knots, code, TABLE_FRACTION_BITS)
            for code in codes:
                asm.and_(code, code, unit - 1)
            for knots in pairs:
                asm.ldr(knots, entries[knots.lsl(1)])
            for code, knots in zip(codes, pairs, strict=True):
                asm.mla(code, code, spread, whole)  # the fraction above, the rest of 128 below
                asm.smlad(code, code, knots, half)
                asm.asrs(code, code, TABLE_FRACTION_BITS)
                asm.strh(code, target.post(2))
    return asm.finish()
