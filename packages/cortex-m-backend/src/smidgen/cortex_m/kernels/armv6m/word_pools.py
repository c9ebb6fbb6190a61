"""Average pools that add the four channels of a word at once.

Codes are made unsigned. One total takes each word as it is, and another its second and fourth
bytes as two halves. The difference of the totals holds the other two channels' sums:

    even = whole - (odd << 8)

Halves hold the sums of 257 taps. A larger window is summed in runs, whose sums meet in the frame.
If there is padding, the cursor finds the windows, and stages those at the borders.

    r0   the window's first word     r1   output      r2   the next tap    r3   word, then a code
    r4   whole, then even            r5   odd         r6   sign bits       r7   even bytes
    r8   the pixel's end in r0's terms                r9   the step between taps
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R1,
    R2,
    R3,
    R4,
    R6,
    R7,
    Mem,
    Reg,
    Routine,
    Thumb2Assembler,
)
from smidgen.cortex_m.kernels.access import set_constant, store_code
from smidgen.cortex_m.kernels.armv6m.access import add_word, assembler_for, keep, read_parameters
from smidgen.cortex_m.kernels.armv6m.cursor import (
    RUN_STRIDE,
    CursorParameters,
    CursorWindows,
    WindowCursor,
)
from smidgen.cortex_m.kernels.armv6m.rescaling import Requantizer
from smidgen.cortex_m.kernels.counts import largest_divisor
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Argument, Call, Kernel, Layer, Loop, Scratch
from smidgen.cortex_m.kernels.packing import parameter_words

_FIRST, _OUTPUT, _TAP = Reg(0, "first word"), Reg(1, "output"), Reg(2, "next tap")
_WORD, _WHOLE, _ODD = Reg(3, "word"), Reg(4, "whole"), Reg(5, "odd")
_SIGNS, _EVEN_BYTES = Reg(6, "sign bits"), Reg(7, "even bytes")
_PIXEL_END = Reg(8, "pixel's end")
_TAP_STEP = Reg(9, "tap step")
_RUN_END = LR.named("run's end")

_LANES = 4
_MOST_TAPS = 257
_UNROLL = 9


def word_pools(layer: Layer, geometry: Geometry, requantizer: Requantizer) -> Iterator[Kernel]:
    """`requantizer` takes the sum of the centered codes."""
    if geometry.input_width > 1 or geometry.depth % _LANES:
        return
    image = replace(geometry, batch=1)
    windows = CursorWindows(image, geometry.depth, layer.inputs[0].q.zero_point, several_runs=True)
    run, run_bytes = windows.run_bytes // geometry.depth, geometry.input_row_bytes
    if run == geometry.taps and not geometry.padded:  # a single run can be cut anywhere
        run = largest_divisor(geometry.taps, _MOST_TAPS)
        run_bytes = run * geometry.depth
    if run > _MOST_TAPS:
        return
    arguments: tuple[Argument, ...] = geometry.images
    if image.padded:
        arguments += Scratch(), parameter_words(windows.parameters())
    routine = _Generator(layer, image, requantizer, run, run_bytes).finish()
    yield Kernel(
        "armv6m average pool, by words",
        (Loop(geometry.batch, (Call(routine, arguments, counts=windows.counts()),)),),
        windows.staged_bytes,
        (geometry.channelwise_lead(),),
    )


class _Generator:
    def __init__(
        self, layer: Layer, geometry: Geometry, requantizer: Requantizer, run: int, run_bytes: int
    ) -> None:
        summary = f"A pool of {geometry.window_text}. Arguments: input, output."
        self.asm = assembler_for(layer.target, "average_pool", summary)
        self.geometry, self.requantizer = geometry, requantizer
        self.run, self.run_bytes, self.runs = run, run_bytes, geometry.taps // run
        self.offset = -geometry.taps * (128 + layer.inputs[0].q.zero_point)
        self.totals = [self.asm.local() for _ in range(_LANES) if geometry.taps > _MOST_TAPS]

    def finish(self) -> Routine:
        asm, geometry = self.asm, self.geometry
        rows, columns, pixel_bytes = geometry.rows, geometry.columns, geometry.input_pixel_bytes
        self.requantizer.prepare(asm, None, R4)
        set_constant(asm, _TAP_STEP, pixel_bytes, R4)
        if geometry.padded:
            self._with_cursor()
            return asm.finish()
        with asm.loop(asm.local(), rows.size, spare=_WORD):
            with asm.loop(asm.local(), columns.size, spare=_WORD):
                self._pixel(self.run_bytes - self.run * pixel_bytes)
                asm.add_constant(_FIRST, _FIRST, (columns.stride - 1) * pixel_bytes, _WORD)
            passed = columns.size * columns.stride * pixel_bytes
            asm.add_constant(_FIRST, _FIRST, rows.stride * geometry.input_row_bytes - passed, _WORD)
        return asm.finish()

    def _with_cursor(self) -> None:
        asm, (image, output), gap = self.asm, keep(self.asm, R0, R1), self.asm.local()
        cursor = WindowCursor(asm, read_parameters(asm, CursorParameters, R3))
        cursor.start(image, R2)
        with asm.loop(asm.local(), self.geometry.pixels, spare=_WORD):
            cursor.advance()
            asm.add_constant(RUN_STRIDE, RUN_STRIDE, -self.run * self.geometry.depth, _WORD)
            asm.str_(RUN_STRIDE, gap)
            asm.ldr(_OUTPUT, output)
            self._pixel(gap)
            asm.str_(_OUTPUT, output)

    def _pixel(self, gap: int | Mem) -> None:
        """`gap` is from the end of a run to the next."""
        asm = self.asm
        asm.add_constant(_WORD, _FIRST, self.geometry.depth)
        asm.mov(_PIXEL_END, _WORD)
        word = asm.place("word")
        self._sum_window(gap)
        self._store()
        asm.adds(_FIRST, _FIRST, _LANES)
        asm.cmp(_FIRST, _PIXEL_END)
        asm.branch(word, "ne", turns=self.geometry.depth // _LANES)

    def _sum_window(self, gap: int | Mem) -> None:
        asm = self.asm
        asm.constant(_SIGNS, 0x80808080)
        asm.constant(_EVEN_BYTES, 0x00FF00FF)
        asm.movs(_TAP, _FIRST)
        asm.movs(_WHOLE, 0)
        asm.movs(_ODD, 0)
        for total in self.totals:
            asm.str_(_ODD, total)
        unrolled = self.runs if self.geometry.taps <= _UNROLL else 1
        with asm.loop(asm.local(), self.runs // unrolled, spare=_WORD):
            for _ in range(unrolled):
                self._sum_run()
                if isinstance(gap, Mem):
                    add_word(asm, _TAP, gap, _WORD)
                else:
                    asm.add_constant(_TAP, _TAP, gap, _WORD)
            if self.totals:
                self._separate()
                for lane in range(_LANES):
                    self._lane(lane)
                    add_word(asm, _WORD, self.totals[lane], _SIGNS)
                    asm.str_(_WORD, self.totals[lane])
                asm.constant(_SIGNS, 0x80808080)
                asm.movs(_WHOLE, 0)
                asm.movs(_ODD, 0)

    def _sum_run(self) -> None:
        asm, turns = self.asm, self.run // _UNROLL
        looped = turns * _UNROLL if turns > 1 else 0
        if looped:
            asm.add_constant(_WORD, _TAP, looped * self.geometry.input_pixel_bytes)
            asm.mov(_RUN_END, _WORD)
            top = asm.place("taps")
            self._add_taps(_UNROLL)
            asm.cmp(_TAP, _RUN_END)
            asm.branch(top, "ne", turns=turns)
        self._add_taps(self.run - looped)

    def _add_taps(self, count: int) -> None:
        asm = self.asm
        for _ in range(count):
            asm.ldr(_WORD, _TAP[0])
            asm.add(_TAP, _TAP, _TAP_STEP)
            asm.eors(_WORD, _WORD, _SIGNS)
            asm.adds(_WHOLE, _WHOLE, _WORD)
            if isinstance(asm, Thumb2Assembler):
                asm.and_(_WORD, _EVEN_BYTES, _WORD.lsr(8))
            else:
                asm.lsrs(_WORD, _WORD, 8)
                asm.emit("ands", _WORD, _WORD, _EVEN_BYTES)
            asm.adds(_ODD, _ODD, _WORD)

    def _separate(self) -> None:
        self.asm.lsls(_WORD, _ODD, 8)
        self.asm.subs(_WHOLE, _WHOLE, _WORD)

    def _lane(self, lane: int) -> None:
        """Put one channel's sum into `_WORD`."""
        halves = _ODD if lane % 2 else _WHOLE
        if lane < 2:
            self.asm.uxth(_WORD, halves)
        else:
            self.asm.lsrs(_WORD, halves, 16)

    def _store(self) -> None:
        asm, width, multiplier, offset = self.asm, self.geometry.output_width, R7, R6
        self.requantizer.load_multiplier(asm, multiplier)
        if self.offset:
            asm.constant(offset, self.offset)
        if not self.totals:
            self._separate()
        for lane in range(_LANES):
            if self.totals:
                asm.ldr(_WORD, self.totals[lane])
            else:
                self._lane(lane)
            if self.offset:
                asm.adds(_WORD, _WORD, offset)
            self.requantizer.finish(asm, _WORD, multiplier, R2)
            store_code(asm, _WORD, _OUTPUT[lane * width], width)
        asm.adds(_OUTPUT, _OUTPUT, _LANES * width)
