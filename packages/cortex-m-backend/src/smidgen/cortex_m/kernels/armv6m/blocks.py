"""A block of up to eight output channels, in which three multiplies serve four weights.

Weights are unsigned bytes, 128 too high, with those of four channels in one word. No byte is cut
out of it. An input multiplies the word as it is, its upper half, and the word with the bytes of
each half swapped. For the four channels' sums `s0` to `s3`, modulo `2**32`, that accumulates

    whole   = s0 + (s1 << 8) + (s2 << 16) + (s3 << 24)
    swapped = s1 + (s0 << 8) + (s3 << 16) + (s2 << 24)
    upper   = s2 + (s3 << 8)

These 96 bits determine the four sums if each fits 24 bits, which `possible` proves from the
weights. The accumulators start at `-128 * sum(inputs)` in every place, which undoes the offset.

A block's packed weights are a row for each input, then each channel's bias and settings, and then
twice the distance to the next block's outputs, plus 1 if the pixel has more blocks.

    r0   input      r1 r2   weights      r3   product      r8-r12, lr   accumulators
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.cortex_m.assembler import (
    R0,
    R1,
    R2,
    R3,
    R4,
    Assembler,
    Label,
    Mem,
    Reg,
    Thumb2Assembler,
)
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.armv6m.access import HIGH, Word, compare_word
from smidgen.cortex_m.kernels.armv6m.rescaling import (
    ABOVE_LIMIT,
    BELOW_LIMIT,
    LEAST_SHIFT,
    settings_words,
)
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels

MOST_CHANNELS = 8

VALUE, WEIGHTS = Reg(0, "input"), (Reg(1, "weights"), Reg(2, "weights"))
RECORDS = Reg(7, "records")
_PRODUCT, _ZERO_POINT, _OUTPUT = Reg(3, "product"), Reg(5, "zero point"), Reg(6, "output")

_SUM_BITS = 24
_SIGN_BIT = -128
"""Flipping it adds 128 to a weight."""

_NEGATIVE_SUMS = 0.5
"""The typical share of a ReLU's inputs that it cuts off."""


class _Accumulators(NamedTuple):
    """Those of one word of weights."""

    whole: Reg
    swapped: Reg
    upper: Reg


_ACCUMULATORS = [
    _Accumulators(*map(Reg.named, registers, _Accumulators._fields))
    for registers in (HIGH[:3], HIGH[3:])
]


class OutputParameters(NamedTuple, Generic[Word]):
    zero_point: Word
    low: Word
    high: Word


def possible(channels: Channels, input_offset: int) -> bool:
    """Whether blocks are exact for all inputs, which are int8 codes plus `input_offset`."""
    own_bias = channels.bias_for(input_offset)
    lowest, highest = channels.lowest - own_bias, channels.highest - own_bias
    limit = 1 << (_SUM_BITS - 1)
    sums_fit = int(lowest.min()) >= -limit and int(highest.max()) < limit
    return sums_fit and min(rescale.shift for rescale in channels.rescales) >= LEAST_SHIFT


@dataclass(frozen=True)
class ChannelBlock:
    """All that a block's code depends on, and the emitters of that code.

    Attributes:
        channels: In one block. Where they do not divide a layer, its last two blocks overlap.
        skips_negative: A negative sum gives the lowest code, as under a ReLU, without a rescale.
        clamps: The limits are parameters, since they are not just those of int8.
    """

    channels: int
    output_width: int
    skips_negative: bool
    clamps: bool
    thumb2: bool

    @classmethod
    def of(
        cls, channels: Channels, output_width: int, *, thumb2: bool, skipping: bool
    ) -> ChannelBlock:
        """The block for one group's channels. With `skipping`, time may depend on the data."""
        low, high = channels.limits
        skips_negative = skipping and low == channels.zero_point
        clamps = output_width > 1 or high != 127 or (low != -128 and not skips_negative)
        return cls(min(len(channels), MOST_CHANNELS), output_width, skips_negative, clamps, thumb2)

    @property
    def words(self) -> int:
        """Of the weights for one input."""
        return ceil_div(self.channels, 4)

    @property
    def row_bytes(self) -> int:
        return 4 * self.words

    @property
    def multiply_bytes(self) -> int:
        """The code of `multiply`."""
        return 16 * self.words

    def record(self, inputs: int) -> Record:
        """A block's packed weights."""
        rows = Codes(inputs * self.row_bytes)
        return Record(rows=rows, rescales=Words(2 * self.channels), onwards=Words(1))

    def packed_bytes(self, channels: int, inputs: int) -> int:
        return ceil_div(channels, self.channels) * self.record(inputs).nbytes

    def pack(
        self, channels: Channels, weights: Tensor, input_offset: int, pixel_bytes: int
    ) -> Tensor:
        """All blocks. `weights` has a row for each channel, in the order of the inputs."""
        blocks = Tiling(len(channels), self.channels)
        starts, members = blocks.starts(), blocks.members()
        rows = F.pad(weights[members].transpose(1, 2), (0, self.row_bytes - self.channels))
        rescales = torch.stack([channels.bias_for(input_offset), settings_words(channels)], 1)
        distances = (starts * self.output_width).diff(append=torch.tensor([pixel_bytes]))
        return self.record(weights.shape[1]).pack(
            rows=rows ^ _SIGN_BIT,
            rescales=rescales[members],
            onwards=2 * distances + (starts < starts[-1]),
        )

    def starting_values(self, asm: Assembler, sum_of_inputs: Reg, whole: Reg, upper: Reg) -> None:
        """Work out what the accumulators start at. Changes `sum_of_inputs`."""
        asm.lsls(sum_of_inputs, sum_of_inputs, 7)
        asm.rsbs(sum_of_inputs, sum_of_inputs, 0)
        asm.lsls(upper, sum_of_inputs, 8)
        asm.adds(upper, upper, sum_of_inputs)
        asm.lsls(whole, upper, 16)
        asm.adds(whole, whole, upper)

    def start(self, asm: Assembler, whole: Reg, upper: Reg) -> None:
        for accumulators in _ACCUMULATORS[: self.words]:
            for accumulator, value in zip(accumulators, (whole, whole, upper), strict=True):
                asm.mov(accumulator, value)

    def multiply(self, asm: Assembler) -> None:
        """Add the products of `VALUE` and `WEIGHTS`."""
        for weights, (whole, swapped, upper) in zip(
            WEIGHTS[: self.words], _ACCUMULATORS, strict=False
        ):
            asm.emit("rev16", _PRODUCT, weights)
            asm.muls(_PRODUCT, _PRODUCT, VALUE)
            asm.add(swapped, swapped, _PRODUCT)
            asm.lsrs(_PRODUCT, weights, 16)
            asm.muls(_PRODUCT, _PRODUCT, VALUE)
            asm.add(upper, upper, _PRODUCT)
            asm.muls(weights, weights, VALUE)
            asm.add(whole, whole, weights)

    def store(
        self, asm: Assembler, parameters: OutputParameters[Mem], output: Mem, next_block: Label
    ) -> None:
        """Store the outputs at `output`, move that on, and branch unless the pixel is done.

        `RECORDS` points behind the block's weights, and ends at the next block.
        """
        asm.ldr(_OUTPUT, output)
        asm.ldr(_ZERO_POINT, parameters.zero_point)
        for first in range(0, self.channels, 2):
            accumulators = _ACCUMULATORS[first // 4]
            separate = _separate_upper if first % 4 else _separate_lower
            separate(asm, accumulators, R0, R4)
            for channel, total in zip(range(first, self.channels), (R0, R4), strict=False):
                self._requantize(asm, total, parameters)
                store_code(asm, total, _OUTPUT[channel * self.output_width], self.output_width)
        asm.ldm(RECORDS.updated, [R0])
        asm.lsrs(R0, R0, 1)
        asm.add(_OUTPUT, _OUTPUT, R0)
        asm.str_(_OUTPUT, output)
        asm.branch(next_block, "hs", turns="blocks")

    def _requantize(self, asm: Assembler, total: Reg, parameters: OutputParameters[Mem]) -> None:
        """Turn a sum into its code, in place. `rescaling` explains the two multiplies."""
        upper, settings, multiplier = R1, R2, R3
        done = asm.label("code")
        asm.ldm(RECORDS.updated, [upper, settings])
        asm.adds(upper, upper, total)
        if self.skips_negative:
            asm.mov(total, _ZERO_POINT)
            asm.branch(done, "mi", typically=_NEGATIVE_SUMS)
        asm.lsrs(multiplier, settings, 16)
        asm.uxth(total, upper)
        asm.asrs(upper, upper, 16)
        asm.muls(total, total, multiplier)
        asm.muls(upper, upper, multiplier)
        if self.thumb2:
            asm.add(total, upper, total.lsr(16))
        else:
            asm.lsrs(total, total, 16)
            asm.adds(total, total, upper)
        asm.asrs(total, total, settings)
        asm.adcs(total, total, _ZERO_POINT)  # the last bit shifted out rounds
        self._saturate(asm, total, parameters)
        asm.place(done)

    def _saturate(self, asm: Assembler, code: Reg, parameters: OutputParameters[Mem]) -> None:
        spare = R1
        if self.clamps:
            if not self.skips_negative:
                compare_word(asm, code, parameters.low, spare)
                with asm.skip_if("ge", typically=1 - BELOW_LIMIT):
                    asm.movs(code, spare)
            compare_word(asm, code, parameters.high, spare)
            with asm.skip_if("le", typically=1 - ABOVE_LIMIT):
                asm.movs(code, spare)
        elif isinstance(asm, Thumb2Assembler):
            asm.ssat(code, 8, code)
        elif self.skips_negative:
            asm.cmp(code, 127)
            with asm.skip_if("le", typically=1 - ABOVE_LIMIT):
                asm.movs(code, 127)
        else:
            asm.sxtb(spare, code)
            asm.cmp(spare, code)
            with asm.skip_if("eq", typically=1 - BELOW_LIMIT - ABOVE_LIMIT):
                asm.lsrs(code, code, 31)
                asm.adds(code, code, 127)  # as a byte, 128 is -128


def _separate_lower(asm: Assembler, accumulators: _Accumulators, s0: Reg, s1: Reg) -> None:
    """The first two sums of a word. Takes them out of `swapped`, and changes r1 to r3.

    With `both = s0 + (s1 << 8)`, the low half of `swapped - (both << 8)` is that of `s1`, which
    is just what is missing for the 24 bits of `s0`.
    """
    whole, swapped, upper = accumulators
    both = s1
    if isinstance(asm, Thumb2Assembler):
        asm.sub(both, whole, upper.lsl(16))
        asm.sub(s0, swapped, both.lsl(8))
        asm.sub(s0, both, s0.lsl(8))
        asm.emit("sbfx", s0, s0, 0, _SUM_BITS)
        asm.sub(swapped, swapped, s0.lsl(8))
        asm.subs(s1, both, s0)
        asm.asrs(s1, s1, 8)
        asm.sub(swapped, swapped, s1)
        return
    rest, work = R1, R2
    asm.mov(work, upper)
    asm.mov(both, whole)
    asm.mov(rest, swapped)
    asm.lsls(work, work, 16)
    asm.subs(both, both, work)
    asm.lsls(s0, both, 8)
    asm.subs(work, rest, s0)
    asm.lsls(work, work, 16)
    asm.subs(s0, s0, work)
    asm.subs(rest, rest, s0)
    asm.asrs(s0, s0, 8)
    asm.subs(s1, both, s0)
    asm.asrs(s1, s1, 8)
    asm.subs(rest, rest, s1)
    asm.mov(swapped, rest)


def _separate_upper(asm: Assembler, accumulators: _Accumulators, s2: Reg, s3: Reg) -> None:
    """The other two, once `swapped` is only `(s3 << 16) + (s2 << 24)`. Changes r1."""
    _, swapped, upper = accumulators
    if isinstance(asm, Thumb2Assembler):
        asm.sub(s2, swapped, upper.lsl(24))
        asm.sub(s2, upper, s2.lsr(8))
        asm.emit("sbfx", s2, s2, 0, _SUM_BITS)
        asm.sub(s3, upper, s2)
    else:
        asm.mov(s3, upper)
        asm.mov(R1, swapped)
        asm.lsls(s2, s3, 8)
        asm.subs(s2, s2, R1)
        asm.lsls(R1, s3, 24)
        asm.adds(s2, s2, R1)
        asm.asrs(s2, s2, 8)
        asm.subs(s3, s3, s2)
    asm.asrs(s3, s3, 8)
