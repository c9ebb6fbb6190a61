"""The plane: one channel's inputs for a band of output rows, as int16 and with their padding.

It is a stack of lines, along which windows slide. Lines are the image's rows, or in an `upright`
plane its columns. All channels share the padding, so only the pixels inside are copied for each.

    r0  input    r1  plane    r2-r11  inputs in passing    r12, lr  counters
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from statistics import fmean

from smidgen.cortex_m.assembler import LR, R4, R12, Mem, Reg
from smidgen.cortex_m.kernels.access import MovingPointer
from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.dsp.instructions import FREE_REGISTERS, DspAssembler
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.tiling import Tiling

SOURCE, _TARGET = Reg(0, "input"), Reg(1, "plane")
_ROWS_LEFT, _COLUMNS_LEFT = Reg(12, "rows left"), LR.named("columns left")
_POOL = FREE_REGISTERS[:-2]
_FILLED_WORDS = 4


@dataclass(frozen=True)
class Plane:
    """The plane of `band` output rows of one image."""

    geometry: Geometry
    band: int
    upright: bool

    @property
    def bands(self) -> Tiling:
        return Tiling(self.geometry.rows.size, self.band)

    @property
    def rows(self) -> int:
        return self.geometry.rows.span(self.band)

    @property
    def columns(self) -> int:
        return self.geometry.columns.covered

    @property
    def line_bytes(self) -> int:
        return round_up(2 * (self.rows if self.upright else self.columns), 4)

    @property
    def nbytes(self) -> int:
        return self.line_bytes * (self.columns if self.upright else self.rows)

    def offset(self, row: int, column: int) -> int:
        line, position = (column, row) if self.upright else (row, column)
        return line * self.line_bytes + 2 * position

    @cached_property
    def rows_inside(self) -> list[int]:
        """For each band."""
        return [self.geometry.rows.inside(top, self.rows) for top in self.bands.starts().tolist()]

    @property
    def clipped_by_band(self) -> bool:
        """Whether bands differ in their rows of padding."""
        return self.geometry.rows.padded and self.bands.tiles > 1


class PlaneWriter:
    """Emits what fills the plane.

    Attributes:
        image: Where the routine keeps the input's address.
        scratch: Likewise that of the scratch, in which the plane starts after `start` bytes.
        padding: The input's zero point, in both halfwords.
        source: The band's first input that is copied. The caller moves it on for each channel.
    """

    def __init__(self, asm: DspAssembler, plane: Plane, start: int, unroll: int) -> None:
        self._asm, self._plane, self._start, self._unroll = asm, plane, start, unroll
        self.image, self.scratch, self.source, self._target = (asm.local() for _ in range(4))
        self._rows = asm.local()
        self.padding = asm.local()

    def fill(self) -> None:
        """Fill the whole plane with padding."""
        asm, code = self._asm, Reg(2, "padding")
        asm.comment("fill the plane with padding")
        asm.ldr(_TARGET, self.scratch)
        asm.ldr(code, self.padding)
        asm.add_constant(_TARGET, _TARGET, self._start)

        def store(words: int) -> None:
            for index in range(words):
                asm.str_(code, _TARGET[4 * index])
            asm.add_constant(_TARGET, _TARGET, 4 * words)

        unroll = min(self._unroll, _FILLED_WORDS)
        asm.repeat(self._plane.nbytes // 4, unroll, Reg(3, "words left"), store)

    def locate(self, top: Mem) -> None:
        """Find what a band copies, and where to. With several, `top` has its first input row."""
        asm, plane, geometry = self._asm, self._plane, self._plane.geometry
        row, first, spare = Reg(2, "row"), Reg(3, "first row inside"), R4
        asm.comment("find the band's rows")
        asm.ldr(SOURCE, self.image)
        asm.ldr(_TARGET, self.scratch)
        above = geometry.rows.before if plane.bands.tiles == 1 else 0
        first_inside = self._start + plane.offset(above, geometry.columns.before)
        asm.add_constant(_TARGET, _TARGET, first_inside)
        if plane.bands.tiles > 1:
            asm.ldr(row, top)
            asm.bic(first, row, row.asr(31))
            asm.constant(spare, geometry.input_row_bytes)
            asm.mla(SOURCE, first, spare, SOURCE)
        if plane.clipped_by_band:
            asm.subs(spare, first, row)
            asm.constant(R12, plane.offset(1, 0))
            asm.mla(_TARGET, spare, R12, _TARGET)
            asm.add_constant(row, row, plane.rows)
            asm.constant(spare, geometry.rows.extent)
            asm.cmp(row, spare)
            asm.when("gt", "mov", row, spare)
            asm.subs(row, row, first)
            asm.str_(row, self._rows)  # not positive if the band is all padding
        asm.strd(SOURCE, _TARGET, self.source)

    def copy_channel(self) -> None:
        """Copy the pixels inside, from `SOURCE`."""
        asm, plane = self._asm, self._plane
        if not plane.geometry.columns.covered_inside or not any(plane.rows_inside):
            return
        asm.comment("copy the channel into the plane")
        asm.ldr(_TARGET, self._target)
        at_once = max(1, self._unroll // plane.geometry.columns.covered_inside)
        if not plane.clipped_by_band:
            asm.repeat(plane.rows_inside[0], at_once, _ROWS_LEFT, self._copy_rows)
            return
        asm.ldr(_ROWS_LEFT, self._rows)
        counts = plane.rows_inside
        for size in dict.fromkeys((at_once, 1)):
            if any(count >= size for count in counts):
                self._copy_while(size, [count // size for count in counts])
            counts = [count % size for count in counts]

    def _copy_while(self, size: int, turns: list[int]) -> None:
        """Copy `size` rows at a time while so many are left, which makes `turns` in each band."""
        asm, done = self._asm, self._asm.label("copied")
        asm.subs(_ROWS_LEFT, _ROWS_LEFT, size)
        if 0 in turns:
            asm.branch(done, "lt", taken=turns.count(0) / len(turns))
        top = asm.place("rows")
        self._copy_rows(size)
        asm.subs(_ROWS_LEFT, _ROWS_LEFT, size)
        asm.branch(top, "ge", turns=fmean(filter(None, turns)))
        asm.place(done)
        if size > 1:
            asm.add_constant(_ROWS_LEFT, _ROWS_LEFT, size)

    def _copy_rows(self, rows: int) -> None:
        """Several rows only if they are short."""
        asm, plane, pixel_bytes = self._asm, self._plane, self._plane.geometry.input_pixel_bytes
        columns = plane.geometry.columns.covered_inside
        sizes = range(self._unroll, self._unroll // 2, -1)
        size = min(sizes, key=lambda size: size + columns % size)  # the least to write out
        turns = columns // size if columns > self._unroll else 0
        if turns:
            with asm.loop(_COLUMNS_LEFT, turns):
                self._copy(1, size, size * pixel_bytes, plane.offset(0, size))
        done = turns * size
        rest = columns - done
        row_bytes = plane.geometry.input_row_bytes
        self._copy(rows, rest, rows * row_bytes - done * pixel_bytes, plane.offset(rows, -done))

    def _copy(self, rows: int, columns: int, source_step: int, target_step: int) -> None:
        asm, plane, geometry = self._asm, self._plane, self._plane.geometry
        source, target = MovingPointer(asm, SOURCE), MovingPointer(asm, _TARGET)
        with asm.scheduled(_POOL):
            for row, column in product(range(rows), range(columns)):
                code = asm.value("inputs")
                offset = row * geometry.input_row_bytes + column * geometry.input_pixel_bytes
                asm.load_code(code, source.at(offset), geometry.input_width)
                asm.strh(code, target.at(plane.offset(row, column)))
            source.move_to(source_step)
            target.move_to(target_step)
