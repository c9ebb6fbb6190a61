"""Convolutions of any geometry, and linear layers over several rows.

A tile of output pixels is widened once into scratch and then multiplied by every output channel.
Tiles run on across the ends of rows. Where the pixels do not divide into tiles, the first tile
counts for fewer, and the second overwrites what the first computed in excess.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, R12, Mem, Reg, Routine
from smidgen.cortex_m.kernels.dsp import tile as tiles
from smidgen.cortex_m.kernels.dsp.instructions import MAX_OFFSET, DspAssembler, words_of
from smidgen.cortex_m.kernels.dsp.lanes import Add
from smidgen.cortex_m.kernels.dsp.offers import OVERFLOW, kernel_name
from smidgen.cortex_m.kernels.dsp.pairs import Pairing
from smidgen.cortex_m.kernels.dsp.patch import SLOT, Patch
from smidgen.cortex_m.kernels.dsp.residual import Residual, TileAdder
from smidgen.cortex_m.kernels.dsp.tile import MAX_PIXELS, Tile, TileFrame
from smidgen.cortex_m.kernels.dsp.walk import SOURCE, StagedWindows, Walk
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import (
    Argument,
    Call,
    Data,
    Input,
    Kernel,
    Loop,
    Offer,
    Output,
    Scratch,
)
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels

_VARIANTS = (3, 18, 12), (2, 16, 12), (3, 3, 3), (3, 1, 1)
"""The pixels of a tile, and the words in one turn of multiplying and of widening."""


@dataclass(frozen=True)
class _Plan:
    """All that the routine depends on. It computes one group of one image."""

    windows: StagedWindows
    patch: Patch
    tile: Tile
    addition: Add | None = None

    @property
    def tile_offset(self) -> int:
        """Where in scratch a tile waits for its residual: after the patch and the staging."""
        return self.patch.nbytes + self.windows.scratch_bytes

    @property
    def scratch_bytes(self) -> int:
        waiting = self.tile.pixels * self.tile.pixel_bytes if self.addition else 0
        return self.tile_offset + waiting

    @property
    def pixels(self) -> int:
        return self.windows.geometry.pixels

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.pixels, self.tile.pixels, overlap="first")

    @property
    def abreast(self) -> bool:
        shape = self.windows.geometry
        return shape.pointwise and MAX_PIXELS * shape.input_pixel_bytes <= MAX_OFFSET


def convolution(
    shape: Geometry, channels: Channels, groups: int, residual: Residual | None = None
) -> Iterator[Offer]:
    """With `residual`, which is then the second input, there must be one group."""
    pairing = Pairing.of(channels, shape.output_width)
    if pairing is None:
        yield OVERFLOW
        return
    shape = shape.flattened()
    for variant in _VARIANTS:
        plan = _plan(replace(shape, batch=1), groups, pairing, *variant)
        yield _kernel(shape, channels, groups, plan, residual)


def _kernel(
    shape: Geometry, channels: Channels, groups: int, plan: _Plan, residual: Residual | None
) -> Kernel:
    rest: tuple[Argument, ...] = _streams(channels, groups, plan), Scratch()
    padding = plan.windows.rectangle.padding(channels.input_zero_point, shape.input_width)
    lead = plan.tiling.lead(shape.first_reads(), shape.output_pixel_bytes, buffered=True)
    leads: tuple[int, ...] = (lead,) if groups == 1 else ()
    overread = plan.windows.overread
    if residual:
        plan = replace(plan, addition=residual.step)
        added = Input(1, stride=shape.output_image_bytes)
        rest += padding if shape.padded else 0, added, words_of(residual.constants)
        leads, overread = (*leads, 0), max(overread, -shape.output_pixel_bytes % 4)
    elif shape.padded:
        rest += (padding,)
    routine = _routine(plan)
    name = kernel_name(routine.name + (" + add" if residual else ""), compact=plan.tile.unroll == 1)
    return Kernel(name, _calls(shape, groups, routine, rest), plan.scratch_bytes, leads, overread)


def _calls(
    shape: Geometry, groups: int, routine: Routine, rest: tuple[Argument, ...]
) -> tuple[Loop, ...]:
    """A call for each group of each image, with `rest` after the input and the output."""
    image, result = shape.input_image_bytes, shape.output_image_bytes
    if groups == 1:
        call = Call(routine, (Input(stride=image), Output(stride=result), *rest))
        return (Loop(shape.batch, (call,)),)
    steps = shape.input_pixel_bytes // groups, shape.output_pixel_bytes // groups
    calls = (
        Call(routine, (Input(0, n * image, steps[0]), Output(n * result, steps[1]), *rest))
        for n in range(shape.batch)
    )
    return (Loop(groups, tuple(calls)),)


def _streams(channels: Channels, groups: int, plan: _Plan) -> Data:
    """Each group's stream in turn, with the stride of a loop over the groups."""
    pairing, order, size = plan.tile.pairing, plan.patch.order(), plan.tile.channels
    each = [channels.pick(slice(first, first + size)) for first in range(0, len(channels), size)]
    content = pairing.unpacked(each, order, 2)
    return Data(content, "weights", element="int32_t", stride=len(content) // groups * (groups > 1))


def _plan(
    shape: Geometry, groups: int, pairing: Pairing, pixels: int, multiplied: int, widened: int
) -> _Plan:
    windows = StagedWindows(shape, shape.input_pixel_bytes // groups)
    patch = Patch.of(windows, min(pixels, shape.pixels), widened)
    per_group = shape.channels // groups
    tile = Tile(patch.pixels, patch.words, per_group, shape.output_pixel_bytes, pairing, multiplied)
    return _Plan(windows, patch, tile)


@lru_cache(maxsize=256)
def _routine(plan: _Plan) -> Routine:
    """`(input, output, stream, scratch[, padding[, residual, constants]])`.

    The stream starts with the addends.
    """
    shape, tile = plan.windows.geometry, plan.tile
    asm = DspAssembler(
        "pointwise" if shape.taps == 1 else "convolution",
        f"{shape.rows.kernel}x{shape.columns.kernel} convolution from {shape.depth} to "
        f"{shape.channels} channels over {plan.pixels} pixels, {tile.pixels} at a time",
    )
    frame = TileFrame(asm)
    output, stream, counted, tiles_left = (asm.local() for _ in range(4))
    source = _Abreast(asm, plan) if plan.abreast else _Windowed(asm, plan)
    adder = plan.addition and TileAdder(asm, plan.addition, shape.channels)

    asm.read(R2, [R4, R5])
    asm.strd(R4, R5, frame.addends)
    asm.strd(R1, R2, output)
    tile.prepare(asm, frame, R3, R4)
    if adder:
        asm.add_constant(R4, R3, plan.tile_offset)
        asm.str_(R4, adder.tile)
        adder.start()
    source.start()
    asm.set_local(counted, plan.tiling.short_tile, R4)
    with asm.loop(tiles_left, plan.tiling.tiles, spare=R4):
        asm.comment("widen the tile's inputs")
        asm.ldr(SLOT, frame.patch)
        source.widen(counted)
        asm.comment("multiply them by two channels at a time")
        asm.ldr(tiles.PATCH, frame.patch)
        asm.ldr(tiles.STREAM, stream)
        asm.ldr(tiles.OUTPUT, adder.tile if adder else output)
        if not adder:
            _advance(asm, plan, output, tiles.OUTPUT, counted, shape.output_pixel_bytes)
        tile.emit(asm, frame)
        if adder:
            adder.add(output, counted, plan.pixels / plan.tiling.tiles)
        if plan.tiling.short_tile < tile.pixels:
            asm.set_local(counted, tile.pixels, R4)
    return asm.finish()


def _advance(
    asm: DspAssembler, plan: _Plan, local: Mem, current: Reg, counted: Mem, pixel_bytes: int
) -> None:
    """Store in `local` the address that is one tile on from `current`."""
    if plan.tiling.short_tile == plan.tile.pixels:
        asm.add_constant(R4, current, plan.tile.pixels * pixel_bytes)
    else:
        asm.ldr(R4, counted)
        asm.constant(R5, pixel_bytes)
        asm.mla(R4, R4, R5, current)
    asm.str_(R4, local)


class _Abreast:
    """The input of a pointwise layer, whose pixels are evenly spaced."""

    def __init__(self, asm: DspAssembler, plan: _Plan) -> None:
        self._asm, self._plan, self._next = asm, plan, asm.local()

    def start(self) -> None:
        self._asm.str_(R0, self._next)

    def widen(self, counted: Mem) -> None:
        pixel_bytes = self._plan.windows.geometry.input_pixel_bytes
        self._asm.ldr(SOURCE, self._next)
        _advance(self._asm, self._plan, self._next, SOURCE, counted, pixel_bytes)
        self._plan.patch.widen_abreast(self._asm, pixel_bytes)


class _Windowed:
    """The input of any other layer, one window at a time."""

    def __init__(self, asm: DspAssembler, plan: _Plan) -> None:
        self._asm, self._patch, self._walk = asm, plan.patch, Walk(asm, plan.windows)
        self._tiling = plan.tiling

    def start(self) -> None:
        self._asm.add_constant(R3, R3, self._patch.nbytes)
        self._walk.start(R0, R3)
        self._walk.suspend()

    def widen(self, counted: Mem) -> None:
        pixels_left = R12.named("pixels left")
        self._walk.resume()
        self._asm.ldr(pixels_left, counted)
        with self._asm.loop(pixels_left, turns=self._tiling.count / self._tiling.tiles):
            self._walk.locate()
            self._patch.widen_window(self._asm)
            self._walk.advance()
        self._walk.suspend()
