"""A linear layer with one output, where no unpacking is shared between channels.

Unpacking both operands would take four instructions for four MACs. Here it takes three, and the
packed words are multiplied as they stand. In a halfword, for inputs x0, x1 and weights w0, w1:

    X = (x0 + 128) + 256 x1      by `eor`        L = 255 - (x0 + 128)      by `bic`
    W = w1 - 256 w0              as stored       w1                        by `sxtb16`

`X w1 + L W` is `256 (x0 w0 + x1 w1)` plus a constant, which the start of the sum takes off.

    r0  input    r1  weights    r2-r9  operands    r10  a mask    r11, r12  the sum    lr  counter
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import LR, R0, R2, R3, Reg, Routine, registers
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Output
from smidgen.cortex_m.kernels.packing import Codes, Record, Words, in_each_lane
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target

_INPUT, _WEIGHTS, _LOW_BYTES = Reg(0, "input"), Reg(1, "weights"), Reg(10, "low bytes")
_POOL = registers("", 2, 3, 4, 5, 6, 7, 8, 9)
_LOW, _HIGH = registers("sum", 11, 12)
_UNROLL = 18


def dot(geometry: Geometry, channels: Channels, target: Target) -> Iterator[Kernel]:
    """The kernel for one row of int8. A weight of -128 cannot be negated."""
    scaling = Scaling.of_channels(channels, geometry.output_width)
    plain = len(channels) == geometry.input_width == 1 and int(channels.values.min()) > -128
    if scaling is None or not plain:
        return
    words = ceil_div(geometry.depth, 4)
    record = Record(start=Words(2), weights=Codes(4 * words), rescale=Words(2))

    def contents() -> dict[str, Tensor]:
        weights = torch.nn.functional.pad(channels.values.flatten(), (0, -geometry.depth % 4))
        even, odd = weights.long().view(-1, 2).T
        start = 256 * channels.bias - (255 * odd - 256 * 127 * even).sum()
        rescale = scaling.multiplier(channels.rescales[0]), scaling.addend(channels.zero_point)
        return {
            "start": torch.cat([start, start >> 32]),
            "weights": torch.stack([odd, -even - (odd < 0).long()], 1),
            "rescale": torch.tensor(rescale),
        }

    call = Call(_routine(words, scaling, target), (Input(), record.data(1, contents), Output()))
    yield Kernel(kernel_name("dot product"), (call,), leads=(0,), overread=-geometry.depth % 4)


@lru_cache(maxsize=256)
def _routine(words: int, scaling: Scaling, target: Target) -> Routine:
    """`(input, weights, output)`."""
    asm = DspAssembler("dot_product", f"{words} words of input to one output", target)
    output = asm.local()

    def multiply(count: int) -> None:
        with asm.scheduled(_POOL, constants=[_WEIGHTS]):
            for word in range(count):
                inputs = asm.fetch(_INPUT[4 * word], "inputs")
                weights = asm.fetch(_WEIGHTS[4 * word], "weights")
                asm.eor(inputs, inputs, in_each_lane(0x80, 2))
                asm.bic(low := asm.value("inputs"), _LOW_BYTES, inputs)
                asm.smlald(_LOW, _HIGH, low, weights)
                asm.sxtb16(weights, weights)
                asm.smlald(_LOW, _HIGH, inputs, weights)
            asm.add_constant(_INPUT, _INPUT, 4 * count)
            asm.add_constant(_WEIGHTS, _WEIGHTS, 4 * count)

    asm.str_(R2, output)
    asm.constant(_LOW_BYTES, in_each_lane(0xFF, 2))
    asm.read(_WEIGHTS, [_LOW, _HIGH])
    asm.repeat(words, _UNROLL, LR.named("words left"), multiply)
    asm.comment("divide by 256, rescale and store")
    asm.lsr(_LOW, _LOW, 8)
    asm.add(_LOW, _LOW, _HIGH.lsl(24))
    asm.read(_WEIGHTS, [R2, R3])
    scaling.apply(asm, _LOW, R2, R3)
    asm.ldr(R0, output)
    scaling.store(asm, _LOW, R0[0])
    return asm.finish()
