"""All output channels of one or two pixels, from input values that lie side by side.

A tile is two pixels by four channels, or one pixel by eight. Each chunk of 16 input bytes then
costs six loads for eight `vmladava`, or nine for eight. The last chunks of the input stay in
registers for all tiles. A tile begins with those, and meanwhile the one before it is rescaled.

    r0 r2 r4 r6      sums of the first pixel        q0 q1    a chunk of each pixel, then results
    r8 r10 r12 lr    sums of the second pixel       q2       weights
    r1 r3            the two pixels' inputs         q3-q6    chunks that stay
                                                    q7       parameters
    r5               the weights                    r9       the zero point, or the chunks left
    r7               the output                     r11      the tiles left

The packed weights hold, tile by tile, the weights in their order of use and then the parameters.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R0, Mem, QReg, Reg
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.helium.isa import (
    BYTES,
    VECTOR_BYTES,
    Access,
    HeliumAssembler,
    unaligned_share,
    vectors_for,
)
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, ChannelRescaler
from smidgen.cortex_m.kernels.helium.tile import (
    NEXT_WEIGHTS,
    OUTPUT,
    SUMS,
    ZERO_POINT,
    emit_tiles,
    lane_order,
    multiply,
    weight_access,
)
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.weights import Channels

INPUTS = Reg(1, "first pixel"), Reg(3, "second pixel")
_CHUNKS = Reg(9, "chunks")
_PASSING = QReg(0, "input, result"), QReg(1, "input, result")
_WEIGHTS, _PARAMETER = QReg(2, "weights"), QReg(7, "parameters")
_STAYING = tuple(QReg(number, "input") for number in (3, 4, 5, 6))
_SPARE = R0

_UNROLLED_CHUNKS, _UNROLLED_CHUNKS_IF_SMALL = 16, 4
"""The most passing chunks in a tile without a loop. 16 make about 1 KB of code."""

_CHUNKS_PER_TURN = 8
"""Short tiles are unrolled until a turn of their loop has so many chunks."""

_CHEAP_PADDING = 256
"""Up to so many bytes, zero weights are a better way to end a row than a predicated load."""


@dataclass(frozen=True)
class Dense:
    """The code for one shape.

    Attributes:
        depth: The values that each sum covers.
        pixels: How many are computed together: 1 or 2.
        width: The bytes of an input value.
        source: How to load inputs, given how they are aligned.
        output_step: The bytes from one pixel's output to the next one's.
        small: Whether to give up speed for less code.
        weights_zero_point: Only for weights that are packed at run time, in whole chunks.
    """

    depth: int
    channels: int
    pixels: int
    width: int
    source: Access
    output_step: int
    rescaler: ChannelRescaler
    small: bool = False
    weights_zero_point: int | None = None

    @property
    def _lanes(self) -> int:
        return VECTOR_BYTES // self.width

    @property
    def _tile_channels(self) -> int:
        return len(SUMS) * QUAD // self.pixels

    @property
    def _chunks(self) -> int:
        return ceil_div(self.depth, self._lanes)

    @property
    def _passing_chunks(self) -> int:
        """How many chunks each tile loads anew. They come first in the input."""
        return max(0, self._chunks - len(_STAYING) // self.pixels)

    @property
    def chunk_order(self) -> list[int]:
        return [*range(self._passing_chunks, self._chunks), *range(self._passing_chunks)]

    @property
    def buffered(self) -> bool:
        """Whether all input is in registers before any output is written."""
        return self._passing_chunks == 0

    @property
    def unaligned_loads(self) -> float:
        """The loads of inputs in one step that do not start on a word, on average."""
        tiles = ceil_div(self.channels, self._tile_channels)
        loads = self.pixels * (self._chunks + (tiles - 1) * self._passing_chunks)
        return loads * unaligned_share(self.source.size)

    @cached_property
    def _masked_lanes(self) -> int:
        """The lanes of a last chunk whose other lanes are zeroed, to save padding the weights."""
        lanes = self.depth % self._lanes if self.weights_zero_point is None else 0
        padding = (self._lanes - lanes) // 4 * 4 * self.channels
        return lanes if padding > _CHEAP_PADDING else 0

    def _weight_bytes(self, chunk: int) -> int:
        """What one channel's weights for a chunk take, which keeps the next ones word-aligned."""
        masked = chunk == self._chunks - 1 and self._masked_lanes
        return round_up(self._masked_lanes, 4) if masked else self._lanes

    def _record(self, channels: int) -> Record:
        """Of a tile."""
        weights = channels * sum(map(self._weight_bytes, range(self._chunks)))
        parameters = round_up(channels, QUAD) * self.rescaler.vectors
        return Record(weights=Codes(weights), parameters=Words(parameters))

    @property
    def _tiles(self) -> list[tuple[range, Record]]:
        """The channels of the whole tiles and those of a last one, each with their record."""
        size = self._tile_channels
        whole = self.channels // size * size
        spans = range(whole), range(whole, self.channels)
        return [(span, self._record(min(len(span), size))) for span in spans if span]

    @property
    def packed_bytes(self) -> int:
        size = self._tile_channels
        return sum(ceil_div(len(span), size) * record.nbytes for span, record in self._tiles)

    def pack(self, channels: Channels) -> Tensor:
        parts = []
        for span, record in self._tiles:
            picked = channels.pick(slice(span.start, span.stop))
            rows = torch.nn.functional.pad(picked.values.flatten(1), (0, -self.depth % self._lanes))
            tiles = rows.view(-1, min(len(span), self._tile_channels), self._chunks, self._lanes)
            chunks = [
                tiles[:, :, at, : self._weight_bytes(at)].flatten(1) for at in self.chunk_order
            ]
            parameters = self.rescaler.parameters(picked)
            parts.append(record.pack(weights=torch.cat(chunks, 1), parameters=parameters))
        return torch.cat(parts)

    def prepare(self, asm: HeliumAssembler, zero_point: Mem) -> None:
        """Once, before `emit` runs; r9 must then be left alone."""
        if not self._loops_over_chunks:
            asm.ldr(ZERO_POINT, zero_point)

    def emit(self, asm: HeliumAssembler, packed: Mem, zero_point: Mem) -> None:
        """Compute the pixels at `INPUTS`, which stay, and move `OUTPUT` past them."""
        asm.ldr(NEXT_WEIGHTS, packed)
        starts = self._sum_inputs(asm) if self.weights_zero_point else None
        asm.comment("load the chunks that stay, then sum tile by tile")
        self._load_staying(asm)
        tiles, rest = divmod(self.channels, self._tile_channels)
        with asm.scheduled(pointers=[NEXT_WEIGHTS, OUTPUT, *INPUTS]):
            if tiles:
                size = self._tile_channels
                emit_tiles(
                    asm,
                    tiles,
                    0 if self.small else ceil_div(_CHUNKS_PER_TURN, self._chunks),
                    begin=partial(self._accumulate_staying, asm, size, starts),
                    carry_on=partial(self._accumulate_passing, asm, size, zero_point),
                    finish=partial(self._finish, asm, size),
                )
            if rest:
                self._accumulate_staying(asm, rest, starts)
                self._accumulate_passing(asm, rest, zero_point)
                self._finish(asm, rest)
            written = self.channels * self.rescaler.narrowing.width
            asm.add_constant(OUTPUT, OUTPUT, self.pixels * self.output_step - written)

    def _sum_inputs(self, asm: HeliumAssembler) -> Mem:
        """Work out what the weights' zero point takes from each pixel's sums."""
        starts, (first, second, place, count) = asm.local(8), SUMS[0]
        asm.constant(count, self.depth)
        for total, pointer in zip((first, second), INPUTS, strict=True):
            asm.mov(place, pointer)
            asm.constant(total, 0)
            with asm.element_loop(1, count, vectors_for(self.depth)):
                asm.load_next(BYTES, _PASSING[0], place, VECTOR_BYTES)
                asm.emit("vaddva.s8", total, _PASSING[0])
        asm.constant(count, -(self.weights_zero_point or 0))
        asm.muls(first, count, first)
        asm.muls(second, count, second)
        asm.strd(first, second, starts)
        return starts

    def _staying(self, chunk: int) -> Sequence[QReg]:
        start = (chunk - self._passing_chunks) * self.pixels
        return _STAYING[start : start + self.pixels]

    def _load_staying(self, asm: HeliumAssembler) -> None:
        if self._masked_lanes:
            asm.enable_lanes(self.width, self._masked_lanes, _SPARE)
        for chunk in range(self._passing_chunks, self._chunks):
            with asm.predicated(chunk == self._chunks - 1 and self._masked_lanes > 0):
                for vector, pointer in zip(self._staying(chunk), INPUTS, strict=False):
                    address = asm.address(self.source, pointer, chunk * VECTOR_BYTES, _SPARE)
                    asm.load(self.source, vector, address)

    @property
    def _unroll(self) -> int:
        """The passing chunks per turn of their loop."""
        most = _UNROLLED_CHUNKS_IF_SMALL if self.small else _UNROLLED_CHUNKS
        if self._passing_chunks <= most * self.pixels // 2:
            return max(1, self._passing_chunks)
        choices = range(most // 2, most // 4 - 1, -1)
        return min(choices, key=lambda unroll: self._passing_chunks % unroll)

    @property
    def _loops_over_chunks(self) -> bool:
        return self._passing_chunks // self._unroll > 1

    def _accumulate_staying(self, asm: HeliumAssembler, channels: int, starts: Mem | None) -> None:
        if starts:
            for first, second in zip(*SUMS, strict=True):
                asm.ldrd(first, second, starts)
        staying = range(self._passing_chunks, self._chunks)
        for chunk in staying:
            step, fresh = self._weight_bytes(chunk), chunk == staying[0] and not starts
            self._accumulate(asm, channels, self._staying(chunk), step, first=fresh)
        if self._passing_chunks:
            self._load_passing(asm, 0)

    def _load_passing(self, asm: HeliumAssembler, pixel: int) -> None:
        asm.load(self.source, _PASSING[pixel], INPUTS[pixel].post(VECTOR_BYTES))

    def _accumulate_passing(self, asm: HeliumAssembler, channels: int, zero_point: Mem) -> None:
        """The first pixel is loaded a chunk ahead, so that no turn starts with two loads."""
        chunks, vectors = self._passing_chunks, _PASSING[: self.pixels]
        turns = chunks // self._unroll if self._loops_over_chunks else 0
        rest = chunks - turns * self._unroll

        def chunk(*, load_next: bool) -> None:
            if self.pixels == 2:
                self._load_passing(asm, 1)
            self._accumulate(asm, channels, vectors, self._lanes, first=False)
            if load_next:
                self._load_passing(asm, 0)

        if turns:
            with asm.loop(_CHUNKS, turns):
                for _ in range(self._unroll):
                    chunk(load_next=True)
        for index in range(rest):
            chunk(load_next=index < rest - 1)
        loads = (chunks + 1 if turns and not rest else chunks), chunks
        for pointer, count in zip(INPUTS[: self.pixels], loads, strict=False):
            asm.add_constant(pointer, pointer, -count * VECTOR_BYTES)
        if self._loops_over_chunks:
            asm.ldr(ZERO_POINT, zero_point)

    def _accumulate(
        self, asm: HeliumAssembler, channels: int, inputs: Sequence[QReg], step: int, *, first: bool
    ) -> None:
        """One chunk, whose weights for each channel are `step` bytes apart."""
        sums = SUMS if self.pixels == 2 else [SUMS[0] + SUMS[1]]
        for channel in lane_order(channels):
            asm.load(weight_access(self.width), _WEIGHTS, NEXT_WEIGHTS[channel * step])
            for pixel, vector in enumerate(inputs):
                multiply(asm, self.width, sums[pixel][channel], vector, _WEIGHTS, first=first)
        asm.add_constant(NEXT_WEIGHTS, NEXT_WEIGHTS, channels * step)

    def _finish(self, asm: HeliumAssembler, channels: int) -> None:
        if self.pixels == 2:
            self._finish_quad(asm, SUMS, _PASSING, channels)
            return
        for sums, vector, first in zip(SUMS, _PASSING, range(0, channels, QUAD), strict=False):
            self._finish_quad(asm, [sums], [vector], min(QUAD, channels - first))

    def _finish_quad(
        self,
        asm: HeliumAssembler,
        sums: Sequence[tuple[Reg, ...]],
        vectors: Sequence[QReg],
        lanes: int,
    ) -> None:
        narrowing = self.rescaler.narrowing
        parameters = itertools.repeat(NEXT_WEIGHTS.post(VECTOR_BYTES))
        self.rescaler.finish(asm, sums, vectors, _PARAMETER, parameters, ZERO_POINT)
        if lanes < QUAD:
            asm.enable_lanes(4, lanes, _SPARE)
        with asm.predicated(lanes < QUAD):
            for pixel, vector in enumerate(vectors):
                asm.store(narrowing.access, vector, OUTPUT[pixel * self.output_step])
        asm.add_constant(OUTPUT, OUTPUT, lanes * narrowing.width)
