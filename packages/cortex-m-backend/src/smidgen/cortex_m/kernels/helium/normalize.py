"""The statistics of LayerNorm, GroupNorm and RMSNorm. `rows` has the registers."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from smidgen.cortex_m.assembler import R2, Mem
from smidgen.cortex_m.kernels.helium.isa import HeliumAssembler
from smidgen.cortex_m.kernels.helium.rescaling import TensorRescaler
from smidgen.cortex_m.kernels.helium.rows import (
    CENTER,
    CODES,
    COUNTERS,
    MEAN_MULTIPLIER,
    ROW,
    SHIFT,
    TOTAL,
    VALUES,
    Passes,
    interpolate,
)
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Offer, Output
from smidgen.cortex_m.kernels.strides import elementwise_leads
from smidgen.ir import ops
from smidgen.ir.ops.normalize import RSQRT, SPREAD_BITS, NormalizePlan


def normalize(layer: Layer, op: ops.Normalize) -> Iterator[Offer]:
    (x,) = layer.inputs
    plan, length = op.plan(x), x.shape[-1]
    asm = HeliumAssembler("normalize", f"(input, output, inverse roots): rows of {length}.")
    roots = asm.local()
    asm.str_(R2, roots)
    passes = Passes.start(asm, layer, op, plan.output, 2**31 - 1)
    with asm.loop(COUNTERS[0], x.numel // length):
        _find_center(passes, plan, op.center)
        _normalize_row(passes, plan, roots)
        asm.add_constant(ROW, ROW, length * x.dtype.itemsize)
    call = Call(asm.finish(), (Input(), Output(), Data.of(RSQRT, "inverse_roots")))
    yield Kernel("helium normalize", (call,), leads=elementwise_leads(layer))


def _find_center(passes: Passes, plan: NormalizePlan, center: bool) -> None:
    """What to subtract from a spread code to get its deviation."""
    asm, x = passes.asm, passes.layer.inputs[0]
    spread_zero = x.q.zero_point << SPREAD_BITS
    if not center:
        asm.broadcast(CENTER, 4, spread_zero, TOTAL)
        return
    asm.comment("the mean")
    asm.constant(TOTAL, -x.q.zero_point * x.shape[-1])
    with passes.over_row(x.dtype.itemsize):
        asm.lanewise("vaddva.s", x.dtype.itemsize, TOTAL, CODES)
    asm.lanewise("vdup.", 4, CENTER, TOTAL)
    mean = TensorRescaler(plan.mean, spread_zero, MEAN_MULTIPLIER, TOTAL)
    mean.prepare(asm)
    mean.apply(asm, CENTER)


def _normalize_row(passes: Passes, plan: NormalizePlan, roots: Mem) -> None:
    asm = passes.asm

    def deviate() -> None:
        if passes.layer.inputs[0].dtype == torch.int8:
            asm.lanewise("vshl.i", 4, VALUES, CODES, SPREAD_BITS)
        else:
            asm.vrshr_s32(VALUES, CODES, 1)
        asm.vsub_i32(VALUES, VALUES, CENTER)

    asm.comment("the sum of the squares")
    asm.constant(TOTAL, plan.epsilon)
    with passes.over_row(4):
        deviate()
        asm.vmul_i32(VALUES, VALUES, VALUES)
        if plan.square_shift:
            asm.vrshr_s32(VALUES, VALUES, plan.square_shift)
        asm.emit("vaddva.s32", TOTAL, VALUES)

    asm.comment("its inverse root, as a factor and a shift")
    asm.clz(SHIFT, TOTAL)
    asm.sub(SHIFT, SHIFT, 1)
    asm.bic(SHIFT, SHIFT, 1)
    asm.lsl(TOTAL, TOTAL, SHIFT)
    asm.lsrs(TOTAL, TOTAL, 15)
    interpolate(asm, roots, TOTAL)
    asm.lsr(SHIFT, SHIFT, 1)
    asm.sub(SHIFT, SHIFT, 15)

    asm.comment("the results")
    with passes.over_row(4):
        deviate()
        passes.scale_and_store()
    passes.end_row()
