"""Copies one quad of channels of the input rows under an output row into scratch, as a strip.

A strip is a sequence of cells of four channels, column after column with the padding included:

    column 0               column 1
    [row 0][row 1][row 2]  [row 0][row 1][row 2]  ...

A window is then a stretch of neighbouring cells, which `vld4` splits into one vector per channel.
The quads take turns in one strip, so the scratch does not grow with the channels.

    r2 r4    from and to             r0 r10   a row, and the rows left     q0 q1   columns of cells
    r11      the quad's first input  r8       that row's first cell        q2      their addresses
    r12      the top row             r6       a word on its way
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from smidgen.cortex_m.assembler import Q0, Q1, Q2, R0, R1, R2, R4, R6, R8, R10, R11, Mem, QReg, Reg
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.isa import (
    VECTOR_BYTES,
    WORDS,
    HeliumAssembler,
    unaligned_share,
)
from smidgen.cortex_m.kernels.helium.rescaling import QUAD

TOP = Reg(12, "top row")
"""The input row of the strip's first cell."""

_ROW, _SPARE, _SOURCE, _TARGET, _WORD, _START, _ROWS, _IMAGE = R0, R1, R2, R4, R6, R8, R10, R11
_CELLS, _ADDRESSES = (Q0, Q1), Q2

_UNROLLED_COLUMNS = 7
"""Up to so many are copied without a loop."""


class StripState(NamedTuple):
    """Places in the routine's frame.

    Attributes:
        source: The next quad's channels in the image's first pixel.
        gathers: For each gather of a column, its offsets and then its predicate.
    """

    image: Mem
    scratch: Mem
    top: Mem
    source: Mem
    gathers: list[Mem]


@dataclass(frozen=True)
class Strips:
    """The layout, and the code that fills it.

    Attributes:
        rows: The input rows that it holds.
        height: The cells of one column. Those below the rows are never written, and weigh nothing.
    """

    geometry: Geometry
    rows: int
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
    def nbytes(self) -> int:
        """With room for a `vld4` that starts at the last cell."""
        return self.geometry.columns.covered * self.column_bytes + QUAD * VECTOR_BYTES

    @property
    def _copied_columns(self) -> int:
        return self.geometry.columns.covered_inside

    @property
    def _columns_in_a_turn(self) -> int:
        return self._copied_columns if self._copied_columns <= _UNROLLED_COLUMNS else 2

    @property
    def unaligned_loads(self) -> float:
        """Of one copy, on average. Rows of padding are not loaded."""
        cells = self.rows * self.geometry.rows.inside_share * self._copied_columns
        return cells * self.cell_bytes / 4 * unaligned_share(self.geometry.input_pixel_bytes)

    @property
    def _gathers(self) -> list[range]:
        """The rows of each gather. It takes four words at once, but only aligned ones."""
        if self.geometry.input_pixel_bytes % 4 or not self._copied_columns:
            return []
        rows, most = range(self.rows), VECTOR_BYTES // self.cell_bytes
        groups = [rows[first : first + most] for first in rows[::most]]
        return [group for group in groups if len(group) * self.cell_bytes > 4]

    @property
    def _predicate_stays(self) -> bool:
        """Whether nothing else needs the predicate while the quads take their turns."""
        return len(self._gathers) == 1 and self.geometry.depth % QUAD == 0

    def state(self, asm: HeliumAssembler) -> StripState:
        image, scratch, top, source = (asm.local() for _ in range(4))
        gathers = [asm.local(VECTOR_BYTES + 4) for _ in self._gathers]
        return StripState(image, scratch, top, source, gathers)

    def fill(self, asm: HeliumAssembler, state: StripState, zero_point: Mem) -> None:
        """Make every cell padding. `copy` never writes the cells that are."""
        asm.comment("fill the strip with padding")
        asm.ldr(_SPARE, zero_point)
        asm.lanewise("vdup.", self.geometry.input_width, Q0, _SPARE)
        asm.ldr(_TARGET, state.scratch)
        with asm.hardware_loop(
            ceil_div(self.geometry.columns.covered * self.column_bytes, VECTOR_BYTES)
        ):
            asm.store(WORDS, Q0, _TARGET.post(VECTOR_BYTES))

    def aim(self, asm: HeliumAssembler, state: StripState) -> None:
        """Go to the first quad of the rows from `TOP` on."""
        asm.comment("find the rows under this output row")
        asm.str_(TOP, state.top)
        asm.ldr(_SOURCE, state.image)
        asm.str_(_SOURCE, state.source)
        for rows, kept in zip(self._gathers, state.gathers, strict=True):
            self._aim_gather(asm, rows, kept)

    def _aim_gather(self, asm: HeliumAssembler, rows: range, kept: Mem) -> None:
        geometry, row, extent = self.geometry, Q1, Q0
        words = self.cell_bytes // 4
        lanes = _ROW, _SOURCE, _TARGET, _WORD
        for lane, register in enumerate(lanes):
            asm.add_constant(register, TOP, (rows.start + lane // words) * geometry.rows.dilation)
        asm.pack(row, lanes)
        asm.broadcast(extent, 4, geometry.rows.extent, _SPARE)
        partial = len(rows) * words < len(lanes)
        if partial:
            asm.enable_lanes(4, len(rows) * words, _SPARE)
        with asm.predicated(partial):
            asm.emit("vcmp.u32", "hi", extent, row)
        if not self._predicate_stays:
            asm.emit("vmrs", _SPARE, "p0")
            asm.str_(_SPARE, kept + VECTOR_BYTES)
        asm.constant(_SPARE, geometry.input_row_bytes)
        for lane, register in enumerate(lanes):
            asm.muls(register, _SPARE, register)
            # A gather steps to the next pixel before it loads.
            asm.add_constant(register, register, 4 * (lane % words) - geometry.input_pixel_bytes)
        asm.strd(lanes[0], lanes[1], kept)
        asm.strd(lanes[2], lanes[3], kept + 8)

    def copy(self, asm: HeliumAssembler, state: StripState) -> None:
        """Copy the next quad's cells that lie inside the input."""
        if not self._copied_columns:
            return
        asm.comment("copy four channels into the strip")
        asm.ldr(_IMAGE, state.source)
        for rows, kept in zip(self._gathers, state.gathers, strict=True):
            self._gather_rows(asm, rows, kept, state)
        gathered = sum(map(len, self._gathers))
        if gathered < self.rows:
            self._copy_rows(asm, range(gathered, self.rows), state)
        asm.add_constant(_IMAGE, _IMAGE, self.cell_bytes)
        asm.str_(_IMAGE, state.source)

    def _first_cell(self, row: int) -> int:
        return self.geometry.columns.before * self.column_bytes + row * self.cell_bytes

    def _gather_rows(self, asm: HeliumAssembler, rows: range, kept: Mem, state: StripState) -> None:
        pixel, columns = self.geometry.input_pixel_bytes, self._copied_columns
        asm.ldr(_TARGET, state.scratch)
        assert isinstance(kept.base, Reg) and isinstance(kept.offset, int)
        asm.load(WORDS, _ADDRESSES, asm.address(WORDS, kept.base, kept.offset, _SPARE))
        asm.vadd_i32(_ADDRESSES, _ADDRESSES, _IMAGE)
        if not self._predicate_stays:
            asm.ldr(_SPARE, kept + VECTOR_BYTES)
            asm.emit("vmsr", "p0", _SPARE)
        asm.add_constant(_TARGET, _TARGET, self._first_cell(rows.start))
        if not WORDS.reaches(pixel):
            asm.constant(_SPARE, pixel)
        for count in asm.unrolled(columns, self._columns_in_a_turn):
            with asm.predicated():
                for index in range(count):
                    self._gather_column(asm, _CELLS[index % 2])

    def _gather_column(self, asm: HeliumAssembler, cells: QReg) -> None:
        pixel = self.geometry.input_pixel_bytes
        if WORDS.reaches(pixel):
            asm.gather_next(cells, _ADDRESSES, pixel)
        else:
            asm.vadd_i32(_ADDRESSES, _ADDRESSES, _SPARE)
            asm.gather_next(cells, _ADDRESSES, 0)
        asm.store_next(WORDS, cells, _TARGET, self.column_bytes)

    def _copy_rows(self, asm: HeliumAssembler, rows: range, state: StripState) -> None:
        """With core registers, which load from any address."""
        geometry, columns = self.geometry, self._copied_columns
        asm.ldr(_ROW, state.top)
        asm.ldr(_START, state.scratch)
        asm.add_constant(_ROW, _ROW, rows.start * geometry.rows.dilation)
        asm.add_constant(_START, _START, self._first_cell(rows.start))
        with asm.loop(_ROWS, len(rows)):
            asm.compare(_ROW, geometry.rows.extent, _SPARE)
            with asm.skip_if("hs", taken=self._padding_share(rows)):
                asm.add_product(_SOURCE, _IMAGE, _ROW, geometry.input_row_bytes, _SPARE)
                asm.mov(_TARGET, _START)
                for count in asm.unrolled(columns, self._columns_in_a_turn):
                    self._copy_cells(asm, count)
            if len(rows) > 1:
                asm.add_constant(_ROW, _ROW, geometry.rows.dilation)
                asm.add_constant(_START, _START, self.cell_bytes)

    def _padding_share(self, rows: range) -> float:
        """How often one of these rows of the strip lies outside the input."""
        axis = self.geometry.rows
        outputs = range(0, axis.size, self.rows - axis.kernel + 1)
        positions = [axis.position(output, row) for output in outputs for row in rows]
        return sum(not 0 <= position < axis.extent for position in positions) / len(positions)

    def _copy_cells(self, asm: HeliumAssembler, count: int) -> None:
        for _ in range(count):
            for offset in range(4, self.cell_bytes, 4):
                asm.ldr(_WORD, _SOURCE[offset])
                asm.str_(_WORD, _TARGET[offset])
            asm.step_word(asm.ldr, _WORD, _SOURCE, self.geometry.input_pixel_bytes)
            asm.step_word(asm.str_, _WORD, _TARGET, self.column_bytes)
