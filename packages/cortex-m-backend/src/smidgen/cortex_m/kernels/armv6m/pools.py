"""Max and average pools, pixel by pixel and channel by channel.

A small window that never meets the padding is unrolled. Any other is clipped to the input for each
output pixel, and looped over.

    r0   the channel's first tap     r1   output      r2   result      r3   code     r4   index
    r5   a row of taps               r6   the step between columns     r7   multiplier
    r8   the pixel's end in r0's terms                r9   the offset of a row's last tap
    r10-r12   the requantizer's constants
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from smidgen.cortex_m.assembler import R0, Mem, Reg
from smidgen.cortex_m.kernels.access import add_to, set_constant, store_code
from smidgen.cortex_m.kernels.armv6m.access import add_word, assembler_for, keep, load_code
from smidgen.cortex_m.kernels.armv6m.rescaling import TOO_FINE, Requantizer, centered_limits
from smidgen.cortex_m.kernels.armv6m.word_pools import word_pools
from smidgen.cortex_m.kernels.geometry import Axis, Geometry
from smidgen.cortex_m.kernels.kernel import Call, Declined, Kernel, Layer, Loop, Offer
from smidgen.ir import ops

FIRST, OUTPUT, RESULT = Reg(0, "first tap"), Reg(1, "output"), Reg(2, "result")
CODE, INDEX, ROW = Reg(3, "code"), Reg(4, "index"), Reg(5, "row of taps")
ACROSS, MULTIPLIER = Reg(6, "column step"), Reg(7, "multiplier")
PIXEL_END, LAST_TAP = Reg(8, "pixel's end"), Reg(9, "last tap of a row")

_UNROLLED_TAPS = 9


def pool(layer: Layer, op: ops.MaxPool2d | ops.AvgPool2d) -> Iterator[Offer]:
    (x,) = layer.inputs
    geometry = Geometry.of_layer(layer)
    for axis in (geometry.rows, geometry.columns):
        if (axis.padded and axis.dilation > 1) or not (axis.taps(0) and axis.taps(axis.size - 1)):
            yield Declined("its padding meets a dilation, or holds whole windows")
            return
    requantizer = None
    if isinstance(op, ops.AvgPool2d):
        sums = centered_limits(x, geometry.taps)
        requantizer = Requantizer(sums, op.rescale(x), op.q.zero_point, op.limits)
        if not requantizer.possible:
            yield TOO_FINE
            return
        yield from word_pools(layer, geometry, requantizer)
    can_unroll = geometry.taps <= _UNROLLED_TAPS and not geometry.padded
    for unrolled in (True, False) if can_unroll else (False,):
        asm = _Generator(layer, geometry, requantizer, unrolled=unrolled).asm
        yield Kernel(
            f"armv6m {asm.name.replace('_', ' ')}",
            (Loop(geometry.batch, (Call(asm.finish(), geometry.images),)),),
            leads=(geometry.channelwise_lead(),),
        )


class _Generator:
    def __init__(
        self, layer: Layer, geometry: Geometry, requantizer: Requantizer | None, *, unrolled: bool
    ) -> None:
        self.asm = asm = assembler_for(
            layer.target,
            "average_pool" if requantizer else "max_pool",
            f"A pool of {geometry.window_text}. Arguments: input, output.",
        )
        self.geometry, self.requantizer = geometry, requantizer
        self.zero_point, self.lowest = layer.inputs[0].q.zero_point, layer.inputs[0].q.limits[0]
        self.across = geometry.columns.dilation * geometry.input_pixel_bytes
        self.down = geometry.rows.dilation * geometry.input_row_bytes

        (image,) = keep(asm, R0)
        if requantizer:
            requantizer.prepare(asm, MULTIPLIER, CODE)
        asm.constant(ACROSS, self.across)
        with (
            self._positions(geometry.rows, geometry.input_row_bytes) as (top, last_row),
            self._positions(geometry.columns, geometry.input_pixel_bytes) as (left, last_tap),
        ):
            asm.ldr(FIRST, image)
            for offset in (top, left):
                add_word(asm, FIRST, offset, CODE)
            asm.add_constant(CODE, FIRST, geometry.input_pixel_bytes)
            asm.mov(PIXEL_END, CODE)
            if unrolled:
                asm.constant(ROW, self.down - (geometry.columns.kernel - 1) * self.across)
            else:
                asm.ldr(CODE, last_tap)
                asm.mov(LAST_TAP, CODE)
            channel = asm.place("channel")
            if unrolled:
                self._unrolled_window()
            else:
                self._looped_window(last_row)
            if requantizer:
                requantizer.finish(asm, RESULT, MULTIPLIER, CODE)
            store_code(asm, RESULT, OUTPUT[0], geometry.output_width)
            asm.adds(OUTPUT, OUTPUT, geometry.output_width)
            asm.adds(FIRST, FIRST, geometry.input_width)
            asm.cmp(FIRST, PIXEL_END)
            asm.branch(channel, "ne", turns=geometry.depth)

    @contextmanager
    def _positions(self, axis: Axis, unit: int) -> Iterator[tuple[Mem, Mem]]:
        """Loop along an axis. Gives the first tap's offset, and the distance to the last tap."""
        asm, start, span = self.asm, self.asm.local(), self.asm.local()
        position = asm.local() if axis.padded else start
        set_constant(asm, position, axis.position(0) * unit, CODE)
        if not axis.padded:
            set_constant(asm, span, (axis.reach - 1) * unit, CODE)
        with asm.loop(asm.local(), axis.size, spare=CODE):
            if axis.padded:
                asm.ldr(CODE, position)
                asm.add_constant(RESULT, CODE, (axis.reach - 1) * unit)
                asm.constant(INDEX, (axis.extent - 1) * unit)
                asm.cmp(RESULT, INDEX)
                with asm.skip_if("le"):
                    asm.movs(RESULT, INDEX)
                asm.asrs(INDEX, CODE, 31)
                asm.bics(CODE, CODE, INDEX)
                asm.str_(CODE, start)
                asm.subs(RESULT, RESULT, CODE)
                asm.str_(RESULT, span)
            yield start, span
            if axis.size > 1:
                add_to(asm, position, axis.stride * unit, CODE, INDEX)

    def _combine(self) -> None:
        asm = self.asm
        if not self.requantizer:
            asm.cmp(RESULT, CODE)
            taps = self.geometry.taps  # about log(taps) of them beat all before
            with asm.skip_if("ge", typically=1 - math.log(taps) / taps):
                asm.movs(RESULT, CODE)
            return
        if self.geometry.padded:  # the number of taps varies, so each is centered
            asm.add_constant(CODE, CODE, -self.zero_point)
        asm.adds(RESULT, RESULT, CODE)

    def _unrolled_window(self) -> None:
        """`ROW` holds the step from a row's last tap to the next row's first."""
        asm, geometry = self.asm, self.geometry
        asm.movs(INDEX, 0)
        load_code(asm, RESULT, FIRST[INDEX], geometry.input_width)
        for tap in range(1, geometry.taps):
            asm.adds(INDEX, INDEX, ACROSS if tap % geometry.columns.kernel else ROW)
            load_code(asm, CODE, FIRST[INDEX], geometry.input_width)
            self._combine()
        if self.requantizer:
            asm.add_constant(RESULT, RESULT, -self.zero_point * geometry.taps, CODE)

    def _looped_window(self, last_row: Mem) -> None:
        """From the last tap back to the first."""
        asm, geometry = self.asm, self.geometry
        offset = 0 if geometry.padded else -self.zero_point * geometry.taps
        asm.constant(RESULT, offset if self.requantizer else self.lowest)
        asm.ldr(ROW, last_row)
        asm.adds(ROW, ROW, FIRST)
        row = asm.place("row")
        asm.mov(INDEX, LAST_TAP)
        tap = asm.place("tap")
        load_code(asm, CODE, ROW[INDEX], geometry.input_width)
        self._combine()
        asm.subs(INDEX, INDEX, ACROSS)
        asm.branch(tap, "pl", turns=geometry.columns.mean_taps)
        if geometry.rows.kernel > 1:
            asm.subs(INDEX, ROW, FIRST)
            asm.add_constant(ROW, ROW, -self.down, CODE)
            asm.cmp(INDEX, 0)
            asm.branch(row, "ne", turns=geometry.rows.mean_taps)
