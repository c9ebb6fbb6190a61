"""One row times a matrix. Each weight is used once, so nothing is staged and no scratch is needed.

Four inputs by four channels cost 16 instructions.

    r0  input     r2  stream     r4-r7   weights; then multipliers     r12, lr  inputs; then addends
    r1  output    r3  counter    r8-r11  sums
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, R3, Routine
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler, registers
from smidgen.cortex_m.kernels.dsp.offers import OVERFLOW, kernel_name
from smidgen.cortex_m.kernels.dsp.pairs import Pair, Pairing
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Data,
    Input,
    Kernel,
    Offer,
    Output,
)
from smidgen.cortex_m.kernels.weights import Channels

_INPUT, _OUTPUT, _STREAM = R0.named("input"), R1.named("output"), R2.named("stream")
_WORDS_LEFT, _CHANNELS_LEFT = R3.named("words left"), R3.named("channels left")
_WEIGHTS = registers("weights", 4, 5, 6, 7)
_SUMS = registers("sum", 8, 9, 10, 11)
_INPUTS = registers("inputs", 12, 14)
_UNROLL = 8


@dataclass(frozen=True)
class _Plan:
    """`words` of input, with elements of `width` bytes, to `channels`, `step` at a time."""

    words: int
    width: int
    channels: int
    step: int
    pairing: Pairing
    unroll: int


def linear(shape: Geometry, channels: Channels) -> Iterator[Offer]:
    pairing = Pairing.of(channels, shape.output_width)
    if pairing is None:
        yield OVERFLOW
        return
    words, width = ceil_div(shape.input_pixel_bytes, 4), shape.input_width
    step = len(_SUMS) if len(channels) >= len(_SUMS) else 2
    order = torch.arange(4 * words // width)
    if width == 1:
        order = order.view(-1, 2, 2).transpose(1, 2).flatten()
    order = order.where(order < shape.depth, -1)
    weights = Data(pairing.unpacked([channels], order, step), "weights", element="int32_t")
    for unroll in _UNROLL, 1:
        routine = _routine(_Plan(words, width, len(channels), step, pairing, unroll))
        call = Call(routine, (Input(), Output(), weights))
        name = kernel_name("linear", compact=unroll == 1)
        yield Kernel(name, (call,), overread=-shape.input_pixel_bytes % 4)


@lru_cache(maxsize=256)
def _routine(plan: _Plan) -> Routine:
    """`(input, output, stream)`; the stream starts with the addends."""
    asm = DspAssembler("linear", f"{plan.words} words of input to {plan.channels} channels")
    scaling = plan.pairing.scaling
    addends, channels_left = asm.local(8), asm.local()
    stored = min(plan.step, plan.channels)

    def multiply(words: int) -> None:
        for _ in range(words):
            _multiply_word(asm, plan)

    def back_up(channels: int) -> None:
        asm.add_constant(_OUTPUT, _OUTPUT, -channels * scaling.width)

    asm.read(_STREAM, _INPUTS)
    asm.strd(_INPUTS[0], _INPUTS[1], addends)
    with asm.covering(_CHANNELS_LEFT, plan.channels, stored, back_up):
        asm.str_(_CHANNELS_LEFT, channels_left)
        asm.read(_STREAM, _SUMS[: plan.step])
        asm.repeat(plan.words, plan.unroll, _WORDS_LEFT, multiply)
        asm.add_constant(_INPUT, _INPUT, -4 * plan.words)
        asm.comment("rescale and store")
        asm.read(_STREAM, _WEIGHTS[: plan.step])
        asm.ldrd(_INPUTS[0], _INPUTS[1], addends)
        for first in range(0, plan.step, 2):
            sums, multipliers = (Pair(*each[first : first + 2]) for each in (_SUMS, _WEIGHTS))
            plan.pairing.finish(asm, sums, multipliers, Pair(*_INPUTS))
        for code in _SUMS[:stored]:
            scaling.store(asm, code, _OUTPUT.post(scaling.width))
        asm.ldr(_CHANNELS_LEFT, channels_left)
    return asm.finish()


def _multiply_word(asm: DspAssembler, plan: _Plan) -> None:
    """Multiply one word of input by every pair of channels."""
    inputs = _INPUTS[: 2 // plan.width]
    asm.ldr(inputs[0], _INPUT.post(4))
    if plan.width == 1:
        asm.widen(inputs[0], inputs[1], inputs[0])
    products = [(word, first) for word in inputs for first in range(0, plan.step, 2)]
    per_load = len(_WEIGHTS) if plan.pairing.mixed else 2
    for index, (word, first) in enumerate(products):
        if index % per_load == 0:
            asm.read(_STREAM, _WEIGHTS[: min(per_load, len(products) - index)])
        sums = Pair(*_SUMS[first : first + 2])
        plan.pairing.multiply(asm, _WEIGHTS[index % per_load], [word], [sums], _WEIGHTS[-1])
