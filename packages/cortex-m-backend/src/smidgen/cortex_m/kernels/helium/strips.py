"""Copies the input rows under an output row into scratch, as one strip per quad of channels.

A strip is a sequence of cells of four channels, column after column with the padding included:

    column 0               column 1
    [row 0][row 1][row 2]  [row 0][row 1][row 2]  ...

A window is then a stretch of neighbouring cells, which `vld4` splits into one vector per channel.

    r2 r4    from and to             r0 r10   a row, and the rows left     q0 q1   columns of cells
    r11      the strips left         r8       that row's first cell        q2      their addresses
    r12      the top row             r6       a word on its way            q3      the rows' offsets
"""

from __future__ import annotations

from dataclasses import dataclass

from smidgen.cortex_m.assembler import (
    Q0,
    Q1,
    Q2,
    Q3,
    R0,
    R1,
    R2,
    R4,
    R6,
    R8,
    R10,
    R11,
    R12,
    Mem,
    QReg,
)
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.isa import VECTOR_BYTES, WORDS, HeliumAssembler
from smidgen.cortex_m.kernels.helium.rescaling import QUAD

TOP = R12.named("top row")
"""The input row of the strips' first cells."""

_ROW, _SPARE, _SOURCE, _TARGET, _WORD, _START, _QUADS = R0, R1, R2, R4, R6, R8, R11
_ROWS = R10
_CELLS, _ADDRESSES, _FIRST_ADDRESSES = (Q0, Q1), Q2, Q3


@dataclass(frozen=True)
class Strips:
    """The layout, and the code that fills it.

    Attributes:
        height: The cells of one column.
    """

    geometry: Geometry
    height: int

    @property
    def count(self) -> int:
        return ceil_div(self.geometry.depth, QUAD)

    @property
    def cell_bytes(self) -> int:
        return QUAD * self.geometry.input_width

    @property
    def column_bytes(self) -> int:
        return self.height * self.cell_bytes

    @property
    def strip_bytes(self) -> int:
        columns = self.geometry.columns
        return ((columns.size - 1) * columns.stride + columns.reach) * self.column_bytes

    @property
    def nbytes(self) -> int:
        """With room for a `vld4` that starts at the last cell."""
        return self.count * self.strip_bytes + QUAD * VECTOR_BYTES

    @property
    def _copied_columns(self) -> int:
        columns = self.geometry.columns
        return min(columns.extent, self.strip_bytes // self.column_bytes - columns.before)

    def fill(self, asm: HeliumAssembler, scratch: Mem, zero_point: Mem) -> None:
        """Make every cell padding. `copy` never writes the cells that are."""
        asm.ldr(_SPARE, zero_point)
        asm.lanewise("vdup.", self.geometry.input_width, Q0, _SPARE)
        asm.ldr(_TARGET, scratch)
        unroll = 4
        with asm.hardware_loop(ceil_div(self.count * self.strip_bytes, unroll * VECTOR_BYTES)):
            for _ in range(unroll):
                asm.store(WORDS, Q0, _TARGET.post(VECTOR_BYTES))

    def copy(self, asm: HeliumAssembler, image: Mem, scratch: Mem) -> None:
        """Copy the rows from `TOP` on that lie inside the input."""
        if self._copied_columns <= 0:
            return
        asm.comment("copy rows into the strips")
        aligned = self.geometry.input_width == 1 and self.geometry.depth % QUAD == 0
        # A gather takes four rows at once, but only from aligned words.
        gathered = self.height - (self.height % QUAD == 1) if aligned else 0
        for first in range(0, gathered, QUAD):
            self._gather_rows(asm, range(first, min(first + QUAD, gathered)), image, scratch)
        if gathered < self.height:
            self._copy_rows(asm, range(gathered, self.height), image, scratch)

    def _first_cell(self, row: int) -> int:
        return self.geometry.columns.before * self.column_bytes + row * self.cell_bytes

    def _gather_rows(self, asm: HeliumAssembler, rows: range, image: Mem, scratch: Mem) -> None:
        geometry, pixel = self.geometry, self.geometry.input_pixel_bytes
        asm.constant(_ROW, rows.start)
        asm.vidup_u32(_FIRST_ADDRESSES, _ROW, 1)
        if geometry.rows.dilation > 1:
            asm.constant(_SPARE, geometry.rows.dilation)
            asm.vmul_i32(_FIRST_ADDRESSES, _FIRST_ADDRESSES, _SPARE)
        asm.vadd_i32(_FIRST_ADDRESSES, _FIRST_ADDRESSES, TOP)
        asm.broadcast(Q0, 4, geometry.rows.extent, _SPARE)
        if len(rows) < QUAD:
            asm.enable_lanes(4, len(rows), _SPARE)
        with asm.predicated(len(rows) < QUAD):
            asm.emit("vcmp.u32", "hi", Q0, _FIRST_ADDRESSES)
        asm.constant(_SPARE, geometry.input_row_bytes)
        asm.vmul_i32(_FIRST_ADDRESSES, _FIRST_ADDRESSES, _SPARE)
        asm.ldr(_SOURCE, image)
        asm.add_constant(_SOURCE, _SOURCE, -pixel)
        asm.ldr(_TARGET, scratch)
        asm.add_constant(_TARGET, _TARGET, self._first_cell(rows.start))
        if not WORDS.reaches(pixel):
            asm.constant(_SPARE, pixel)
        columns = self._copied_columns
        with asm.loop(_QUADS, self.count):
            asm.vadd_i32(_ADDRESSES, _FIRST_ADDRESSES, _SOURCE)
            for count in asm.unrolled(columns, columns if columns < 8 else 4):
                with asm.predicated():
                    for index in range(count):
                        self._gather_column(asm, _CELLS[index % 2])
            asm.adds(_SOURCE, _SOURCE, self.cell_bytes)
            asm.add_constant(_TARGET, _TARGET, self.strip_bytes - columns * self.column_bytes)

    def _gather_column(self, asm: HeliumAssembler, cells: QReg) -> None:
        pixel = self.geometry.input_pixel_bytes
        if WORDS.reaches(pixel):
            asm.gather_next(cells, _ADDRESSES, pixel)
        else:
            asm.vadd_i32(_ADDRESSES, _ADDRESSES, _SPARE)
            asm.gather_next(cells, _ADDRESSES, 0)
        asm.store_next(WORDS, cells, _TARGET, self.column_bytes)

    def _copy_rows(self, asm: HeliumAssembler, rows: range, image: Mem, scratch: Mem) -> None:
        """With core registers, which load from any address."""
        geometry, columns = self.geometry, self._copied_columns
        asm.add_constant(_ROW, TOP, rows.start * geometry.rows.dilation)
        asm.ldr(_START, scratch)
        asm.add_constant(_START, _START, self._first_cell(rows.start))
        with asm.loop(_ROWS, len(rows)):
            asm.compare(_ROW, geometry.rows.extent, _SPARE)
            with asm.skip_if("hs", taken=self._padding_share(rows)):
                asm.ldr(_SOURCE, image)
                asm.add_product(_SOURCE, _SOURCE, _ROW, geometry.input_row_bytes, _SPARE)
                asm.mov(_TARGET, _START)
                with asm.loop(_QUADS, self.count):
                    unroll = columns if columns < 8 else 4
                    for count in asm.unrolled(columns, unroll):
                        for _ in range(count):
                            self._copy_cell(asm)
                    across = columns * geometry.input_pixel_bytes
                    asm.add_constant(_SOURCE, _SOURCE, self.cell_bytes - across)
                    asm.add_constant(
                        _TARGET, _TARGET, self.strip_bytes - columns * self.column_bytes
                    )
            asm.add_constant(_ROW, _ROW, geometry.rows.dilation)
            asm.add_constant(_START, _START, self.cell_bytes)

    def _padding_share(self, rows: range) -> float:
        """How often one of these rows of the strips lies outside the input."""
        axis = self.geometry.rows
        outputs = range(0, axis.size, self.height - axis.kernel + 1)
        positions = [axis.position(output, row) for output in outputs for row in rows]
        return sum(not 0 <= position < axis.extent for position in positions) / len(positions)

    def _copy_cell(self, asm: HeliumAssembler) -> None:
        for offset in range(4, self.cell_bytes, 4):
            asm.ldr(_WORD, _SOURCE[offset])
            asm.str_(_WORD, _TARGET[offset])
        asm.step_word(asm.ldr, _WORD, _SOURCE, self.geometry.input_pixel_bytes)
        asm.step_word(asm.str_, _WORD, _TARGET, self.column_bytes)
