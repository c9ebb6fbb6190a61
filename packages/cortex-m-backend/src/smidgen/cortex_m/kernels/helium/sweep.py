"""Four channels at a time go over many pixels: the loops of `Dense`, the other way round.

With few products for each output, `Dense` spends much of its time on starting and ending a pair of
pixels. Here the loop runs on from pair to pair, the four channels' parameters stay in registers,
and so do their weights if a window is one chunk. The tile is the same: see `tile`.

    r1 r3   the two pixels' inputs     r5   the four channels' record     r9    the zero point
    r7      their output               r11  the turns left
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R0, Mem, QReg, Reg
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.helium.isa import (
    VECTOR_BYTES,
    VECTORS,
    WORDS,
    Access,
    HeliumAssembler,
    unaligned_share,
)
from smidgen.cortex_m.kernels.helium.pipelining import pipelined
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, ChannelRescaler
from smidgen.cortex_m.kernels.helium.tile import (
    NEXT_WEIGHTS,
    OUTPUT,
    SUMS,
    ZERO_POINT,
    lane_order,
    multiply,
    weight_access,
)
from smidgen.cortex_m.kernels.kernel import Data
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels

_INPUTS = Reg(1, "first pixel"), Reg(3, "second pixel")
_TURNS, _SPARE = Reg(11, "pairs"), R0

MOST_CHUNKS = 10
"""A tile is written out. With more chunks than this, `Dense` is within a few per cent."""

_CHUNKS_PER_TURN = 8
"""Tiles are unrolled until a turn of their loop has about so many chunks."""

_MOST_TILES_PER_TURN = 4

_EARLY_CHUNKS = 2
"""The loop turns after so many of a tile's chunks, where the least work is waiting."""


class SweptPixels(NamedTuple):
    """The pixels of one sweep, as rows of equal length. Steps are bytes."""

    rows: int
    columns: int
    input_row_step: int
    input_step: int
    output_step: int


class SweepFrame(NamedTuple):
    """Words in the routine's frame: the first pixel's input and output, and the weights."""

    source: Mem
    target: Mem
    weights: Mem


@dataclass(frozen=True)
class Sweep:
    """The code for one shape.

    Attributes:
        runs: Where each run of a window's values starts, in bytes from the first.
        run_length: The values of each. Zero weights fill up its last chunk.
        width: The bytes of an input value.
        source: How to load inputs, given how they are aligned.
    """

    path: SweptPixels
    runs: tuple[int, ...]
    run_length: int
    channels: int
    width: int
    source: Access
    rescaler: ChannelRescaler

    @property
    def possible(self) -> bool:
        return len(self.chunks) <= MOST_CHUNKS and self.channels >= QUAD

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.width

    @cached_property
    def chunks(self) -> list[int]:
        """The offset of each in the input."""
        run_bytes = self.run_length * self.width
        return [run + at for run in self.runs for at in range(0, run_bytes, VECTOR_BYTES)]

    @property
    def _quads(self) -> Tiling:
        return Tiling(self.channels, QUAD)

    @property
    def unaligned_accesses(self) -> float:
        pixels = self._quads.tiles * self.path.rows * self.path.columns
        loads = len(self.chunks) * unaligned_share(self.source.size)
        return pixels * (loads + unaligned_share(self.channels * self.rescaler.narrowing.width))

    @cached_property
    def record(self) -> Record:
        """Of four channels: the parameters, and chunk by chunk each channel's weights."""
        return Record(
            parameters=Words(QUAD * self.rescaler.vectors),
            weights=Codes(len(self.chunks) * QUAD * self.lanes),
        )

    def packed(self, channels: Channels) -> Data:
        """The last four channels overlap those before them."""

        def contents() -> dict[str, Tensor]:
            quads = channels.pick(self._quads.members().flatten())
            runs = quads.values.reshape(-1, QUAD, len(self.runs), self.run_length)
            runs = torch.nn.functional.pad(runs, (0, -self.run_length % self.lanes))
            chunks = runs.reshape(len(runs), QUAD, -1, self.lanes).transpose(1, 2)
            return {"parameters": self.rescaler.parameters(quads), "weights": chunks}

        return self.record.data(self._quads.tiles, contents)

    def emit(self, asm: HeliumAssembler, frame: SweepFrame) -> None:
        """All channels of all pixels. `ZERO_POINT` must be loaded, and the frame stays as it is."""
        width, done = self.rescaler.narrowing.width, asm.local()
        last = (self.channels - QUAD) * width
        asm.ldr(NEXT_WEIGHTS, frame.weights)
        asm.constant(_SPARE, 0)
        again = asm.place("four_channels")
        asm.str_(_SPARE, done)
        if self.channels % QUAD:
            asm.compare(_SPARE, last, OUTPUT)
            with asm.skip_if("le", taken=1 - 1 / self._quads.tiles):
                asm.constant(_SPARE, last)
        asm.ldrd(_INPUTS[0], OUTPUT, frame.source)
        asm.add(OUTPUT, OUTPUT, _SPARE)
        _Writer(self, asm).quad()
        asm.ldr(_SPARE, done)
        asm.add_constant(NEXT_WEIGHTS, NEXT_WEIGHTS, self.record.nbytes)
        asm.adds(_SPARE, _SPARE, QUAD * width)
        asm.compare(_SPARE, self.channels * width, OUTPUT)
        asm.branch(again, "lt", turns=self._quads.tiles)


class _Writer:
    """Four channels of all pixels."""

    def __init__(self, sweep: Sweep, asm: HeliumAssembler) -> None:
        self._sweep, self._asm = sweep, asm
        self._chunks = sweep.chunks
        self._weights_stay = len(self._chunks) == 1
        self._staying = VECTORS[: QUAD if self._weights_stay else min(sweep.rescaler.vectors, 2)]
        self._pixels = 0  # of one loop

    def quad(self) -> None:
        asm, path = self._asm, self._sweep.path
        most = min(ceil_div(_CHUNKS_PER_TURN, len(self._chunks)), _MOST_TILES_PER_TURN)
        periods: Sequence[int] = range(ceil_div(most + 1, 2), most + 1)
        rows, self._pixels = path.rows, path.columns
        pairs_until_alike = path.columns if path.columns % 2 else path.columns // 2
        if rows > 1 and pairs_until_alike <= most + 1:  # the loop can run on from row to row
            rows, self._pixels, periods = 1, path.rows * path.columns, [pairs_until_alike]
        self._load_staying()
        with asm.loop(asm.local(), rows, spare=_SPARE):
            asm.add_constant(_INPUTS[1], _INPUTS[0], self._offset(1))
            pool = VECTORS[len(self._staying) :]
            with asm.scheduled(pool, pointers=[*_INPUTS, OUTPUT, NEXT_WEIGHTS]):
                pipelined(
                    [self._begin, self._finish],
                    ceil_div(self._pixels, 2),
                    periods,
                    partial(asm.loop, _TURNS),
                    last_differs=rows > 1 or self._pixels % 2 == 1,
                )

    def _load_staying(self) -> None:
        for index, vector in enumerate(self._staying):
            if self._weights_stay:
                self._asm.load(*self._weights(0, index, vector.named("weights")))
            else:
                self._asm.load(WORDS, vector.named("parameters"), self._parameter(index))

    def _parameter(self, index: int) -> Mem:
        return NEXT_WEIGHTS[self._sweep.record.offset("parameters", QUAD * index)]

    def _weights(self, chunk: int, channel: int, vector: QReg) -> tuple[Access, QReg, Mem]:
        sweep = self._sweep
        offset = sweep.record.offset("weights", (chunk * QUAD + channel) * sweep.lanes)
        return weight_access(sweep.width), vector, NEXT_WEIGHTS[offset]

    def _offset(self, pixel: int) -> int:
        """Of a pixel's window in the input."""
        path = self._sweep.path
        row, column = divmod(pixel, path.columns)
        return row * path.input_row_step + column * path.input_step

    def _pair(self, tile: int) -> range:
        return range(2 * tile, min(2 * tile + 2, self._pixels))

    def _begin(self, tile: int) -> None:
        """The first chunks, whose products hide the rescaling of the tile before."""
        self._multiply(tile, range(len(self._chunks))[:_EARLY_CHUNKS])

    def _multiply(self, tile: int, chunks: range) -> None:
        asm, sweep, sides = self._asm, self._sweep, range(len(self._pair(tile)))
        for chunk in chunks:
            if self._weights_stay:
                for side in sides:
                    x = self._input(tile, side, chunk)
                    for lane in lane_order(QUAD):
                        total = SUMS[side][lane]
                        multiply(asm, sweep.width, total, x, self._staying[lane], first=True)
                continue
            inputs = [self._input(tile, side, chunk) for side in sides]
            for lane in lane_order(QUAD):
                weights = asm.vector("weights")
                asm.load(*self._weights(chunk, lane, weights))
                for x, sums in zip(inputs, SUMS, strict=False):
                    multiply(asm, sweep.width, sums[lane], x, weights, first=chunk == 0)

    def _input(self, tile: int, side: int, chunk: int) -> QReg:
        """Load a chunk of a pixel, and move on to the next that its side needs."""
        pair = self._pair(tile)
        to_next_pixel = self._offset(pair.stop + side) - self._offset(pair.start + side)
        step = [*self._chunks, to_next_pixel][chunk + 1] - self._chunks[chunk]
        return self._asm.fetch_vector(self._sweep.source, _INPUTS[side].post(step), "input")

    def _parameters(self) -> Iterator[QReg]:
        staying: Sequence[QReg] = () if self._weights_stay else self._staying
        yield from staying
        for index in range(len(staying), self._sweep.rescaler.vectors):
            yield self._asm.fetch_vector(WORDS, self._parameter(index), "parameters")

    def _finish(self, tile: int) -> None:
        asm, rescaler, step = self._asm, self._sweep.rescaler, self._sweep.path.output_step
        self._multiply(tile, range(len(self._chunks))[_EARLY_CHUNKS:])
        results = [asm.vector("result") for _ in self._pair(tile)]
        for result, sums in zip(results, SUMS, strict=False):
            asm.pack(result, sums)
        rescaler.apply(asm, results, self._parameters(), ZERO_POINT)
        if rescaler.narrowing.clamps:
            rescaler.narrowing.clamp(asm, results, asm.vector("limit"), SUMS[-1][-1])
        for result in results:
            asm.store(rescaler.narrowing.access, result, OUTPUT[0])
            asm.add_constant(OUTPUT, OUTPUT, step)
