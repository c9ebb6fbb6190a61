"""Layers in which each channel has its own constants, or its own window: lanes are channels.

One vector of channels goes over a band of pixels before the next, so its constants stay in
registers, and the pixels of a turn overlap each other. `ChannelLanes` has the arithmetic.

    r0 r1   this vector's first input and output     r3 r6-r9   the operation's constants
    r4 r5   its next input and output                r10 r11    the rows and the channels left
    r2      its parameters
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from smidgen.cortex_m.assembler import R12, QReg, Reg, Routine
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.bands import Bands
from smidgen.cortex_m.kernels.helium.isa import (
    OVERREAD,
    VECTOR_BYTES,
    VECTORS,
    Access,
    HeliumAssembler,
    unaligned_share,
    vectors_for,
)
from smidgen.cortex_m.kernels.helium.rescaling import Narrowing
from smidgen.cortex_m.kernels.kernel import Argument, Call, Input, Kernel, Output, Work

PARAMETERS, SPARE = Reg(2, "parameters"), R12
_FIRST_INPUT, _FIRST_OUTPUT = Reg(0, "channels' input"), Reg(1, "channels' output")
_INPUT, _OUTPUT = Reg(4, "input"), Reg(5, "output")
_ROWS, _CHANNELS = Reg(10, "rows"), Reg(11, "channels")

_LOADS_PER_TURN, _MOST_PIXELS = 16, 8
"""Pixels are unrolled until a turn has so many of either, so that they hide each other's waits."""


class ChannelLanes:
    """What a layer does to one vector of channels of one output pixel."""

    name: str
    lane: int
    """The bytes of a lane. Inputs are extended to it, and the result is truncated from it."""

    narrowing: Narrowing
    vectors: int
    """How many vector registers its constants take, from q0 on."""

    source: int = 0
    """Which of the layer's inputs has the pixels."""

    arguments: tuple[Argument, ...] = ()
    """What the routine takes after its input and its output, in `PARAMETERS` and r3."""

    def prepare(self, asm: HeliumAssembler) -> None:
        """Load the constants that all channels share."""

    def start_channels(self, asm: HeliumAssembler) -> None:
        """Load those of the next vector of channels, and move `PARAMETERS` past them."""

    def compute(self, asm: HeliumAssembler, taps: Iterator[QReg]) -> QReg:
        """The saturated result, in a `vector`. `taps` loads each of the window's when asked."""
        raise NotImplementedError


def by_channels(geometry: Geometry, lanes: ChannelLanes) -> Iterator[Kernel]:
    """For windows without padding: a kernel with an unrolled loop, and a smaller one without."""
    bands = Bands(geometry)
    stalls = geometry.taps * unaligned_share(geometry.input_pixel_bytes)
    stalls += unaligned_share(geometry.output_pixel_bytes)
    vectors = vectors_for(geometry.depth, lanes.lane)
    one_pass = vectors == 1 or geometry.pixels == 1

    def call(unroll: int, band: Geometry, source: Input, output: Output) -> Call:
        routine = _Writer(band, lanes).routine(min(unroll, band.columns.size))
        work = Work(band.pixels * vectors * stalls)
        return Call(routine, (source, output, *lanes.arguments), work=work)

    for unroll in min(ceil_div(_LOADS_PER_TURN, geometry.taps), _MOST_PIXELS), 1:
        yield Kernel(
            f"helium {lanes.name.replace('_', ' ')}",
            bands.calls(partial(call, unroll), lanes.source),
            leads=(*[None] * lanes.source, geometry.channelwise_lead() if one_pass else bands.lead),
            overread=OVERREAD,
            in_place=lanes.source == 0 and geometry.input_width == geometry.output_width,
        )


class _Writer:
    def __init__(self, geometry: Geometry, lanes: ChannelLanes) -> None:
        self._geometry, self._lanes = geometry, lanes
        self._channels = VECTOR_BYTES // lanes.lane
        self._ragged = geometry.depth % self._channels > 0
        self._bounds = VECTORS[lanes.vectors :][: len(lanes.narrowing.clamps)]
        window = f"{geometry.window_text} windows of " if geometry.taps > 1 else ""
        summary = f"(input, output, constants): {window}{geometry.depth} channels."
        self._asm = HeliumAssembler(lanes.name, summary)

    def routine(self, unroll: int) -> Routine:
        asm, geometry, lanes = self._asm, self._geometry, self._lanes
        lanes.prepare(asm)
        lanes.narrowing.load_bounds(asm, self._bounds, SPARE)
        asm.constant(_CHANNELS, geometry.depth)
        again = asm.place("channels")
        lanes.start_channels(asm)
        if self._ragged:
            asm.lanewise("vctp.", lanes.lane, _CHANNELS)
        self._all_pixels(unroll)
        asm.adds(_FIRST_INPUT, _FIRST_INPUT, self._channels * geometry.input_width)
        asm.adds(_FIRST_OUTPUT, _FIRST_OUTPUT, self._channels * geometry.output_width)
        asm.subs(_CHANNELS, _CHANNELS, self._channels)
        asm.branch(again, "gt", turns=ceil_div(geometry.depth, self._channels))
        return asm.finish()

    def _all_pixels(self, unroll: int) -> None:
        asm, geometry = self._asm, self._geometry
        rows, columns = geometry.rows, geometry.columns
        pool = VECTORS[self._lanes.vectors + len(self._bounds) :]
        asm.mov(_INPUT, _FIRST_INPUT)
        asm.mov(_OUTPUT, _FIRST_OUTPUT)
        with asm.scheduled(pool, pointers=[_INPUT, _OUTPUT]), asm.loop(_ROWS, rows.size):
            for count in asm.unrolled(columns.size, unroll):
                for _ in range(count):
                    self._pixel()
            passed = columns.size * columns.stride * geometry.input_pixel_bytes
            asm.add_constant(_INPUT, _INPUT, rows.stride * geometry.input_row_bytes - passed)

    def _pixel(self) -> None:
        asm, geometry, lanes = self._asm, self._geometry, self._lanes
        result = lanes.compute(asm, self._taps())
        lanes.narrowing.clamp_to(asm, result, self._bounds)
        with asm.predicated(self._ragged):
            asm.store(Access(geometry.output_width, lanes.lane), result, _OUTPUT[0])
        asm.add_constant(_INPUT, _INPUT, geometry.columns.stride * geometry.input_pixel_bytes)
        asm.add_constant(_OUTPUT, _OUTPUT, geometry.output_pixel_bytes)

    def _taps(self) -> Iterator[QReg]:
        access = Access(self._geometry.input_width, self._lanes.lane)
        for offset in self._geometry.tap_offsets:
            yield self._asm.fetch_vector(access, _INPUT[offset], "input")
