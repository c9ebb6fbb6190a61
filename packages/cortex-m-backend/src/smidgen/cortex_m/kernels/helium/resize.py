"""Bilinear resizing, four channels at a time, from a table of taps for each axis.

r2-r5    the four input pixels      r1    the output         r7     the next column's taps
r8-r11   their weights              r6    the zero point     r12    what the input's takes away
"""

from __future__ import annotations

from collections.abc import Iterator

from smidgen.cortex_m.assembler import LR, Q1, Q2, R0, R2, R3, Mem, QReg, Reg, registers
from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.helium.isa import Access, HeliumAssembler, vectors_for
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, Narrowing, TensorRescaler
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Layer, Loop, Offer, Output
from smidgen.cortex_m.kernels.tables import resize_taps
from smidgen.ir import ops

_PIXELS = registers("input pixel", 2, 3, 4, 5)
_WEIGHTS = registers("weight", 8, 9, 10, 11)
_OUTPUT, _ZERO_POINT, _TAPS = Reg(1, "output"), Reg(6, "zero point"), Reg(7, "taps")
_OFFSET, _SPARE = Reg(12, "offset"), R0
_SUM, _LOADED, _FIRST_WEIGHT, _MULTIPLIER = QReg(0, "sum"), Q1, Q2, QReg(3, "multiplier")


def resize(layer: Layer, op: ops.ResizeBilinear) -> Iterator[Offer]:
    (x,) = layer.inputs
    batch, height, width, channels = x.shape
    reading, unit = Access(x.dtype.itemsize, 4), op.rows.unit * op.columns.unit
    rescaler = TensorRescaler(op.rescale(x), op.q.zero_point, _MULTIPLIER, _ZERO_POINT)
    narrowing = Narrowing(op.q.dtype.itemsize, op.limits, rescaler.is_short(unit * x.q.span))

    asm = HeliumAssembler("resize", "(image, output, row taps, column taps)")
    image, row_taps, column_taps, row = asm.local(), asm.local(), asm.local(), asm.local(16)
    asm.str_(R0, image)
    asm.strd(R2, R3, row_taps)
    rescaler.prepare(asm)
    asm.constant(_OFFSET, -x.q.zero_point * unit)
    with asm.loop(asm.local(), op.rows.size, spare=_SPARE):
        _start_row(asm, image, row_taps, row, op.rows.unit)
        asm.ldr(_TAPS, column_taps)
        with asm.loop(asm.local(), op.columns.size, spare=_SPARE):
            _start_pixel(asm, row, op.columns.unit)
            asm.constant(LR, channels)
            with asm.element_loop(4, LR, vectors_for(channels, 4)):
                asm.load_next(reading, _SUM, _PIXELS[0], QUAD * reading.size)
                asm.vmlas_s32(_SUM, _FIRST_WEIGHT, _OFFSET)
                for pixel, weight in zip(_PIXELS[1:], _WEIGHTS[1:], strict=True):
                    asm.load_next(reading, _LOADED, pixel, QUAD * reading.size)
                    asm.vmla_s32(_SUM, _LOADED, weight)
                rescaler.apply(asm, _SUM)
                narrowing.saturate(asm, _SUM)
                narrowing.clamp(asm, [_SUM], _LOADED, _SPARE)
                asm.store_next(narrowing.access, _SUM, _OUTPUT, QUAD * narrowing.width)
            overshoot = round_up(channels, QUAD) - channels
            asm.add_constant(_OUTPUT, _OUTPUT, -overshoot * narrowing.width)

    arguments = (
        Input(stride=x.nbytes // batch),
        Output(stride=layer.output.nbytes // batch),
        resize_taps(op.rows, height, width * channels * reading.size),
        resize_taps(op.columns, width, channels * reading.size),
    )
    yield Kernel("helium resize", (Loop(batch, (Call(asm.finish(), arguments),)),))


def _start_row(asm: HeliumAssembler, image: Mem, taps: Mem, row: Mem, unit: int) -> None:
    """Put the two input rows and their weights in `row`."""
    above, below, weight, other = _PIXELS
    asm.ldr(_TAPS, taps)
    asm.ldm(_TAPS.updated, [above, below, weight])
    asm.str_(_TAPS, taps)
    asm.ldr(_SPARE, image)
    asm.adds(above, above, _SPARE)
    asm.adds(below, below, _SPARE)
    asm.constant(other, unit)
    asm.subs(other, other, weight)
    asm.strd(above, below, row)
    asm.strd(other, weight, row + 8)


def _start_pixel(asm: HeliumAssembler, row: Mem, unit: int) -> None:
    left, right, right_weight, left_weight = *_WEIGHTS[:2], LR, _SPARE
    asm.ldm(_TAPS.updated, [left, right, right_weight])
    asm.ldrd(_PIXELS[1], _PIXELS[3], row)
    for first, second in _PIXELS[:2], _PIXELS[2:]:
        asm.add(first, second, left)
        asm.add(second, second, right)
    asm.constant(left_weight, unit)
    asm.sub(left_weight, left_weight, right_weight)
    asm.ldrd(_WEIGHTS[1], _WEIGHTS[3], row + 8)
    for first, second in _WEIGHTS[:2], _WEIGHTS[2:]:
        asm.mul(first, second, left_weight)
        asm.mul(second, second, right_weight)
    asm.lanewise("vdup.", 4, _FIRST_WEIGHT, _WEIGHTS[0])
