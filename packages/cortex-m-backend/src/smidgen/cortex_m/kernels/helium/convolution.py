"""Linear layers, and convolutions of any shape, as loops around `Dense`."""

from __future__ import annotations

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, R3, Routine
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.dense import INPUTS, Dense
from smidgen.cortex_m.kernels.helium.isa import OVERREAD, WORDS, Access, HeliumAssembler
from smidgen.cortex_m.kernels.helium.rescaling import ChannelRescaler, Narrowing
from smidgen.cortex_m.kernels.helium.tile import OUTPUT, lead_of_passes, passes, repeated
from smidgen.cortex_m.kernels.helium.wide import WideDense
from smidgen.cortex_m.kernels.helium.windows import Windows, WindowState
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Loop, Output, Scratch
from smidgen.cortex_m.kernels.weights import Channels, fold_channels
from smidgen.ir import ops


def convolution(layer: Layer, op: ops.Conv2d | ops.Linear) -> Kernel:
    (x,) = layer.inputs
    channels = fold_channels(op, x)
    window, groups = (op.window, op.groups) if isinstance(op, ops.Conv2d) else (None, 1)
    geometry = Geometry.of(window, x, layer.output).lying()
    kind = _pointwise if geometry.pointwise else _windowed
    return kind(geometry, channels, groups)


def _plan(
    geometry: Geometry, channels: Channels, groups: int, pixels: int, source: Access
) -> tuple[Dense | WideDense, Data]:
    """The code for one group, and the streams of all groups."""
    size = len(channels) // groups
    depth, step = channels.values[0].numel(), geometry.output_pixel_bytes
    dense: Dense | WideDense
    if channels.sums_fit:
        rescaler = ChannelRescaler.of(channels, geometry.output_width)
        dense = Dense(depth, size, min(2, pixels), geometry.input_width, source, step, rescaler)
    else:
        narrowing = Narrowing(geometry.output_width, channels.limits)
        dense = WideDense(depth, size, min(2, pixels), step, narrowing)
    firsts = range(0, len(channels), size)
    streams = [dense.stream(channels.pick(slice(first, first + size))) for first in firsts]
    content = torch.cat(streams).numpy().tobytes()
    return dense, Data(content, "weights", stride=len(streams[0]) * (groups > 1))


def _pointwise(geometry: Geometry, channels: Channels, groups: int) -> Kernel:
    """Each output pixel reads one input pixel where it lies."""
    pixel_in, pixel_out = geometry.input_pixel_bytes, geometry.output_pixel_bytes
    source = Access.whole(pixel_in // groups)
    dense, stream = _plan(geometry, channels, groups, geometry.pixels, source)
    routine = pointwise_routine(dense, pixel_in)
    calls = [
        Call(
            routine,
            (
                Input(0, first * pixel_in, pixel_in // groups * (groups > 1)),
                Output(first * pixel_out, pixel_out // groups * (groups > 1)),
                stream,
                channels.zero_point,
                *[steps] * (dense.pixels == 2),
            ),
        )
        for first, steps in passes(geometry.pixels, dense.pixels)
    ]
    lead = lead_of_passes(
        geometry.first_reads(), geometry.pixels, dense.pixels, pixel_out, buffered=dense.buffered
    )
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
        f"(input, output, stream, output zero point{', pairs of pixels' * paired}): "
        f"{dense.depth} to {dense.channels} channels.",
    )
    stream = asm.local(8)
    zero_point = stream + 4
    asm.strd(R2, R3, stream)
    asm.mov(OUTPUT, R1)
    asm.mov(INPUTS[0], R0)
    dense.prepare(asm, zero_point)
    if paired:
        with asm.loop(asm.argument(4), spare=R0):
            asm.add_constant(INPUTS[1], INPUTS[0], input_step)
            dense.emit(asm, stream, zero_point)
            asm.add_constant(INPUTS[0], INPUTS[1], input_step)
    else:
        dense.emit(asm, stream, zero_point)
    return asm.finish()


def _windowed(geometry: Geometry, channels: Channels, groups: int) -> Kernel:
    """Each output pixel's window is first copied to scratch."""
    rows, columns = geometry.rows, geometry.columns
    pixels, pixel_out = rows.size * columns.size, geometry.output_pixel_bytes
    dense, stream = _plan(geometry, channels, groups, pixels, WORDS)
    windows = Windows(geometry, geometry.input_pixel_bytes // groups, dense.pixels)
    routine = _windowed_routine(dense, windows)
    image_in, image_out = geometry.input_image_bytes, geometry.output_image_bytes

    def calls(image: int, input_stride: int, output_stride: int) -> list[Call]:
        return [
            Call(
                routine,
                (
                    Input(0, image * image_in, input_stride),
                    Output(image * image_out + first * pixel_out, output_stride),
                    stream,
                    Scratch(),
                    steps,
                    rows.position(first // columns.size),
                    columns.position(first % columns.size),
                    channels.input_zero_point,
                    channels.zero_point,
                ),
            )
            for first, steps in passes(pixels, dense.pixels)
        ]

    program: tuple[Call | Loop, ...]
    if groups == 1:
        program = repeated(geometry.batch, calls(0, image_in, image_out))
        lead = lead_of_passes(
            geometry.first_reads(), pixels, dense.pixels, pixel_out, buffered=True
        )
    else:
        program = tuple(
            Loop(groups, tuple(calls(image, windows.tap_bytes, pixel_out // groups)))
            for image in range(geometry.batch)
        )
        lead = None
    scratch_bytes = dense.pixels * windows.slot_bytes
    return Kernel("helium convolution", program, scratch_bytes, (lead,), OVERREAD)


def _windowed_routine(dense: Dense | WideDense, windows: Windows) -> Routine:
    rows, columns = windows.geometry.rows, windows.geometry.columns
    asm = HeliumAssembler(
        "convolution",
        "(image, output, stream, scratch, steps, first row, first column, input zero point, output "
        f"zero point): {rows.kernel}x{columns.kernel} windows of {dense.depth} values to "
        f"{dense.channels} channels, {dense.pixels} per step.",
    )
    image, stream, scratch = (asm.local() for _ in range(3))
    steps, position, input_zero_point, zero_point = (asm.argument(n) for n in (4, 5, 7, 8))
    state = WindowState(image, scratch, input_zero_point, position, run=asm.local(8))
    asm.str_(R0, image)
    asm.strd(R2, R3, stream)
    asm.mov(OUTPUT, R1)
    dense.prepare(asm, zero_point)
    windows.prepare(asm, state)
    with asm.loop(steps, spare=R0):
        windows.emit(asm, state)
        asm.ldr(INPUTS[0], scratch)
        if dense.pixels == 2:
            asm.add_constant(INPUTS[1], INPUTS[0], windows.slot_bytes)
        dense.emit(asm, stream, zero_point)
    return asm.finish()
