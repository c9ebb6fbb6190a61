"""Linear layers, and convolutions of any shape, as loops around `Dense`."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, R3, Routine
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.dense import INPUTS, Dense
from smidgen.cortex_m.kernels.helium.isa import OVERREAD, WORDS, Access, HeliumAssembler
from smidgen.cortex_m.kernels.helium.rescaling import ChannelRescaler, Narrowing
from smidgen.cortex_m.kernels.helium.tile import OUTPUT, repeated
from smidgen.cortex_m.kernels.helium.wide import WideDense
from smidgen.cortex_m.kernels.helium.windows import WindowCopier, WindowState
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Data,
    Input,
    Kernel,
    Layer,
    Loop,
    Output,
    Scratch,
    Unpacked,
)
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.ir import ops


def convolution(layer: Layer, op: ops.Conv2d | ops.Linear, channels: Channels) -> Iterator[Kernel]:
    (x,) = layer.inputs
    window, groups = (op.window, op.groups) if isinstance(op, ops.Conv2d) else (None, 1)
    geometry = Geometry.of(window, x, layer.output).column_as_row()
    kind = _pointwise if geometry.pointwise else _windowed
    yield kind(geometry, channels, groups)


def _dense(
    geometry: Geometry, channels: Channels, groups: int, pixels: int, source: Access
) -> tuple[Dense | WideDense, Data]:
    """The code for one group, and the packed weights of all groups."""
    size = len(channels) // groups
    depth, step = channels.values[0].numel(), geometry.output_pixel_bytes
    dense: Dense | WideDense
    if channels.sums_fit:
        rescaler = ChannelRescaler.of(channels, geometry.output_width)
        dense = Dense(depth, size, min(2, pixels), geometry.input_width, source, step, rescaler)
    else:
        narrowing = Narrowing(geometry.output_width, channels.limits)
        dense = WideDense(depth, size, min(2, pixels), step, narrowing)

    def pack() -> torch.Tensor:
        firsts = range(0, len(channels), size)
        return torch.cat([dense.pack(channels.pick(slice(at, at + size))) for at in firsts])

    stride = dense.packed_bytes if groups > 1 else 0
    return dense, Data(Unpacked(groups * dense.packed_bytes, pack), "weights", stride=stride)


def _pointwise(geometry: Geometry, channels: Channels, groups: int) -> Kernel:
    """Each output pixel reads one input pixel where it lies."""
    pixel_in, pixel_out = geometry.input_pixel_bytes, geometry.output_pixel_bytes
    access = Access.whole(pixel_in // groups)
    dense, packed = _dense(geometry, channels, groups, geometry.pixels, access)
    routine = pointwise_routine(dense, pixel_in)
    tiling, calls = Tiling(geometry.pixels, dense.pixels), []
    group_in, group_out = (pixel_in // groups, pixel_out // groups) if groups > 1 else (0, 0)
    for first, steps in tiling.runs():
        source, target = Input(0, first * pixel_in, group_in), Output(first * pixel_out, group_out)
        pairs = [steps] if dense.pixels == 2 else []
        arguments = source, target, packed, channels.zero_point, *pairs
        names = ("zero_point", "pairs")[: dense.pixels]
        calls.append(Call(routine, arguments, counts={"pairs": steps}, names=names))
    lead = tiling.lead(geometry.first_reads(), pixel_out, buffered=dense.buffered)
    return Kernel(
        "helium pointwise" if dense.pixels == 2 else "helium linear",
        repeated(groups, calls),
        leads=(lead if groups == 1 else None,),
        overread=OVERREAD,
    )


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


def _windowed(geometry: Geometry, channels: Channels, groups: int) -> Kernel:
    """Each output pixel's window is first copied to scratch."""
    rows, columns = geometry.rows, geometry.columns
    pixels, pixel_out = rows.size * columns.size, geometry.output_pixel_bytes
    dense, packed = _dense(geometry, channels, groups, pixels, WORDS)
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

    program: tuple[Call | Loop, ...]
    if groups == 1:
        program = repeated(geometry.batch, calls(0, image_in, image_out))
        lead = tiling.lead(geometry.first_reads(), pixel_out, buffered=True)
    else:
        program = tuple(
            Loop(groups, tuple(calls(image, windows.tap_bytes, pixel_out // groups)))
            for image in range(geometry.batch)
        )
        lead = None
    scratch_bytes = dense.pixels * windows.slot_bytes
    return Kernel("helium convolution", program, scratch_bytes, (lead,), OVERREAD)


def _windowed_routine(dense: Dense | WideDense, windows: WindowCopier) -> Routine:
    rows, columns = windows.geometry.rows, windows.geometry.columns
    asm = HeliumAssembler(
        "convolution",
        "(image, output, weights, scratch, steps, first row, first column, input zero point, "
        f"output zero point): {rows.kernel}x{columns.kernel} windows of {dense.depth} values to "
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
