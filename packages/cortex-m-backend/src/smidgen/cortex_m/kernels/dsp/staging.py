"""Copies a rectangle of pixels into scratch and fills in the padding, so no kernel has borders.

r0  target     r2  column     r4  end of the columns       r6-lr  the bytes in passing
r1  source     r3  row        r5  width of the row; 0 if the whole row is padding
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from smidgen.cortex_m.assembler import Mem, Reg, registers
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.kernel import Data

TARGET = Reg(0, "staged")
_SOURCE, _COLUMN, _ROW = Reg(1, "source"), Reg(2, "column"), Reg(3, "row")
_END, _WIDTH = Reg(4, "end of columns"), Reg(5, "row width")
_WORDS = registers("copied", 6, 7, 8, 9, 10, 11, 12, 14)
_UNROLLED_WORDS = 32

PADDING_ARGUMENT = 4
"""The routine's argument that points to `Rectangle.padding`."""


class Side(NamedTuple):
    """A rectangle's rows or columns: how many, how many bytes apart, and where the input ends."""

    cells: int
    pitch: int
    limit: int


class Corner:
    """Where a rectangle starts: an image's address, and two byte offsets that may be negative."""

    def __init__(self, asm: DspAssembler) -> None:
        self.image = asm.local()
        self.column = asm.local()
        self.row = asm.local()


@dataclass(frozen=True)
class Rectangle:
    """Cells of the input that are copied next to each other. It uses every register.

    Attributes:
        cell_bytes: What is copied of each pixel. Up to 3 bytes more are read and written.
        aligned: Whether the cells of the input start on whole words.
    """

    rows: Side
    columns: Side
    cell_bytes: int
    aligned: bool

    @property
    def nbytes(self) -> int:
        """The scratch that it fills, in whole words."""
        last_cell = (self.rows.cells * self.columns.cells - 1) * self.cell_bytes
        return round_up(last_cell, 4) + 4 * self._words

    @property
    def _words(self) -> int:
        return ceil_div(self.cell_bytes, 4)

    def padding(self, code: int, width: int = 1) -> Data:
        """A cell of padding."""
        element = code.to_bytes(width, "little", signed=True)
        return Data(element * (4 * self._words // width), "padding")

    def emit(self, asm: DspAssembler, corner: Corner, padding_share: float) -> None:
        """Copy the rectangle at `corner` to `TARGET`. On average, that share of it is padding."""
        asm.comment(f"stage {self.rows.cells} x {self.columns.cells} pixels")
        row_offset, rows_left, spare = asm.local(), asm.local(), _WORDS[0]
        asm.ldr(_SOURCE, corner.row)
        with asm.loop(rows_left, self.rows.cells, spare=spare):
            asm.ldrd(_ROW, _COLUMN, corner.image)
            asm.add(_ROW, _ROW, _SOURCE)
            asm.add_constant(_END, _COLUMN, self.columns.cells * self.columns.pitch)
            asm.constant(_WIDTH, self.columns.limit)
            asm.compare(_SOURCE, self.rows.limit, spare)
            asm.when("hs", "mov", _WIDTH, 0)
            asm.add_constant(_SOURCE, _SOURCE, self.rows.pitch)
            asm.str_(_SOURCE, row_offset)
            self._copy_row(asm, asm.argument(PADDING_ARGUMENT), padding_share)
            asm.ldr(_SOURCE, row_offset)

    def _copy_row(self, asm: DspAssembler, padding: Mem, padding_share: float) -> None:
        top, outside = asm.place("cell"), asm.label("outside")
        asm.cmp(_COLUMN, _WIDTH)  # unsigned, so this catches both ends
        asm.branch(outside, "hs", taken=padding_share)
        asm.adds(_SOURCE, _ROW, _COLUMN)
        copy = asm.place("copy")
        self._copy_cell(asm)
        asm.add_constant(_COLUMN, _COLUMN, self.columns.pitch)
        asm.cmp(_COLUMN, _END)
        asm.branch(top, "ne", turns=self.columns.cells)
        with asm.subroutine(outside, returns=False):
            asm.ldr(_SOURCE, padding)
            asm.branch(copy)

    def _copy_cell(self, asm: DspAssembler) -> None:
        if self._words == 1:
            load, store = (asm.ldrb, asm.strb) if self.cell_bytes == 1 else (asm.ldr, asm.str_)
            load(_WORDS[0], _SOURCE[0])
            store(_WORDS[0], TARGET.post(self.cell_bytes))
            return

        def copy(count: int) -> None:
            for done in range(0, count, len(_WORDS)):
                words = _WORDS[: count - done]
                asm.read(_SOURCE, words, aligned=self.aligned)
                asm.write(TARGET, words, aligned=self.cell_bytes % 4 == 0)

        if self._words <= _UNROLLED_WORDS:
            copy(self._words)
        else:
            asm.repeat(self._words, len(_WORDS) - 1, _WORDS[-1], copy)
        asm.add_constant(TARGET, TARGET, self.cell_bytes - 4 * self._words)
