"""Visits the windows of one image in order. Those that reach into the padding are staged.

r0  source    r7  tap step    r6, r12  the caller's    r10  column
              r8  row step                             r11  row
"""

from __future__ import annotations

from smidgen.cortex_m.assembler import R1, R6, R12, Reg
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp import staging
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.windows import Windows

SOURCE, TAP_STEP, ROW_STEP = Reg(0, "source"), Reg(7, "tap step"), Reg(8, "row step")
_KEPT = R6, R12
"""The caller's registers that `WindowWalk.locate` keeps."""

_COLUMN, _ROW, _SPARE = Reg(10, "column"), Reg(11, "row"), R1


class StagedWindows(Windows):
    """Windows that are copied into scratch where they reach into the padding."""

    @property
    def rectangle(self) -> staging.Rectangle:
        geometry = self.geometry
        rows = staging.Side(geometry.rows.kernel, self.rows.tap_step, self.rows.extent)
        columns = staging.Side(geometry.columns.kernel, self.columns.tap_step, self.columns.extent)
        return staging.Rectangle(rows, columns, self.tap_bytes, self.aligned)

    @property
    def padding_share(self) -> float:
        """Of the taps of the windows that are staged."""
        rows, columns = self.geometry.rows, self.geometry.columns
        return (1 - rows.inside_share * columns.inside_share) / self._staged_share

    @property
    def _staged_share(self) -> float:
        return 1 - (1 - self.geometry.rows.border_share) * (1 - self.geometry.columns.border_share)

    @property
    def copied_words(self) -> float:
        """The whole words that staging copies for one image."""
        words = ceil_div(self.tap_bytes, 4) if self.tap_bytes > 1 else 0
        return self._staged_share * self.geometry.pixels * self.geometry.taps * words

    @property
    def scratch_bytes(self) -> int:
        return self.rectangle.nbytes if self.geometry.padded else 0

    @property
    def overread(self) -> int:
        return -self.tap_bytes % 4 if self.geometry.padded else 0


class WindowWalk:
    """Emits the steps of a walk. Its position is in registers, unless it is suspended."""

    def __init__(self, asm: DspAssembler, windows: StagedWindows) -> None:
        geometry = windows.geometry
        self._asm, self._windows = asm, windows
        self._corner = staging.Corner(asm)
        self._scratch = asm.local() if geometry.padded else None
        self._columns = _COLUMN, geometry.columns, windows.columns
        self._rows = _ROW, geometry.rows, windows.rows

    def start(self, image: Reg, scratch: Reg) -> None:
        """Stand at the first window."""
        self._asm.str_(image, self._corner.image)
        if self._scratch:
            self._asm.str_(scratch, self._scratch)
        for position, _, path in (self._columns, self._rows):
            self._asm.constant(position, path.first)

    def suspend(self) -> None:
        self._asm.strd(_COLUMN, _ROW, self._corner.column)

    def resume(self) -> None:
        self._asm.ldrd(_COLUMN, _ROW, self._corner.column)

    def locate(self) -> None:
        """Point `SOURCE` at the window's first cell, and set the steps between its cells."""
        asm, rectangle = self._asm, self._windows.rectangle
        border = asm.label("border")
        for position, axis, path in (self._columns, self._rows):
            if path.last_inside < 0:
                asm.branch(border)
            elif axis.padded:  # unsigned, so this catches both ends
                asm.compare(position, path.last_inside, _SPARE)
                asm.branch(border, "hi", taken=axis.border_share)
        asm.ldr(SOURCE, self._corner.image)
        asm.add(SOURCE, SOURCE, _ROW)
        asm.add(SOURCE, SOURCE, _COLUMN)
        self._set_steps(rectangle.rows.pitch, rectangle.columns.pitch)
        located = asm.place("located")
        if self._scratch:
            with asm.subroutine(border, returns=False):
                kept = asm.local(8)
                asm.strd(*_KEPT, kept)
                self.suspend()
                asm.ldr(staging.TARGET, self._scratch)
                rectangle.emit(asm, self._corner, self._windows.padding_share)
                self.resume()
                asm.ldrd(*_KEPT, kept)
                asm.ldr(SOURCE, self._scratch)
                cell = rectangle.cell_bytes
                self._set_steps(rectangle.columns.cells * cell, cell)
                asm.branch(located)

    def _set_steps(self, row_step: int, tap_step: int) -> None:
        if self._windows.geometry.rows.kernel > 1:
            self._asm.constant(ROW_STEP, row_step)
        if not self._windows.contiguous:
            self._asm.constant(TAP_STEP, tap_step)

    def advance(self) -> None:
        """Step to the next window."""
        asm, columns, rows = self._asm, self._windows.columns, self._windows.rows
        asm.add_constant(_COLUMN, _COLUMN, columns.step)
        if self._windows.geometry.rows.size > 1:
            asm.compare(_COLUMN, columns.end, _SPARE)
            with asm.skip_if("ne", taken=1 - 1 / self._windows.geometry.columns.size):
                asm.constant(_COLUMN, columns.first)
                asm.add_constant(_ROW, _ROW, rows.step)
