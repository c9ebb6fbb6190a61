"""Depthwise convolutions of any geometry.

The output is covered with blocks of pixels. For each block and each chunk of channels, the input
is staged with its padding, and then `block.py` computes one channel after another.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, Mem, Routine
from smidgen.cortex_m.kernels.dsp import block, staging
from smidgen.cortex_m.kernels.dsp.blocking import Blocking, Span, best_blocking
from smidgen.cortex_m.kernels.dsp.instructions import Cursor, DspAssembler, in_each_lane
from smidgen.cortex_m.kernels.dsp.offers import OVERFLOW, kernel_name
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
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
from smidgen.cortex_m.kernels.weights import Channels, wrap32


def depthwise(shape: Geometry, channels: Channels) -> Iterator[Offer]:
    for most in 18, 1:
        yield _kernel(shape, channels, most) or OVERFLOW


def _kernel(shape: Geometry, channels: Channels, most: int) -> Kernel | None:
    """With a channel multiplier, each call computes one output channel of every input channel."""
    scaling = Scaling.of(channels.rescales, int(channels.peaks.max()), shape.output_width)
    blocking = best_blocking(shape, most)
    if scaling is None or blocking is None:
        return None
    multiplier = shape.channels // shape.depth
    padding = blocking.rectangle.padding(channels.input_zero_point, shape.input_width)
    routine = _routine(replace(blocking, shape=replace(shape, batch=1)), scaling)
    calls = []
    for index in range(multiplier):
        arguments: tuple[Argument, ...] = (
            Input(stride=shape.input_image_bytes),
            Output(index * shape.output_width, shape.output_image_bytes),
            _stream(channels.pick(slice(index, None, multiplier)), blocking, scaling),
            Scratch(),
            *([padding] if blocking.rectangle.padded else []),
        )
        calls.append(Call(routine, arguments))
    return Kernel(
        kernel_name("depthwise", compact=most == 1),
        (Loop(shape.batch, tuple(calls)),),
        blocking.rectangle.nbytes,
        (blocking.lead() if multiplier == 1 else None,),
        blocking.overread,
    )


def _stream(channels: Channels, blocking: Blocking, scaling: Scaling) -> Data:
    """The addend, the input's zero point in both halfwords, and then channel by channel."""
    header = [scaling.addend(channels.zero_point), in_each_lane(channels.input_zero_point, 2)]
    weights = channels.values[..., 0]
    multipliers = torch.tensor([scaling.multiplier(rescale) for rescale in channels.rescales])
    packed = blocking.block.pack(
        weights.mT if blocking.upright else weights, wrap32(channels.bias), multipliers.int()
    )
    return Data.of(torch.cat([wrap32(torch.tensor(header)), packed.flatten()]), "weights")


@lru_cache(maxsize=256)
def _routine(blocking: Blocking, scaling: Scaling) -> Routine:
    """`(input, output, stream, scratch[, padding])`, for one image."""
    return _Writer(blocking, scaling).routine()


class _Writer:
    """Emits the loops around a block: rows, columns, chunks and channels."""

    def __init__(self, blocking: Blocking, scaling: Scaling) -> None:
        shape = blocking.shape
        self._blocking, self._shape, self._scaling = blocking, shape, scaling
        self._asm = asm = DspAssembler(
            "depthwise",
            f"{shape.rows.kernel}x{shape.columns.kernel} depthwise convolution of {shape.depth} "
            f"channels, in blocks of {blocking.rows.outputs}x{blocking.columns.outputs} pixels",
        )
        self._frame, self._corner = block.BlockFrame(asm), staging.Corner(asm)
        self._output, self._first_stream, self._scratch = asm.local(), asm.local(), asm.local()
        self._channel_step = shape.channels // shape.depth * shape.output_width

    def routine(self) -> Routine:
        asm, shape, blocking, corner = self._asm, self._shape, self._blocking, self._corner
        asm.read(R2, [R4, R5])
        asm.strd(R4, R5, self._frame.addend)
        asm.str_(R0, corner.image)
        asm.str_(R1, self._output)
        asm.strd(R2, R3, self._first_stream)
        row, pixel = shape.input_row_bytes, shape.input_pixel_bytes
        with self._blocks(blocking.rows, corner.row, row, shape.output_row_bytes):
            with self._blocks(blocking.columns, corner.column, pixel, shape.output_pixel_bytes):
                self._chunks()
            if blocking.columns.blocks > 1:
                asm.add_to_local(self._output, -shape.output_row_bytes, R0)
        return asm.finish()

    @contextmanager
    def _blocks(self, span: Span, position: Mem, unit: int, output_unit: int) -> Iterator[None]:
        """Loop over the blocks along one axis. With several, the output ends up past them all."""
        asm = self._asm
        asm.set_local(position, span.first * unit, R0)
        if span.blocks == 1:
            yield
            return
        counter, saved = R1.named("outputs left"), asm.local()

        def advance(outputs: int) -> None:
            asm.add_to_local(position, outputs * span.axis.stride * unit, R0)
            asm.add_to_local(self._output, outputs * output_unit, R0)

        with asm.covering(counter, span.axis.size, span.outputs, lambda count: advance(-count)):
            asm.str_(counter, saved)
            yield
            advance(span.outputs)
            asm.ldr(counter, saved)

    def _chunks(self) -> None:
        """Compute all channels of a block, and leave the corner and the output as they were."""
        asm, blocking, frame = self._asm, self._blocking, self._frame
        asm.ldr(R0, self._first_stream)
        asm.str_(R0, frame.stream)
        with asm.loop(asm.local(), blocking.chunks, spare=R0):
            asm.ldr(staging.TARGET, self._scratch)
            blocking.rectangle.emit(asm, self._corner, 0.1)
            self._channels()
            if blocking.chunks > 1:
                asm.str_(block.OUTPUT, self._output)
                asm.add_to_local(self._corner.image, blocking.chunk_bytes, R0)
        if blocking.chunks > 1:
            asm.add_to_local(self._output, -self._shape.depth * self._channel_step, R0)
            asm.add_to_local(self._corner.image, -blocking.chunks * blocking.chunk_bytes, R0)

    def _channels(self) -> None:
        """Compute the staged channels. Their end in the stream is what ends the loop."""
        asm, blocking, frame = self._asm, self._blocking, self._frame
        end, channel_bytes = R3.named("end of stream"), blocking.block.channel_bytes
        asm.ldr(block.STREAM, frame.stream)
        asm.add_constant(end, block.STREAM, min(blocking.chunk, self._shape.depth) * channel_bytes)
        if blocking.chunks > 1 and blocking.overread:
            asm.ldr(R0, self._first_stream)
            asm.add_constant(R0, R0, self._shape.depth * channel_bytes)
            asm.cmp(end, R0)
            asm.when("hi", "mov", end, R0)
        asm.str_(end, frame.stream_end)
        asm.ldr(block.INPUT, self._scratch)
        asm.ldr(block.OUTPUT, self._output)
        top, output = asm.place("channel"), Cursor(asm, block.OUTPUT)
        blocking.block.emit(asm, frame, self._scaling, output)
        output.move_to(self._channel_step)
        asm.adds(block.INPUT, block.INPUT, self._shape.input_width)
        asm.ldrd(block.STREAM, end, frame.stream)
        asm.cmp(block.STREAM, end)
        asm.branch(top, "ne", turns=self._shape.depth / blocking.chunks)
