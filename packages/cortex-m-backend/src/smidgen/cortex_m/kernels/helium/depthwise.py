"""Depthwise convolutions, as one dot product per output.

Helium has no multiply-accumulate between two vectors' lanes, so lanes of channels would cost two
instructions for four products. Instead `Strips` lays each window out in one stretch, `vld4` turns
that into a vector per channel, and one `vmladav` covers up to 16 taps: a chunk.

A tile is two pixels by four channels. With a stride of 1 the pixels are above each other and share
strips that are one cell higher. Otherwise they are neighbours in a row.

    r0 r2 r4 r6      sums of the first pixel        q0-q3    the window, by channel; then results
    r8 r10 r12 lr    sums of the second pixel       q4-q7    the weights, by channel
    r1               the window in the strip
    r7 r3            the two pixels' outputs        r9       the zero point
    r5               the weights                    r11      the tiles left in the row

The packed weights hold, quad by quad, each chunk's weights with zeros between the taps, and then
the parameters.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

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
    R2,
    R3,
    R11,
    Mem,
    Routine,
)
from smidgen.cortex_m.kernels.geometry import Geometry, overlap_lead
from smidgen.cortex_m.kernels.helium.affine import affine
from smidgen.cortex_m.kernels.helium.isa import OVERREAD, VECTOR_BYTES, HeliumAssembler
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, ChannelRescaler
from smidgen.cortex_m.kernels.helium.strips import TOP, Strips
from smidgen.cortex_m.kernels.helium.tile import (
    NEXT_WEIGHTS,
    OUTPUT,
    SUMS,
    ZERO_POINT,
    multiply,
    repeated,
    weight_access,
)
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Data,
    Input,
    Kernel,
    Layer,
    Output,
    Scratch,
    Unpacked,
)
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.ir import ops

_WINDOW, _OUTPUT_BELOW, _TILES = R1.named("window"), R3.named("output below"), R11.named("tiles")
_TAPS = tuple(register.named("window, result") for register in (Q0, Q1, Q2, Q3))
_WEIGHTS = tuple(register.named("weights") for register in (Q4, Q5, Q6, Q7))
_SPARE = R0
_UNROLLED_CHUNKS = 32
"""Code grows with the chunks of a window times the outputs per input channel. Beyond this many,
the layer runs as a grouped convolution."""


def depthwise(layer: Layer, op: ops.Conv2d, channels: Channels) -> Iterator[Kernel]:
    (x,) = layer.inputs
    geometry = Geometry.of(op.window, x, layer.output).column_as_row()
    if geometry.pointwise and geometry.channels == geometry.depth and channels.sums_fit:
        yield affine(layer, channels)
        return
    rescaler = ChannelRescaler.of(channels, geometry.output_width)
    code = _Depthwise(geometry, rescaler, stacked=False)
    rows = geometry.rows
    if rows.stride == rows.dilation == 1 and min(rows.size, rows.kernel) > 1:
        stacked = replace(code, stacked=True)
        code = stacked if len(stacked.chunks) == len(code.chunks) else code
    if code.multiplier * len(code.chunks) > _UNROLLED_CHUNKS or not channels.sums_fit:
        return
    arguments = (
        Input(stride=geometry.input_image_bytes),
        Output(stride=geometry.output_image_bytes),
        Data(Unpacked(code.packed_bytes, partial(code.pack, channels)), "weights"),
        Scratch(),
        channels.input_zero_point,
        channels.zero_point,
    )
    call = Call(code.routine(), arguments, names=("input_zero_point", "zero_point"))
    calls = repeated(geometry.batch, [call])
    yield Kernel("helium depthwise", calls, code.strips.nbytes, (code.lead,), OVERREAD)


@dataclass(frozen=True)
class _Depthwise:
    """The code for one shape.

    Attributes:
        stacked: Whether a tile's pixels are above each other.
    """

    geometry: Geometry
    rescaler: ChannelRescaler
    stacked: bool

    @property
    def multiplier(self) -> int:
        return self.geometry.channels // self.geometry.depth

    @cached_property
    def strips(self) -> Strips:
        return Strips(self.geometry, self.geometry.rows.kernel + self.stacked)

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

    @cached_property
    def chunks(self) -> list[int]:
        """The first cell of each vector that it takes to cover the taps."""
        starts = [0]
        for cell in sorted(self._cells):
            if cell >= starts[-1] + self._lanes:
                starts.append(cell)
        return starts

    @property
    def lead(self) -> int:
        """A step has all its input in the strips before it writes."""
        geometry = self.geometry
        first_reads = geometry.first_reads()[:: geometry.columns.size]
        rows = torch.arange(len(first_reads))
        starts = rows[rows % geometry.rows.size % self._rows_per_step == 0]
        return overlap_lead(first_reads, starts, geometry.output_row_bytes, buffered=True)

    @property
    def packed_bytes(self) -> int:
        quad_bytes = self._weight_bytes + self.rescaler.vectors * VECTOR_BYTES
        return self.strips.count * self.multiplier * quad_bytes

    def pack(self, channels: Channels) -> Tensor:
        quads = self.strips.count * self.multiplier
        weights = torch.zeros(quads * QUAD, len(self.chunks), self._lanes, dtype=torch.int8)
        for cell, tap in zip(self._cells, channels.values.flatten(1).T, strict=True):
            chunk = sum(start <= cell for start in self.chunks) - 1
            weights[: len(channels), chunk, cell - self.chunks[chunk]] = tap
        parameters = self.rescaler.parameters(channels)
        parameters = torch.nn.functional.pad(parameters, (0, 0, 0, quads - len(parameters)))
        by_quad = weights.unflatten(0, (quads, QUAD)).transpose(1, 2).flatten(1)
        return torch.cat([by_quad, parameters], 1).flatten()

    def routine(self) -> Routine:
        geometry, rows = self.geometry, self.geometry.rows
        asm = HeliumAssembler(
            "depthwise",
            "(image, output, weights, scratch, input zero point, output zero point): "
            f"{rows.kernel}x{geometry.columns.kernel} windows on {geometry.depth} channels.",
        )
        image, top, packed, scratch, remaining = (asm.local() for _ in range(5))
        asm.str_(R0, image)
        asm.strd(R2, R3, packed)
        asm.mov(OUTPUT, R1)
        asm.ldr(ZERO_POINT, asm.argument(5))
        asm.constant(TOP, rows.position(0))
        pad = asm.place("pad")
        if geometry.padded:
            self.strips.fill(asm, scratch, asm.argument(4))
        step = asm.place("rows")
        asm.str_(TOP, top)
        self.strips.copy(asm, image, scratch)
        asm.ldr(NEXT_WEIGHTS, packed)
        asm.ldr(_WINDOW, scratch)
        self._aim_below(asm)
        self._all_channels(asm, remaining)

        # Rows that have left the input still hold what the last step copied, so pad them anew.
        last = rows.position((rows.size - 1) // self._rows_per_step * self._rows_per_step)
        last_unpadded = rows.extent - 1 - (self.strips.height - 1) * rows.dilation
        asm.ldr(TOP, top)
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

    def _all_channels(self, asm: HeliumAssembler, remaining: Mem) -> None:
        """Go along each strip, and leave `OUTPUT` at the next step's row."""
        geometry, strips = self.geometry, self.strips
        quad_bytes = QUAD * geometry.output_width
        across = geometry.columns.size * geometry.columns.stride * strips.column_bytes
        asm.constant(_SPARE, geometry.channels)
        again = asm.place("strip")
        asm.str_(_SPARE, remaining)
        for quad in range(self.multiplier):
            if self._ragged:
                if quad:
                    asm.ldr(_SPARE, remaining)
                    asm.subs(_SPARE, _SPARE, quad * QUAD)
                    asm.usat(_SPARE, 31, _SPARE)
                asm.lanewise("vctp.", 4, _SPARE)
            self._row(asm, quad)
            onward = strips.strip_bytes if quad == self.multiplier - 1 else 0
            asm.add_constant(_WINDOW, _WINDOW, onward - across)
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

    @property
    def _weights_stay(self) -> bool:
        return len(self.chunks) == 1

    def _row(self, asm: HeliumAssembler, quad: int) -> None:
        """One quad of output channels, for every column."""
        if self._weights_stay:
            self._load_weights(asm)
        columns = self.geometry.columns.size
        tiles, single = (columns, 0) if self.stacked else divmod(columns, 2)
        lean = not self._weights_stay or self.multiplier > 1
        for count in asm.unrolled(tiles, 1 if lean else 3 if tiles % 3 == 0 else 2, _TILES):
            for _ in range(count):
                self._tile(asm, quad, 2)
        if single:
            self._tile(asm, quad, 1)
        unread = 0 if self._weights_stay else self._weight_bytes
        asm.add_constant(NEXT_WEIGHTS, NEXT_WEIGHTS, unread + self.rescaler.vectors * VECTOR_BYTES)

    @property
    def _weight_bytes(self) -> int:
        return len(self.chunks) * QUAD * self._lanes

    def _load_weights(self, asm: HeliumAssembler) -> None:
        for vector in _WEIGHTS:
            asm.load(
                weight_access(self.geometry.input_width), vector, NEXT_WEIGHTS.post(self._lanes)
            )

    def _tile(self, asm: HeliumAssembler, quad: int, pixels: int) -> None:
        asm.comment("a tile")
        self._accumulate(asm, quad, pixels)
        results, narrowing = _TAPS[:pixels], self.rescaler.narrowing
        parameters = (NEXT_WEIGHTS[offset] for offset in itertools.count(0, VECTOR_BYTES))
        self.rescaler.finish(asm, SUMS[:pixels], results, _TAPS[2], parameters, ZERO_POINT)
        if not self._weights_stay:
            asm.add_constant(NEXT_WEIGHTS, NEXT_WEIGHTS, -self._weight_bytes)
        stores = [(result, OUTPUT) for result in results]
        if self.stacked:
            stores = [(results[1], _OUTPUT_BELOW), stores[0]]
        with asm.predicated(self._ragged):
            for result, pointer in stores:
                asm.store_next(narrowing.access, result, pointer, self.geometry.output_pixel_bytes)

    def _accumulate(self, asm: HeliumAssembler, quad: int, pixels: int) -> None:
        """Sum a tile, and move `_WINDOW` to the next one."""
        strips, width = self.strips, self.geometry.input_width
        column_step = self.geometry.columns.stride * strips.column_bytes
        to_second = strips.cell_bytes if self.stacked else column_step
        # With columns of one word per channel, the pixel below is a shift away.
        shifts = self.stacked and strips.height * width == 4
        loaded = range(1 if shifts else pixels)
        offsets = [cell * strips.cell_bytes + p * to_second for cell in self.chunks for p in loaded]
        end = column_step * (1 if self.stacked else pixels)
        steps = (after - offset for offset, after in itertools.pairwise([*offsets, end]))
        sources = [_TAPS[(quad * QUAD + lane) // self.multiplier] for lane in range(QUAD)]
        for chunk in range(len(self.chunks)):
            for pixel in range(pixels):
                if pixel in loaded:
                    asm.load_split(width, _TAPS, _WINDOW, next(steps))
                for lane, (taps, weights) in enumerate(zip(sources, _WEIGHTS, strict=True)):
                    if pixel == 0 and not self._weights_stay:
                        asm.load(weight_access(width), weights, NEXT_WEIGHTS.post(self._lanes))
                    multiply(asm, width, SUMS[pixel][lane], taps, weights, first=chunk == 0)
                    if shifts and pixel == 0 and taps not in sources[lane + 1 :]:
                        asm.vshr_u32(taps, taps, 8 * width)
