"""Depthwise convolutions by planes.

The output is computed in bands of rows, and each band one channel at a time: the channel's weights
and inputs are widened to int16 in scratch (`plane`), and then multiplied two at a time (`lines`).
Taller bands copy fewer rows twice. A band that is the whole image can run in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from torch import Tensor

from smidgen.cortex_m.assembler import LR, R0, R1, R2, R3, R4, R5, Reg, Routine
from smidgen.cortex_m.kernels.access import add_to, set_constant
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.dsp.depthwise.lines import (
    PLANE,
    WEIGHTS,
    ChannelFrame,
    Lines,
    LineWriter,
)
from smidgen.cortex_m.kernels.dsp.depthwise.plane import SOURCE, Plane, PlaneWriter
from smidgen.cortex_m.kernels.dsp.instructions import FREE_REGISTERS, DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.scaling import SHORT_MULTIPLIER_BYTES, Scaling
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Data,
    Declined,
    Input,
    Kernel,
    Loop,
    Offer,
    Output,
    Scratch,
)
from smidgen.cortex_m.kernels.packing import Codes, Record, Words, in_each_lane
from smidgen.cortex_m.kernels.timing import loop_bytes
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target

_LONGEST_BLOCK, _SHORTEST_BLOCK = 8, 2
_COPIED = 30, 10
"""The most inputs that one turn of a loop copies into the plane. Ten make a burst of loads."""

_COPY_BYTES, _WEIGHT_BYTES, _CHANNEL_BYTES = 6, 10, 140
"""About the code that copies one input, that widens one weight, and a channel's other code."""

_MANY_PRODUCTS = 8000
"""In a channel of so many, it matters little that the code around its lines is fetched again."""

_UNROLLED_TAPS = 9
_TALL_BAND_PIXELS, _SHORT_BAND_PIXELS = 192, 48
"""About the outputs of a channel in a band, over which the cost of starting it is spread."""

_COPYING_SHARE = 1 / 4
"""About what copying a row costs, beside computing one."""

_LARGEST_PLANE = 1 << 14


@dataclass(frozen=True)
class _Depthwise:
    """All that the routine depends on. One turn of a loop copies up to `copied` inputs."""

    lines: Lines
    scaling: Scaling
    target: Target
    copied: int

    @property
    def compact(self) -> bool:
        return self.copied == 1


def planar(
    geometry: Geometry, channels: Channels, scaling: Scaling, target: Target, *, low_bands: bool
) -> Iterator[Offer]:
    """`low_bands` asks also for those that only save RAM."""
    options = _lines_by_band(replace(geometry, batch=1), target)
    if not options:
        yield Declined("its window is too wide")
        return
    for lines in options if low_bands else options[:1]:
        yield _kernel(geometry, channels, _fastest(lines, scaling, target))
    smallest = replace(options[0], longest=_SHORTEST_BLOCK)
    yield _kernel(geometry, channels, _Depthwise(smallest, scaling, target, copied=1))


def _lines_by_band(geometry: Geometry, target: Target) -> list[Lines]:
    """The tallest band that is sensible, and then shorter ones as long as they need less RAM."""
    rows, width = geometry.rows, geometry.columns.size
    shared = ceil_div(max(rows.reach - rows.stride, 0), rows.stride)  # with the next band
    tall = max(3 * shared, ceil_div(_TALL_BAND_PIXELS, width))
    short = max(min(shared, 2), ceil_div(_SHORT_BAND_PIXELS, width))
    least = 1 if width > 1 else _LONGEST_BLOCK
    options: list[Lines] = []
    for most in rows.size, tall, short, least:
        lines = _best_direction(geometry, _band_up_to(most, rows.size, shared))
        if lines is None or (most > least and _too_large(lines.plane, target)):
            continue
        if not options or _ram(lines.plane) < _ram(options[-1].plane):
            options.append(lines)
    return options


def _band_up_to(most: int, rows: int, shared: int) -> int:
    """The last band overlaps the one before, so a lower one may waste less."""
    heights = range(min(most, rows), min(most, rows) // 2, -1)
    starting = (shared + 1) * _COPYING_SHARE  # the shared rows again, and a row's worth of setup
    return min(heights, key=lambda band: ceil_div(rows, band) * (band + starting))


def _best_direction(geometry: Geometry, band: int) -> Lines | None:
    both = (Lines(Plane(geometry, band, upright), _LONGEST_BLOCK) for upright in (False, True))
    usable = [lines for lines in both if lines.reachable and lines.blocks]
    return min(usable, key=lambda lines: lines.rough_cost, default=None)


def _too_large(plane: Plane, target: Target) -> bool:
    """A channel touches a line of each pixel. Where RAM has a cache, those should stay in it."""
    pixels = max(plane.rows_inside) * plane.geometry.columns.covered_inside
    return plane.nbytes > _LARGEST_PLANE or any(
        pixels * min(plane.geometry.input_pixel_bytes, ram.line_bytes) > ram.data_cache
        for ram in target.typical_chip.ram
        if ram.data_cache
    )


def _ram(plane: Plane) -> int:
    geometry = plane.geometry
    return plane.nbytes + (0 if _runs_in_place(geometry, plane) else _lead(geometry, plane))


def _runs_in_place(geometry: Geometry, plane: Plane) -> bool:
    """Whether each channel overwrites only itself, once it has been copied whole."""
    same_pixels = geometry.output_pixel_bytes == geometry.input_pixel_bytes
    shrinks = geometry.output_image_bytes <= geometry.input_image_bytes
    spares_next_image = geometry.batch == 1 or shrinks
    same_channels = geometry.channels == geometry.depth and same_pixels
    return plane.bands.tiles == 1 and same_channels and spares_next_image


def _lead(geometry: Geometry, plane: Plane) -> int:
    reads = geometry.first_reads_by_row()
    return plane.bands.lead(reads, geometry.output_row_bytes, buffered=False)


def _fastest(lines: Lines, scaling: Scaling, target: Target) -> _Depthwise:
    """With as much written out as the cache allows: first the window's rows, then copies."""
    room, geometry = loop_bytes(target), lines.plane.geometry
    long_channel = lines.length * lines.count * geometry.taps >= _MANY_PRODUCTS
    weights = _WEIGHT_BYTES * max(lines.row.taps, min(geometry.taps, _UNROLLED_TAPS))
    for form, copied in product(_forms(lines), _COPIED):
        others = 0 if long_channel else _CHANNEL_BYTES + weights + _COPY_BYTES * copied
        if form.code_bytes + others <= room:
            break
    return _Depthwise(form, scaling, target, copied)


def _forms(lines: Lines) -> list[Lines]:
    """From the fastest to the slowest, and then the smallest once more in case none fits."""
    sizes = range(_LONGEST_BLOCK, _LONGEST_BLOCK // 2 - 1, -1)
    forms = [
        replace(lines, longest=size, unrolled=count) for size, count in product(sizes, range(3))
    ]
    usable = [form for form in forms if form.reachable and form.blocks]
    smallest = min(usable, key=lambda form: form.code_bytes)
    return [*sorted(usable, key=lambda form: form.rough_cost), smallest]


def _kernel(geometry: Geometry, channels: Channels, plan: _Depthwise) -> Kernel:
    """With a channel multiplier, each call computes one output channel of every input channel."""
    plane, multiplier = plan.lines.plane, geometry.channels // geometry.depth
    calls = []
    for index in range(multiplier):
        arguments = (
            Input(stride=geometry.input_image_bytes),
            Output(index * geometry.output_width, geometry.output_image_bytes),
            _packed_weights(channels, slice(index, None, multiplier), plan),
            Scratch(),
        )
        calls.append(Call(_routine(plan), arguments))
    bands = "" if plane.bands.tiles == 1 else f" in bands of {plane.band}"
    return Kernel(
        kernel_name(f"depthwise{bands}", compact=plan.compact),
        (Loop(geometry.batch, tuple(calls)),),
        plan.lines.weight_bytes + plane.nbytes,
        (_lead(geometry, plane) if multiplier == 1 else None,),
        in_place=_runs_in_place(geometry, plane),
    )


def _packed_weights(channels: Channels, picks: slice, plan: _Depthwise) -> Data:
    """The addend and the padding, then each channel's bias, multiplier and weights, row by row."""
    scaling, geometry, picked = plan.scaling, plan.lines.plane.geometry, channels.pick(picks)

    def contents() -> dict[str, Tensor]:
        windows = picked.values.reshape(-1, geometry.rows.kernel, geometry.columns.kernel)
        taps = windows.mT if plan.lines.plane.upright else windows
        return {"bias": picked.bias, "multiplier": scaling.short_multipliers(picked), "taps": taps}

    header = scaling.addend(picked.zero_point), in_each_lane(picked.input_zero_point, 2)
    return _record(geometry.taps).data(geometry.depth, contents, header)


def _record(taps: int) -> Record:
    """Of a channel. A square window of odd size has one tap beyond whole words."""
    multiplier = Words(1, SHORT_MULTIPLIER_BYTES)
    padded = round_up(multiplier.nbytes + taps, 4) - multiplier.nbytes
    return Record(bias=Words(1), multiplier=multiplier, taps=Codes(taps, span=padded))


@lru_cache(maxsize=256)
def _routine(plan: _Depthwise) -> Routine:
    """`(input, output, weights, scratch)`, for one image."""
    return _Writer(plan).routine()


class _Writer:
    """Emits the loops over bands and channels."""

    def __init__(self, plan: _Depthwise) -> None:
        lines, geometry = plan.lines, plan.lines.plane.geometry
        self._plan, self._plane, self._geometry = plan, lines.plane, geometry
        summary = (
            f"{geometry.window_text} depthwise convolution of {geometry.depth} "
            f"channels, in bands of {lines.plane.band}x{geometry.columns.size} pixels"
        )
        self._asm = asm = DspAssembler("depthwise", summary, plan.target)
        self._frame = ChannelFrame(asm)
        self._copier = PlaneWriter(asm, lines.plane, lines.weight_bytes, plan.copied)
        self._output, self._first_weights, self._weights, self._top = (
            asm.local() for _ in range(4)
        )

    def routine(self) -> Routine:
        asm, geometry, plane, copier = self._asm, self._geometry, self._plane, self._copier
        asm.read(R2, [R4, R5])
        asm.str_(R4, self._frame.addend)
        asm.str_(R5, copier.padding)
        asm.strd(R0, R3, copier.image)
        asm.strd(R1, R2, self._output)
        if geometry.padded and not plane.clipped_by_band:
            copier.fill()
        if plane.bands.tiles == 1:
            self._band()
            return asm.finish()

        def advance(rows: int, written: int = 0) -> None:
            add_to(asm, self._top, rows * geometry.rows.stride, R0)
            add_to(asm, self._output, rows * geometry.output_row_bytes - written, R0)

        counter, saved = Reg(1, "rows left"), asm.local()
        set_constant(asm, self._top, geometry.rows.position(0), R0)
        with asm.covering(counter, geometry.rows.size, plane.band, lambda rows: advance(-rows)):
            asm.str_(counter, saved)
            self._band()
            advance(plane.band, geometry.output_pixel_bytes)
            asm.ldr(counter, saved)
        return asm.finish()

    def _band(self) -> None:
        """Compute all channels of a band, which moves the output on by one pixel."""
        asm, geometry, copier = self._asm, self._geometry, self._copier
        if self._plane.clipped_by_band:
            copier.fill()
        copier.locate(self._top)
        asm.ldr(R0, self._first_weights)
        asm.str_(R0, self._weights)
        with asm.loop(asm.local(), geometry.depth, spare=R0):
            self._widen_weights()
            asm.ldr(SOURCE, copier.source)
            asm.adds(R2, SOURCE, geometry.input_width)
            asm.str_(R2, copier.source)
            copier.copy_channel()
            asm.comment("slide the window over the plane")
            asm.ldr(WEIGHTS, copier.scratch)
            asm.ldr(R2, self._output)
            asm.add_constant(PLANE, WEIGHTS, self._plan.lines.weight_bytes)
            asm.add_constant(R3, R2, geometry.output_pixel_bytes // geometry.depth)
            asm.str_(R3, self._output)
            LineWriter(asm, self._plan.lines, self._frame, self._plan.scaling).emit()

    def _widen_weights(self) -> None:
        asm, lines, taps = self._asm, self._plan.lines, self._geometry.taps
        packed, row, record = Reg(0, "weights"), lines.row, _record(taps)
        asm.comment("widen the channel's weights")
        asm.ldr(packed, self._weights)
        asm.ldr(WEIGHTS, self._copier.scratch)
        asm.ldrd(R2, R3, packed[0])
        self._plan.scaling.lengthen_multiplier(asm, R3, spare=R4)
        asm.str_(R2, self._frame.bias)
        asm.str_(R3, self._frame.multiplier)

        def widen(rows: int) -> None:
            with asm.scheduled(FREE_REGISTERS[:-1], constants=[packed]):
                for index in range(rows * row.taps):
                    weight = asm.value("weight")
                    asm.ldrsb(weight, packed[record.offset("taps", index)])
                    start = index // row.taps * lines.row_bytes
                    for half in row.places(index % row.taps):
                        asm.strh(weight, WEIGHTS[start + 2 * half])
                asm.add_constant(packed, packed, rows * row.taps)
                asm.add_constant(WEIGHTS, WEIGHTS, rows * lines.row_bytes)

        at_once = 1 if self._plan.compact else max(1, _UNROLLED_TAPS // row.taps)
        asm.repeat(lines.across.kernel, at_once, LR.named("rows left"), widen)
        asm.add_constant(packed, packed, record.nbytes - taps)
        asm.str_(packed, self._weights)
