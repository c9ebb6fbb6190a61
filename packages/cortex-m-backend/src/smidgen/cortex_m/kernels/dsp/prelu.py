"""PReLU, a word of channels at a time.

The subtraction of the zero point sets a flag for each halfword, by which one `sel` picks the
multipliers of two channels. On a Cortex-M4 an element takes under 6 cycles.

    r0  input    r1  output    r2  slopes    r3  counter    r10-r12  constants    lr  pixels left
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import LR, Reg, Routine, registers
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.kernel import OVERFLOW, Call, Input, Kernel, Layer, Offer, Output
from smidgen.cortex_m.kernels.packing import Record, Words, in_each_lane
from smidgen.cortex_m.kernels.rescales import rounding_addend
from smidgen.cortex_m.kernels.timing import unaligned
from smidgen.cortex_m.targets import Target
from smidgen.ir import ops

_INPUT, _OUTPUT, _SLOPES = Reg(0, "input"), Reg(1, "output"), Reg(2, "slopes")
_ZERO_POINT, _ABOVE, _ADDEND = _CONSTANTS = registers("constant", 10, 11, 12)
_POOL = registers("", 4, 5, 6, 7, 8, 9)
_UNROLLED_WORDS = 8


def prelu(layer: Layer, op: ops.Prelu) -> Iterator[Offer]:
    (x,), plan = layer.inputs, op.plan(layer.inputs[0])
    channels, width = x.shape[-1], x.dtype.itemsize
    addend = rounding_addend(op.q.zero_point, plan.shift)
    if abs(addend) + (x.q.span << 15) >= 2**31 or (width > 1 and x.q.zero_point):
        yield OVERFLOW
        return
    per_word = 4 // width

    def contents() -> dict[str, Tensor]:
        """The slopes of a word's even channels share a word, and so do those of its odd ones."""
        slopes = torch.nn.functional.pad(plan.below, (0, -channels % per_word))
        low, high = slopes.view(-1, 2, per_word // 2).unbind(1)
        return {"slopes": low & 0xFFFF | high << 16}

    header = in_each_lane(x.q.zero_point, 2), in_each_lane(plan.above, 2), addend
    words, pixels = ceil_div(channels, per_word), x.numel // channels
    slopes = Record(slopes=Words(per_word // 2)).data(words, contents, header)
    stalls = unaligned(pixels * words, channels * width, layer.target)
    for unroll in _UNROLLED_WORDS, 1:
        routine = _routine(pixels, channels, width, plan.shift, unroll, layer.target)
        call = Call(routine, (Input(), Output(), slopes), work=stalls)
        name = kernel_name("prelu", compact=unroll == 1)
        yield Kernel(name, (call,), leads=(0,), overread=-channels * width % 4)


@lru_cache(maxsize=256)
def _routine(
    pixels: int, channels: int, width: int, shift: int, unroll: int, target: Target
) -> Routine:
    """`(input, output, slopes)`; the slopes start with the constants."""
    asm = DspAssembler("prelu", f"{pixels} x {channels} elements", target)
    per_word, first_slope = 4 // width, asm.local()

    def elements(count: int) -> None:
        with asm.scheduled(_POOL, constants=[_SLOPES]):
            for first in range(0, count, per_word):
                word = asm.fetch(_INPUT[first * width], "inputs")
                pairs = asm.widened(word, count - first) if width == 1 else [word]
                for odd, pair in enumerate(pairs):
                    multipliers = asm.fetch(_SLOPES[2 * first + 4 * odd], "multipliers")
                    asm.ssub16(pair, pair, _ZERO_POINT)
                    asm.sel(multipliers, _ABOVE, multipliers)
                    indices = range(first + odd, min(first + per_word, count), per_word // 2)
                    for half, index in enumerate(indices):
                        result = asm.value("result")
                        asm.multiply_halves(result, pair, multipliers, _ADDEND, (half, half))
                        asm.ssat(result, 8 * width, result.asr(shift))
                        store_code(asm, result, _OUTPUT[index * width], width)
            for pointer, size in (_INPUT, width), (_OUTPUT, width), (_SLOPES, 2):
                asm.add_constant(pointer, pointer, count * size)

    asm.read(_SLOPES, _CONSTANTS)
    asm.str_(_SLOPES, first_slope)
    with asm.loop(LR.named("pixels left"), pixels):
        asm.ldr(_SLOPES, first_slope)
        asm.repeat(channels, per_word * unroll, Reg(3, "words left"), elements)
    return asm.finish()
