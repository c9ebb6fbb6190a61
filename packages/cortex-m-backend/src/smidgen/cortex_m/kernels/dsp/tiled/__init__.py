"""Convolutions of any geometry, and linear layers over several rows.

A tile of output pixels is widened once into scratch and then multiplied by every output channel.
Tiles run on across the ends of rows. Where the pixels do not divide into tiles, the first tile
counts for fewer, and the second overwrites what the first computed in excess.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, Mem, Reg, Routine
from smidgen.cortex_m.kernels.access import MAX_OFFSET, set_constant
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.lanes import Add
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.pairs import Pairing
from smidgen.cortex_m.kernels.dsp.tiled import tile as tiles
from smidgen.cortex_m.kernels.dsp.tiled.residual import Residual, TileAdder
from smidgen.cortex_m.kernels.dsp.tiled.tile import Tile, TileFrame
from smidgen.cortex_m.kernels.dsp.tiled.widening import SLOT, WidenedWindows
from smidgen.cortex_m.kernels.dsp.walk import SOURCE, StagedWindows, WindowWalk
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import (
    OVERFLOW,
    Argument,
    Call,
    Input,
    Kernel,
    Loop,
    Offer,
    Output,
    Scratch,
)
from smidgen.cortex_m.kernels.packing import parameter_words
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.timing import loop_bytes, unaligned
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target

_WIDENED_WORDS = 12
"""In one turn of widening."""

_LEAST_FAST_STEPS, _COMPACT_STEPS = 8, 2
"""The steps of multiplying that are written out."""

_OTHER_BYTES, _PADDING_BYTES, _ADDITION_BYTES = 440, 120, 180
"""About the code of a tile beside its steps, and what padding and a residual add to that."""

_LARGE_WINDOW_WORDS = 64
"""From here on, a tile of fewer pixels saves scratch that is worth having."""

_NEGLIGIBLE_SCRATCH = 1 / 32
"""Of a layer's input and output. No kernel is offered only to save less."""


@dataclass(frozen=True)
class _Convolution:
    """All that the routine depends on. It computes one group of one image."""

    windows: StagedWindows
    widening: WidenedWindows
    tile: Tile
    target: Target
    addition: Add | None = None

    @property
    def tile_offset(self) -> int:
        """Where in scratch a tile waits for its residual: after the windows and the staging."""
        return self.widening.nbytes + self.windows.scratch_bytes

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
        geometry = self.windows.geometry
        return geometry.pointwise and self.tile.pixels * geometry.input_pixel_bytes <= MAX_OFFSET


def tiled_convolution(
    geometry: Geometry,
    channels: Channels,
    groups: int,
    target: Target,
    residual: Residual | None = None,
    *,
    faster_with: float = math.inf,
) -> Iterator[Offer]:
    """With `residual`, which is then the second input, there must be one group.

    Args:
        faster_with: The least scratch with which another kernel is faster than these.
    """
    pairing = Pairing.of(channels, geometry.output_width)
    if pairing is None:
        yield OVERFLOW
        return
    geometry = geometry.flattened()
    windows = StagedWindows(replace(geometry, batch=1), geometry.input_pixel_bytes // groups)
    image_pixels = windows.geometry.pixels

    def plan(pixels: int, pairs: int, *, compact: bool = False) -> _Convolution:
        pixels = min(pixels, image_pixels)
        widening = WidenedWindows.of(windows, pixels, 1 if compact else _WIDENED_WORDS)
        sizes = widening.words, len(channels) // groups, geometry.output_pixel_bytes
        tile = Tile(pixels, pairs, *sizes, pairing, _COMPACT_STEPS)
        others = _OTHER_BYTES + _PADDING_BYTES * geometry.padded + _ADDITION_BYTES * bool(residual)
        steps = max(_LEAST_FAST_STEPS, (loop_bytes(target) - others) // tile.step_bytes)
        tile = tile.with_steps(_COMPACT_STEPS if compact else steps)
        return _Convolution(windows, widening, tile, target, residual.step if residual else None)

    words, per_group = ceil_div(windows.nbytes, 2 * geometry.input_width), len(channels) // groups
    negligible = _NEGLIGIBLE_SCRATCH * (geometry.input_image_bytes + geometry.output_image_bytes)
    if pairing.wide:  # four sums fill the registers
        plans = [plan(2, 1) if image_pixels > 1 or per_group < 4 else plan(1, 2)]
    elif faster_with <= negligible:
        plans = [plan(2, 1, compact=True)]
    else:
        plans = [plan(*_fast_tile(image_pixels, per_group))]
        if words >= _LARGE_WINDOW_WORDS and plans[0].scratch_bytes > negligible / 2:
            if pairing.mixed and per_group >= 4 and image_pixels > 2 and geometry.taps > 1:
                plans.append(plan(2, 2))
            plans.append(plan(1, _pairs_for_one_pixel(per_group)))
        plans.append(plan(2, 1, compact=True))
    for each in dict.fromkeys(plans):
        yield _kernel(geometry, channels, groups, each, residual)


def _fast_tile(pixels: int, channels: int) -> tuple[int, int]:
    """The pixels and the pairs of channels of the fastest tile."""
    if pixels == 1:
        return 1, _pairs_for_one_pixel(channels)
    if pixels == 2:
        return 2, 2 if channels >= 4 else 1
    return min((3, 4), key=lambda size: round_up(pixels, size)), 1


def _pairs_for_one_pixel(channels: int) -> int:
    """As many as there are registers for, unless a last group would repeat more weights."""
    return min((4, 3, 2), key=lambda pairs: -channels % (2 * pairs)) if channels >= 4 else 1


def _kernel(
    geometry: Geometry,
    channels: Channels,
    groups: int,
    plan: _Convolution,
    residual: Residual | None,
) -> Kernel:
    weights = plan.tile.pairing.packed(channels, plan.widening.order(), plan.tile.pairs, groups)
    rest: tuple[Argument, ...] = weights, Scratch()
    padding = plan.windows.rectangle.padding(channels.input_zero_point, geometry.input_width)
    lead = plan.tiling.lead(geometry.first_reads(), geometry.output_pixel_bytes, buffered=True)
    leads: tuple[int, ...] = (lead,) if groups == 1 else ()
    overread = plan.windows.overread
    if residual:
        added = Input(1, stride=geometry.output_image_bytes)
        rest += padding if geometry.padded else 0, added, parameter_words(residual.constants)
        leads, overread = (*leads, 0), max(overread, -geometry.output_pixel_bytes % 4)
    elif geometry.padded:
        rest += (padding,)
    routine = _routine(plan)
    kind = f"{routine.name} {plan.tile.name}{' + add' if residual else ''}"
    name = kernel_name(kind, compact=plan.widening.unroll == 1)
    windows = plan.windows
    loads = plan.pixels * geometry.rows.kernel * windows.runs_per_row * (windows.run_bytes // 4)
    copied = windows.copied_words
    work = unaligned(loads + copied, windows.tap_bytes, plan.target, stores=copied)
    calls = _calls(geometry, groups, Call(routine, rest, work=work))
    return Kernel(name, calls, plan.scratch_bytes, leads, overread)


def _calls(geometry: Geometry, groups: int, call: Call) -> tuple[Loop, ...]:
    """The call for each group of each image, with the input and the output as first arguments."""

    def on(source: Input, output: Output) -> Call:
        return replace(call, arguments=(source, output, *call.arguments))

    if groups == 1:
        return (Loop(geometry.batch, (on(*geometry.images),)),)
    image, result = geometry.input_image_bytes, geometry.output_image_bytes
    steps = geometry.input_pixel_bytes // groups, geometry.output_pixel_bytes // groups
    calls = (
        on(Input(0, n * image, steps[0]), Output(n * result, steps[1]))
        for n in range(geometry.batch)
    )
    return (Loop(groups, tuple(calls)),)


@lru_cache(maxsize=256)
def _routine(plan: _Convolution) -> Routine:
    """`(input, output, weights, scratch[, padding[, residual, constants]])`.

    The weights start with the addends.
    """
    geometry, tile = plan.windows.geometry, plan.tile
    asm = DspAssembler(
        "convolution" if geometry.taps > 1 else "pointwise" if plan.pixels > 1 else "linear",
        f"{plan.pixels} windows of {geometry.window_text}x{geometry.depth} inputs "
        f"to {geometry.channels} outputs each, in {tile.name} tiles",
        plan.target,
    )
    frame = TileFrame(asm)
    output, weights, counted, tiles_left = (asm.local() for _ in range(4))
    source = _Abreast(asm, plan) if plan.abreast else _Windowed(asm, plan)
    adder = plan.addition and TileAdder(asm, plan.addition, geometry.channels)

    asm.read(R2, [R4, R5])
    asm.strd(R4, R5, frame.addends)
    asm.strd(R1, R2, output)
    tile.prepare(asm, frame, R2, R3)
    if adder:
        asm.add_constant(R4, R3, plan.tile_offset)
        asm.str_(R4, adder.tile)
        adder.start()
    source.start()
    set_constant(asm, counted, plan.tiling.short_tile, R4)
    with asm.loop(tiles_left, plan.tiling.tiles, spare=R4):
        asm.comment("widen the tile's inputs")
        asm.ldr(SLOT, frame.widened)
        source.widen(counted)
        asm.comment(f"multiply them by {tile.group} channels at a time")
        asm.ldr(tiles.WIDENED, frame.widened)
        asm.ldr(tiles.WEIGHTS, weights)
        asm.ldr(R2, adder.tile if adder else output)
        if not adder:
            _advance(asm, plan, output, R2, counted, geometry.output_pixel_bytes)
        tile.emit(asm, frame)
        if adder:
            adder.add(output, counted, plan.pixels / plan.tiling.tiles)
        if plan.tiling.short_tile < tile.pixels:
            set_constant(asm, counted, tile.pixels, R4)
    return asm.finish()


def _advance(
    asm: DspAssembler, plan: _Convolution, local: Mem, current: Reg, counted: Mem, pixel_bytes: int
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

    def __init__(self, asm: DspAssembler, plan: _Convolution) -> None:
        self._asm, self._plan, self._next = asm, plan, asm.local()

    def start(self) -> None:
        self._asm.str_(R0, self._next)

    def widen(self, counted: Mem) -> None:
        pixel_bytes = self._plan.windows.geometry.input_pixel_bytes
        self._asm.ldr(SOURCE, self._next)
        _advance(self._asm, self._plan, self._next, SOURCE, counted, pixel_bytes)
        self._plan.widening.widen_abreast(self._asm, pixel_bytes)


class _Windowed:
    """The input of any other layer, one window at a time."""

    def __init__(self, asm: DspAssembler, plan: _Convolution) -> None:
        self._asm, self._widening, self._walk = asm, plan.widening, WindowWalk(asm, plan.windows)
        self._tiling = plan.tiling

    def start(self) -> None:
        self._asm.add_constant(R3, R3, self._widening.nbytes)
        self._walk.start(R0, R3)
        self._walk.suspend()

    def widen(self, counted: Mem) -> None:
        pixels_left = Reg(12, "pixels left")
        self._walk.resume()
        self._asm.ldr(pixels_left, counted)
        with self._asm.loop(pixels_left, turns=self._tiling.count / self._tiling.tiles):
            self._walk.locate()
            self._widening.widen_window(self._asm)
            self._walk.advance()
        self._walk.suspend()
