"""Normalization of rows, in the steps that `smidgen.ir.ops.normalize` defines.

r0   the end of the input's row     r1   output     r2   index, up to 0     r3   code
r4   a sum, then the row's factor   r5   the center, then the factor's shift
r6   a multiplier                   r8   what the center and the rounding add to a product
r9, lr   the least and the greatest value that is worth rescaling
"""

from __future__ import annotations

from dataclasses import replace

from smidgen.cortex_m.assembler import LR, R7, Reg, Routine
from smidgen.cortex_m.kernels.access import set_constant, store_code
from smidgen.cortex_m.kernels.armv6m.access import assembler_for, keep
from smidgen.cortex_m.kernels.armv6m.rescaling import TOO_FINE, Requantizer, centered_limits, clamp
from smidgen.cortex_m.kernels.armv6m.rows import CODE, INDEX, ROW_END, interpolate, over_row
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Offer, Output
from smidgen.cortex_m.kernels.strides import elementwise_leads
from smidgen.ir import ops
from smidgen.ir.ops.normalize import RSQRT, SPREAD_BITS

OUTPUT, TOTAL, CENTER = Reg(1, "output"), Reg(4, "sum"), Reg(5, "center")
FACTOR, SHIFT, MULTIPLIER = Reg(4, "factor"), Reg(5, "shift"), Reg(6, "multiplier")
SPARE, ADDEND = R7, Reg(8, "addend")
LEAST, GREATEST = Reg(9, "least value"), LR.named("greatest value")

_USUAL_RAISES = 3
"""For pricing: how often a sum of squares is tested before it fills its word."""

_ANY = -(2**31) + 1, 2**31 - 1


def normalize(layer: Layer, op: ops.Normalize) -> Offer:
    (x,) = layer.inputs
    plan = op.plan(x)
    mean = Requantizer(centered_limits(x, x.shape[-1]), plan.mean, 0, _ANY)
    result = Requantizer(_ANY, plan.output, op.q.zero_point, op.limits)
    if not result.possible:
        result = _without_saturating_values(result)
    if not (mean.possible and result.possible):
        return TOO_FINE
    routine = _Generator(layer, op, mean, result).finish()
    call = Call(routine, (Input(), Output(), Data.of(RSQRT, "inverse_roots")))
    return Kernel("armv6m normalize", (call,), leads=elementwise_leads(layer))


def _without_saturating_values(requantizer: Requantizer) -> Requantizer:
    """For values that were clamped to where the codes reach their limits."""
    multiplier, shift = requantizer.rescale
    low, high = (limit - requantizer.zero_point for limit in requantizer.limits)
    half = 1 << (shift - 1)
    least = ((low << shift) + half - 1) // multiplier
    greatest = ceil_div((high << shift) - half, multiplier)
    return replace(requantizer, values=(min(least, greatest), max(least, greatest)))


class _Generator:
    def __init__(
        self, layer: Layer, op: ops.Normalize, mean: Requantizer, result: Requantizer
    ) -> None:
        (self.x,) = layer.inputs
        self.length, self.width = self.x.shape[-1], self.x.dtype.itemsize
        self.output_width = layer.output.dtype.itemsize
        self.plan, self.mean, self.result = op.plan(self.x), mean if op.center else None, result
        self.asm = assembler_for(
            layer.target,
            "normalize",
            f"Normalizes rows of {self.length}. Arguments: input, output, a table.",
        )
        (self.roots,) = keep(self.asm, INDEX)

    def finish(self) -> Routine:
        asm = self.asm
        with asm.loop(asm.local(), self.x.numel // self.length, spare=CODE):
            asm.add_constant(ROW_END, ROW_END, self.length * self.width, CODE)
            self._find_center()
            self._sum_squares()
            self._invert_root()
            self._store_results()
        return asm.finish()

    def _find_center(self) -> None:
        """What to subtract from a spread code to get its deviation."""
        asm, zero_point = self.asm, self.x.q.zero_point
        asm.constant(CENTER, zero_point << SPREAD_BITS)
        if self.mean:
            asm.constant(TOTAL, -zero_point * self.length)
            with over_row(asm, self.length, self.width):
                asm.adds(TOTAL, TOTAL, CODE)
            self.mean.prepare(asm, MULTIPLIER, SPARE)
            self.mean.finish(asm, TOTAL, MULTIPLIER, SPARE)
            asm.adds(CENTER, CENTER, TOTAL)

    def _halve(self) -> None:
        self.asm.adds(CODE, CODE, 1)
        self.asm.asrs(CODE, CODE, 1)

    def _sum_squares(self) -> None:
        asm = self.asm
        asm.constant(TOTAL, self.plan.epsilon)
        with over_row(asm, self.length, self.width):
            if self.width == 1:
                asm.lsls(CODE, CODE, SPREAD_BITS)
            else:
                self._halve()
            asm.subs(CODE, CODE, CENTER)
            asm.muls(CODE, CODE, CODE)
            if self.plan.square_shift:
                asm.lsrs(CODE, CODE, self.plan.square_shift)
                asm.adcs(TOTAL, TOTAL, CODE)  # the last bit shifted out rounds
            else:
                asm.adds(TOTAL, TOTAL, CODE)

    def _invert_root(self) -> None:
        """Then a result is `(code * FACTOR + ADDEND) >> SHIFT`, for an int16 code once halved."""
        asm, shift, test = self.asm, MULTIPLIER, self.asm.label("test")
        asm.movs(shift, 15)
        asm.lsls(TOTAL, TOTAL, 1)
        asm.branch(test)
        top = asm.place("raise")
        asm.lsls(TOTAL, TOTAL, 2)
        asm.subs(shift, shift, 1)
        asm.place(test)
        asm.lsrs(CODE, TOTAL, 30)
        asm.branch(top, "eq", turns=_USUAL_RAISES)
        asm.ldr(SPARE, self.roots)
        interpolate(asm, TOTAL, SPARE)

        asm.muls(CENTER, CENTER, FACTOR)
        asm.movs(CODE, 1)
        asm.lsls(CODE, CODE, shift)
        asm.lsrs(CODE, CODE, 1)
        asm.subs(CODE, CODE, CENTER)
        asm.mov(ADDEND, CODE)
        asm.movs(SHIFT, shift)
        if self.width == 1:
            asm.lsls(FACTOR, FACTOR, SPREAD_BITS)

    def _store_results(self) -> None:
        asm, clamps = self.asm, self.result.values != _ANY
        self.result.prepare(asm, MULTIPLIER, SPARE)
        for register, value in zip((LEAST, GREATEST), self.result.values, strict=True):
            if clamps:
                set_constant(asm, register, value, SPARE)
        with over_row(asm, self.length, self.width):
            if self.width == 2:
                self._halve()
            asm.muls(CODE, CODE, FACTOR)
            asm.add(CODE, CODE, ADDEND)
            asm.asrs(CODE, CODE, SHIFT)
            if clamps:
                clamp(asm, CODE, LEAST, GREATEST)
            self.result.finish(asm, CODE, MULTIPLIER, SPARE)
            store_code(asm, CODE, OUTPUT[0], self.output_width)
            asm.adds(OUTPUT, OUTPUT, self.output_width)
