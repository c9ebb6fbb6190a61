"""The slab: the inputs of a block of output rows in scratch, as int16 and with their padding.

Windows are read from it in place, a word of two inputs at a time. It is filled in three ways:

- Pixels of whole words are widened by `sxtb16`, which takes a word's even or odd bytes. So the
  inputs arrive out of order, and the weights are packed in that same order.
- Other inputs are copied one by one.
- If windows can start at an odd input, as on an image of one or three channels, the slab is
  *doubled*: every input starts a word, whose other half is the next input.

    r0  input    r1  slab    r2-r11  inputs in passing    r12, lr  counters
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import LR, R5, Mem, Reg, registers
from smidgen.cortex_m.kernels.access import MovingPointer
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler, widening_order
from smidgen.cortex_m.kernels.geometry import Axis, Geometry
from smidgen.cortex_m.kernels.strides import Stride, merged

_SOURCE, _TARGET = Reg(0, "input"), Reg(1, "slab")
_ROWS_LEFT, _INPUTS_LEFT = Reg(12, "rows left"), LR.named("inputs left")
_POOL = registers("", 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)
_FILLED = registers("padding", 7, 8, 9, 10)

_LOADS_IN_A_TURN = 8


@dataclass(frozen=True)
class Slab:
    """The layout of the slab, for one image. Offsets count inputs, unless they say bytes."""

    geometry: Geometry

    @cached_property
    def rows(self) -> Axis:
        """The windows' path over the slab's rows. Rows that no window reads are left out."""
        rows = self.geometry.rows
        if rows.kernel > 1:
            return rows
        before = ceil_div(rows.before, rows.stride)
        extent = ceil_div(rows.extent + rows.before, rows.stride) - before
        return Axis(extent, rows.size, before=before)

    def input_row(self, row: int) -> int:
        """The input's row for a position of `rows`."""
        rows = self.geometry.rows
        return row if rows.kernel > 1 else rows.position(row + self.rows.before)

    @property
    def inside(self) -> int:
        """The inputs of a row that are not padding."""
        return self.geometry.columns.covered_inside * self.geometry.depth

    @property
    def pitch(self) -> int:
        """From one row to the next. In an image of one column, a window runs on across them."""
        inputs = self.geometry.columns.covered * self.geometry.depth
        return inputs if self.geometry.columns.size == 1 < self.rows.kernel else round_up(inputs, 2)

    @cached_property
    def _window(self) -> list[Stride]:
        """The loops over a window's inputs. The last is a run of neighbours."""
        rows, columns, depth = self.rows, self.geometry.columns, self.geometry.depth
        taps = [
            Stride(rows.kernel, (rows.dilation * self.pitch,)),
            Stride(columns.kernel, (columns.dilation * depth,)),
        ]
        loops = merged([*taps, Stride(depth, (1,))])
        return loops if loops and loops[-1].steps == (1,) else [*loops, Stride(1, (1,))]

    @property
    def _column_step(self) -> int:
        return self.geometry.columns.stride * self.geometry.depth

    @cached_property
    def doubled(self) -> bool:
        starts = [loop.steps[0] for loop in self._window[:-1]]
        starts += [self.rows.stride * self.pitch] * (self.rows.size > 1)
        starts += [self._column_step] * (self.geometry.columns.size > 1)
        return any(step % 2 for step in starts)

    @property
    def by_words(self) -> bool:
        return self.geometry.input_pixel_bytes % 4 == 0

    @property
    def unit(self) -> int:
        """The bytes from one input to the next."""
        return 4 if self.doubled else 2

    @property
    def row_step(self) -> int:
        """The bytes from a window to the one below it."""
        return self.rows.stride * self.pitch * self.unit

    @property
    def column_step(self) -> int:
        """The bytes from a window to the one beside it."""
        return self._column_step * self.unit

    @property
    def window(self) -> list[Stride]:
        """The loops over a window's words, in bytes."""
        *outer, run = self._window
        words = Stride(ceil_div(run.size, 2), (2,))
        return [loop.in_bytes(self.unit) for loop in merged([*outer, words]) or [words]]

    @property
    def steps(self) -> int:
        """The words of a window."""
        run = self._window[-1].size
        return self.geometry.taps * self.geometry.depth // run * ceil_div(run, 2)

    @cached_property
    def order(self) -> Tensor:
        """For each halfword of a window's words, the index of its weight, or -1 for none."""
        weights, run = torch.arange(self.geometry.taps * self.geometry.depth), self._window[-1].size
        if self.by_words and self.geometry.input_width == 1:
            return widening_order(len(weights))
        return torch.nn.functional.pad(weights.view(-1, run), (0, run % 2), value=-1).flatten()

    def nbytes(self, output_rows: int) -> int:
        """With room for the last turn of the loop that fills it."""
        inputs = self.rows.span(output_rows) * self.pitch
        return round_up(inputs * self.unit, 4 * len(_FILLED))

    def counts(self, blocks: Sequence[range]) -> dict[str, float]:
        """What the branches of `SlabWriter` name, for these blocks of output rows."""
        inside, filled = [], []
        for block in blocks:
            span = self.rows.span(len(block))
            inside.append(self.rows.inside(block.start, span))
            outermost = block in (blocks[0], blocks[-1])
            if inside[-1] < span or (outermost and self.geometry.columns.padded):
                filled.append(self.nbytes(len(block)) // (4 * len(_FILLED)))
        return {
            "unpadded blocks": 1 - len(filled) / len(blocks),
            "fill turns": fmean(filled or [1]),
            "empty blocks": inside.count(0) / len(blocks),
            "rows inside": fmean([*filter(None, inside)] or [1]),
        }


class SlabWriter:
    """Emits what fills the slab.

    Attributes:
        image: Where the routine keeps the input's address.
        start: Likewise the slab's. The halfword before it may be written.
    """

    def __init__(self, asm: DspAssembler, slab: Slab, padding: Mem) -> None:
        """`padding` holds the input's zero point in both halfwords."""
        self._asm, self._slab, self._padding = asm, slab, padding
        self.image, self.start = asm.local(), asm.local()

    def widen(self, first: Reg, count: Reg) -> None:
        """Fill the slab for `count` output rows from row `first`, which are in r0 and r1."""
        asm, slab, rows = self._asm, self._slab, self._slab.rows
        top, span, first_inside = Reg(2, "top"), Reg(3, "rows"), Reg(4, "first row inside")
        spare, row_bytes = R5, slab.pitch * slab.unit
        asm.comment("find the block's input rows")
        asm.constant(spare, rows.stride)
        asm.mul(top, first, spare)
        asm.mul(span, count, spare)
        asm.add_constant(top, top, -rows.before)
        asm.add_constant(span, span, rows.reach - rows.stride)
        if rows.padded:
            asm.bic(first_inside, top, top.asr(31))
            asm.add(_ROWS_LEFT, top, span)
            asm.constant(spare, rows.extent)
            asm.cmp(_ROWS_LEFT, spare)
            asm.when("gt", "mov", _ROWS_LEFT, spare)
            asm.sub(_ROWS_LEFT, _ROWS_LEFT, first_inside)
        else:
            first_inside = top
            asm.mov(_ROWS_LEFT, span)
        if rows.padded or slab.geometry.columns.padded:
            self._fill_if_needed(first, count, span)
        if not slab.inside:
            return
        asm.ldrd(_SOURCE, _TARGET, self.image)
        input_step = (slab.input_row(1) - slab.input_row(0)) * slab.geometry.input_row_bytes
        asm.constant(spare, input_step)
        asm.mla(_SOURCE, first_inside, spare, _SOURCE)
        asm.add_constant(_SOURCE, _SOURCE, slab.input_row(0) * slab.geometry.input_row_bytes)
        padding = slab.geometry.columns.before * slab.geometry.depth
        asm.add_constant(_TARGET, _TARGET, padding * slab.unit)
        done = asm.label("widened")
        if rows.padded:
            asm.subs(top, first_inside, top)
            asm.constant(spare, row_bytes)
            asm.mla(_TARGET, top, spare, _TARGET)
            asm.cmp(_ROWS_LEFT, 0)
            asm.branch(done, "le", taken="empty blocks")
        asm.comment("widen them")
        with asm.loop(_ROWS_LEFT, turns="rows inside"):
            self._widen_row(input_step, row_bytes)
        asm.place(done)

    def _fill_if_needed(self, first: Reg, count: Reg, span: Reg) -> None:
        """Padding beside the rows stays from the first block on, but the last may be taller."""
        asm, slab, pointer, left = self._asm, self._slab, Reg(5, "slab"), Reg(6, "bytes left")
        asm.subs(left, span, _ROWS_LEFT)
        if slab.geometry.columns.padded:
            asm.cmp(first, 0)
            asm.when("eq", "mov", left, 1)
            asm.adds(count, first, count)
            asm.compare(count, slab.geometry.rows.size, pointer)
            asm.when("eq", "mov", left, 1)
            asm.cmp(left, 0)
        with asm.skip_if("eq", taken="unpadded blocks"):
            asm.comment("fill the slab with padding")
            asm.constant(left, slab.pitch * slab.unit)
            asm.mul(left, left, span)
            asm.ldr(pointer, self.start)
            for word in _FILLED:
                asm.ldr(word, self._padding)
            top = asm.place("fill")
            asm.write(pointer, _FILLED)
            asm.subs(left, left, 4 * len(_FILLED))
            asm.branch(top, "gt", turns="fill turns")

    def _widen_row(self, input_step: int, slab_step: int) -> None:
        asm, slab, width = self._asm, self._slab, self._slab.geometry.input_width
        size = _LOADS_IN_A_TURN * (4 // width if slab.by_words else 1)
        turns, rest = divmod(slab.inside, size)
        if turns < 2:
            turns, rest = 0, slab.inside
        if turns:
            with asm.loop(_INPUTS_LEFT, turns):
                self._widen(size, size * width, size * slab.unit)
        done = turns * size
        self._widen(rest, input_step - done * width, slab_step - done * slab.unit)

    def _widen(self, count: int, input_step: int, slab_step: int) -> None:
        """Widen so many inputs, and move the two pointers. The last access can do that."""
        asm, slab, width = self._asm, self._slab, self._slab.geometry.input_width
        source, target = MovingPointer(asm, _SOURCE), MovingPointer(asm, _TARGET)
        with asm.scheduled(_POOL):
            for index in reversed(range(0, count, 4 // width if slab.by_words else 1)):
                address = source.at(index * width, then=input_step)
                if slab.by_words:
                    word = asm.fetch(address, "inputs")
                    words = asm.widened(word) if width == 1 else [word]
                    for position, each in reversed(list(enumerate(words))):
                        asm.str_(each, target.at(2 * index + 4 * position, then=slab_step))
                    continue
                asm.load_code(code := asm.value("inputs"), address, width)
                if slab.doubled:
                    asm.strh(code, _TARGET[index * slab.unit - 2])
                asm.strh(code, target.at(index * slab.unit, then=slab_step))
            source.move_to(input_step)
            target.move_to(slab_step)
