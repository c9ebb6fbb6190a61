"""Chooses the block of a depthwise convolution: its rows, its columns and its staged channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product

import torch
from torch import Tensor

from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.block import Block, Direction
from smidgen.cortex_m.kernels.dsp.instructions import MAX_OFFSET
from smidgen.cortex_m.kernels.dsp.prices import with_ram_price
from smidgen.cortex_m.kernels.dsp.staging import Rectangle, Side
from smidgen.cortex_m.kernels.geometry import Axis, Geometry, steps_lead
from smidgen.cortex_m.kernels.tiling import Tiling

_MAX_OUTPUTS = 18
_MAX_INSTRUCTIONS = 250
"""A block of more than one output stays within a 1 KB flash cache."""

_MAX_CHUNK, _MAX_OVERREAD = 128, 15


@dataclass(frozen=True)
class Span:
    """A block's `outputs` along one axis, and the input cells that it stages for them."""

    axis: Axis
    outputs: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.axis.size, self.outputs)

    @property
    def pitch(self) -> int:
        """The input positions from one cell to the next."""
        stride, dilation = self.axis.stride, self.axis.dilation
        return math.gcd(stride * (self.outputs > 1), dilation * (self.axis.kernel > 1)) or 1

    @cached_property
    def cells(self) -> range:
        """The staged cells. A block that spans the axis knows its padding, and leaves it out."""
        axis = self.axis
        count = ((self.outputs - 1) * axis.stride + axis.reach - 1) // self.pitch + 1
        if self.blocks > 1:
            return range(count)
        return Axis(axis.extent, 1, count, 1, self.pitch, axis.before).taps(0)

    @property
    def first(self) -> int:
        """The input position of the first block's first cell."""
        return self.cells.start * self.pitch - self.axis.before

    def starts(self) -> Tensor:
        """Each block's first output. The last block overlaps the one before."""
        return Tiling(self.axis.size, self.outputs).starts()

    def side(self, unit: int) -> Side:
        return Side(len(self.cells), self.pitch * unit, self.axis.extent * unit)

    def direction(self, cell_bytes: int, output_bytes: int) -> Direction:
        stride, dilation = (max(1, n // self.pitch) for n in (self.axis.stride, self.axis.dilation))
        taps = self.axis.kernel
        return Direction(self.outputs, taps, stride, dilation, self.cells, cell_bytes, output_bytes)


@dataclass(frozen=True)
class Blocking:
    """One way to divide a layer.

    Attributes:
        chunk_bytes: What is staged of each pixel at a time, in whole words.
        upright: Whether lines run down the columns rather than along the rows.
    """

    shape: Geometry
    rows: Span
    columns: Span
    chunk_bytes: int
    upright: bool

    @property
    def chunk(self) -> int:
        """The channels that are staged together."""
        return self.chunk_bytes // self.shape.input_width

    @property
    def chunks(self) -> int:
        return ceil_div(self.shape.depth, self.chunk)

    @property
    def overread(self) -> int:
        return -self.shape.input_pixel_bytes % self.chunk_bytes

    @cached_property
    def rectangle(self) -> Rectangle:
        shape = self.shape
        return Rectangle(
            self.rows.side(shape.input_row_bytes),
            self.columns.side(shape.input_pixel_bytes),
            self.chunk_bytes,
            aligned=shape.input_pixel_bytes % 4 == 0,
            padded=any(span.axis.padded and span.blocks > 1 for span in (self.rows, self.columns)),
        )

    @cached_property
    def block(self) -> Block:
        row_bytes = len(self.columns.cells) * self.chunk_bytes
        down = self.rows.direction(row_bytes, self.shape.output_row_bytes)
        right = self.columns.direction(self.chunk_bytes, self.shape.output_pixel_bytes)
        along, across = (down, right) if self.upright else (right, down)
        return Block(along, across, self.shape.input_width)

    def cost(self) -> float:
        """The instructions of one image, raised by the price of the RAM that it takes."""
        shape, rectangle = self.shape, self.rectangle
        words = self.chunk_bytes // 4
        loads = ceil_div(words, 8) if rectangle.aligned else words
        # A word that is copied takes two cycles, however few instructions: count half of them.
        cell = 4 + 2 * rectangle.padded + loads + ceil_div(words, 8) + words
        staging = 15 + rectangle.rows.cells * (12 + rectangle.columns.cells * cell)
        block = 20 + self.chunks * staging + shape.depth * self.block.instructions
        # Output may replace the input that a block has staged, once no other block needs it.
        staged_whole = self.chunks == 1 and self.columns.blocks == 1
        rows_ahead = -shape.rows.size % self.rows.outputs if staged_whole else self.rows.outputs
        ram = rectangle.nbytes + rows_ahead * shape.output_row_bytes
        instructions = self.rows.blocks * self.columns.blocks * block
        return with_ram_price(instructions, ram, shape.input_image_bytes)

    def lead(self) -> int:
        shape, rows, columns = self.shape, self.rows.starts(), self.columns.starts()
        images = torch.arange(shape.batch)[:, None, None] * shape.rows.size
        first = ((images + rows[:, None]) * shape.columns.size + columns).flatten()
        beyond = first + (self.rows.outputs - 1) * shape.columns.size + self.columns.outputs
        written = beyond * shape.output_pixel_bytes
        return steps_lead(shape.first_reads()[first], written, buffered=self.chunks == 1)


@lru_cache(maxsize=256)
def best_blocking(shape: Geometry, most: int) -> Blocking | None:
    """The cheapest blocking, or None if not even one window can be staged."""
    return min(_blockings(shape, most), key=Blocking.cost, default=None)


def _blockings(shape: Geometry, most: int) -> Iterator[Blocking]:
    for rows, columns in product(_spans(shape.rows, most), _spans(shape.columns, most)):
        outputs, cells = rows.outputs * columns.outputs, len(rows.cells) * len(columns.cells)
        if outputs > most or not cells:
            continue
        chunks = _chunks(shape.input_pixel_bytes, min(_MAX_CHUNK, (MAX_OFFSET + 1) // cells))
        for chunk, upright in product(chunks, (False, True)):
            blocking = Blocking(shape, rows, columns, chunk, upright)
            block = blocking.block
            if block.feasible and (outputs == 1 or block.instructions <= _MAX_INSTRUCTIONS):
                yield blocking


def _spans(axis: Axis, most: int) -> list[Span]:
    """For each count of blocks, the shortest span that covers the axis."""
    counts = {ceil_div(axis.size, outputs) for outputs in range(1, min(most, axis.size) + 1)}
    return [Span(axis, ceil_div(axis.size, count)) for count in sorted(counts)]


def _chunks(pixel_bytes: int, most: int) -> list[int]:
    """The largest chunk up to `most` that reads little past a pixel's end, and a small one."""
    sizes = range(4, min(most, pixel_bytes + 3) + 1, 4)
    usable = [size for size in sizes if -pixel_bytes % size <= _MAX_OVERREAD]
    return sorted({*usable[-1:], *[size for size in usable if size <= _MAX_CHUNK // 4][-1:]})
