"""Elementwise layers with constants for each channel: a scale and a bias, a gate, and PReLU."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from smidgen.cortex_m.assembler import Q0, Q1, QReg, Reg
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.channel_lanes import (
    PARAMETERS,
    SPARE,
    ChannelLanes,
    by_channels,
)
from smidgen.cortex_m.kernels.helium.isa import (
    VECTOR_BYTES,
    VECTORS,
    WORDS,
    Access,
    HeliumAssembler,
)
from smidgen.cortex_m.kernels.helium.rescaling import (
    QUAD,
    ChannelRescaler,
    Narrowing,
    TensorRescaler,
)
from smidgen.cortex_m.kernels.kernel import Data, Input, Kernel, Layer
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.ir import ops

_ZERO_POINT = Reg(3, "output zero point")
_CENTER, _GATE_CENTER = Reg(6, "less the zero point"), Reg(9, "less the gate's")


def affine(layer: Layer, channels: Channels) -> Iterator[Kernel]:
    """The depthwise 1x1 convolution that a norm layer ends in."""
    geometry = Geometry.of_layer(layer)
    return by_channels(geometry, _Affine(channels, geometry.output_width))


def prelu(layer: Layer, op: ops.Prelu) -> Iterator[Kernel]:
    return by_channels(Geometry.of_layer(layer), _Prelu(layer, op))


def gated(layer: Layer, op: ops.Mul) -> Iterator[Kernel]:
    """The product with one number for each channel, as a squeeze-and-excite block ends."""
    channels = layer.output.shape[-1] if layer.output.shape else 1
    for source, (x, gate) in enumerate((layer.inputs, layer.inputs[::-1])):
        if (
            channels >= QUAD
            and gate.numel == gate.shape[-1] == channels < x.numel == layer.output.numel
        ):
            yield from by_channels(Geometry.of(None, x, layer.output), _Gate(layer, op, source))


class _Gate(ChannelLanes):
    """The centered gate is in q0."""

    name, lane, vectors = "multiply", 4, 2

    def __init__(self, layer: Layer, op: ops.Mul, source: int) -> None:
        self.source = source
        self._x = layer.inputs[source].q
        self._gate = layer.inputs[1 - source].q
        self._rescaler = TensorRescaler(op.rescale(*layer.inputs), op.q.zero_point, Q1, _ZERO_POINT)
        short = self._rescaler.is_short(self._x.span * self._gate.span)
        self.narrowing = Narrowing(op.q.dtype.itemsize, op.limits, short)
        self.arguments = (Input(1 - source),)

    def prepare(self, asm: HeliumAssembler) -> None:
        self._rescaler.prepare(asm)
        asm.constant(_CENTER, -self._x.zero_point)
        asm.constant(_GATE_CENTER, -self._gate.zero_point)

    def start_channels(self, asm: HeliumAssembler) -> None:
        width = self._gate.dtype.itemsize
        asm.load(Access(width, 4), QReg(0, "gate"), PARAMETERS.post(QUAD * width))
        asm.vadd_i32(Q0, Q0, _GATE_CENTER)

    def compute(self, asm: HeliumAssembler, taps: Iterator[QReg]) -> QReg:
        (x,) = taps
        if self._x.zero_point:
            asm.vadd_i32(x, x, _CENTER)
        asm.vmul_i32(x, x, Q0)
        self._rescaler.apply(asm, x)
        self.narrowing.saturate(asm, x)
        return x


class _Affine(ChannelLanes):
    """The weights are in q0, and the rescaler's parameters after them."""

    name, lane = "affine", 4

    def __init__(self, channels: Channels, output_width: int) -> None:
        self._rescaler = rescaler = ChannelRescaler.of(channels, output_width)
        self.narrowing, self.vectors = self._rescaler.narrowing, 1 + self._rescaler.vectors
        record = Record(weights=Codes(QUAD), parameters=Words(QUAD * rescaler.vectors))
        weights = torch.nn.functional.pad(channels.values.flatten(), (0, -len(channels) % QUAD))
        packed = record.data(
            ceil_div(len(channels), QUAD),
            lambda: {"weights": weights, "parameters": rescaler.parameters(channels)},
        )
        self.arguments = packed, channels.zero_point

    def start_channels(self, asm: HeliumAssembler) -> None:
        asm.load(Access(1, 4), QReg(0, "weights"), PARAMETERS.post(QUAD))
        for vector in VECTORS[1 : self.vectors]:
            asm.load(WORDS, vector.named("parameters"), PARAMETERS.post(VECTOR_BYTES))

    def compute(self, asm: HeliumAssembler, taps: Iterator[QReg]) -> QReg:
        (x,) = taps
        asm.vmul_i32(x, x, Q0)
        self._rescaler.apply(asm, [x], iter(VECTORS[1:]), _ZERO_POINT)
        return x


_SLOPES, _ZEROS, _SPREAD = QReg(0, "slopes"), QReg(1, "zeros"), QReg(2, "spread")
_ABOVE, _SHIFT = Reg(7, "slope above"), Reg(8, "shift")

_HALFWORD_SHIFTS = range(8, 16)
"""A multiply of halfwords shifts by 15, and a centered int8 code can first move up by 7 bits."""


class _Prelu(ChannelLanes):
    """One of a code's negative and positive parts is zero, so each can be rounded by itself."""

    name, vectors = "prelu", 3

    def __init__(self, layer: Layer, op: ops.Prelu) -> None:
        (x,) = layer.inputs
        self._plan, self._source, self._zero_point = op.plan(x), x.q, op.q.zero_point
        in_halfwords = x.dtype == torch.int8 and self._plan.shift in _HALFWORD_SHIFTS
        self.lane = 2 if in_halfwords else 4
        self.narrowing = Narrowing(x.dtype.itemsize, op.limits, short=in_halfwords)
        self.arguments = Data.of(self._plan.below.short(), "slopes"), self._zero_point

    def prepare(self, asm: HeliumAssembler) -> None:
        up = _HALFWORD_SHIFTS[-1] - self._plan.shift if self.lane == 2 else 0
        asm.vmov_i8(_ZEROS, 0)
        asm.broadcast(_SPREAD, self.lane, 1 << up, SPARE)
        asm.constant(_CENTER, -self._source.zero_point << up)
        asm.constant(_ABOVE, self._plan.above)
        if self.lane == 4:
            asm.constant(_SHIFT, -self._plan.shift)

    def start_channels(self, asm: HeliumAssembler) -> None:
        asm.load(Access(2, self.lane), _SLOPES, PARAMETERS.post(2 * VECTOR_BYTES // self.lane))

    def compute(self, asm: HeliumAssembler, taps: Iterator[QReg]) -> QReg:
        (positive,), result = taps, asm.vector("negative part, result")
        asm.lanewise("vmlas.s", self.lane, positive, _SPREAD, _CENTER)
        asm.lanewise("vmin.s", self.lane, result, positive, _ZEROS)
        asm.lanewise("vmax.s", self.lane, positive, positive, _ZEROS)
        if self.lane == 2:
            asm.emit("vqrdmlash.s16", result, _SLOPES, _ZERO_POINT)
            asm.emit("vqrdmlah.s16", result, positive, _ABOVE)
        else:
            asm.vmul_i32(result, result, _SLOPES)
            asm.vmla_s32(result, positive, _ABOVE)
            asm.emit("vrshl.s32", result, _SHIFT)
            asm.vadd_i32(result, result, _ZERO_POINT)
        self.narrowing.saturate(asm, result)
        return result
