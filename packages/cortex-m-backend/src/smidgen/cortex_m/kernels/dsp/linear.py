"""One row times a matrix. Each weight is used once, so nothing is staged and no scratch is needed.

On a Cortex-M4, four inputs by four channels cost 20 cycles.

    r0  input    r1  output    r2  weights    r3-r8  operands    r9  counter    r10-lr  sums
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch

from smidgen.cortex_m.assembler import LR, Reg, Routine, registers
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler, widening_order
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.pairs import Pairing, PairRegisters
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import OVERFLOW, Call, Input, Kernel, Offer, Output
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target

_INPUT, _OUTPUT, _WEIGHTS = Reg(0, "input"), Reg(1, "output"), Reg(2, "weights")
_WORDS_LEFT, _CHANNELS_LEFT = Reg(9, "words left"), Reg(9, "channels left")
_POOL = registers("", 3, 4, 5, 6, 7, 8)
_SUMS = (
    PairRegisters(Reg(10, "sum"), Reg(11, "sum")),
    PairRegisters(Reg(12, "sum"), LR.named("sum")),
)
_UNROLL = 8


@dataclass(frozen=True)
class _Linear:
    """`words` of input, with elements of `width` bytes, to `channels`, `pairs` at a time."""

    words: int
    width: int
    channels: int
    pairs: int
    pairing: Pairing
    unroll: int


def linear(geometry: Geometry, channels: Channels, target: Target) -> Iterator[Offer]:
    pairing = Pairing.of(channels, geometry.output_width)
    if pairing is None or pairing.wide:
        yield OVERFLOW
        return
    words, width = ceil_div(geometry.input_pixel_bytes, 4), geometry.input_width
    pairs = len(_SUMS) if len(channels) >= 2 * len(_SUMS) else 1
    order = widening_order(4 * words) if width == 1 else torch.arange(2 * words)
    order = order.where(order < geometry.depth, -1)
    weights = pairing.packed(channels, order, pairs)
    for unroll in _UNROLL, 1:
        routine = _routine(_Linear(words, width, len(channels), pairs, pairing, unroll), target)
        call = Call(routine, (Input(), Output(), weights))
        name = kernel_name("linear", compact=unroll == 1)
        yield Kernel(name, (call,), overread=-geometry.input_pixel_bytes % 4)


@lru_cache(maxsize=256)
def _routine(plan: _Linear, target: Target) -> Routine:
    """`(input, output, weights)`; the weights start with the addends."""
    summary = f"{plan.words} words of input to {plan.channels} channels"
    asm = DspAssembler("linear", summary, target)
    scaling, sums = plan.pairing.scaling, _SUMS[: plan.pairs]
    addends, channels_left = asm.local(8), asm.local()
    stored = min(2 * plan.pairs, plan.channels)

    def back_up(channels: int) -> None:
        asm.add_constant(_OUTPUT, _OUTPUT, -channels * scaling.width)

    asm.read(_WEIGHTS, _SUMS[0].words)
    asm.strd(_SUMS[0].low, _SUMS[0].high, addends)
    with asm.covering(_CHANNELS_LEFT, plan.channels, stored, back_up):
        asm.str_(_CHANNELS_LEFT, channels_left)
        asm.comment("multiply, starting from the biases")
        asm.read(_WEIGHTS, [total for pair in sums for total in pair.words])
        asm.repeat(plan.words, plan.unroll, _WORDS_LEFT, lambda words: _multiply(asm, plan, words))
        asm.comment("rescale and store")
        with asm.scheduled(_POOL, constants=[_WEIGHTS]):
            asm.ldr(_CHANNELS_LEFT, channels_left)
            addend = [asm.fetch(addends + 4 * high, "addend") for high in range(min(2, stored))]
            for channel in reversed(range(stored)):  # a high sum still needs its low one
                pair, high = divmod(channel, 2)
                multiplier = asm.fetch(_WEIGHTS[4 * channel], "multiplier")
                code = plan.pairing.finish(asm, sums[pair], multiplier, addend[high], high=high > 0)
                scaling.store(asm, code, _OUTPUT[channel * scaling.width])
            asm.add_constant(_INPUT, _INPUT, -4 * plan.words)
            asm.add_constant(_OUTPUT, _OUTPUT, stored * scaling.width)
            asm.add_constant(_WEIGHTS, _WEIGHTS, 8 * plan.pairs)
    return asm.finish()


def _multiply(asm: DspAssembler, plan: _Linear, words: int) -> None:
    """Multiply so many words of input by every pair of channels, and move past both."""
    used = 0
    with asm.scheduled(_POOL, constants=[_WEIGHTS]):
        for word in range(words):
            loaded = asm.fetch(_INPUT[4 * word], "inputs")
            for inputs in asm.widened(loaded) if plan.width == 1 else [loaded]:
                for sums in _SUMS[: plan.pairs]:
                    weights = asm.fetch(_WEIGHTS[used], "weights")
                    plan.pairing.multiply(asm, weights, [inputs], [sums])
                    used += 4
        asm.add_constant(_INPUT, _INPUT, 4 * words)
        asm.add_constant(_WEIGHTS, _WEIGHTS, used)
