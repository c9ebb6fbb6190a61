"""Linear layers, and convolutions of any shape, as loops around `Dense`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, R3, Routine
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.columns import Columns
from smidgen.cortex_m.kernels.helium.dense import INPUTS, Dense
from smidgen.cortex_m.kernels.helium.isa import OVERREAD, WORDS, Access, HeliumAssembler
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, ChannelRescaler, Narrowing
from smidgen.cortex_m.kernels.helium.sweep_kernels import swept
from smidgen.cortex_m.kernels.helium.tile import OUTPUT, staging_calls
from smidgen.cortex_m.kernels.helium.wide import WideDense
from smidgen.cortex_m.kernels.helium.windows import WindowCopier, WindowState
from smidgen.cortex_m.kernels.kernel import (
    Argument,
    Call,
    Data,
    Input,
    Kernel,
    Layer,
    Loop,
    Output,
    Scratch,
    Unpacked,
    Work,
)
from smidgen.cortex_m.kernels.slices import cached_channels, joined, room_for_weights
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels, groups_of
from smidgen.cortex_m.targets import Target
from smidgen.ir import ops


def convolution(layer: Layer, op: ops.Conv2d | ops.Linear, channels: Channels) -> Iterator[Kernel]:
    groups = groups_of(op)
    geometry = Geometry.of_layer(layer).column_as_row()
    if groups == 1 and channels.sums_fit:
        yield from swept(geometry, channels, layer.target)
    yield from _dense_kernels(geometry, channels, groups)
    if groups == 1:
        yield from _in_slices(geometry, channels, layer.target)


def _dense_kernels(geometry: Geometry, channels: Channels, groups: int) -> Iterator[Kernel]:
    """The fastest first."""
    pixels = geometry.pixels if geometry.pointwise else geometry.pixels // geometry.batch
    columns = Columns(geometry)
    rows_overlap = geometry.rows.stride < geometry.rows.kernel
    by_columns = rows_overlap and columns.possible and len(columns.runs) == 1
    if groups == 1 and by_columns and channels.sums_fit:
        by_column = replace(channels, values=channels.values.transpose(1, 2))
        dense, packed = _dense(geometry, by_column, 1, pixels, columns.access)
        yield _by_columns(columns, channels, dense, packed)
    step = _step_of_runs(geometry) if groups == 1 or geometry.pointwise else None
    source = (
        WORDS if step is None or geometry.pixels == groups == 1 else Access.whole(step // groups)
    )
    dense, packed = _dense(geometry, channels, groups, pixels, source)
    kernel = _windowed if step is None else partial(_where_it_lies, step)
    fast = kernel(geometry, channels, groups, dense, packed)
    yield fast
    if isinstance(dense, Dense):
        small = kernel(geometry, channels, groups, replace(dense, small=True), packed)
        if small.calls != fast.calls:
            yield replace(small, name=f"{small.name}, small")


def _step_of_runs(geometry: Geometry) -> int | None:
    """The bytes from window to window, if each is one run of the input and they are evenly spaced.

    That holds for 1x1 windows, along a signal without padding, and for windows of whole rows.
    """
    if geometry.pointwise:
        return geometry.input_pixel_bytes
    rows, columns = geometry.rows, geometry.columns
    whole_rows = columns.kernel == columns.extent and rows.reach == rows.kernel
    one_run = columns.reach == columns.kernel and (rows.kernel == 1 or whole_rows)
    if not one_run or geometry.padded or geometry.batch > 1:
        return None
    if rows.size == 1:
        return columns.stride * geometry.input_pixel_bytes
    return rows.stride * geometry.input_row_bytes if columns.size == 1 else None


def _in_slices(geometry: Geometry, channels: Channels, target: Target) -> Iterator[Kernel]:
    """All pixels for one slice of channels after another, so that a cache holds their weights."""
    size, depth = cached_channels(channels, QUAD, target), channels.weights_per_channel
    room = room_for_weights(target.chip.flash) if target.chip else 0
    if not size and 0 < room < len(channels) * depth and len(channels) > QUAD:
        size = QUAD  # which outgrows its share of the cache, but may still fit the whole
    if size and geometry.pixels > 2:
        starts = range(0, len(channels), size)
        slices = [next(_dense_kernels(geometry, part, 1)) for part in channels.split(size)]
        kernel = joined(slices, size, [at * geometry.output_width for at in starts])
        yield replace(kernel, block_bytes=size * depth)


def _dense(
    geometry: Geometry, channels: Channels, groups: int, pixels: int, source: Access
) -> tuple[Dense | WideDense, Data]:
    """The code for one group, and the packed weights of all groups."""
    size = len(channels) // groups
    depth, step = channels.weights_per_channel, geometry.output_pixel_bytes
    dense: Dense | WideDense
    if channels.sums_fit:
        rescaler = ChannelRescaler.of(channels, geometry.output_width)
        dense = Dense(depth, size, min(2, pixels), geometry.input_width, source, step, rescaler)
    else:
        narrowing = Narrowing(geometry.output_width, channels.limits)
        dense = WideDense(depth, size, min(2, pixels), step, narrowing)

    def pack() -> torch.Tensor:
        return torch.cat([dense.pack(group) for group in channels.split(size)])

    stride = dense.packed_bytes if groups > 1 else 0
    return dense, Data(Unpacked(groups * dense.packed_bytes, pack), "weights", stride=stride)


def _where_it_lies(
    pixel_in: int,
    geometry: Geometry,
    channels: Channels,
    groups: int,
    dense: Dense | WideDense,
    packed: Data,
) -> Kernel:
    """Each output pixel reads one run of the input, `pixel_in` bytes after the one before."""
    pixel_out = geometry.output_pixel_bytes
    routine = pointwise_routine(dense, pixel_in)
    tiling, calls = Tiling(geometry.pixels, dense.pixels), []
    group_in, group_out = (pixel_in // groups, pixel_out // groups) if groups > 1 else (0, 0)
    for first, steps in tiling.runs():
        source, target = Input(0, first * pixel_in, group_in), Output(first * pixel_out, group_out)
        pairs = [steps] if dense.pixels == 2 else []
        arguments: tuple[Argument, ...] = source, target, packed, channels.zero_point, *pairs
        names = ("zero_point", "pairs")[: dense.pixels]
        work = Work(cycles=steps * dense.unaligned_loads)
        calls.append(Call(routine, arguments, counts={"pairs": steps}, names=names, work=work))
    lead = tiling.lead(geometry.first_reads(), pixel_out, buffered=dense.buffered)
    name = "pointwise" if dense.pixels == 2 else "linear"
    return Kernel(
        f"helium {name}" if geometry.pointwise else "helium convolution without staging",
        (Loop(groups, tuple(calls)),),
        leads=(lead if groups == 1 else None,),
        overread=OVERREAD,
    )


@lru_cache
def pointwise_routine(dense: Dense | WideDense, input_step: int) -> Routine:
    """Runs `dense` along pixels that are `input_step` bytes apart."""
    paired = dense.pixels == 2
    asm = HeliumAssembler(
        "pointwise" if paired else "linear",
        f"(input, output, weights, output zero point{', pairs of pixels' * paired}): "
        f"{dense.depth} to {dense.channels} channels.",
    )
    packed = asm.local(8)
    zero_point = packed + 4
    asm.strd(R2, R3, packed)
    asm.mov(OUTPUT, R1)
    asm.mov(INPUTS[0], R0)
    dense.prepare(asm, zero_point)
    if paired:
        with asm.loop(asm.argument(4), spare=R0, turns="pairs"):
            asm.add_constant(INPUTS[1], INPUTS[0], input_step)
            dense.emit(asm, packed, zero_point)
            asm.add_constant(INPUTS[0], INPUTS[1], input_step)
    else:
        dense.emit(asm, packed, zero_point)
    return asm.finish()


def _windowed(
    geometry: Geometry, channels: Channels, groups: int, dense: Dense | WideDense, packed: Data
) -> Kernel:
    """Each output pixel's window is first copied to scratch."""
    rows, columns = geometry.rows, geometry.columns
    pixels, pixel_out = rows.size * columns.size, geometry.output_pixel_bytes
    windows = WindowCopier(geometry, geometry.input_pixel_bytes // groups, dense.pixels)
    routine = _windowed_routine(dense, windows)
    tiling = Tiling(pixels, dense.pixels)
    image_in, image_out = geometry.input_image_bytes, geometry.output_image_bytes

    def calls(image: int, input_stride: int, output_stride: int) -> list[Call]:
        return [
            Call(
                routine,
                (
                    Input(0, image * image_in, input_stride),
                    Output(image * image_out + first * pixel_out, output_stride),
                    packed,
                    Scratch(),
                    steps,
                    rows.position(first // columns.size),
                    columns.position(first % columns.size),
                    channels.input_zero_point,
                    channels.zero_point,
                ),
                counts=windows.counts(first, steps),
                names=("steps", "first_row", "first_column", "input_zero_point", "zero_point"),
            )
            for first, steps in tiling.runs()
        ]

    program: tuple[Loop, ...]
    if groups == 1:
        program = (Loop(geometry.batch, tuple(calls(0, image_in, image_out))),)
        lead = tiling.lead(geometry.first_reads(), pixel_out, buffered=True)
    else:
        program = tuple(
            Loop(groups, tuple(calls(image, windows.tap_bytes, pixel_out // groups)))
            for image in range(geometry.batch)
        )
        lead = None
    scratch_bytes = dense.pixels * windows.slot_bytes
    return Kernel("helium convolution", program, scratch_bytes, (lead,), OVERREAD)


@lru_cache
def _windowed_routine(dense: Dense | WideDense, windows: WindowCopier) -> Routine:
    geometry = windows.geometry
    asm = HeliumAssembler(
        "convolution",
        "(image, output, weights, scratch, steps, first row, first column, input zero point, "
        f"output zero point): {geometry.window_text} windows of {dense.depth} values to "
        f"{dense.channels} channels, {dense.pixels} per step.",
    )
    image, packed, scratch = (asm.local() for _ in range(3))
    steps, position, input_zero_point, zero_point = (asm.argument(n) for n in (4, 5, 7, 8))
    state = WindowState(image, scratch, input_zero_point, position, run=asm.local(8))
    asm.str_(R0, image)
    asm.strd(R2, R3, packed)
    asm.mov(OUTPUT, R1)
    dense.prepare(asm, zero_point)
    windows.prepare(asm, state)
    with asm.loop(steps, spare=R0, turns="steps"):
        windows.emit(asm, state)
        asm.ldr(INPUTS[0], scratch)
        if dense.pixels == 2:
            asm.add_constant(INPUTS[1], INPUTS[0], windows.slot_bytes)
        dense.emit(asm, packed, zero_point)
    return asm.finish()


def _by_columns(
    columns: Columns, channels: Channels, dense: Dense | WideDense, packed: Data
) -> Kernel:
    """The input is staged in `Columns`, where each window is read as it lies."""
    geometry, routine = columns.geometry, _column_routine(dense, columns)
    steps = geometry.rows.size * ceil_div(geometry.columns.size, 2)
    calls = staging_calls(routine, geometry, packed, channels, steps * dense.unaligned_loads)
    return Kernel("helium convolution by columns", calls, columns.nbytes, (columns.lead,), OVERREAD)


@lru_cache
def _column_routine(dense: Dense | WideDense, columns: Columns) -> Routine:
    geometry, step = columns.geometry, columns.window_step
    asm = HeliumAssembler(
        "convolution",
        "(image, output, weights, scratch, input zero point, output zero point): "
        f"{geometry.window_text} windows of {dense.depth} values to "
        f"{dense.channels} channels, row by row.",
    )
    packed, pairs_left = asm.local(), asm.local()
    input_zero_point, zero_point = asm.argument(4), asm.argument(5)
    pairs = ceil_div(geometry.columns.size, 2)
    asm.str_(R2, packed)
    asm.mov(OUTPUT, R1)
    state = columns.prepare(asm)
    dense.prepare(asm, zero_point)
    with asm.loop(asm.local(), geometry.rows.size, spare=R0):
        columns.stage(asm, state, input_zero_point)
        with asm.loop(pairs_left, pairs, spare=R0):
            if geometry.columns.size % 2:
                asm.comment("the last pair of a row steps back")
                asm.cmp(R0, 1)
                with asm.skip_if("ne", taken=1 - 1 / pairs):
                    asm.add_constant(INPUTS[0], INPUTS[0], -step)
                    asm.add_constant(OUTPUT, OUTPUT, -geometry.output_pixel_bytes)
            asm.add_constant(INPUTS[1], INPUTS[0], step)
            dense.emit(asm, packed, zero_point)
            asm.add_constant(INPUTS[0], INPUTS[1], step)
    return asm.finish()
