"""One channel of an image as padded words in scratch, a band of rows at a time.

With a column stride, a row is dealt out into that many *phases*, so that whatever one tap sees
from neighbouring outputs lies side by side:

    stride 2:   | x0 x2 x4 ... | x1 x3 x5 ... |
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R1,
    R5,
    R6,
    R8,
    R10,
    R11,
    R12,
    Assembler,
    Mem,
    Reg,
    registers,
)
from smidgen.cortex_m.kernels.armv6m.access import compare_word, copy_word, load_code
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Axis

_BAND_BYTES = 1200
"""The scratch that a band may take, unless a single output row needs more."""

_UNROLLED_WORDS, _WORDS_IN_A_TURN = 16, 12
"""The longest run that is loaded without a loop, and what a longer one's loop loads at a time."""

SOURCE, ZERO, STEP, TO = Reg(4, "source"), R5, Reg(6, "source step"), Reg(7, "plane")
TWO_STEPS, ROW, ROW_BYTES, IMAGE, END = R8, Reg(9, "row's offset"), R10, R11, R12


@dataclass(frozen=True)
class WordPlane:
    """The layout, in words."""

    rows: Axis
    columns: Axis

    @cached_property
    def phases(self) -> list[int]:
        """The remainders by the stride of the columns that some tap reads."""
        columns = self.columns
        return sorted({tap * columns.dilation % columns.stride for tap in range(columns.kernel)})

    @property
    def phase_words(self) -> int:
        return self.columns.size + (self.columns.reach - 1) // self.columns.stride

    @property
    def pitch(self) -> int:
        return len(self.phases) * self.phase_words

    @property
    def kept_rows(self) -> int:
        """The input rows that one band shares with the next."""
        return max(0, self.rows.reach - self.rows.stride)

    @cached_property
    def band(self) -> int:
        """The output rows of a band."""
        fitting = (_BAND_BYTES // (4 * self.pitch) - self.kept_rows) // self.rows.stride
        return min(max(1, fitting), self.rows.size)

    @property
    def bands(self) -> int:
        return ceil_div(self.rows.size, self.band)

    @property
    def banded(self) -> bool:
        return self.band < self.rows.size

    @property
    def height(self) -> int:
        return self.band * self.rows.stride + self.kept_rows

    @property
    def nbytes(self) -> int:
        return 4 * self.height * self.pitch

    def tap_offsets(self) -> list[int]:
        """Where each tap of the first window is."""
        across = (
            divmod(tap * self.columns.dilation, self.columns.stride)
            for tap in range(self.columns.kernel)
        )
        columns = [self.phases.index(phase) * self.phase_words + index for index, phase in across]
        down = self.rows.dilation * self.pitch
        return [row * down + column for row in range(self.rows.kernel) for column in columns]

    def stays_behind(self) -> bool:
        """Whether no band's outputs reach a pixel that a later band has yet to read."""
        rows, columns = self.rows, self.columns
        return rows.size * columns.size <= rows.extent * columns.extent and all(
            done * columns.size
            <= (done * rows.stride + self.kept_rows - rows.before) * columns.extent
            for done in range(self.band, rows.size, self.band)
        )


class PlaneLoader:
    """Emits the copying. It uses every register.

    Args:
        start: Holds the scratch's address; like the next three, a word of the frame.
        source: Holds the address of the channel's first input.
        pixel_bytes: Holds the input's pixel size.
        padding: Holds the input's zero point.
    """

    def __init__(
        self,
        asm: Assembler,
        plane: WordPlane,
        width: int,
        *,
        start: Mem,
        source: Mem,
        pixel_bytes: Mem,
        padding: Mem,
    ) -> None:
        self._asm, self._plane, self._width = asm, plane, width
        self._start, self._source, self._pixel_bytes = start, source, pixel_bytes
        self._padding = padding
        self._row, self._row_bytes, self._image_bytes = asm.local(), asm.local(), asm.local()

    def prepare(self) -> None:
        """Once: the sizes, and padding everywhere, which the sides then keep."""
        asm, plane = self._asm, self._plane
        asm.ldr(R0, self._pixel_bytes)
        for factor, product in (
            (plane.columns.extent, self._row_bytes),
            (plane.rows.extent, self._image_bytes),
        ):
            asm.constant(R1, factor)
            asm.muls(R0, R0, R1)
            asm.str_(R0, product)
        if plane.rows.padded or plane.columns.padded:
            asm.ldr(TO, self._start)
            self._fill(plane.height * plane.pitch)

    def begin_channel(self) -> None:
        asm, plane = self._asm, self._plane
        asm.ldr(TO, self._start)
        if plane.banded:
            asm.constant(R0, -plane.rows.before)
            asm.ldr(R1, self._row_bytes)
            asm.muls(R0, R0, R1)
            asm.str_(R0, self._row)

    def keep_shared_rows(self) -> None:
        """Move the rows that the next band needs too up to its start."""
        asm, plane = self._asm, self._plane
        asm.ldr(TO, self._start)
        words = plane.kept_rows * plane.pitch
        if words:
            asm.add_constant(SOURCE, TO, plane.nbytes - 4 * words)
        carriers = registers("", 0, 1, 2, 3)
        turns, rest = divmod(words, 8)
        if turns:
            with asm.loop(R6, turns):
                for _ in range(2):
                    asm.ldm(SOURCE.updated, carriers)
                    asm.stm(TO.updated, carriers)
        for done in range(0, rest, 4):
            asm.ldm(SOURCE.updated, carriers[: rest - done])
            asm.stm(TO.updated, carriers[: rest - done])

    def load_band(self) -> None:
        """Load rows from `TO` on. A single band finds its padding rows there already."""
        asm, plane = self._asm, self._plane
        end = plane.height
        all_rows = plane.height + (plane.bands - 1) * (plane.height - plane.kept_rows)
        if plane.banded:
            copy_word(asm, ROW, self._row, R0)
            copy_word(asm, IMAGE, self._source, R0)
        else:
            end = min(end, plane.rows.before + plane.rows.extent)
            if end <= plane.rows.before:
                return
            all_rows = end - plane.rows.before
            copy_word(asm, ROW, self._source, R0)
            asm.add_constant(TO, TO, 4 * plane.rows.before * plane.pitch, R0)
        asm.ldr(R0, self._start)
        asm.add_constant(R0, R0, 4 * end * plane.pitch, R1)
        asm.mov(END, R0)
        copy_word(asm, ROW_BYTES, self._row_bytes, R0)
        self._columns_to_bytes(plane.columns.stride)
        asm.movs(STEP, SOURCE)
        asm.adds(R0, STEP, STEP)
        asm.mov(TWO_STEPS, R0)
        asm.movs(ZERO, 0)

        top, loaded = asm.place("load_row"), asm.label("row_loaded")
        if plane.banded:
            outside = asm.label("padding_row")
            compare_word(asm, ROW, self._image_bytes, R0)
            inside = min(plane.rows.extent, max(all_rows - plane.rows.before, 0))
            asm.branch(outside, "hs", taken=1 - inside / all_rows)
            with asm.subroutine(outside, returns=False):
                self._fill(plane.pitch)
                asm.branch(loaded)
        self._load_row()
        asm.place(loaded)
        asm.add(ROW, ROW, ROW_BYTES)
        asm.cmp(TO, END)
        asm.branch(top, "ne", turns=all_rows / plane.bands)
        if plane.banded:
            asm.mov(R0, ROW)
            asm.str_(R0, self._row)

    def _columns_to_bytes(self, columns: int) -> None:
        self._asm.ldr(SOURCE, self._pixel_bytes)
        if columns > 1:
            self._asm.constant(R0, columns)
            self._asm.muls(SOURCE, SOURCE, R0)

    def _fill(self, words: int) -> None:
        asm = self._asm
        asm.ldr(R0, self._padding)
        with asm.loop(R1, words):
            asm.stm(TO.updated, [R0])

    def _load_row(self) -> None:
        asm, plane, columns = self._asm, self._plane, self._plane.columns
        position = 0
        for number, phase in enumerate(plane.phases):
            seen = (columns.position(index) + phase for index in range(plane.phase_words))
            inside = [(index, x) for index, x in enumerate(seen) if 0 <= x < columns.extent]
            if not inside:
                continue
            index, column = inside[0]
            start = number * plane.phase_words + index
            asm.add_constant(TO, TO, 4 * (start - position), R0)
            if column:
                self._columns_to_bytes(column)
                asm.add(SOURCE, SOURCE, ROW)
            else:
                asm.mov(SOURCE, ROW)
            if plane.banded:
                asm.add(SOURCE, SOURCE, IMAGE)
            self._load_run(len(inside))
            position = start + len(inside)
        asm.add_constant(TO, TO, 4 * (plane.pitch - position), R0)

    def _load_run(self, count: int) -> None:
        asm = self._asm
        if count > _UNROLLED_WORDS:
            looped = count - count % _WORDS_IN_A_TURN
            asm.add_constant(R0, TO, 4 * looped)
            asm.mov(LR, R0)
            top = asm.place("load_words")
            self._load_words(_WORDS_IN_A_TURN, more=True)
            asm.cmp(TO, LR)
            asm.branch(top, "ne", turns=looped // _WORDS_IN_A_TURN)
            count -= looped
        self._load_words(count, more=False)

    def _load_words(self, count: int, *, more: bool) -> None:
        asm, words = self._asm, registers("", 0, 1, 2, 3)
        for done in range(0, count, 4):
            for index, word in enumerate(words[: count - done]):
                load_code(asm, word, SOURCE[STEP if index % 2 else ZERO], self._width)
                if index % 2 and (more or done + index + 1 < count):
                    asm.add(SOURCE, SOURCE, TWO_STEPS)
            asm.stm(TO.updated, words[: count - done])
