"""Depthwise convolution, one channel at a time, for any window.

A channel's plane is widened to words in scratch (see `planes`). A tile is up to six neighbouring
outputs of a row, and each tap is one `ldm` of what they see, then a multiply and an add for each.
An output only replaces input of its own channel that is in scratch already, so the layer can run
in place. The code depends on the plane's size but not on the number of channels.

    r0-r5        inputs, then products            r6   weight         r7   window
    r8-r12, lr   sums; the first four end in r0-r3

A window of many taps loops over them instead, with four outputs:

    r4   weights in flash     r5   steps between taps     r8   the steps' end

With Thumb-2, the inputs stay in registers from one tap of a row to the next, which then needs only
one more. A larger window loops over its rows, so that a tile's code fits a 1 KB flash cache:

    r0-r3, r8, r9        sums        r6   weight       r7   window
    r4, r5, r10-r12, lr  inputs; if the rows loop, r9 and lr are the next weights and the rows left
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Generic, NamedTuple

import torch

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R7,
    R8,
    Assembler,
    Mem,
    Reg,
    Routine,
    Thumb2Assembler,
    registers,
)
from smidgen.cortex_m.kernels.access import MAX_OFFSET, add_to, set_constant
from smidgen.cortex_m.kernels.armv6m import thresholds
from smidgen.cortex_m.kernels.armv6m.access import (
    Word,
    add_word,
    address_of,
    copy_word,
    keep,
    load_code,
    read_parameters,
)
from smidgen.cortex_m.kernels.armv6m.planes import PlaneLoader, WordPlane
from smidgen.cortex_m.kernels.counts import ceil_div, largest_divisor
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Kernel, Layer, Loop, Scratch
from smidgen.cortex_m.kernels.packing import Codes, Record, Words, parameter_words
from smidgen.cortex_m.kernels.weights import Channels

_UNROLLED_TAPS = 25
_MOST_PHASES = 4
"""With more of either, a branch would be too long to spare lr."""

_OUTPUT_INSTRUCTIONS, _TILE_INSTRUCTIONS = 8, 16
"""About those that start and store one output, and those that a tile takes whatever its size."""

_LONGEST_ROW = 96
"""The pixels in a row of a 1x1 layer, of which a band then holds a few."""

WEIGHT, WINDOW = Reg(6, "weight"), Reg(7, "window")
_THUMB2_UNROLLED_TAPS, _THUMB2_ROW_TAPS, _THUMB2_TAPS = 12, 16, 81
"""The most taps of a window whose rows do not loop, of a row, and of a window that slides."""

_THUMB2_INPUTS = registers("inputs", 4, 5, 10, 11, 12, 14)
_SUMS = registers("sums", 10, 11, 12, 14, 8, 9)


class DepthwiseParameters(NamedTuple, Generic[Word]):
    """The parameters. The steps between taps follow them, if the taps loop."""

    input_pixel_bytes: Word
    output_pixel_bytes: Word
    record_bytes: Word
    padding: Word
    zero_point: Word
    low: Word
    high: Word


@dataclass(frozen=True)
class _Shape:
    """All that the code depends on."""

    plane: WordPlane
    multiplier: int
    input_width: int
    output_width: int
    thumb2: bool

    @property
    def slides(self) -> bool:
        """Whether inputs stay in registers along a row of taps."""
        small = self.plane.columns.kernel <= _THUMB2_ROW_TAPS and self.taps <= _THUMB2_TAPS
        return self.thumb2 and small

    @property
    def loops_over_rows(self) -> bool:
        return self.slides and self.taps > _THUMB2_UNROLLED_TAPS and self.plane.rows.kernel > 1

    @property
    def taps(self) -> int:
        return self.plane.rows.kernel * self.plane.columns.kernel

    @property
    def looped(self) -> bool:
        """Whether one tap's code runs in a loop."""
        return not self.slides and (self.thumb2 or self.taps > _UNROLLED_TAPS)

    @property
    def tile(self) -> int:
        """A last tile that would be short steps back instead, and computes some outputs again."""
        size = self.plane.columns.size

        def instructions(tile: int) -> int:
            per_tap = 3 + 2 * tile  # two loads and a step; a multiply and an add an output
            per_tile = self.taps * per_tap + _OUTPUT_INSTRUCTIONS * tile + _TILE_INSTRUCTIONS
            return ceil_div(size, tile) * per_tile

        loop_registers = 2 if self.looped else 1 if self.loops_over_rows else 0
        return min(range(1, min(size, len(_SUMS) - loop_registers) + 1), key=instructions)

    @property
    def steps(self) -> list[int]:
        """The bytes from the end of what one tap loads to the start of what the next does."""
        offsets = self.plane.tap_offsets()
        following = [*offsets[1:], self.tile]  # after the last: the next tile's first
        return [4 * (b - a - self.tile) for a, b in zip(offsets, following, strict=True)]


def depthwise(layer: Layer, channels: Channels) -> Iterator[Kernel]:
    geometry = _with_long_rows(Geometry.of_layer(layer))
    plane = WordPlane(geometry.rows, geometry.columns)
    if len(plane.phases) > _MOST_PHASES:
        return
    multiplier = geometry.channels // geometry.depth
    shape = _Shape(
        plane, multiplier, geometry.input_width, geometry.output_width, layer.target.thumb2
    )
    routine = _routine(shape)
    same_pixels = geometry.input_pixel_bytes == geometry.output_pixel_bytes and multiplier == 1

    def kernel(*, plain: bool) -> Kernel:
        records = thresholds.records_of(channels, geometry.output_width, plain=plain)
        rescales = torch.tensor(records.words)
        record = Record(rescales=Words(len(rescales)), taps=Codes(channels.values.numel(), span=1))
        parameters = DepthwiseParameters(
            geometry.input_pixel_bytes,
            geometry.output_pixel_bytes,
            record.offset("taps"),
            channels.input_zero_point,
            channels.zero_point,
            *channels.limits,
        )
        steps = shape.steps if shape.looped else []
        arguments = (
            *geometry.images,
            Scratch(),
            parameter_words((*parameters, *steps)),
            record.data(1, lambda: {"rescales": rescales, "taps": channels.values}),
        )
        call = Call(routine, arguments, counts={"input channels": geometry.depth, **records.counts})
        return Kernel(
            "armv6m depthwise, plain rescales" if plain else "armv6m depthwise",
            (Loop(geometry.batch, (call,)),),
            plane.nbytes,
            in_place=same_pixels and plane.stays_behind(),
            block_bytes=ceil_div(record.nbytes, len(channels)),
        )

    yield kernel(plain=False)
    if geometry.pixels <= thresholds.FEW_PIXELS:
        yield kernel(plain=True)


def _with_long_rows(geometry: Geometry) -> Geometry:
    """The same layer with rows that fill tiles, where another view of its bytes has them."""
    row = largest_divisor(geometry.pixels, _LONGEST_ROW)
    return geometry.flattened(row if row >= len(_SUMS) else None)


@cache
def _routine(shape: _Shape) -> Routine:
    return _Generator(shape).finish()


class _Generator:
    def __init__(self, shape: _Shape) -> None:
        rows, columns = shape.plane.rows, shape.plane.columns
        self.asm = asm = (Thumb2Assembler if shape.thumb2 else Assembler)(
            f"depthwise_{rows.kernel}x{columns.kernel}",
            f"Depthwise convolution from {rows.extent}x{columns.extent} to "
            f"{rows.size}x{columns.size}. "
            "Arguments: input, output, scratch, parameters, records and weights.",
        )
        self.shape, self.plane = shape, shape.plane
        self.words, self.sums = registers("products", *range(shape.tile)), _SUMS[: shape.tile]

        self.input, self.output, self.scratch = keep(asm, R0, R1, R2)
        self.parameters: DepthwiseParameters[Mem] = read_parameters(asm, DepthwiseParameters, R3)
        if shape.looped:
            (self.steps,) = keep(asm, R3)
            asm.add_constant(R3, R3, 4 * shape.taps, R0)
            (self.steps_end,) = keep(asm, R3)
        asm.ldr(R3, asm.argument(4))
        (self.next_record,) = keep(asm, R3)
        add_word(asm, R3, self.parameters.record_bytes, R0)
        (self.weights,) = keep(asm, R3)
        # The channel's bias; then its length, addend, settings and next output, for one `ldm`.
        self.bias = asm.local(20)
        self.settings, self.target = self.bias + 12, self.bias + 16
        self.window = asm.local()
        self.wide_weights = asm.local(0 if shape.looped else 4 * shape.taps)
        self.loader = PlaneLoader(
            asm,
            shape.plane,
            shape.input_width,
            start=self.scratch,
            source=self.input,
            pixel_bytes=self.parameters.input_pixel_bytes,
            padding=self.parameters.padding,
        )

    def finish(self) -> Routine:
        asm, shape = self.asm, self.shape
        self.loader.prepare()
        channel = asm.place("channel")
        with asm.loop(asm.local(), shape.multiplier, spare=R0):
            self._load_channel()
            self._bands()
            add_to(asm, self.weights, shape.taps, R0, R1)
            add_to(asm, self.output, shape.output_width, R0, R1)
        add_to(asm, self.input, shape.input_width, R0, R1)
        asm.ldr(thresholds.SETTINGS, self.settings)
        thresholds.test_last(asm)
        asm.branch(channel, "pl", turns="input channels")
        return asm.finish()

    def _load_channel(self) -> None:
        asm = self.asm
        asm.ldr(R7, self.next_record)
        thresholds.read_record(asm, R7, R0, R1)
        asm.str_(R7, self.next_record)
        asm.mov(R1, thresholds.LENGTH)
        asm.mov(R2, thresholds.ADDEND)
        asm.ldr(thresholds.OUTPUT, self.output)
        address_of(asm, R7, self.bias)
        asm.stm(R7.updated, [R0, R1, R2, thresholds.SETTINGS, thresholds.OUTPUT])
        if not self.shape.looped:
            asm.ldr(R0, self.weights)
            for tap in range(self.shape.taps):
                load_code(asm, R1, R0[tap], 1)
                asm.str_(R1, self.wide_weights + 4 * tap)

    def _bands(self) -> None:
        asm, plane = self.asm, self.plane
        self.loader.begin_channel()
        if not plane.banded:
            self.loader.load_band()
            self._rows(asm.local(), plane.rows.size)
            return
        rows_left, band_rows = asm.local(), asm.local()
        set_constant(asm, rows_left, plane.rows.size, R0)
        load = asm.place("band")
        self.loader.load_band()
        asm.ldr(R0, rows_left)
        asm.constant(R1, plane.band)
        asm.cmp(R0, R1)
        with asm.skip_if("hs"):
            asm.movs(R1, R0)
        asm.subs(R0, R0, R1)
        asm.str_(R0, rows_left)
        asm.str_(R1, band_rows)
        self._rows(band_rows, None)
        asm.ldr(R0, rows_left)
        asm.cmp(R0, 0)
        with asm.skip_if("eq", taken=1 / plane.bands):
            self.loader.keep_shared_rows()
            asm.branch(load)

    def _rows(self, counter: Mem, count: int | None) -> None:
        asm, plane, tile = self.asm, self.plane, self.shape.tile
        tiles, again = ceil_div(plane.columns.size, tile), -plane.columns.size % tile
        copy_word(asm, self.window, self.scratch, R0)
        gap = 4 * (plane.rows.stride * plane.pitch - plane.columns.size)
        with asm.loop(counter, count, spare=R0, turns=plane.rows.size / plane.bands):
            tiles_left = asm.local()
            with asm.loop(tiles_left, tiles, spare=R0):
                if again:
                    self._step_back_if_last(tiles_left, tiles, again)
                self._accumulate(gap if tiles == 1 else 0)
                self._store()
            add_to(asm, self.window, gap if tiles > 1 else 0, R0, R1)

    def _step_back_if_last(self, tiles_left: Mem, tiles: int, outputs: int) -> None:
        asm = self.asm
        asm.ldr(R0, tiles_left)
        asm.cmp(R0, 1)
        with asm.skip_if("ne", taken=1 - 1 / tiles):
            add_to(asm, self.window, -4 * outputs, R0, R1)
            asm.ldr(R0, self.parameters.output_pixel_bytes)
            asm.movs(R1, outputs)
            asm.muls(R1, R1, R0)
            asm.ldr(R0, self.target)
            asm.subs(R0, R0, R1)
            asm.str_(R0, self.target)

    def _accumulate(self, gap: int) -> None:
        """Sum a tile, and move the window to the next one and `gap` bytes further."""
        asm = self.asm
        asm.ldr(WINDOW, self.window)
        if self.shape.slides:
            self._slide(gap)
            return
        asm.ldr(WEIGHT, self.bias)
        for total in self.sums:
            asm.mov(total, WEIGHT)
        if self.shape.looped:
            self._loop_over_taps()
            asm.add_constant(WINDOW, WINDOW, gap, WEIGHT)
        else:
            for tap, step in enumerate(self.shape.steps):
                last = tap == self.shape.taps - 1
                asm.ldr(WEIGHT, self.wide_weights + 4 * tap)
                self._tap(last=last)
                asm.add_constant(WINDOW, WINDOW, step + gap * last, WEIGHT)
        asm.str_(WINDOW, self.window)

    def _tap(self, *, last: bool) -> None:
        asm = self.asm
        asm.ldm(WINDOW.updated, self.words)
        for word, total, result in zip(self.words, self.sums, self._results(), strict=True):
            asm.muls(word, word, WEIGHT)
            if last and result.low:
                asm.add(word, word, total)
            else:
                asm.add(total, total, word)

    def _results(self) -> list[Reg]:
        return [*self.words[:4], *self.sums[4:]]

    def _slide(self, gap: int) -> None:
        """What `_accumulate` does, with `mla`."""
        asm, shape, rows = self.asm, self.shape, self.plane.rows
        across, down = self.plane.columns.kernel, 4 * rows.dilation * self.plane.pitch
        first, *others = self._results()
        asm.ldr(first, self.bias)
        for total in others:
            asm.mov(total, first)

        def row_of_taps(weights: Mem) -> None:
            self._slide_along_row(weights)
            asm.add_constant(WINDOW, WINDOW, down)

        if shape.loops_over_rows:
            next_weights = Reg(9, "next weights")
            address_of(asm, next_weights, self.wide_weights)
            with asm.loop(LR.named("rows of taps"), rows.kernel):
                row_of_taps(next_weights[0])
                asm.add_constant(next_weights, next_weights, 4 * across)
        else:
            for row in range(rows.kernel):
                row_of_taps(self.wide_weights + 4 * across * row)
        asm.add_constant(WINDOW, WINDOW, 4 * shape.tile + gap - rows.kernel * down)
        asm.str_(WINDOW, self.window)

    def _slide_along_row(self, weights: Mem) -> None:
        asm, tile = self.asm, self.shape.tile
        assert isinstance(asm, Thumb2Assembler)
        offsets = self.plane.tap_offsets()[: self.plane.columns.kernel]
        held: dict[int, Reg] = {}
        free, position = deque(_THUMB2_INPUTS[:tile]), 0
        for tap in sorted(range(len(offsets)), key=offsets.__getitem__):
            seen = range(offsets[tap], offsets[tap] + tile)
            free += [held.pop(offset) for offset in [*held] if offset not in seen]
            if 4 * (seen.stop - 1 - position) > MAX_OFFSET:
                asm.add_constant(WINDOW, WINDOW, 4 * (seen.start - position))
                position = seen.start
            asm.ldr(WEIGHT, weights + 4 * tap)
            for offset in seen:
                if offset not in held:
                    held[offset] = free.popleft()
                    asm.ldr(held[offset], WINDOW[4 * (offset - position)])
            for offset, total in zip(seen, self._results(), strict=True):
                asm.mla(total, held[offset], WEIGHT, total)
        asm.add_constant(WINDOW, WINDOW, -4 * position)

    def _loop_over_taps(self) -> None:
        asm, weights, steps, end = self.asm, Reg(4, "weights"), Reg(5, "steps"), R8
        copy_word(asm, end, self.steps_end, steps)
        asm.ldr(steps, self.steps)
        asm.ldr(weights, self.weights)
        top = asm.place("tap")
        load_code(asm, WEIGHT, weights[0], 1)
        asm.adds(weights, weights, 1)
        self._tap(last=False)
        asm.ldm(steps.updated, [WEIGHT])
        asm.adds(WINDOW, WINDOW, WEIGHT)
        asm.cmp(steps, end)
        asm.branch(top, "ne", turns=self.shape.taps)
        for word, total in zip(self.words, self.sums, strict=True):
            asm.mov(word, total)

    def _store(self) -> None:
        asm, parameters = self.asm, self.parameters
        address_of(asm, R7, self.bias + 4)
        asm.ldm(R7.updated, [R4, R5])
        asm.mov(thresholds.LENGTH, R4)
        asm.mov(thresholds.ADDEND, R5)
        asm.ldm(R7.updated, [thresholds.SETTINGS, thresholds.OUTPUT])
        thresholds.store_outputs(
            asm,
            self._results(),
            thresholds.Destination(
                parameters.output_pixel_bytes,
                parameters.zero_point,
                parameters.low,
                parameters.high,
                self.shape.output_width,
            ),
        )
        asm.str_(thresholds.OUTPUT, self.target)
