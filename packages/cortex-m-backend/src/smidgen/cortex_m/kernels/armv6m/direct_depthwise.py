"""Depthwise convolution with small windows on a Cortex-M3, which reads inputs where they lie.

Nothing is staged. A tile is up to six neighbouring outputs, and runs over all channels. Three
weights stay in registers while the inputs that they meet pass by. A tile that reaches into the
padding at a side has code of its own, and a row of padding is one row of scratch.

    r0-r2   weights      r3-r5   inputs      r6   the channel's packed weights
    r7      the tile's first input in a row of taps            r8-r12, lr   sums
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import (
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    Reg,
    Routine,
    Thumb2Assembler,
    registers,
)
from smidgen.cortex_m.kernels.access import MAX_OFFSET, add_to, set_constant
from smidgen.cortex_m.kernels.armv6m.access import HIGH, add_word, keep
from smidgen.cortex_m.kernels.armv6m.split_rescale import SplitRescale
from smidgen.cortex_m.kernels.counts import even_size, round_up
from smidgen.cortex_m.kernels.geometry import Axis, Geometry
from smidgen.cortex_m.kernels.kernel import Call, Kernel, Layer, Loop, Scratch
from smidgen.cortex_m.kernels.packing import Codes, Record, Words, in_each_lane
from smidgen.cortex_m.kernels.weights import Channels

_WEIGHTS = registers("weight", 0, 1, 2)
_INPUTS = registers("input", 3, 4, 5)
_PACKED, _SOURCE = Reg(6, "packed weights"), Reg(7, "first input")
_SUMS = [register.named("sum") for register in HIGH]

_MOST_TAPS = 16
"""A larger window reads each input so often that it pays to stage it."""

_MOST_KINDS = 4
"""Of tiles in a row, each of which has its own code."""


class _Tile(NamedTuple):
    """Its outputs, and the positions inside the input, counted from its first tap."""

    outputs: int
    inside: range


def direct_depthwise(layer: Layer, channels: Channels) -> Iterator[Kernel]:
    geometry = Geometry.of_layer(layer).column_as_row()
    columns, tiles = geometry.columns, _tiles(geometry.columns)
    span = columns.span(tiles[0].outputs)
    plain = geometry.channels == geometry.depth
    in_bytes = geometry.input_width == geometry.output_width == 1
    small = 1 < geometry.taps <= _MOST_TAPS and span * geometry.depth - 1 <= MAX_OFFSET
    if not (layer.target.thumb2 and plain and in_bytes and small):
        return
    rescale = SplitRescale.of(channels)
    if rescale is None or len(set(tiles)) > _MOST_KINDS:
        return
    shape = _Shape(replace(geometry, batch=1), rescale, channels.input_zero_point)

    def contents() -> dict[str, Tensor]:
        words = torch.tensor([*map(rescale.words, channels.rescales)])
        return {"bias": channels.bias, "rescale": words, "taps": channels.values}

    arguments = (
        *geometry.images,
        Scratch(),
        shape.record.data(len(channels), contents),
    )
    yield Kernel(
        "thumb2 direct depthwise",
        (Loop(geometry.batch, (Call(_routine(shape), arguments),)),),
        shape.scratch_bytes,
        (geometry.lead(tiles[0].outputs, period=columns.size),),
    )


def _tiles(columns: Axis) -> list[_Tile]:
    """Those of one row, as even as they can be."""
    size, tiles = even_size(columns.size, len(_SUMS)), []
    for first in range(0, columns.size, size):
        outputs, start = min(size, columns.size - first), columns.position(first)
        span = columns.span(outputs)
        tiles.append(_Tile(outputs, range(max(0, -start), min(span, columns.extent - start))))
    return tiles


@dataclass(frozen=True)
class _Shape:
    """All that the code depends on."""

    geometry: Geometry
    rescale: SplitRescale
    padding: int

    @property
    def record(self) -> Record:
        """A channel's packed weights."""
        return Record(bias=Words(1), rescale=Words(2), taps=Codes(self.geometry.taps))

    @property
    def scratch_bytes(self) -> int:
        return round_up(self.geometry.input_row_bytes, 4) if self.geometry.rows.padded else 0


@lru_cache(maxsize=256)
def _routine(shape: _Shape) -> Routine:
    return _Generator(shape).finish()


class _Generator:
    def __init__(self, shape: _Shape) -> None:
        self.shape, self.geometry = shape, shape.geometry
        rows, columns = shape.geometry.rows, shape.geometry.columns
        self.asm = asm = Thumb2Assembler(
            f"direct_depthwise_{shape.geometry.window_text}",
            f"Depthwise convolution from {rows.extent}x{columns.extent} to "
            f"{rows.size}x{columns.size}. Arguments: input, output, scratch, weights.",
        )
        self.image, self.output, self.padding_row, self.packed = keep(asm, R0, R1, R2, R3)
        asm.add_constant(R3, R3, shape.geometry.depth * shape.record.nbytes)
        (self.packed_end,) = keep(asm, R3)
        # From each row of taps to the next, and from the last to the next channel's first.
        self.distances = [asm.local() for _ in range(rows.kernel)]

    def finish(self) -> Routine:
        asm, geometry = self.asm, self.geometry
        rows, y = geometry.rows, asm.local()
        if rows.padded:
            asm.constant(R0, in_each_lane(self.shape.padding, 1))
            with asm.loop(R1, self.shape.scratch_bytes // 4):
                asm.str_(R0, R2.post(4))
        set_constant(asm, y, rows.position(0) * geometry.input_row_bytes, R0)
        with asm.loop(asm.local(), rows.size, spare=R0):
            asm.ldr(R0, y)
            self._find_rows(R0)
            add_to(asm, y, rows.stride * geometry.input_row_bytes, R0, R1)
            asm.add_constant(_SOURCE, _SOURCE, geometry.columns.position(0) * geometry.depth)
            for tile, equal in groupby(_tiles(geometry.columns)):
                with asm.loop(asm.local(), len([*equal]), spare=R0):
                    self._tile(tile)
        return asm.finish()

    def _find_rows(self, y: Reg) -> None:
        """Point `_SOURCE` at the first row of taps, and note the distances between the rows."""
        asm, geometry = self.asm, self.geometry
        image, image_bytes, previous, row = R1, R2, R3, R4
        asm.ldr(image, self.image)
        if not geometry.rows.padded:
            asm.adds(_SOURCE, image, y)
            return
        asm.constant(image_bytes, geometry.input_image_bytes)
        for index in range(geometry.rows.kernel):
            asm.ldr(row, self.padding_row)
            asm.cmp(y, image_bytes)
            asm.when("lo", "add", row, image, y)
            asm.add_constant(y, y, geometry.rows.dilation * geometry.input_row_bytes)
            if index:
                asm.subs(previous, row, previous)
                asm.str_(previous, self.distances[index - 1])
            else:
                asm.mov(_SOURCE, row)
            asm.mov(previous, row)
        asm.subs(row, _SOURCE, row)
        asm.adds(row, row, 1)
        asm.str_(row, self.distances[-1])

    def _tile(self, tile: _Tile) -> None:
        asm, geometry, sums = self.asm, self.geometry, _SUMS[: tile.outputs]
        across = geometry.columns.kernel
        asm.ldr(_PACKED, self.packed)
        channel = asm.place("channel")
        asm.comment("The bias waits in the last sum until the first tap has added it to all.")
        asm.ldr(sums[-1], _PACKED[self.shape.record.offset("bias")])
        for row in range(geometry.rows.kernel):
            for first in range(0, across, len(_WEIGHTS)):
                self._multiply(tile, row, range(across)[first : first + len(_WEIGHTS)], sums)
            self._leave_row(row)
        self._store(sums)
        asm.adds(_PACKED, _PACKED, self.shape.record.nbytes)
        asm.cmp(_PACKED, R5)
        asm.branch(channel, "ne", turns=geometry.depth)
        add_to(asm, self.output, (tile.outputs - 1) * geometry.depth, R0, R1)
        passed = tile.outputs * geometry.columns.stride
        asm.add_constant(_SOURCE, _SOURCE, (passed - 1) * geometry.depth)

    def _multiply(self, tile: _Tile, row: int, taps: range, sums: Sequence[Reg]) -> None:
        """Add the products of up to three taps of a row. Loads in a row take a cycle less."""
        asm, columns = self.asm, self.geometry.columns
        products: dict[int, list[tuple[Reg, Reg, Reg]]] = defaultdict(list)
        for output, total in enumerate(sums):
            for tap, weight in zip(taps, _WEIGHTS, strict=False):
                addend = total if row or tap else sums[-1]
                position = output * columns.stride + tap * columns.dilation
                products[position].append((total, weight, addend))
        for tap, weight in zip(taps, _WEIGHTS, strict=False):
            asm.ldrsb(weight, _PACKED[self.shape.record.offset("taps", row * columns.kernel + tap)])
        positions = sorted(products)
        for first in range(0, len(positions), len(_INPUTS)):
            loaded = [*zip(positions[first:], _INPUTS, strict=False)]
            for position, code in loaded:
                if position in tile.inside:
                    asm.ldrsb(code, _SOURCE[position * self.geometry.depth])
            for position, code in loaded:
                if position not in tile.inside:
                    asm.constant(code, self.shape.padding)
                for total, weight, addend in products[position]:
                    asm.mla(total, code, weight, addend)

    def _leave_row(self, row: int) -> None:
        rows = self.geometry.rows
        if rows.padded:
            add_word(self.asm, _SOURCE, self.distances[row], R0)
        else:
            down = rows.dilation * self.geometry.input_row_bytes
            distance = down if row < rows.kernel - 1 else 1 - row * down
            self.asm.add_constant(_SOURCE, _SOURCE, distance)

    def _store(self, sums: Sequence[Reg]) -> None:
        """Leaves the end of the packed weights in r5."""
        asm, rescale = self.asm, self.shape.rescale
        words, addend, spare, output = (R0, R1), R2, R3, R4
        asm.ldr(output, self.output)
        asm.ldr(R5, self.packed_end)
        for index, word in enumerate(words):
            asm.ldr(word, _PACKED[self.shape.record.offset("rescale", index)])
        asm.constant(addend, rescale.addend)
        for index, total in enumerate(sums):
            rescale.apply(asm, total, words, addend, spare)
            asm.strb(total, output[index * self.geometry.depth])
        asm.adds(output, output, 1)
        asm.str_(output, self.output)
