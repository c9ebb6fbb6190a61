"""The routine that multiplies one vector at a time by a matrix, in little code, for any sums.

Weights are stored as unsigned bytes, 128 too high, with those of four channels in one word. No
byte is cut out of it: the word is multiplied as it is and shifted by 8, 16 and 24 bits, and since
all of that is linear modulo `2**32`, the four sums are separated once, at the end:

    sum[j] = total[j] - (total[j + 1] << 8) - 128 * sum(inputs)

Thumb-2 can shift as it adds, and then works *in halves*: an int8 input, also 128 too high, times
`weight + (other << 16)` gives two products that fit 16 bits each. One total takes the whole word
and another its upper half, so two products cost four cycles.

Sums of int16 inputs can pass 32 bits. A *wide* routine then takes the vector in chunks whose sums
cannot, adds those up in 64 bits, and saturates the result to 32 before the rescale.

    r0 weights    r1 product    r2 input    r3 index, up to 0    r4 the vector's end
    r5 the next weights         r6-r12, lr totals
"""

from __future__ import annotations

from functools import cache
from typing import ClassVar, Generic, NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import (
    R0,
    R1,
    R2,
    R3,
    R4,
    R6,
    R7,
    R8,
    R9,
    R10,
    Assembler,
    Mem,
    Reg,
    Routine,
    Thumb2Assembler,
)
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.armv6m.access import (
    HIGH,
    Word,
    add_word,
    address_of,
    compare_word,
    copy_word,
    keep,
    load_code,
    read_parameters,
)
from smidgen.cortex_m.kernels.armv6m.cursor import WINDOW, CursorParameters, WindowCursor
from smidgen.cortex_m.kernels.armv6m.rescaling import (
    LAST_BIT,
    clamp,
    rescale_by_settings,
    settings_words,
)
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.weights import Channels

BLOCKS = (8, 4, 3, 2, 1)
"""How many channels can be summed at once."""

CHUNK = 256
"""So many products of an int16 input and an unsigned weight fit 32 bits."""

_BLOCK_END_BIT = 14

WEIGHTS, PRODUCT, CODE = Reg(0, "weights"), Reg(1, "product"), Reg(2, "input")
INDEX = Reg(3, "index")
VECTOR_END = Reg(4, "vector's end")
NEXT_WEIGHTS = Reg(5, "packed weights")


class MatvecParameters(NamedTuple, Generic[Word]):
    """The parameters that follow the cursor's, if there is one."""

    vectors: Word
    vector_bytes: Word
    output_gap: Word  # the other groups' bytes of an output pixel
    zero_point: Word
    low: Word
    high: Word


def wide_sums_possible(channels: Channels, output_width: int) -> bool:
    """Whether a sum past 32 bits always saturates, and the bias and the inputs' sum fit a word."""
    saturating = 1 << (8 * output_width)
    coarse = all(each.multiplier << 31 >> each.shift >= saturating for each in channels.rescales)
    return (
        coarse and int(channels.bias.abs().max()) < 2**31 and channels.weights_per_channel < 2**16
    )


def _record(channels: int, taps: int, block: int) -> Record:
    """Of a block: tap by tap its weights, and each channel's bias and settings."""
    return Record(weights=Codes(taps * block), rescales=Words(2 * channels))


def packed_bytes(channels: int, taps: int, block: int) -> int:
    whole, rest = divmod(channels, block)
    last = _record(rest, taps, block).nbytes if rest else 0
    return whole * _record(block, taps, block).nbytes + last


def pack_weights(channels: Channels, block: int, *, in_halves: bool) -> Tensor:
    unsigned, taps = channels.values.flatten(1).short() + 128, channels.weights_per_channel
    unsigned = torch.nn.functional.pad(unsigned, (0, 0, 0, -len(channels) % block))
    bias = channels.bias_for(128) - 128 * 128 * taps if in_halves else channels.bias
    settings = settings_words(channels)
    settings[block - 1 :: block] |= 1 << _BLOCK_END_BIT
    settings[-1] |= 1 << _BLOCK_END_BIT | 1 << LAST_BIT
    blocks = zip(unsigned.split(block), torch.stack([bias, settings], 1).split(block), strict=True)
    return torch.cat(
        [
            _record(len(rescales), taps, block).pack(weights=weights.T, rescales=rescales)
            for weights, rescales in blocks
        ]
    )


@cache
def matvec_routine(
    block: int, input_width: int, output_width: int, *, windows: bool, in_halves: bool, wide: bool
) -> Routine:
    """The vectors are `windows`, or lie one after another."""
    generator = _WideGenerator if wide else _HalvesGenerator if in_halves else _Generator
    return generator(block, input_width, output_width).finish(windows=windows)


class _Generator:
    assembler: ClassVar[type[Assembler]] = Assembler

    def __init__(self, block: int, input_width: int, output_width: int) -> None:
        self.asm = asm = self.assembler(
            f"matrix_by_vector_{block}",
            f"A matrix times each of some vectors, {block} output channels at a time. "
            "Arguments: input, output, scratch, parameters, weights.",
        )
        self.input_width, self.output_width = input_width, output_width
        self.totals = [register.named("totals") for register in (R6, R7, *HIGH)[:block]]
        self.sums, self.vector_end, self.excess = asm.local(4 * block), asm.local(), asm.local()
        self.finished_sums = self.sums

    def finish(self, *, windows: bool) -> Routine:
        asm = self.asm
        source, output = keep(asm, R0, R1)
        cursor = None
        if windows:
            cursor = WindowCursor(asm, read_parameters(asm, CursorParameters, R3))
        parameters: MatvecParameters[Mem] = read_parameters(asm, MatvecParameters, R3)
        packed = asm.argument(4)
        if cursor:
            cursor.start(source, R2)
        with asm.loop(parameters.vectors, spare=R0, turns="pixels"):
            if cursor:
                cursor.advance()
            else:
                asm.ldr(WINDOW, source)
            asm.ldr(INDEX, parameters.vector_bytes)
            asm.adds(VECTOR_END, WINDOW, INDEX)
            asm.str_(VECTOR_END, self.vector_end)
            if not cursor:
                asm.str_(VECTOR_END, source)
            self._sum_inputs()
            asm.ldr(NEXT_WEIGHTS, packed)
            channels = asm.place("block")
            self._sum_block(parameters)
            self._store(parameters, output)
            asm.lsls(R0, R4, 31 - LAST_BIT)
            asm.branch(channels, "pl", turns="blocks")
            add_word(asm, R2, parameters.output_gap, R0)
            asm.str_(R2, output)
        return asm.finish()

    def _sum_inputs(self) -> None:
        """What the weights' offset of 128 adds to every channel."""
        asm = self.asm
        asm.rsbs(INDEX, INDEX, 0)
        asm.movs(R0, 0)
        top = asm.place("sum_inputs")
        load_code(asm, CODE, VECTOR_END[INDEX], self.input_width)
        asm.subs(R0, R0, CODE)
        asm.adds(INDEX, INDEX, self.input_width)
        asm.branch(top, "ne", turns="taps")
        self._note_excess()

    def _note_excess(self) -> None:
        self.asm.lsls(R0, R0, 7)
        self.asm.str_(R0, self.excess)

    def _sum_block(self, parameters: MatvecParameters[Mem]) -> None:
        self._accumulate(self.vector_end, parameters.vector_bytes)
        self._separate()

    def _accumulate(self, end: Mem, nbytes: Mem) -> None:
        asm, totals = self.asm, self.totals
        asm.movs(totals[0], 0)
        for total in totals[1:]:
            asm.mov(total, totals[0])
        asm.ldr(VECTOR_END, end)
        asm.ldr(INDEX, nbytes)
        asm.rsbs(INDEX, INDEX, 0)
        top = asm.place("accumulate")
        load_code(asm, CODE, VECTOR_END[INDEX], self.input_width)
        if len(totals) % 4:
            for lane, total in enumerate(totals):
                asm.ldrb(PRODUCT, NEXT_WEIGHTS[lane])
                asm.muls(PRODUCT, PRODUCT, CODE)
                asm.add(total, total, PRODUCT)
            asm.adds(NEXT_WEIGHTS, NEXT_WEIGHTS, len(totals))
        for start in range(0, len(totals) - 3, 4):
            asm.ldm(NEXT_WEIGHTS.updated, [WEIGHTS])
            for lane in (3, 2, 1, 0):
                product = PRODUCT if lane else WEIGHTS
                if lane:
                    asm.lsrs(product, WEIGHTS, 8 * lane)
                asm.muls(product, product, CODE)
                asm.add(totals[start + lane], totals[start + lane], product)
        asm.adds(INDEX, INDEX, self.input_width)
        asm.branch(top, "ne", turns="taps of a chunk")
        if len(totals) % 4:
            asm.adds(NEXT_WEIGHTS, NEXT_WEIGHTS, 3)
            asm.lsrs(NEXT_WEIGHTS, NEXT_WEIGHTS, 2)
            asm.lsls(NEXT_WEIGHTS, NEXT_WEIGHTS, 2)

    def _separate(self) -> None:
        """Store each channel's sum in the frame."""
        asm, above = self.asm, R1
        in_words = len(self.totals) % 4 == 0
        for lane, total in reversed(list(enumerate(self.totals))):
            work = total if total.low else R0
            asm.move(work, total)
            if in_words and lane % 4 < 3:
                asm.subs(above, work, above)
                asm.str_(above, self.sums + 4 * lane)
            else:
                asm.str_(work, self.sums + 4 * lane)
            if in_words and lane % 4:
                asm.lsls(above, work, 8)

    def _store(self, parameters: MatvecParameters[Mem], output: Mem) -> None:
        """Leaves the next output's address in r2, and the last channel's settings in r4."""
        asm = self.asm
        spare, sums, target, value, settings, zero_point, multiplier = R0, R1, R2, R3, R4, R6, R7
        excess, low, high = R8, R9, R10
        copy_word(asm, excess, self.excess, spare)
        copy_word(asm, low, parameters.low, spare)
        copy_word(asm, high, parameters.high, spare)
        asm.ldr(zero_point, parameters.zero_point)
        asm.ldr(target, output)
        address_of(asm, sums, self.finished_sums)
        top = asm.place("channel")
        asm.ldm(NEXT_WEIGHTS.updated, [value, settings])
        self._add_sum(value, sums, excess, parameters)
        rescale_by_settings(asm, value, settings, zero_point, (multiplier, spare))
        clamp(asm, value, low, high)
        store_code(asm, value, target[0], self.output_width)
        asm.adds(target, target, self.output_width)
        asm.lsls(spare, settings, 31 - _BLOCK_END_BIT)
        asm.branch(top, "pl", turns="channels of a block")
        asm.str_(target, output)

    def _add_sum(
        self, bias: Reg, sums: Reg, excess: Reg, parameters: MatvecParameters[Mem]
    ) -> None:
        self.asm.ldm(sums.updated, [R0])
        self.asm.adds(bias, bias, R0)
        self.asm.add(bias, bias, excess)


class _WideGenerator(_Generator):
    """For whole words of weights. The first chunk is the short one."""

    def __init__(self, block: int, input_width: int, output_width: int) -> None:
        super().__init__(block, input_width, output_width)
        self.finished_sums, self.high_excess = self.asm.local(8 * block), self.asm.local()

    def _note_excess(self) -> None:
        self.asm.asrs(R1, R0, 32 - 7)
        self.asm.str_(R1, self.high_excess)
        super()._note_excess()

    def _sum_block(self, parameters: MatvecParameters[Mem]) -> None:
        asm, end, nbytes = self.asm, self.asm.local(), self.asm.local()
        low, high, chunk_bytes = R0, R1, CHUNK * self.input_width
        asm.ldr(low, self.excess)
        asm.ldr(high, self.high_excess)
        address_of(asm, R2, self.finished_sums)
        for _ in self.totals:
            asm.stm(R2.updated, [low, high])
        asm.ldr(R2, parameters.vector_bytes)
        asm.ldr(R0, self.vector_end)
        asm.subs(R0, R0, R2)
        asm.subs(R2, R2, 1)
        asm.constant(R1, -chunk_bytes)
        asm.bics(R2, R2, R1)
        asm.adds(R2, R2, 1)

        chunk = asm.place("chunk")
        asm.adds(R0, R0, R2)
        asm.str_(R0, end)
        asm.str_(R2, nbytes)
        self._accumulate(end, nbytes)
        self._separate()
        address_of(asm, R4, self.finished_sums)
        for lane in range(len(self.totals)):
            asm.ldr(low, self.sums + 4 * lane)
            asm.asrs(high, low, 31)
            asm.ldr(R2, R4[0])
            asm.ldr(R3, R4[4])
            asm.adds(low, low, R2)
            asm.adcs(high, high, R3)
            asm.stm(R4.updated, [low, high])
        asm.ldr(R0, end)
        asm.constant(R2, chunk_bytes)
        compare_word(asm, R0, self.vector_end, R1)
        asm.branch(chunk, "ne", turns="chunks")

    def _add_sum(
        self, bias: Reg, sums: Reg, excess: Reg, parameters: MatvecParameters[Mem]
    ) -> None:
        """Borrows the zero point's register."""
        asm, low, sign, high = self.asm, R0, R6, R7
        asm.ldm(sums.updated, [low, high])
        asm.asrs(sign, bias, 31)
        asm.adds(bias, bias, low)
        asm.adcs(high, high, sign)
        asm.asrs(sign, bias, 31)
        asm.cmp(sign, high)
        with asm.skip_if("eq", typically=1):
            asm.asrs(high, high, 31)
            asm.constant(bias, 2**31 - 1)
            asm.eors(bias, bias, high)
        asm.ldr(sign, parameters.zero_point)


class _HalvesGenerator(_Generator):
    """For int8 inputs and whole words of weights. Its loop has a mask in r3, the input in r4."""

    assembler = Thumb2Assembler

    def _accumulate(self, end: Mem, nbytes: Mem) -> None:
        asm, even_bytes, place = self.asm, INDEX.named("even bytes"), VECTOR_END.named("next input")
        assert isinstance(asm, Thumb2Assembler)
        asm.ldr(place, end)
        asm.ldr(PRODUCT, nbytes)
        asm.subs(place, place, PRODUCT)
        asm.constant(even_bytes, 0x00FF00FF)
        for total in self.totals:
            asm.constant(total, 0)
        top = asm.place("accumulate")
        asm.ldr(PRODUCT, end)
        asm.ldrb(CODE, place.post(1))
        for start in range(0, len(self.totals), 4):
            asm.ldr(WEIGHTS, NEXT_WEIGHTS.post(4))
            if start == 0:  # the flags last until the loop's end
                asm.cmp(place, PRODUCT)
                asm.eor(CODE, CODE, 0x80)
            for lane in 0, 1:
                whole, upper = self.totals[start + lane], self.totals[start + lane + 2]
                asm.and_(PRODUCT, even_bytes, WEIGHTS.lsr(8 * lane))
                asm.mul(PRODUCT, PRODUCT, CODE)
                asm.add(whole, whole, PRODUCT)
                asm.add(upper, upper, PRODUCT.lsr(16))
        asm.branch(top, "ne", turns="taps")

    def _separate(self) -> None:
        for lane, total in enumerate(self.totals):
            if lane % 4 < 2:
                self.asm.sub(total, total, self.totals[lane + 2].lsl(16))
            self.asm.str_(total, self.sums + 4 * lane)
