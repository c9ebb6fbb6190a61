"""One row times four-bit weights with the DSP extension, at the speed of eight-bit ones.

A halfword holds four channels' weights for one input, the lower three with 8 added. Four `smlad`
take the halfwords whole, their upper bytes, and the low four bits of each byte. The channels' sums
follow from those by subtraction, so eight products need only three masks.

    r0  widened row    r1  weights    r2-r4  operands    r5-r12  sums    lr  steps left
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.cortex_m.assembler import LR, R2, R3, R6, R7, Mem, Reg, Routine, registers
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.elementwise import clamped
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Output, Scratch
from smidgen.cortex_m.kernels.narrow.tiles import OFFSET, TILE, tile_calls, two_to_a_byte
from smidgen.cortex_m.kernels.packing import Codes, Record, Words, in_each_lane
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target

_ROW, _WEIGHTS, _STEPS = Reg(0, "row"), Reg(1, "weights"), LR.named("steps left")
_POOL = registers("", 2, 3, 4)
_SUMS = registers("sum", 5, 6, 7, 8), registers("sum", 9, 10, 11, 12)
_QUAD = 4

_STEPS_IN_A_TURN = 8
"""They take about 550 bytes, so that with the rescales they fit the smallest caches for code."""

_MOST_INPUTS = 4096
"""One sum has its codes times 256, and must fit 32 bits."""


def dsp_linear(layer: Layer, channels: Channels) -> Iterator[Kernel]:
    depth, width = layer.inputs[0].numel, layer.output.dtype.itemsize
    scaling = Scaling.of_channels(channels, width)
    if scaling is None or depth > _MOST_INPUTS:
        return
    words = ceil_div(depth, 4)
    record = Record(weights=Codes(2 * TILE * words), rescales=Words(2 * TILE))

    def fields(picks: Tensor) -> dict[str, Tensor]:
        quads = F.pad(channels.values.flatten(1), (0, -depth % 4))[picks].unflatten(1, (2, _QUAD))
        quads[:, :, :-1] += OFFSET
        pairs = two_to_a_byte(quads[:, :, ::2], quads[:, :, 1::2])
        # By tile, quad, byte, input word, halfword and step; widening pairs inputs 0 with 2.
        by_input = pairs.unflatten(3, (words, 2, 2))
        rescales = torch.stack([channels.bias, scaling.multipliers(channels)], 1)
        return {"weights": by_input.permute(0, 3, 5, 1, 4, 2), "rescales": rescales[picks]}

    def call_for(weights: Data, output: Output, tiles: int) -> Call:
        arguments = Input(), weights, Scratch(), output, tiles, scaling.addend(channels.zero_point)
        routine = _routine(words, scaling, layer.target)
        return Call(routine, arguments, counts={"tiles": tiles}, names=("tiles", "addend"))

    calls = tuple(tile_calls(len(channels), width, record, fields, call_for))
    leads = (0,) if len(calls) == 1 else ()
    kernel = Kernel("dsp linear, 4-bit", calls, 8 * words, leads, overread=-depth % 4)
    yield clamped(kernel, layer, channels.limits)


@lru_cache(maxsize=256)
def _routine(words: int, scaling: Scaling, target: Target) -> Routine:
    """`(input, weights, scratch, output, tiles, addend)`."""
    summary = f"{4 * words} inputs times four-bit weights, eight channels a tile"
    asm = DspAssembler("linear", summary, target)
    widened, output, excess = (asm.local() for _ in range(3))
    asm.strd(R2, R3, widened)
    _widen_row(asm, words, excess)
    with asm.loop(asm.argument(4), spare=R2, turns="tiles"):
        asm.ldr(_ROW, widened)
        for total in (*_SUMS[0], *_SUMS[1]):
            asm.constant(total, 0)
        asm.repeat(2 * words, _STEPS_IN_A_TURN, _STEPS, partial(_multiply, asm))
        _store(asm, scaling, output, excess)
    return asm.finish()


def _widen_row(asm: DspAssembler, words: int, excess: Mem) -> None:
    """From r0 to r2. Leaves in `excess` what the offset of a code adds to its sum."""
    even, odd, total, offsets = Reg(4, "inputs"), Reg(5, "inputs"), R6, R7
    asm.comment("widen the row, and sum it")
    asm.constant(total, 0)
    asm.constant(offsets, in_each_lane(OFFSET, 2))
    with asm.loop(Reg(8, "words left"), words):
        asm.ldr(odd, _ROW.post(4))
        asm.sxtb16(even, odd)
        asm.sxtb16(odd, odd.ror(8))
        asm.smlad(total, even, offsets, total)
        asm.smlad(total, odd, offsets, total)
        asm.write(R2, [even, odd])
    asm.str_(total, excess)


def _multiply(asm: DspAssembler, steps: int) -> None:
    with asm.scheduled(_POOL, constants=[_WEIGHTS]):
        for step in range(steps):
            inputs = asm.fetch(_ROW[4 * step], "inputs")
            for quad, (low, whole, middle, upper) in enumerate(_SUMS):
                word = asm.fetch(_WEIGHTS[8 * step + 4 * quad], "weights")
                asm.smlad(whole, inputs, word, whole)
                for total, mask in ((low, 0x000F000F), (middle, 0x0F000F00)):
                    asm.and_(part := asm.value("weights"), word, mask)
                    asm.smlad(total, inputs, part, total)
                asm.sxtb16(word, word.ror(8))
                asm.smlad(upper, inputs, word, upper)
        asm.add_constant(_ROW, _ROW, 4 * steps)
        asm.add_constant(_WEIGHTS, _WEIGHTS, 8 * steps)


def _store(asm: DspAssembler, scaling: Scaling, output: Mem, excess: Mem) -> None:
    asm.comment("separate the sums, rescale and store")
    with asm.scheduled([*_POOL, LR], constants=[_WEIGHTS]):
        asm.ldr(_ROW, output)
        extra, addend = asm.fetch(excess, "excess"), asm.fetch(asm.argument(5), "addend")
        for quad, (first, second, third, fourth) in enumerate(_SUMS):
            asm.sub(second, second, fourth.lsl(8))  # that of the lower bytes
            asm.sub(second, second, first)
            asm.sub(fourth, fourth, third.asr(8))
            for lane, (total, shift) in enumerate(
                ((first, 0), (second, 4), (third, 8), (fourth, 4))
            ):
                channel = _QUAD * quad + lane
                bias = asm.fetch(_WEIGHTS[8 * channel], "bias")
                asm.add(total, bias, total.asr(shift))
                if total is not fourth:
                    asm.sub(total, total, extra)
                multiplier = asm.fetch(_WEIGHTS[8 * channel + 4], "multiplier")
                scaling.apply(asm, total, multiplier, addend)
                scaling.store(asm, total, _ROW[channel * scaling.width])
        asm.add_constant(_ROW, _ROW, TILE * scaling.width)
        asm.str_(_ROW, output)
        asm.add_constant(_WEIGHTS, _WEIGHTS, 8 * TILE)
