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
from smidgen.cortex_m.kernels.packing import in_each_lane
from smidgen.cortex_m.kernels.strides import Stride, merged
from smidgen.cortex_m.kernels.windows import Windows, WindowStarts

WINDOW, RUN_STRIDE = Reg(0, "window"), Reg(1, "run stride")
"""What `WindowCursor.advance` returns."""


class CursorParameters(NamedTuple, Generic[Word]):
    """The cursor's parameters. `x` and `y` are the offsets of a window's first tap."""

    x_first: Word
    x_step: Word
    x_end: Word
    x_inside: Word  # below this, a window's columns are all inside the input
    x_piece: Word  # a piece is the neighbouring bytes of a window's row
    x_pieces: Word  # all of a row's steps of `x_piece`
    y_first: Word
    y_step: Word
    y_end: Word
    y_inside: Word
    y_tap: Word
    row_bytes: Word
    image_bytes: Word
    tap_bytes: Word
    piece_bytes: Word
    window_bytes: Word
    filled_bytes: Word  # of a staged window, if it can hold padding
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
        axes = merged([*self.geometry.tap_loops, Stride(self.tap_bytes, (1,))])
        length = axes.pop().size if axes and axes[-1].steps == (1,) else 1
        if len(axes) > (1 if self.several_runs else 0):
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
        staged = geometry.pixels - in_place if self._runs else geometry.pixels
        repeats = 1 + again / geometry.pixels
        new_rows = 1 if geometry.pointwise else geometry.batch * rows.size
        # Windows that are read in place have all of their rows and taps.
        in_place = geometry.pixels - staged
        staged_rows = max(geometry.pixels * rows.mean_taps - in_place * rows.kernel, 1)
        taps = geometry.pixels * rows.mean_taps * columns.mean_taps - in_place * geometry.taps
        pieces = staged_rows * self.runs_per_row
        copied = max(min(pieces, taps), 1)
        moves = taps * (self.tap_bytes // 4 if self.aligned else self.tap_bytes)
        return {
            "windows not in place": staged * repeats + new_rows,
            "staged windows": staged * repeats,
            "unpadded layers": float(not geometry.padded),
            "words of a window": self.staged_bytes // 4,
            "rows of taps": rows.kernel,
            "pieces of a row": self.runs_per_row,
            "padding rows": max(0, 1 - staged_rows / max(staged * rows.kernel, 1)),
            "pieces that end inside": 0.5 if columns.after else 1,
            "padding pieces": 1 - copied / pieces,
            "aligned taps": float(self.aligned),
            "moves of a piece": moves / copied,
        }

    def parameters(self) -> CursorParameters[int]:
        geometry = self.geometry
        if geometry.pointwise:  # one long row spares the turns
            geometry = geometry.flattened()
        flat = Windows(geometry, self.tap_bytes)

        def words(path: WindowStarts) -> tuple[int, ...]:
            inside = max(0, path.last_inside + 1) if self._runs else 0
            return path.first, path.step, path.end, inside, path.tap_step

        return CursorParameters._make(
            (
                *words(flat.columns),
                flat.runs_per_row * flat.columns.tap_step,
                *words(flat.rows),
                geometry.input_row_bytes,
                geometry.input_image_bytes,
                self.tap_bytes,
                flat.run_bytes,
                self.nbytes,
                self.staged_bytes if geometry.padded else 0,
                self.run_bytes,
                self._runs[1] if self._runs else 0,
                in_each_lane(self.zero_point, 1),
            )
        )


class WindowCursor:
    """Emits the cursor. Its code uses r0 to r7 and lr, and leaves the other registers alone."""

    def __init__(self, asm: Assembler, parameters: CursorParameters[Mem]) -> None:
        self._asm, self._parameters = asm, parameters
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

    def start(self, source: Mem, scratch: Reg) -> None:
        """`rewind`, for a routine that needs only one staged window at a time."""
        self.stage_at(scratch, scratch)
        self.rewind(source)

    def rewind(self, source: Mem) -> None:
        """Stand at the end of the row before the first of the input at `source`."""
        asm, parameters = self._asm, self._parameters
        copy_word(asm, self._image, source, R0)
        copy_word(asm, self._x, parameters.x_end, R0)
        asm.ldr(R0, parameters.y_first)
        asm.ldr(R1, parameters.y_step)
        asm.subs(R0, R0, R1)
        asm.str_(R0, self._y)
        asm.movs(R0, 0)
        asm.str_(R0, self._inside)

    def advance(self) -> None:
        """Put the next output pixel's window into `WINDOW` and `RUN_STRIDE`."""
        self._asm.bl(self._entry)

    def _next_window(self) -> None:
        asm, parameters, x = self._asm, self._parameters, R0
        outside, stage = asm.label("outside"), asm.label("stage")
        asm.ldr(x, self._x)
        step = asm.place("step")
        asm.ldr(R1, parameters.x_step)
        asm.adds(R1, R1, x)
        asm.str_(R1, self._x)
        compare_word(asm, x, self._inside, R1)
        asm.branch(outside, "hs", times="windows not in place")
        add_word(asm, WINDOW, self._row, R1)
        asm.ldr(RUN_STRIDE, parameters.run_stride)
        asm.bx(LR)

        asm.place(outside)
        compare_word(asm, x, parameters.x_end, R1)
        asm.branch(stage, "ne", times="staged windows")
        self._next_row()
        asm.ldr(x, parameters.x_first)
        asm.branch(step)

        asm.place(stage)
        self._stage_window(x)

    def _next_row(self) -> None:
        asm, parameters, y, image = self._asm, self._parameters, R2, R3
        asm.ldr(y, self._y)
        asm.ldr(image, self._image)
        add_word(asm, y, parameters.y_step, R1)
        compare_word(asm, y, parameters.y_end, R1)
        with asm.skip_if("ne", taken=1):
            add_word(asm, image, parameters.image_bytes, R1)
            asm.str_(image, self._image)
            asm.ldr(y, parameters.y_first)
        asm.str_(y, self._y)
        asm.adds(image, image, y)
        asm.str_(image, self._row)
        asm.movs(R0, 0)
        compare_word(asm, y, parameters.y_inside, R1)
        with asm.skip_if("hs"):
            asm.ldr(R0, parameters.x_inside)
        asm.str_(R0, self._inside)

    def _stage_window(self, x: Reg) -> None:
        """Fill the slot with padding, and then copy what lies inside the input, piece by piece."""
        asm, parameters = self._asm, self._parameters
        left, column, row, to = R3, R4, R5, R7
        asm.ldr(R1, self._slot_sum)
        asm.ldr(to, self._slot)
        asm.subs(to, R1, to)
        asm.str_(to, self._slot)
        asm.ldr(left, parameters.filled_bytes)
        asm.cmp(left, 0)
        with asm.skip_if("eq", taken="unpadded layers"):
            asm.ldr(R1, parameters.padding)
            fill = asm.place("fill")
            asm.subs(left, left, 4)
            asm.str_(R1, to[left])
            asm.branch(fill, "ne", turns="words of a window")
        asm.ldr(row, self._y)
        rows = asm.place("staged_row")
        asm.movs(column, x)
        pieces, copied = asm.place("staged_piece"), asm.label("piece_copied")
        self._copy_piece(row, column, to, copied)
        asm.place(copied)
        add_word(asm, to, parameters.piece_bytes, R1)
        add_word(asm, column, parameters.x_piece, R1)
        asm.subs(R2, column, x)
        compare_word(asm, R2, parameters.x_pieces, R1)
        asm.branch(pieces, "ne", turns="pieces of a row")
        add_word(asm, row, parameters.y_tap, R1)
        asm.ldr(R2, self._slot)
        asm.subs(R3, to, R2)
        compare_word(asm, R3, parameters.window_bytes, R1)
        asm.branch(rows, "ne", turns="rows of taps")
        asm.movs(WINDOW, R2)
        asm.ldr(RUN_STRIDE, parameters.run_bytes)

    def _copy_piece(self, row: Reg, column: Reg, to: Reg, done: Label) -> None:
        """Copy its bytes inside the input; by words if those divide a tap, which aligns them."""
        asm, parameters = self._asm, self._parameters
        value, source, left, target = R1, R2, R3, R6
        compare_word(asm, row, parameters.image_bytes, value)
        asm.branch(done, "hs", taken="padding rows")
        asm.ldr(left, parameters.piece_bytes)
        asm.adds(left, left, column)
        compare_word(asm, left, parameters.row_bytes, value)
        with asm.skip_if("le", taken="pieces that end inside"):
            asm.movs(left, value)
        asm.asrs(value, column, 31)
        asm.movs(source, column)
        asm.bics(source, source, value)
        asm.subs(left, left, source)
        asm.branch(done, "le", taken="padding pieces")
        asm.subs(target, source, column)
        asm.adds(target, target, to)
        asm.adds(source, source, row)
        add_word(asm, source, self._image, value)
        asm.ldr(value, parameters.tap_bytes)
        asm.lsls(value, value, 30)
        words = asm.label("copy_words")
        asm.branch(words, "eq", taken="aligned taps")
        for start, step, load, store in (
            (asm.label("copy_bytes"), 1, asm.ldrb, asm.strb),
            (words, 4, asm.ldr, asm.str_),
        ):
            asm.place(start)
            asm.subs(left, left, step)
            load(value, source[left])
            store(value, target[left])
            asm.branch(start, "ne", turns="moves of a piece")
            if step == 1:
                asm.branch(done)
