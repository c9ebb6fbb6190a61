"""Softmax over rows of int8 codes, in the steps that `smidgen.ir.ops.softmax` defines.

The table of powers is shifted by the row's largest code, so that a code is its own index.

    r0   input        r1   output       r2 r3   codes; with Thumb-2 also r11, r12 and lr
    r4   the row's largest code, then its powers          r5   a product's shift
    r6   sum, then its reciprocal       r7   multiplier   r8   the loop's end     r9   rounding
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import torch

from smidgen.cortex_m.assembler import LR, R2, R3, R4, Reg, Routine, Thumb2Assembler
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.armv6m.access import assembler_for, keep, load_code
from smidgen.cortex_m.kernels.armv6m.rescaling import TOO_FINE, Requantizer
from smidgen.cortex_m.kernels.armv6m.rows import interpolate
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
from smidgen.cortex_m.kernels.strides import elementwise_leads
from smidgen.cortex_m.kernels.tables import drop_powers
from smidgen.ir import ops
from smidgen.ir.ops.softmax import PROBABILITY_BITS, PRODUCT_SHIFT, RECIPROCAL

INPUT, OUTPUT, LARGEST, POWERS = Reg(0, "input"), Reg(1, "output"), R4, Reg(4, "powers")
SHIFT, TOTAL, MULTIPLIER = Reg(5, "shift"), Reg(6, "sum"), Reg(7, "multiplier")
LOOP_END, HALF = Reg(8, "loop's end"), Reg(9, "rounding")

_LARGEST_POWER, _LARGEST_DROP = 32767, 255

_Pass = Callable[[Sequence[Reg], int], None]
"""Works on some neighbouring codes, of which the first lies so far from the pointers."""


def softmax(layer: Layer, op: ops.Softmax) -> Iterator[Offer]:
    if len(layer.inputs) > 1 or layer.inputs[0].dtype != torch.int8:
        yield Declined("it has a mask, or its input is not int8")
        return
    (x,) = layer.inputs
    # The rounding of a reciprocal can lift a probability slightly above 1.
    requantizer = Requantizer((0, 2 << PROBABILITY_BITS), op.rescale(), op.q.zero_point, op.limits)
    if not requantizer.possible:
        yield TOO_FINE
        return
    tables = Data.of(drop_powers(op, x).flip(0), "powers"), Data.of(RECIPROCAL, "reciprocals")
    for unroll in 8 if layer.target.thumb2 else 4, 1:
        routine = _Generator(layer, requantizer, unroll).finish(x.numel // x.shape[-1])
        call = Call(routine, (Input(), Output(), *tables))
        yield Kernel("armv6m softmax", (call,), leads=elementwise_leads(layer))


class _Generator:
    def __init__(self, layer: Layer, requantizer: Requantizer, unroll: int) -> None:
        self.length, self.output_width = layer.output.shape[-1], layer.output.dtype.itemsize
        summary = f"Softmax over rows of {self.length}. Arguments: input, output, and two tables."
        self.asm = asm = assembler_for(layer.target, "softmax", summary)
        self.requantizer, self.unroll = requantizer, unroll
        self.spare = R3
        self.codes = [R2, LR, *requantizer.unused_registers(asm)] if asm.wide else [R2]

    def finish(self, rows: int) -> Routine:
        asm = self.asm
        asm.add_constant(R2, R2, 2 * _LARGEST_DROP)
        table_end, reciprocals = keep(asm, R2, R3)
        self.requantizer.prepare(asm, MULTIPLIER, R3)
        with asm.loop(asm.local(), rows, spare=R3):
            asm.comment("Find the largest code.")
            asm.constant(LARGEST, -128)
            self._over_row(self._keep_largest)
            asm.ldr(R2, table_end)
            asm.lsls(LARGEST, LARGEST, 1)
            asm.subs(POWERS, R2, LARGEST)
            asm.comment("Sum the powers, and invert the sum.")
            asm.movs(TOTAL, 0)
            self._over_row(self._add_powers)
            self._normalize_sum()
            asm.ldr(R2, reciprocals)
            asm.mov(LOOP_END, R2)
            interpolate(asm, TOTAL, LOOP_END)
            asm.comment("Store the probabilities.")
            asm.movs(R2, 1)
            asm.lsls(R2, R2, SHIFT)
            asm.lsrs(R2, R2, 1)
            asm.mov(HALF, R2)
            self._over_row(self._store_probabilities, last=True)
        return asm.finish()

    def _over_row(self, work: _Pass, *, last: bool = False) -> None:
        """The last pass leaves both pointers at the next row, and any other where they were."""
        asm, turns = self.asm, self.length // self.unroll
        looped = turns * self.unroll if turns > 1 else 0

        def straight(count: int) -> None:
            with asm.scheduled(constants=[POWERS]) if asm.wide else nullcontext():
                for first in range(0, count, len(self.codes)):
                    codes = self.codes[: count - first]
                    for index, code in enumerate(codes, first):
                        load_code(asm, code, INPUT[index], 1)
                    work(codes, first)

        def advance(count: int) -> None:
            asm.add_constant(INPUT, INPUT, count, self.spare)
            if last:
                asm.add_constant(OUTPUT, OUTPUT, count * self.output_width)

        if looped:
            asm.add_constant(R2, INPUT, looped)
            asm.mov(LOOP_END, R2)
            top = asm.place("codes")
            straight(self.unroll)
            advance(self.unroll)
            asm.cmp(INPUT, LOOP_END)
            asm.branch(top, "ne", turns=turns)
        straight(self.length - looped)
        advance(self.length - looped if last else -looped)

    def _keep_largest(self, codes: Sequence[Reg], _: int) -> None:
        asm, records = self.asm, math.log(self.length + 1) / (self.length + 1)
        for code in codes:
            asm.cmp(LARGEST, code)
            if isinstance(asm, Thumb2Assembler):
                asm.when("lt", "mov", LARGEST, code)
            else:
                with asm.skip_if("ge", typically=1 - records):
                    asm.movs(LARGEST, code)

    def _look_up_powers(self, codes: Sequence[Reg]) -> None:
        for code in codes:
            if not self.asm.wide:
                self.asm.lsls(code, code, 1)
            self.asm.ldrh(code, POWERS[code.lsl(1) if self.asm.wide else code])

    def _add_powers(self, codes: Sequence[Reg], _: int) -> None:
        self._look_up_powers(codes)
        for power in codes:
            self.asm.add(TOTAL, TOTAL, power)

    def _normalize_sum(self) -> None:
        """Shift the sum until its leading one falls out, and work out `SHIFT`."""
        asm = self.asm
        if isinstance(asm, Thumb2Assembler):
            asm.clz(SHIFT, TOTAL)
            asm.lsls(TOTAL, TOTAL, SHIFT)
            asm.lsls(TOTAL, TOTAL, 1)
            asm.rsbs(SHIFT, SHIFT, PRODUCT_SHIFT)
            return
        sure_zeros = 32 - (self.length * _LARGEST_POWER).bit_length()
        most_zeros = 32 - _LARGEST_POWER.bit_length()
        asm.lsls(TOTAL, TOTAL, sure_zeros)
        asm.movs(SHIFT, PRODUCT_SHIFT + 1 - sure_zeros)
        top = asm.place("normalize")
        asm.subs(SHIFT, SHIFT, 1)
        asm.lsls(TOTAL, TOTAL, 1)
        asm.branch(top, "lo", turns=most_zeros - sure_zeros + 1)

    def _store_probabilities(self, codes: Sequence[Reg], first: int) -> None:
        asm, width = self.asm, self.output_width
        self._look_up_powers(codes)
        for index, value in enumerate(codes, first):
            if isinstance(asm, Thumb2Assembler):
                asm.mla(value, value, TOTAL, HALF)
                asm.lsr(value, value, SHIFT)
            else:
                asm.muls(value, value, TOTAL)
                asm.add(value, value, HALF)
                asm.lsrs(value, value, SHIFT)
            self.requantizer.finish(asm, value, MULTIPLIER, self.spare)
            store_code(asm, value, OUTPUT[index * width], width)
