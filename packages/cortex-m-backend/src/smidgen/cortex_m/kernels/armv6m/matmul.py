"""Products of two int8 matrices, for one row and up to six columns at a time.

Only the left matrix is centered. The right one's zero point times the row's sum starts each total.

    r0   the end of the left row     r1   index, up to 0     r2   the right matrix's columns
    r3   left code                   r4   product            r5-r9, lr   totals
    r10-r12   the requantizer's constants
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from smidgen.cortex_m.assembler import R1, R2, Reg, Routine, registers
from smidgen.cortex_m.kernels.access import add_to, store_code
from smidgen.cortex_m.kernels.armv6m.access import assembler_for, copy_word, keep, load_code
from smidgen.cortex_m.kernels.armv6m.rescaling import TOO_FINE, Requantizer
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Declined,
    Input,
    Kernel,
    Layer,
    Loop,
    Offer,
    Output,
)
from smidgen.ir import ops

ROW_END, INDEX, COLUMNS = Reg(0, "row's end"), Reg(1, "index"), Reg(2, "columns")
CODE, PRODUCT = Reg(3, "left code"), Reg(4, "product")
_TOTALS = registers("totals", 5, 6, 7, 8, 9, 14)


def matmul(layer: Layer, op: ops.MatMul) -> Iterator[Offer]:
    a, b = layer.inputs
    bound = op.accumulator_bound(a, b)
    requantizer = Requantizer((-bound, bound), op.rescale(a, b), op.q.zero_point, op.limits)
    if a.dtype != torch.int8 or not requantizer.possible:
        yield TOO_FINE if a.dtype == torch.int8 else Declined("its inputs are not int8")
        return
    batch = a.shape[0]
    arguments = (
        Input(0, stride=a.nbytes // batch),
        Input(1, stride=b.nbytes // batch),
        Output(stride=layer.output.nbytes // batch),
    )
    for most_columns in len(_TOTALS), 2:
        routine = _Generator(layer, requantizer, most_columns).finish()
        yield Kernel(
            "armv6m matmul",
            (Loop(batch, (Call(routine, arguments),)),),
            leads=(Geometry.of_layer(layer).lead(), None),
        )


class _Generator:
    def __init__(self, layer: Layer, requantizer: Requantizer, most_columns: int) -> None:
        self.a, self.b = layer.inputs
        _, self.rows, self.depth = self.a.shape
        self.columns, self.width = self.b.shape[2], layer.output.dtype.itemsize
        self.asm = asm = assembler_for(
            layer.target,
            "matmul",
            f"{self.rows}x{self.depth} times {self.depth}x{self.columns}. "
            "Arguments: the matrices, and the output.",
        )

        def instructions_per_code(block: int) -> int:
            """A column takes a load, its sign, a multiply and an add; the loop takes five."""
            return ceil_div(self.columns, block) * (4 * block + 5)

        block = min(range(1, min(self.columns, most_columns) + 1), key=instructions_per_code)
        self.totals, self.requantizer = _TOTALS[:block], requantizer
        self.right, self.output = keep(asm, R1, R2)
        self.column, self.start, self.multiplier = asm.local(), asm.local(), asm.local()

    def finish(self) -> Routine:
        asm, block = self.asm, len(self.totals)
        blocks, again = ceil_div(self.columns, block), -self.columns % block
        self.requantizer.prepare(asm, CODE, PRODUCT)
        asm.str_(CODE, self.multiplier)
        with asm.loop(asm.local(), self.rows, spare=CODE):
            asm.add_constant(ROW_END, ROW_END, self.depth, CODE)
            self._sum_row()
            copy_word(asm, self.column, self.right, CODE)
            blocks_left = asm.local()
            with asm.loop(blocks_left, blocks, spare=CODE):
                if again:
                    asm.comment("A last block that would be short steps back.")
                    asm.ldr(CODE, blocks_left)
                    asm.cmp(CODE, 1)
                    with asm.skip_if("ne", taken=1 - 1 / blocks):
                        add_to(asm, self.column, -again, CODE, PRODUCT)
                        add_to(asm, self.output, -again * self.width, CODE, PRODUCT)
                self._accumulate()
                self._store()
                add_to(asm, self.column, block, CODE, PRODUCT)
        return asm.finish()

    @contextmanager
    def _left_codes(self) -> Iterator[None]:
        asm = self.asm
        asm.constant(INDEX, -self.depth)
        top = asm.place("code")
        asm.ldrsb(CODE, ROW_END[INDEX])
        asm.add_constant(CODE, CODE, -self.a.q.zero_point)
        yield
        asm.adds(INDEX, INDEX, 1)
        asm.branch(top, "ne", turns=self.depth)

    def _sum_row(self) -> None:
        asm = self.asm
        asm.movs(PRODUCT, 0)
        with self._left_codes():
            asm.adds(PRODUCT, PRODUCT, CODE)
        asm.constant(CODE, -self.b.q.zero_point)
        asm.muls(PRODUCT, PRODUCT, CODE)
        asm.str_(PRODUCT, self.start)

    def _accumulate(self) -> None:
        asm = self.asm
        asm.ldr(self.totals[0], self.start)
        for total in self.totals[1:]:
            asm.mov(total, self.totals[0])
        asm.ldr(COLUMNS, self.column)
        with self._left_codes():
            for column, total in enumerate(self.totals):
                load_code(asm, PRODUCT, COLUMNS[column], 1)
                asm.muls(PRODUCT, PRODUCT, CODE)
                asm.add(total, total, PRODUCT)
            asm.add_constant(COLUMNS, COLUMNS, self.columns, PRODUCT)

    def _store(self) -> None:
        asm, multiplier, output = self.asm, R1, R2
        asm.ldr(multiplier, self.multiplier)
        asm.ldr(output, self.output)
        for column, total in enumerate(self.totals):
            work = total if total.low else CODE
            asm.move(work, total)
            self.requantizer.finish(asm, work, multiplier, PRODUCT)
            store_code(asm, work, output[column * self.width], self.width)
        asm.adds(output, output, len(self.totals) * self.width)
        asm.str_(output, self.output)
