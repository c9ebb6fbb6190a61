"""Widens windows to int16, into the scratch that a tile multiplies.

A window is some runs of neighbouring elements. `sxtb16` takes a word's even or odd bytes, so the
elements arrive out of order; the weights are packed in that same order instead of mending it.

    r0  source    r1-r5  words    r6  scratch    r7, r8  the walk's steps    r9  the row's start
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import LR, Mem, Reg, registers
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler, widening_order
from smidgen.cortex_m.kernels.dsp.walk import ROW_STEP, SOURCE, TAP_STEP
from smidgen.cortex_m.kernels.windows import Windows

SLOT = Reg(6, "widened")
_ROW_START, _COUNTER = Reg(9, "row start"), LR.named("words left")
_POOL = registers("", 1, 2, 3, 4, 5)
_POOL_WITHOUT_WALK = _POOL + registers("", 7, 8, 9, 10, 11, 12)

_UNROLLED_ELEMENTS = 80
"""Small windows, as of a first layer, are widened without loops or fillers."""


@dataclass(frozen=True)
class WidenedWindows:
    """The layout of the widened windows of `pixels` output pixels.

    Attributes:
        rows: Of a window.
        runs: In each row.
        length: The elements of a run.
        width: The bytes of an input element.
        unroll: The most words that one turn of a loop widens.
    """

    rows: int
    runs: int
    length: int
    width: int
    aligned: bool
    pixels: int
    unroll: int

    @classmethod
    def of(cls, windows: Windows, pixels: int, unroll: int) -> WidenedWindows:
        geometry = windows.geometry
        runs, length = windows.runs_per_row, windows.run_bytes // geometry.input_width
        return cls(
            geometry.rows.kernel,
            runs,
            length,
            geometry.input_width,
            windows.aligned,
            pixels,
            unroll,
        )

    @property
    def _per_word(self) -> int:
        return 4 // self.width

    @property
    def _run_words(self) -> int:
        return self.length // self._per_word

    @property
    def _rest(self) -> int:
        """The elements of a run after its last whole word."""
        return self.length % self._per_word

    @property
    def _unrolled(self) -> bool:
        count = self.rows * self.runs
        small = count * self.length <= _UNROLLED_ELEMENTS and self.unroll > 1
        return small and count > 1

    def order(self) -> Tensor:
        """For each halfword of a widened window, its element, or -1 for a filler."""
        runs = torch.arange(self.rows * self.runs * self.length).view(-1, self.length)
        whole, rest = runs.split([self.length - self._rest, self._rest], 1)
        if self.width == 1:
            whole = whole[:, widening_order(4 * self._run_words)]
        if self._unrolled:
            whole, rest = whole.flatten()[None], rest.flatten()[None]
        filler = torch.full((len(rest), rest.shape[1] % 2), -1)
        return torch.cat([whole, rest, filler], 1).flatten()

    @property
    def words(self) -> int:
        """Of one pixel."""
        count = self.rows * self.runs
        return (
            ceil_div(count * self.length, 2) if self._unrolled else count * ceil_div(self.length, 2)
        )

    @property
    def nbytes(self) -> int:
        return 4 * self.words * self.pixels

    def _offset(self, half: int, pixel: int = 0) -> int:
        """Where a halfword of a pixel lies."""
        return 4 * (half // 2 * self.pixels + pixel) + 2 * (half % 2)

    def widen_window(self, asm: DspAssembler) -> None:
        """Widen the window that a walk has located into `SLOT`, and move that to the next pixel."""
        if self._unrolled:
            with asm.scheduled(_POOL):
                self._widen_unrolled(asm)
            asm.add_constant(SLOT, SLOT, 4)
            return
        with asm.loop(asm.local(), self.rows, spare=_POOL[0]):
            if self.rows > 1 and self.runs > 1:
                asm.mov(_ROW_START, SOURCE)
            with asm.loop(asm.local(), self.runs, spare=_POOL[0]):
                self._widen_run(asm)
                if self.runs > 1:
                    asm.add(SOURCE, SOURCE, TAP_STEP)
            if self.rows > 1:
                asm.add(SOURCE, _ROW_START if self.runs > 1 else SOURCE, ROW_STEP)
        asm.add_constant(SLOT, SLOT, 4 - self.nbytes)

    def _widen_unrolled(self, asm: DspAssembler) -> None:
        whole = self._run_words * self._per_word
        for index in range(self.rows * self.runs):
            if index % self.runs:
                asm.add(SOURCE, SOURCE, TAP_STEP)
            elif index:
                asm.add(SOURCE, _ROW_START if self.runs > 1 else SOURCE, ROW_STEP)
            if index % self.runs == 0 and self.rows > 1 and self.runs > 1:
                asm.mov(_ROW_START, SOURCE)
            self._widen_words(asm, self._run_words, index * whole)
            first_half = self.rows * self.runs * whole + index * self._rest
            self._widen_rest(asm, 4 * self._run_words, first_half)

    def _widen_run(self, asm: DspAssembler) -> None:
        """Leaves `SOURCE` where it was and `SLOT` after the run."""
        turns = self._run_words // self.unroll if self._run_words >= 2 * self.unroll else 0
        if turns:
            with asm.loop(_COUNTER, turns), asm.scheduled(_POOL):
                self._widen_words(asm, self.unroll, 0)
                asm.add_constant(SOURCE, SOURCE, 4 * self.unroll)
                asm.add_constant(SLOT, SLOT, self._offset(self.unroll * self._per_word))
        words = self._run_words - turns * self.unroll
        halves = words * self._per_word
        with asm.scheduled(_POOL):
            self._widen_words(asm, words, 0)
            self._widen_rest(asm, 4 * words, halves)
            asm.add_constant(SOURCE, SOURCE, -4 * turns * self.unroll)
            asm.add_constant(SLOT, SLOT, self._offset(halves + self._rest + self._rest % 2))

    def _widen_word(self, asm: DspAssembler, source: Mem, half: int, pixel: int = 0) -> None:
        word = asm.fetch(source, "inputs")
        for index, halves in enumerate(asm.widened(word) if self.width == 1 else [word]):
            asm.str_(halves, SLOT[self._offset(half + 2 * index, pixel)])

    def _widen_words(self, asm: DspAssembler, count: int, half: int) -> None:
        for index in range(count):
            self._widen_word(asm, SOURCE[4 * index], half + index * self._per_word)

    def _widen_rest(self, asm: DspAssembler, offset: int, half: int, pixel: int = 0) -> None:
        for index in range(self._rest):
            element = asm.value("inputs")
            asm.load_code(element, SOURCE[offset + index * self.width], self.width)
            asm.strh(element, SLOT[self._offset(half + index, pixel)])

    def widen_abreast(self, asm: DspAssembler, pixel_bytes: int) -> None:
        """Widen all pixels of a pointwise layer in one loop."""
        unroll = ceil_div(self.unroll, self.pixels)
        turns, words = divmod(self._run_words, unroll)
        if turns < 2:
            turns, words = 0, self._run_words

        def widen(count: int) -> None:
            for word, pixel in product(range(count), range(self.pixels)):
                source = SOURCE[pixel * pixel_bytes + 4 * word]
                self._widen_word(asm, source, word * self._per_word, pixel)

        if turns:
            with asm.loop(_COUNTER, turns), asm.scheduled(_POOL_WITHOUT_WALK):
                widen(unroll)
                asm.add_constant(SOURCE, SOURCE, 4 * unroll)
                asm.add_constant(SLOT, SLOT, self._offset(unroll * self._per_word))
        with asm.scheduled(_POOL_WITHOUT_WALK):
            widen(words)
            for pixel in range(self.pixels):
                offset = pixel * pixel_bytes + 4 * words
                self._widen_rest(asm, offset, words * self._per_word, pixel)
