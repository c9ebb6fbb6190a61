"""The loops of a float convolution, linear layer or product of matrices, around its tiles.

    for each image, region of rows, row, region of columns, and tile of pixels:
        for each group, and block of its channels:
            start the sums
            for each row of taps, and run in it:
                the inner loop
            store the sums

A run is what one inner loop goes along: all the inputs under a row of taps where they are evenly
spaced, and otherwise those under one tap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from smidgen.cortex_m.assembler import R0, R1, R2, R3, Mem, Reg, Routine
from smidgen.cortex_m.kernels.access import add_to
from smidgen.cortex_m.kernels.counts import largest_divisor
from smidgen.cortex_m.kernels.fpu.isa import FLOAT, FloatAssembler
from smidgen.cortex_m.kernels.fpu.regions import SPARE, PerRegion, RegionTable
from smidgen.cortex_m.kernels.fpu.tiles import OUTPUT, PIXELS, TERMS, WEIGHTS, FloatTile, TileCode
from smidgen.cortex_m.kernels.geometry import Axis, Geometry, Region

_TAP_ROWS = Reg(10, "rows of taps")
_SOURCE = Reg(11, "input of the group")
_BLOCK = Reg(12, "weights of the block")
_TABLE_ARGUMENT = 4


@dataclass(frozen=True)
class Sums:
    """What is to be summed.

    Attributes:
        int8: Whether the weights are int8, with scales after the biases.
        matrices: The weights are one plain `[depth][channels]` matrix per image, without biases.
    """

    geometry: Geometry
    groups: int = 1
    int8: bool = False
    matrices: bool = False

    @property
    def depthwise(self) -> bool:
        return 1 < self.groups == self.geometry.depth == self.geometry.channels

    @property
    def group_depth(self) -> int:
        return self.geometry.depth // self.groups

    @property
    def span(self) -> int:
        """The channels that are cut into blocks: a group's, or all of a depthwise layer's."""
        return self.geometry.channels // (1 if self.depthwise else self.groups)

    @property
    def tap_bytes(self) -> int:
        """From one tap's input to that of the next in its row."""
        return self.geometry.columns.dilation * self.geometry.input_pixel_bytes

    @property
    def input_step(self) -> int:
        """The bytes between the inputs of a run."""
        return self.tap_bytes if self.group_depth == 1 else FLOAT

    @property
    def one_run_per_row(self) -> bool:
        even = self.group_depth * self.input_step == self.tap_bytes
        return even or self.geometry.columns.kernel == 1

    def run_length(self, taps: int) -> int:
        """The steps of a run, in a row of which so many taps are inside the input."""
        return self.group_depth * (taps if self.one_run_per_row else 1)

    def unroll_up_to(self, most: int) -> int:
        """The most steps in a turn that divide every run."""
        regions = self.geometry.columns.regions()
        common = math.gcd(*(self.run_length(len(region.taps)) for region in regions))
        return largest_divisor(common, most)


@dataclass(frozen=True)
class Blocking:
    """The largest tile, and the steps in one turn of its inner loop."""

    pixels: int
    channels: int
    unroll: int


class SumsWriter:
    """Writes `routine(input, output, weights, terms, table)`, less the arguments it never needs."""

    def __init__(
        self,
        asm: FloatAssembler,
        sums: Sums,
        blocking: Blocking,
        tile_code: Callable[[FloatTile], TileCode],
    ) -> None:
        self.asm, self.sums, self.blocking, self.tile_code = asm, sums, blocking, tile_code
        self.rows, self.columns = _Rows(asm, sums), _Columns(asm, sums, blocking)
        self.weights, self.terms, self.image, self.row, self.window = (
            asm.local() for _ in range(5)
        )

    @property
    def table(self) -> list[int]:
        """The words at the last argument. Without any, the routine does not take it."""
        return [*self.rows.table.words, *self.columns.table.words]

    def routine(self) -> Routine:
        asm, geometry = self.asm, self.sums.geometry
        asm.str_(R0, self.image)
        asm.mov(OUTPUT, R1)
        asm.str_(R2, self.weights)
        if not self.sums.matrices:
            asm.str_(R3, self.terms)
        with asm.loop(asm.local(), geometry.batch, spare=SPARE):
            self._image()
            if geometry.batch > 1:
                add_to(asm, self.image, geometry.input_image_bytes, SPARE)
            if geometry.batch > 1 and self.sums.matrices:
                add_to(asm, self.weights, geometry.depth * geometry.output_pixel_bytes, SPARE)
        return asm.finish()

    def _start_region(self, pointer: Mem, base: Mem, offset: PerRegion) -> None:
        self.asm.ldr(_SOURCE, base)
        offset.add_to(self.asm, [_SOURCE])
        self.asm.str_(_SOURCE, pointer)

    def _image(self) -> None:
        asm, rows, columns, geometry = self.asm, self.rows, self.columns, self.sums.geometry
        table = asm.argument(_TABLE_ARGUMENT)
        with rows.table.loop(table, 0):
            self._start_region(self.row, self.image, rows.start)
            with rows.outputs.repeat(asm):
                with columns.table.loop(table, len(rows.table.words)):
                    self._start_region(self.window, self.row, columns.start)
                    for pixels, count in columns.tiles:
                        with count.repeat(asm):
                            self._pixels(pixels, count)
                if geometry.rows.size > 1:
                    add_to(asm, self.row, geometry.rows.stride * geometry.input_row_bytes, SPARE)

    def _pixels(self, pixels: int, count: PerRegion) -> None:
        """All the channels of so many pixels."""
        asm, sums, geometry = self.asm, self.sums, self.sums.geometry
        asm.comment(f"{pixels} {'pixels' if pixels > 1 else 'pixel'} at a time")
        asm.ldr(_SOURCE, self.window)
        asm.ldr(_BLOCK, self.weights)
        if not sums.matrices:
            asm.ldr(TERMS, self.terms)
        groups = geometry.channels // sums.span
        blocks, rest = divmod(sums.span, self.blocking.channels)
        with asm.loop(asm.local(), groups, spare=SPARE):
            with asm.loop(asm.local(), blocks, spare=SPARE):
                self._block(self._tile(pixels, self.blocking.channels), count)
            if rest:
                self._block(self._tile(pixels, rest), count)
            if groups > 1:
                asm.add_constant(_SOURCE, _SOURCE, sums.group_depth * FLOAT)
        asm.add_constant(OUTPUT, OUTPUT, (pixels - 1) * geometry.output_pixel_bytes)
        if geometry.columns.size > pixels:
            add_to(asm, self.window, pixels * self._pixel_step, SPARE)

    @property
    def _pixel_step(self) -> int:
        return self.sums.geometry.columns.stride * self.sums.geometry.input_pixel_bytes

    def _tile(self, pixels: int, channels: int) -> FloatTile:
        sums, pixel_bytes = self.sums, self.sums.geometry.output_pixel_bytes
        return FloatTile(
            pixels,
            channels,
            self.blocking.unroll,
            sums.input_step,
            weight_step=pixel_bytes if sums.matrices else channels * (1 if sums.int8 else FLOAT),
            output_step=pixel_bytes,
            depthwise=sums.depthwise,
            scales=pixel_bytes if sums.int8 else None,
            biased=not sums.matrices,
        )

    def _block(self, tile: FloatTile, count: PerRegion) -> None:
        """One tile, after which the pointers are at the next block of channels."""
        asm, sums, code = self.asm, self.sums, self.tile_code(tile)
        asm.comment(f"start the sums of {tile.channels} channels")
        for pixel, pointer in enumerate(PIXELS[: tile.pixels]):
            asm.add_constant(pointer, _SOURCE, pixel * self._pixel_step)
        asm.mov(WEIGHTS, _BLOCK)
        for skipped in (self.rows.skipped, self.columns.skipped):
            skipped.add_to(asm, [WEIGHTS], tile.weight_step)
        code.start()
        with self._runs(tile, count):
            turns = self.columns.turns
            with asm.inner_loop(turns.current, turns.mean(count)):
                code.turn()
        asm.comment("store them")
        code.finish()
        width = tile.channels * FLOAT
        steps = sums.geometry.taps * sums.group_depth
        asm.add_constant(OUTPUT, OUTPUT, width)
        asm.add_constant(_BLOCK, _BLOCK, width if sums.matrices else steps * tile.weight_step)
        asm.add_constant(TERMS, TERMS, 0 if sums.matrices else width)
        asm.add_constant(_SOURCE, _SOURCE, width if sums.depthwise else 0)

    @contextmanager
    def _runs(self, tile: FloatTile, count: PerRegion) -> Iterator[None]:
        """Run the block at the start of each run."""
        asm, sums, rows, columns = self.asm, self.sums, self.rows, self.columns
        pointers = PIXELS[: tile.pixels]
        with self._count(_TAP_ROWS, rows.taps, rows.taps.mean(rows.outputs)):
            with self._count(asm.local(), columns.runs, columns.runs.mean(count)):
                yield
                for pointer in () if sums.one_run_per_row else pointers:
                    asm.add_constant(pointer, pointer, sums.tap_bytes - sums.group_depth * FLOAT)
            if rows.taps.current != 1:
                columns.to_next_row.add_to(asm, pointers)
                columns.missing.add_to(asm, [WEIGHTS], tile.weight_step)

    @contextmanager
    def _count(self, counter: Reg | Mem, number: PerRegion, mean: float) -> Iterator[None]:
        """A loop that leaves `number` as it is, since every block needs it."""
        if number.slot:
            carrier = counter if isinstance(counter, Reg) else SPARE
            self.asm.ldr(carrier, number.slot)
            self.asm.move(counter, carrier)
        fixed = None if number.slot else number.values[0]
        with self.asm.loop(counter, fixed, spare=SPARE, turns=mean):
            yield


def _starts(axis: Axis, regions: list[Region], unit: int) -> list[int]:
    """Per region, the input bytes before the first tap that its first window reads."""
    return [unit * axis.position(region.outputs[0], region.taps[0]) for region in regions]


class _Rows:
    """Per region of rows. `skipped` counts the steps whose taps lie in the padding above."""

    def __init__(self, asm: FloatAssembler, sums: Sums) -> None:
        geometry = sums.geometry
        regions = geometry.rows.regions()
        row_steps = geometry.columns.kernel * sums.group_depth
        self.table = table = RegionTable(asm, len(regions))
        self.start = table.column(_starts(geometry.rows, regions, geometry.input_row_bytes))
        self.outputs = table.column([len(region.outputs) for region in regions])
        self.taps = table.column([len(region.taps) for region in regions])
        self.skipped = table.column([region.taps[0] * row_steps for region in regions])


class _Columns:
    """Per region of columns.

    Attributes:
        tiles: For each width of tile, how many there are.
        skipped: The steps of a row whose taps lie in the padding on the left.
        missing: Likewise on both sides.
        runs: In a row of taps.
        turns: Of the inner loop.
        to_next_row: The bytes from the end of one row's runs to the start of the next's.
    """

    def __init__(self, asm: FloatAssembler, sums: Sums, blocking: Blocking) -> None:
        geometry, depth = sums.geometry, sums.group_depth
        axis = geometry.columns
        regions = axis.regions()
        self.table = table = RegionTable(asm, len(regions))
        self.start = table.column(_starts(axis, regions, geometry.input_pixel_bytes))

        whole, rests = zip(*(divmod(len(r.outputs), blocking.pixels) for r in regions), strict=True)
        narrow = math.gcd(*rests)
        self.tiles = [(blocking.pixels, table.column(whole))] if any(whole) else []
        if narrow:
            self.tiles.append((narrow, table.column([rest // narrow for rest in rests])))

        taps = [len(region.taps) for region in regions]
        self.skipped = table.column([region.taps[0] * depth for region in regions])
        self.missing = table.column([(axis.kernel - inside) * depth for inside in taps])
        self.runs = table.column([1 if sums.one_run_per_row else inside for inside in taps])
        self.turns = table.column([sums.run_length(inside) // blocking.unroll for inside in taps])
        per_tap = depth * sums.input_step if sums.one_run_per_row else sums.tap_bytes
        down = geometry.rows.dilation * geometry.input_row_bytes
        self.to_next_row = table.column([down - inside * per_tap for inside in taps])
