"""A cursor over a convolution's windows, driven by parameters so that all layers share its code.

A window that lies inside the input is read where it is, as equal runs of bytes an equal distance
apart. One that meets the padding, or has no such form, is first staged in scratch,
with the zero point in place of padding. Positions count bytes, so the cursor never multiplies, and
one unsigned comparison finds a position before the start as well as one past the end.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    Assembler,
    Label,
    Mem,
    Reg,
)
from smidgen.cortex_m.kernels.armv6m.access import Word, add_word, compare_word, copy_word
from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.strides import Stride, merged
from smidgen.cortex_m.kernels.windows import Path, Windows

WINDOW, RUN_STRIDE = R0.named("window"), R1.named("run stride")
"""What `Cursor.advance` returns."""


class CursorBlock(NamedTuple, Generic[Word]):
    """The cursor's parameters. `x` and `y` are the offsets of a window's first tap."""

    x_first: Word
    x_step: Word
    x_end: Word
    x_inside: Word  # below this, a window's columns are all inside the input
    x_tap: Word
    x_taps: Word  # all of a window's steps of `x_tap`
    y_first: Word
    y_step: Word
    y_end: Word
    y_inside: Word
    y_tap: Word
    row_bytes: Word
    image_bytes: Word
    tap_bytes: Word
    window_bytes: Word
    run_bytes: Word
    run_stride: Word
    padding: Word


@dataclass(frozen=True)
class CursorWindows(Windows):
    """The windows of one group of a convolution.

    Attributes:
        several_runs: Whether the kernel can read a window that is more than one run.
    """

    zero_point: int
    several_runs: bool

    @cached_property
    def _runs(self) -> tuple[int, int] | None:
        """The length and the stride of the runs of a window that is read where it is."""
        geometry = self.geometry
        axes = merged(
            [
                Stride(geometry.rows.kernel, (self.rows.tap_step,)),
                Stride(geometry.columns.kernel, (self.columns.tap_step,)),
                Stride(self.tap_bytes, (1,)),
            ]
        )
        length = axes.pop().size if axes and axes[-1].steps == (1,) else 1
        if len(axes) > self.several_runs:
            return None
        return length, axes[0].steps[0] if axes else 0

    @property
    def run_bytes(self) -> int:
        return self._runs[0] if self._runs else self.nbytes

    @property
    def staged_bytes(self) -> int:
        """The scratch for one staged window, if any window needs one."""
        return 0 if self._runs and not self.geometry.padded else round_up(self.nbytes, 4)

    def counts(self, again: int = 0) -> dict[str, float]:
        """The counts that the cursor names, if it passes every window, and `again` many twice."""
        geometry, rows, columns = self.geometry, self.geometry.rows, self.geometry.columns
        in_place = geometry.batch * rows.whole_windows * columns.whole_windows
        staged: float = geometry.pixels - in_place if self._runs else geometry.pixels
        staged += again * staged / geometry.pixels
        padded_taps = geometry.pixels * (geometry.taps - rows.mean_taps * columns.mean_taps)
        new_rows = 1 if geometry.pointwise else geometry.batch * rows.size
        return {
            "windows not in place": staged + new_rows,
            "staged windows": staged,
            "rows of taps": rows.kernel,
            "columns of taps": columns.kernel,
            "padded taps per axis": padded_taps / 2,
            "aligned taps": float(self.aligned),
            "moves per tap": self.tap_bytes // 4 if self.aligned else self.tap_bytes,
        }

    def block(self) -> CursorBlock[int]:
        geometry = self.geometry
        if geometry.pointwise:  # one long row spares the turns
            geometry = geometry.flattened()
        flat = Windows(geometry, self.tap_bytes)

        def words(path: Path) -> tuple[int, ...]:
            inside = max(0, path.last_inside + 1) if self._runs else 0
            return path.first, path.step, path.end, inside, path.tap_step

        return CursorBlock._make(
            (
                *words(flat.columns),
                geometry.columns.kernel * flat.columns.tap_step,
                *words(flat.rows),
                geometry.input_row_bytes,
                geometry.input_image_bytes,
                self.tap_bytes,
                self.nbytes,
                self.run_bytes,
                self._runs[1] if self._runs else 0,
                (self.zero_point & 0xFF) * 0x01010101,
            )
        )


class Cursor:
    """Emits the cursor. Its code uses r0 to r7 and lr, and leaves the other registers alone."""

    def __init__(self, asm: Assembler, block: CursorBlock[Mem]) -> None:
        self._asm, self._block = asm, block
        self._x, self._y, self._image, self._row, self._inside = (asm.local() for _ in range(5))
        self._slot, self._slot_sum = asm.local(), asm.local()
        self._entry = asm.label("next_window")
        with asm.subroutine(self._entry):
            self._next_window()

    def stage_at(self, first: Reg, second: Reg) -> None:
        """Windows are staged at these two addresses by turns. Changes `second`."""
        self._asm.str_(first, self._slot)
        self._asm.adds(second, second, first)
        self._asm.str_(second, self._slot_sum)

    def rewind(self, source: Mem) -> None:
        """Stand at the end of the row before the first of the input at `source`."""
        asm, block = self._asm, self._block
        copy_word(asm, self._image, source, R0)
        copy_word(asm, self._x, block.x_end, R0)
        asm.ldr(R0, block.y_first)
        asm.ldr(R1, block.y_step)
        asm.subs(R0, R0, R1)
        asm.str_(R0, self._y)
        asm.movs(R0, 0)
        asm.str_(R0, self._inside)

    def advance(self) -> None:
        """Put the next output pixel's window into `WINDOW` and `RUN_STRIDE`."""
        self._asm.bl(self._entry)

    def _next_window(self) -> None:
        asm, block, x = self._asm, self._block, R0
        outside, stage = asm.label("outside"), asm.label("stage")
        asm.ldr(x, self._x)
        step = asm.place("step")
        asm.ldr(R1, block.x_step)
        asm.adds(R1, R1, x)
        asm.str_(R1, self._x)
        compare_word(asm, x, self._inside, R1)
        asm.branch(outside, "hs", times="windows not in place")
        add_word(asm, WINDOW, self._row, R1)
        asm.ldr(RUN_STRIDE, block.run_stride)
        asm.bx(LR)

        asm.place(outside)
        compare_word(asm, x, block.x_end, R1)
        asm.branch(stage, "ne", times="staged windows")
        self._next_row()
        asm.ldr(x, block.x_first)
        asm.branch(step)

        asm.place(stage)
        self._stage_window(x)

    def _next_row(self) -> None:
        asm, block, y, image = self._asm, self._block, R2, R3
        asm.ldr(y, self._y)
        asm.ldr(image, self._image)
        add_word(asm, y, block.y_step, R1)
        compare_word(asm, y, block.y_end, R1)
        with asm.skip_if("ne", taken=1):
            add_word(asm, image, block.image_bytes, R1)
            asm.str_(image, self._image)
            asm.ldr(y, block.y_first)
        asm.str_(y, self._y)
        asm.adds(image, image, y)
        asm.str_(image, self._row)
        asm.movs(R0, 0)
        compare_word(asm, y, block.y_inside, R1)
        with asm.skip_if("hs"):
            asm.ldr(R0, block.x_inside)
        asm.str_(R0, self._inside)

    def _stage_window(self, x: Reg) -> None:
        asm, block = self._asm, self._block
        column, size, row, to = R4, R5, R6, R7
        asm.ldr(R1, self._slot_sum)
        asm.ldr(to, self._slot)
        asm.subs(to, R1, to)
        asm.str_(to, self._slot)
        asm.ldr(size, block.tap_bytes)
        asm.ldr(row, self._y)
        rows = asm.place("staged_row")
        asm.movs(column, x)
        taps, copied = asm.place("staged_tap"), asm.label("tap_copied")
        self._copy_tap(row, column, size, to, copied)
        asm.place(copied)
        asm.adds(to, to, size)
        add_word(asm, column, block.x_tap, R1)
        asm.subs(R2, column, x)
        compare_word(asm, R2, block.x_taps, R1)
        asm.branch(taps, "ne", turns="columns of taps")
        add_word(asm, row, block.y_tap, R1)
        asm.ldr(R2, self._slot)
        asm.subs(R3, to, R2)
        compare_word(asm, R3, block.window_bytes, R1)
        asm.branch(rows, "ne", turns="rows of taps")
        asm.movs(WINDOW, R2)
        asm.ldr(RUN_STRIDE, block.run_bytes)

    def _copy_tap(self, row: Reg, column: Reg, size: Reg, to: Reg, done: Label) -> None:
        """Copy or fill `size` bytes; by words if that divides them, which makes them aligned."""
        asm, block = self._asm, self._block
        value, source, left = R1, R2, R3
        fill, fill_words, copy_words = map(asm.label, ("fill", "fill_words", "copy_words"))

        def transfer(start: Label, step: int, *, load: bool) -> None:
            asm.place(start)
            asm.subs(left, left, step)
            if load:
                (asm.ldr if step == 4 else asm.ldrb)(value, source[left])
            (asm.str_ if step == 4 else asm.strb)(value, to[left])
            asm.branch(start, "ne", turns="moves per tap")

        asm.movs(left, size)
        for position, extent in ((column, block.row_bytes), (row, block.image_bytes)):
            compare_word(asm, position, extent, value)
            asm.branch(fill, "hs", times="padded taps per axis")
        asm.adds(source, row, column)
        add_word(asm, source, self._image, value)
        asm.lsls(value, size, 30)
        asm.branch(copy_words, "eq", taken="aligned taps")
        transfer(asm.label("copy_bytes"), 1, load=True)
        asm.branch(done)
        asm.place(fill)
        asm.ldr(value, block.padding)
        asm.lsls(source, size, 30)
        asm.branch(fill_words, "eq", taken="aligned taps")
        transfer(asm.label("fill_bytes"), 1, load=False)
        asm.branch(done)
        transfer(fill_words, 4, load=False)
        asm.branch(done)
        transfer(copy_words, 4, load=True)
