"""All output channels of one or two pixels, from input values that lie side by side.

A tile is two pixels by four channels, or one pixel by eight. Each chunk of 16 input bytes then
costs six loads for eight `vmladava`, or nine for eight. The last chunks of the input stay in
registers for all tiles.

    r0 r2 r4 r6      sums of the first pixel        q0 q1    a chunk of each pixel, then results
    r8 r10 r12 lr    sums of the second pixel       q2       weights, then parameters
    r1 r3            the two pixels' inputs         q3-q7    chunks that stay
    r5               the weights                    r9       the zero point, or the chunks left
    r7               the output                     r11      the tiles left

The packed weights hold, tile by tile, the weights in their order of use and then the parameters.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import (
    Q0,
    Q1,
    Q2,
    Q3,
    Q4,
    Q5,
    Q6,
    Q7,
    R0,
    R1,
    R3,
    R9,
    R11,
    Mem,
    QReg,
    Reg,
)
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.helium.isa import (
    BYTES,
    VECTOR_BYTES,
    Access,
    HeliumAssembler,
    vectors_for,
)
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, ChannelRescaler
from smidgen.cortex_m.kernels.helium.tile import (
    NEXT_WEIGHTS,
    OUTPUT,
    SUMS,
    ZERO_POINT,
    multiply,
    weight_access,
)
from smidgen.cortex_m.kernels.weights import Channels

INPUTS = R1.named("first pixel"), R3.named("second pixel")
_TILES, _CHUNKS = R11.named("tiles"), R9.named("chunks")
_PASSING = Q0.named("input, result"), Q1.named("input, result")
_WEIGHTS = Q2.named("weights, parameters")
_STAYING = tuple(register.named("input") for register in (Q3, Q4, Q5, Q6, Q7))
_SPARE = R0

_UNROLLED_PRODUCTS = 128
"""The most `vmladava` in a tile without a loop: about 1 KB of code."""

_SHORT_TILE = 2
"""Up to so many chunks, the loop over tiles is a cost worth halving."""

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
        weights_zero_point: Only for weights that are packed at run time, in whole chunks.
    """

    depth: int
    channels: int
    pixels: int
    width: int
    source: Access
    output_step: int
    rescaler: ChannelRescaler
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

    @property
    def packed_bytes(self) -> int:
        weights = self.channels * sum(map(self._weight_bytes, range(self._chunks)))
        return weights + ceil_div(self.channels, QUAD) * self.rescaler.vectors * VECTOR_BYTES

    def pack(self, channels: Channels) -> Tensor:
        rows = channels.values.flatten(1)
        rows = torch.nn.functional.pad(rows, (0, -self.depth % self._lanes))
        chunks = rows.unflatten(1, (-1, self._lanes)).transpose(0, 1)
        passing, last = self._passing_chunks, self._chunks - 1
        parameters = self.rescaler.parameters(channels)
        parts = []
        for first in range(0, self.channels, self._tile_channels):
            stop = first + self._tile_channels
            tile = chunks[:, first:stop]
            parts += [tile[passing:last], tile[last, :, : self._weight_bytes(last)], tile[:passing]]
            parts.append(parameters[first // QUAD : stop // QUAD])
        return torch.cat([part.flatten() for part in parts])

    def prepare(self, asm: HeliumAssembler, zero_point: Mem) -> None:
        """Once, before `emit` runs; r9 must then be left alone."""
        if not self._loops_over_chunks:
            asm.ldr(ZERO_POINT, zero_point)

    def emit(self, asm: HeliumAssembler, packed: Mem, zero_point: Mem) -> None:
        """Compute the pixels at `INPUTS`, which stay, and move `OUTPUT` past them."""
        asm.ldr(NEXT_WEIGHTS, packed)
        starts = self._sum_inputs(asm) if self.weights_zero_point else None
        self._load_staying(asm)
        tiles, rest = divmod(self.channels, self._tile_channels)
        unroll = 2 if self._chunks <= _SHORT_TILE and tiles % 2 == 0 else 1
        for count in asm.unrolled(tiles, unroll, _TILES):
            for _ in range(count):
                self._tile(asm, self._tile_channels, zero_point, starts)
        if rest:
            self._tile(asm, rest, zero_point, starts)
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
        most = _UNROLLED_PRODUCTS // (len(SUMS) * QUAD)
        if self._passing_chunks <= most * self.pixels // 2:
            return max(1, self._passing_chunks)
        return min(range(most // 2, 3, -1), key=lambda unroll: self._passing_chunks % unroll)

    @property
    def _loops_over_chunks(self) -> bool:
        return self._passing_chunks // self._unroll > 1

    def _tile(
        self, asm: HeliumAssembler, channels: int, zero_point: Mem, starts: Mem | None
    ) -> None:
        asm.comment(f"{channels} channels")
        if starts:
            for first, second in zip(*SUMS, strict=True):
                asm.ldrd(first, second, starts)
        staying = range(self._passing_chunks, self._chunks)
        for chunk in staying:
            step, fresh = self._weight_bytes(chunk), chunk == staying[0] and not starts
            self._accumulate(asm, channels, self._staying(chunk), step, first=fresh)
        self._accumulate_passing(asm, channels)
        if self._loops_over_chunks:
            asm.ldr(ZERO_POINT, zero_point)
        asm.comment("rescale and store")
        if self.pixels == 2:
            self._finish(asm, SUMS, channels)
        else:
            for sums, first in zip(SUMS, range(0, channels, QUAD), strict=False):
                self._finish(asm, [sums], min(QUAD, channels - first))

    def _accumulate_passing(self, asm: HeliumAssembler, channels: int) -> None:
        total = self._passing_chunks * VECTOR_BYTES
        walks = self._loops_over_chunks or not self.source.reaches(total - VECTOR_BYTES)
        pointers, vectors = INPUTS[: self.pixels], _PASSING[: self.pixels]
        offsets = itertools.count(0, VECTOR_BYTES)
        for count in asm.unrolled(self._passing_chunks, self._unroll, _CHUNKS):
            for offset in itertools.islice(offsets, count):
                addresses = [p.post(VECTOR_BYTES) if walks else p[offset] for p in pointers]
                self._accumulate(asm, channels, vectors, self._lanes, addresses=addresses)
        for pointer in pointers if walks else ():
            asm.add_constant(pointer, pointer, -total)

    def _accumulate(
        self,
        asm: HeliumAssembler,
        channels: int,
        inputs: Sequence[QReg],
        weight_step: int,
        *,
        first: bool = False,
        addresses: Sequence[Mem] = (),
    ) -> None:
        """One chunk. Loads stand between multiplies, with which they overlap."""
        sums = SUMS if self.pixels == 2 else [SUMS[0] + SUMS[1]]
        if addresses:
            asm.load_early(self.source, inputs[0], addresses[0])
        for channel in range(channels):
            asm.load(weight_access(self.width), _WEIGHTS, NEXT_WEIGHTS.post(weight_step))
            for pixel, vector in enumerate(inputs):
                if addresses and pixel == 1 and channel == 0:
                    asm.load(self.source, vector, addresses[1])
                multiply(asm, self.width, sums[pixel][channel], vector, _WEIGHTS, first=first)

    def _finish(self, asm: HeliumAssembler, sums: Sequence[tuple[Reg, ...]], lanes: int) -> None:
        vectors, narrowing = _PASSING[: self.pixels], self.rescaler.narrowing
        parameters = itertools.repeat(NEXT_WEIGHTS.post(VECTOR_BYTES))
        self.rescaler.finish(asm, sums, vectors, _WEIGHTS, parameters, ZERO_POINT)
        if lanes < QUAD:
            asm.enable_lanes(4, lanes, _SPARE)
        access = narrowing.access
        with asm.predicated(lanes < QUAD):
            if self.pixels == 2:
                asm.store(access, vectors[1], asm.address(access, OUTPUT, self.output_step, _SPARE))
            asm.store(access, vectors[0], OUTPUT.post(lanes * narrowing.width))
