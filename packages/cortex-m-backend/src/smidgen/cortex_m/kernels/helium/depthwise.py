"""Depthwise convolutions, as one dot product per output.

Helium has no multiply-accumulate between two vectors' lanes, so lanes of channels would cost two
instructions for four products. Instead `Strips` lays each window out in one stretch, `vld4` turns
that into a vector per channel, and one `vmladav` covers up to 16 taps: a chunk.

A tile is two pixels by four channels. With a stride of 1 the pixels can be above each other, in
a strip that is one cell higher. Otherwise they are neighbours in a row. Either way one `vld4`
serves both, since the second pixel's weights are the first one's, loaded from a few bytes earlier.

    r0 r2 r4 r6      sums of the first pixel        q0-q3    a chunk of the windows, by channel
    r8 r10 r12 lr    sums of the second pixel       q4       weights
    r1               the window in the strip        q5 q6    results        q7   parameters
    r7 r3            the two pixels' outputs        r9       the zero point
    r5               the weights                    r11      the tiles left in the row

The packed weights hold, quad by quad, each channel's weights with zeros around the taps, and then
the parameters.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R0, R1, R2, R3, Mem, QReg, Reg, Routine
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry, overlap_lead
from smidgen.cortex_m.kernels.helium.cells import by_cells
from smidgen.cortex_m.kernels.helium.isa import OVERREAD, VECTOR_BYTES, Access, HeliumAssembler
from smidgen.cortex_m.kernels.helium.per_channel import affine
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, ChannelRescaler
from smidgen.cortex_m.kernels.helium.strips import TOP, Strips, StripState
from smidgen.cortex_m.kernels.helium.tile import (
    NEXT_WEIGHTS,
    OUTPUT,
    SUMS,
    ZERO_POINT,
    emit_tiles,
    lane_order,
    multiply,
    staging_calls,
    weight_access,
)
from smidgen.cortex_m.kernels.kernel import Data, Kernel, Layer
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.weights import Channels

_WINDOW, _OUTPUT_BELOW = Reg(1, "window"), Reg(3, "output below")
_TAPS = tuple(QReg(number, "window") for number in (0, 1, 2, 3))
_WEIGHTS, _PARAMETER = QReg(4, "weights"), QReg(7, "parameters")
_RESULTS = QReg(5, "result"), QReg(6, "result")
_SPARE = R0

_CHUNKS_PER_TURN = 4
"""Tiles are unrolled until a turn of their loop has so many chunks."""

_UNROLLED_CHUNKS = 48
"""Code grows with the chunks of a tile times the outputs per input channel. Beyond this many,
the layer runs as a grouped convolution."""


def depthwise(layer: Layer, channels: Channels) -> Iterator[Kernel]:
    geometry = Geometry.of_layer(layer).column_as_row()
    if geometry.pointwise and geometry.channels == geometry.depth and channels.sums_fit:
        yield from affine(layer, channels)
        return
    yield from by_cells(geometry, channels)
    rescaler, rows = ChannelRescaler.of(channels, geometry.output_width), geometry.rows
    side_by_side = (_Depthwise(geometry, rescaler, False, spacers) for spacers in (0, 1))
    layouts = [min(side_by_side, key=lambda layout: layout.memory_cycles)]
    if rows.stride == rows.dilation == 1 and min(rows.size, rows.kernel) > 1:
        layouts.insert(0, _Depthwise(geometry, rescaler, stacked=True))
    for layout in layouts:
        if channels.sums_fit and layout.multiplier * len(layout.chunks) <= _UNROLLED_CHUNKS:
            weights = layout.record.data(layout.quads, partial(layout.contents, channels))
            for small in False, True:
                yield _kernel(replace(layout, small=small), channels, weights)


def _kernel(code: _Depthwise, channels: Channels, weights: Data) -> Kernel:
    calls = staging_calls(_routine(code), code.geometry, weights, channels, code.unaligned_loads)
    name = "helium depthwise, small" if code.small else "helium depthwise"
    return Kernel(name, calls, code.strips.nbytes, (code.lead,), OVERREAD, in_place=code.in_place)


@lru_cache
def _routine(code: _Depthwise) -> Routine:
    return code.routine()


class _Chunk(NamedTuple):
    """The cells from `start` on that fill a vector, and the pixels that have taps among them."""

    start: int
    pixels: list[int]


@dataclass(frozen=True)
class _Depthwise:
    """The code for one shape.

    Attributes:
        stacked: Whether a tile's pixels are above each other.
        spacers: Empty cells under each column, which can put the second pixel's weights on a word.
        small: Whether to give up speed for less code.
    """

    geometry: Geometry
    rescaler: ChannelRescaler
    stacked: bool
    spacers: int = 0
    small: bool = False

    @property
    def multiplier(self) -> int:
        return self.geometry.channels // self.geometry.depth

    @cached_property
    def strips(self) -> Strips:
        rows = self.geometry.rows.kernel + self.stacked
        return Strips(self.geometry, rows, rows + self.spacers)

    @property
    def _rows_per_step(self) -> int:
        return 1 + self.stacked

    @property
    def _lanes(self) -> int:
        return VECTOR_BYTES // self.geometry.input_width

    @cached_property
    def _cells(self) -> list[int]:
        """For each tap in the weights' order, its cell counted from the window's first."""
        rows, columns = self.geometry.rows, self.geometry.columns
        taps = itertools.product(range(rows.kernel), range(columns.kernel))
        return [column * columns.dilation * self.strips.height + row for row, column in taps]

    @property
    def _to_second(self) -> int:
        """The cells from the first pixel's window to the second one's."""
        return 1 if self.stacked else self.geometry.columns.stride * self.strips.height

    @property
    def _shifts_weights(self) -> bool:
        """With columns of one word per channel, the weights of the pixel below are a shift away."""
        return self.stacked and self.strips.height * self.geometry.input_width == 4

    @cached_property
    def chunks(self) -> list[_Chunk]:
        """The vectors that it takes to cover the taps of both pixels."""
        cells = [{cell + pixel * self._to_second for cell in self._cells} for pixel in range(2)]
        starts = [0]
        for cell in sorted(cells[0] | cells[1]):
            if cell >= starts[-1] + self._lanes:
                starts.append(cell)
        spans = (range(start, start + self._lanes) for start in starts)
        return [
            _Chunk(span.start, [pixel for pixel in range(2) if cells[pixel].intersection(span)])
            for span in spans
        ]

    def _first_weight(self, chunk: _Chunk, pixel: int) -> int:
        """The cell of its own window that a pixel sees at the start of a chunk."""
        return chunk.start - (0 if self._shifts_weights else pixel * self._to_second)

    @cached_property
    def _weight_places(self) -> dict[int, int]:
        """Each cell that some load of weights covers, and its place among a channel's weights."""
        firsts = [
            self._first_weight(chunk, pixel) for chunk in self.chunks for pixel in chunk.pixels
        ]
        words = {cell // 4 for first in firsts for cell in range(first, first + self._lanes)}
        cells = (4 * word + byte for word in sorted(words) for byte in range(4))
        return {cell: place for place, cell in enumerate(cells)}

    @property
    def _unaligned_per_tile(self) -> int:
        firsts = (self._first_weight(each, pixel) for each in self.chunks for pixel in each.pixels)
        return QUAD * sum(self._weight_places[first] % 4 > 0 for first in firsts)

    @property
    def memory_cycles(self) -> int:
        """Of one tile's loads, which set the pace if its pixels are side by side."""
        loads = sum(QUAD + QUAD * len(chunk.pixels) for chunk in self.chunks)
        return 2 * loads + self._unaligned_per_tile

    @property
    def unaligned_loads(self) -> float:
        """The loads of weights and inputs in one call that do not start on a word."""
        geometry = self.geometry
        steps = ceil_div(geometry.rows.size, self._rows_per_step)
        pairs = steps * geometry.columns.size
        tiles = (pairs if self.stacked else pairs / 2) * self.strips.count * self.multiplier
        copies = steps * self.strips.count
        return self._unaligned_per_tile * tiles + self.strips.unaligned_loads * copies

    @property
    def lead(self) -> int:
        """A step writes its first quad while the others are still to be read."""
        geometry = self.geometry
        first_reads = geometry.first_reads_by_row()
        rows = torch.arange(len(first_reads))
        starts = rows[rows % geometry.rows.size % self._rows_per_step == 0]
        return overlap_lead(first_reads, starts, geometry.output_row_bytes, buffered=False)

    @property
    def in_place(self) -> bool:
        """If one step covers an image, each quad replaces only input that is in the strip."""
        geometry = self.geometry
        same_places = self.multiplier == 1 and geometry.input_width == geometry.output_width
        shrinks = geometry.output_image_bytes <= geometry.input_image_bytes
        return same_places and shrinks and geometry.rows.size <= self._rows_per_step

    @property
    def quads(self) -> int:
        return self.strips.count * self.multiplier

    @cached_property
    def record(self) -> Record:
        weights, parameters = QUAD * len(self._weight_places), QUAD * self.rescaler.vectors
        return Record(weights=Codes(weights), parameters=Words(parameters))

    def contents(self, channels: Channels) -> dict[str, Tensor]:
        weights = torch.zeros(self.quads * QUAD, len(self._weight_places), dtype=torch.int8)
        places = [self._weight_places[cell] for cell in self._cells]
        weights[: len(channels), places] = channels.values.flatten(1)
        parameters = self.rescaler.parameters(channels)
        parameters = torch.nn.functional.pad(parameters, (0, 0, 0, self.quads - len(parameters)))
        return {"weights": weights, "parameters": parameters}

    def routine(self) -> Routine:
        geometry, rows = self.geometry, self.geometry.rows
        asm = HeliumAssembler(
            "depthwise",
            "(image, output, weights, scratch, input zero point, output zero point): "
            f"{geometry.window_text} windows on {geometry.depth} channels.",
        )
        packed, remaining, state = asm.local(), asm.local(), self.strips.state(asm)
        asm.str_(R0, state.image)
        asm.str_(R2, packed)
        asm.str_(R3, state.scratch)
        asm.mov(OUTPUT, R1)
        asm.ldr(ZERO_POINT, asm.argument(5))
        asm.constant(TOP, rows.position(0))
        pad = asm.place("pad")
        if geometry.padded:
            self.strips.fill(asm, state, asm.argument(4))
        step = asm.place("rows")
        self.strips.aim(asm, state)
        asm.ldr(NEXT_WEIGHTS, packed)
        self._aim_below(asm)
        self._all_channels(asm, state, remaining)

        # Rows that have left the input still hold what the last step copied, so pad them anew.
        last = rows.position((rows.size - 1) // self._rows_per_step * self._rows_per_step)
        last_unpadded = rows.extent - 1 - (self.strips.rows - 1) * rows.dilation
        asm.ldr(TOP, state.top)
        asm.add_constant(TOP, TOP, self._rows_per_step * rows.stride)
        later_tops = [rows.position(row) for row in range(0, rows.size, self._rows_per_step)][1:]
        unpadded = sum(position <= last_unpadded for position in later_tops)
        asm.compare(TOP, min(last, last_unpadded), _SPARE)
        asm.branch(step, "le", times=unpadded)
        asm.compare(TOP, last, _SPARE)
        asm.branch(pad, "le", times=len(later_tops) - unpadded)
        return asm.finish()

    def _aim_below(self, asm: HeliumAssembler) -> None:
        """A last row without a partner is written twice, the second time with its own results."""
        rows = self.geometry.rows
        if self.stacked:
            asm.add_constant(_OUTPUT_BELOW, OUTPUT, self.geometry.output_row_bytes)
            if rows.size % 2:
                asm.compare(TOP, rows.position(rows.size - 1), _SPARE)
                asm.when("eq", "mov", _OUTPUT_BELOW, OUTPUT)

    def _all_channels(self, asm: HeliumAssembler, state: StripState, remaining: Mem) -> None:
        """Go along each strip, and leave `OUTPUT` at the next step's row."""
        geometry, strips = self.geometry, self.strips
        quad_bytes = QUAD * geometry.output_width
        asm.constant(_SPARE, geometry.channels)
        again = asm.place("strip")
        asm.str_(_SPARE, remaining)
        strips.copy(asm, state)
        for quad in range(self.multiplier):
            asm.ldr(_WINDOW, state.scratch)
            if self._ragged:
                asm.ldr(_SPARE, remaining)
                if quad:
                    asm.subs(_SPARE, _SPARE, quad * QUAD)
                    asm.usat(_SPARE, 31, _SPARE)
                asm.lanewise("vctp.", 4, _SPARE)
            self._row(asm, quad)
            for pointer in (OUTPUT, _OUTPUT_BELOW)[: self._rows_per_step]:
                asm.add_constant(pointer, pointer, quad_bytes - geometry.output_row_bytes)
        asm.ldr(_SPARE, remaining)
        asm.subs(_SPARE, _SPARE, QUAD * self.multiplier)
        asm.branch(again, "gt", turns=strips.count)
        passed = strips.count * self.multiplier * quad_bytes
        asm.add_constant(OUTPUT, OUTPUT, self._rows_per_step * geometry.output_row_bytes - passed)

    @property
    def _ragged(self) -> bool:
        """Whether the last strip has fewer than four channels, so that stores need a predicate."""
        return self.geometry.depth % QUAD > 0

    def _row(self, asm: HeliumAssembler, quad: int) -> None:
        """One quad of output channels, for every column."""
        columns = self.geometry.columns.size
        tiles, single = (columns, 0) if self.stacked else divmod(columns, 2)
        unroll = ceil_div(_CHUNKS_PER_TURN, len(self.chunks) * self.multiplier)
        asm.comment("sum four channels, tile by tile along the row")
        with asm.scheduled(pointers=[NEXT_WEIGHTS, OUTPUT, _OUTPUT_BELOW]):
            if tiles:
                emit_tiles(
                    asm,
                    tiles,
                    0 if self.small else unroll,
                    begin=partial(self._accumulate, asm, quad, 2, slice(1)),
                    carry_on=partial(self._accumulate, asm, quad, 2, slice(1, None)),
                    finish=partial(self._finish, asm, 2),
                )
            if single:
                self._accumulate(asm, quad, 1, slice(None))
                self._finish(asm, 1)
            asm.add_constant(NEXT_WEIGHTS, NEXT_WEIGHTS, self.record.nbytes)

    def _accumulate(self, asm: HeliumAssembler, quad: int, pixels: int, part: slice) -> None:
        """Sum some of a tile's chunks. After the last, `_WINDOW` is at the next tile."""
        strips, width = self.strips, self.geometry.input_width
        chunks = [chunk for chunk in self.chunks if chunk.pixels[0] < pixels]
        columns = self.geometry.columns.stride * (1 if self.stacked else pixels)
        ends = [*(chunk.start for chunk in chunks[1:]), columns * strips.height]
        for chunk, end in [*zip(chunks, ends, strict=True)][part]:
            asm.load_split(width, _TAPS, _WINDOW, (end - chunk.start) * strips.cell_bytes)
            for lane, pixel in itertools.product(lane_order(QUAD), chunk.pixels[:pixels]):
                self._load_weights(asm, chunk, lane, pixel)
                taps = _TAPS[(quad * QUAD + lane) // self.multiplier]
                first = chunk is next(each for each in chunks if pixel in each.pixels)
                multiply(asm, width, SUMS[pixel][lane], taps, _WEIGHTS, first=first)

    def _load_weights(self, asm: HeliumAssembler, chunk: _Chunk, lane: int, pixel: int) -> None:
        width, places = self.geometry.input_width, self._weight_places
        if pixel and self._shifts_weights:
            asm.lanewise("vshl.i", 4, _WEIGHTS, _WEIGHTS, 8 * width)
            return
        offset = lane * len(places) + places[self._first_weight(chunk, pixel)]
        access = Access.whole(offset) if width == 1 else weight_access(width)
        asm.load(access, _WEIGHTS, NEXT_WEIGHTS[offset])

    def _finish(self, asm: HeliumAssembler, pixels: int) -> None:
        results, narrowing = _RESULTS[:pixels], self.rescaler.narrowing
        offsets = itertools.count(self.record.offset("parameters"), VECTOR_BYTES)
        parameters = (NEXT_WEIGHTS[offset] for offset in offsets)
        self.rescaler.finish(asm, SUMS[:pixels], results, _PARAMETER, parameters, ZERO_POINT)
        stores = [(result, OUTPUT) for result in results]
        if self.stacked:
            stores = [(results[1], _OUTPUT_BELOW), stores[0]]
        with asm.predicated(self._ragged):
            for result, pointer in stores:
                asm.store(narrowing.access, result, pointer.post(self.geometry.output_pixel_bytes))
