"""A scale and a bias per channel: the depthwise 1x1 convolution that a norm layer ends in.

r0 r1    the input and the output     r5 r6    the channels; the pixels left
r2 r4    the weights; a place there   q0       values
r3       the zero point               q1       weights, then parameters
"""

from __future__ import annotations

import itertools

import torch

from smidgen.cortex_m.assembler import Q0, Q1, R0, R1, R2, R3, R4, R5, R6, R12
from smidgen.cortex_m.kernels.helium.isa import (
    VECTOR_BYTES,
    WORDS,
    Access,
    HeliumAssembler,
    vectors_for,
)
from smidgen.cortex_m.kernels.helium.rescaling import QUAD, ChannelRescaler
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Output
from smidgen.cortex_m.kernels.strides import elementwise_leads
from smidgen.cortex_m.kernels.weights import Channels

_INPUT, _OUTPUT, _PACKED = R0.named("input"), R1.named("output"), R2.named("packed weights")
_ZERO_POINT, _PLACE = R3.named("zero point"), R4.named("place in the weights")
_CHANNELS, _PIXELS = R5.named("channels"), R6.named("pixels")
_VALUES, _PARAMETER = Q0.named("values"), Q1.named("weights, parameters")


def affine(layer: Layer, channels: Channels) -> Kernel:
    (x,) = layer.inputs
    rescaler = ChannelRescaler.of(channels, layer.output.dtype.itemsize)
    reading, writing = Access(x.dtype.itemsize, 4), rescaler.narrowing.access
    unused = -len(channels) % QUAD
    weights = torch.nn.functional.pad(channels.values.flatten(), (0, unused)).view(-1, QUAD)
    packed = torch.cat([weights, rescaler.parameters(channels)], 1)

    asm = HeliumAssembler("affine", "(input, output, weights, output zero point)")
    parameters = itertools.repeat(_PLACE.post(VECTOR_BYTES))
    asm.constant(_CHANNELS, len(channels))
    with asm.loop(_PIXELS, x.numel // len(channels)):
        asm.mov(_PLACE, _PACKED)
        with asm.element_loop(4, _CHANNELS, vectors_for(len(channels), 4)):
            asm.load_next(reading, _VALUES, _INPUT, QUAD * reading.size)
            asm.load_next(Access(1, 4), _PARAMETER, _PLACE, QUAD)
            asm.vmul_i32(_VALUES, _VALUES, _PARAMETER)
            asm.load(WORDS, _PARAMETER, next(parameters))
            asm.vadd_i32(_VALUES, _VALUES, _PARAMETER)
            rescaler.rescale(asm, [_VALUES], _PARAMETER, parameters, _ZERO_POINT, R12)
            asm.store_next(writing, _VALUES, _OUTPUT, QUAD * writing.size)
        asm.add_constant(_INPUT, _INPUT, -unused * reading.size)
        asm.add_constant(_OUTPUT, _OUTPUT, -unused * writing.size)
    data = Data(packed.numpy().tobytes(), "weights")
    call = Call(asm.finish(), (Input(), Output(), data, channels.zero_point), names=("zero_point",))
    return Kernel("helium affine", (call,), leads=elementwise_leads(layer))
