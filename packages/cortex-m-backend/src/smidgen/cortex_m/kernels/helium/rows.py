"""What softmax and normalization share: three passes over a row, and a scalar step between.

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

from smidgen.cortex_m.assembler import LR, Q0, Q1, Q3, R9, R10, R11, Mem, QReg, Reg
from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.helium.isa import VECTOR_BYTES, Access, HeliumAssembler, vectors_for
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, Narrowing, TensorRescaler
from smidgen.cortex_m.kernels.kernel import Layer
from smidgen.ir import Rescale
from smidgen.ir.fixed_point import TABLE_FRACTION_BITS
from smidgen.ir.op import Rescaling

ROW, OUTPUT, TABLE = Reg(0, "row"), Reg(1, "output"), Reg(2, "table")
PLACE, TOTAL = Reg(3, "place"), Reg(4, "total, factor")
MASK_ROW, _MASK_PLACE = Reg(5, "mask"), Reg(6, "place in the mask")
_ZERO_POINT, _LENGTH, SHIFT = Reg(7, "zero point"), Reg(8, "length"), Reg(12, "shift")
COUNTERS = R9, R10, R11
CODES, VALUES, CENTER, CONSTANT = Q0, Q1, QReg(2, "maximum, mean"), Q3
_MULTIPLIER, MEAN_MULTIPLIER = QReg(4, "multiplier"), QReg(5, "multiplier")


@dataclass(frozen=True)
class Passes:
    """The loops over one row."""

    asm: HeliumAssembler
    layer: Layer
    rescaler: TensorRescaler
    narrowing: Narrowing

    @classmethod
    def start(
        cls, asm: HeliumAssembler, layer: Layer, op: Rescaling, rescale: Rescale, peak: int
    ) -> Passes:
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
        """Run the block on each vector of `CODES`, with a mask's elements as the predicate."""
        asm, width, lanes = self.asm, self.layer.inputs[0].dtype.itemsize, VECTOR_BYTES // lane
        asm.mov(PLACE, ROW)
        if self.masked:
            asm.mov(_MASK_PLACE, MASK_ROW)
        with asm.element_loop(lane, _LENGTH, vectors_for(self.layer.output.shape[-1], lane)):
            if self.masked:
                asm.load_next(Access(1, lane), VALUES, _MASK_PLACE, lanes)
                asm.lanewise("vcmp.i", lane, "ne", VALUES, "zr")
            asm.load_next(Access(width, lane), CODES, PLACE, lanes * width)
            yield

    def scale_and_store(self) -> None:
        """Multiply `VALUES` by the row's factor, shift, rescale, and write them."""
        asm, width = self.asm, self.narrowing.width
        asm.vmul_i32(VALUES, VALUES, TOTAL)
        asm.emit("vrshl.s32", VALUES, SHIFT)
        self.rescaler.apply(asm, VALUES)
        self.narrowing.saturate(asm, VALUES)
        self.narrowing.clamp(asm, [VALUES], CODES, _LENGTH)
        asm.store_next(self.narrowing.access, VALUES, OUTPUT, QUAD * width)

    def end_row(self) -> None:
        length = self.layer.output.shape[-1]
        overshoot = round_up(length, QUAD) - length
        self.asm.add_constant(OUTPUT, OUTPUT, -overshoot * self.narrowing.width)
        if self.narrowing.clamps:
            self.asm.constant(_LENGTH, length)


def interpolate(asm: HeliumAssembler, table: Mem, code: Reg) -> None:
    """Look up an unsigned 16-bit `code` in an int16 table, in place."""
    base, rise = PLACE, LR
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
