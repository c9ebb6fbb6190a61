"""The arithmetic of elementwise ops, on one word of each input.

It is written for `scheduled` code.

    r2  output    r4-r7, r12  inputs and results    r8-r11  constants, or more results
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from smidgen.cortex_m.assembler import Reg, registers
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.packing import in_each_lane

OUTPUT = Reg(2, "output")
CONSTANTS = registers("constant", 8, 9, 10, 11)


@dataclass(frozen=True)
class LaneOp:
    """An op's arithmetic on elements of `width` bytes. A layer's numbers are in `CONSTANTS`."""

    name: ClassVar[str]
    constants: ClassVar[int]
    width: int

    def emit(self, asm: DspAssembler, words: Sequence[Reg], count: int) -> None:
        """Store the results of the first `count` elements of each input's word.

        An op of two inputs keeps both words, since one may be broadcast.
        """
        raise NotImplementedError

    def _store_lanes(self, asm: DspAssembler, word: Reg, count: int) -> None:
        if count * self.width == 4:
            asm.str_(word, OUTPUT.post(4))
            return
        for index in range(count):
            if index:
                asm.lsrs(word, word, 8)
            store_code(asm, word, OUTPUT.post(self.width), self.width)


@dataclass(frozen=True)
class Add(LaneOp):
    """Constants: both multipliers as halfwords; everything that does not depend on the inputs."""

    name: ClassVar[str] = "add"
    constants: ClassVar[int] = 2
    shift: int
    output_width: int

    def emit(self, asm: DspAssembler, words: Sequence[Reg], count: int) -> None:
        (a, b), per_half = words, 2 // self.width
        for first in range(0, count, per_half):
            packed = asm.value("both inputs")
            if first:
                asm.pkhtb(packed, b, a.asr(16))
            else:
                asm.pkhbt(packed, a, b.lsl(16))
            for both in asm.widened(packed, count - first) if self.width == 1 else [packed]:
                asm.smlad(both, both, CONSTANTS[0], CONSTANTS[1])
                asm.ssat(both, 8 * self.output_width, both.asr(self.shift))
                store_code(asm, both, OUTPUT.post(self.output_width), self.output_width)


@dataclass(frozen=True)
class Multiply(LaneOp):
    """Constants: the multiplier; the addend; each input's negated zero point in both halfwords."""

    name: ClassVar[str] = "multiply"
    constants: ClassVar[int] = 4
    scaling: Scaling

    def emit(self, asm: DspAssembler, words: Sequence[Reg], count: int) -> None:
        # An int8 word widens to its even elements, then to its odd ones.
        rounds = 2 // self.width
        for first in range(min(rounds, count)):
            a, b = words
            if self.width == 1:
                a, b = asm.value("centred"), asm.value("centred")
                asm.sxtab16(a, CONSTANTS[2], words[0].ror(8 * first))
                asm.sxtab16(b, CONSTANTS[3], words[1].ror(8 * first))
            for index in range(first, count, rounds):
                result = asm.value("result")
                (asm.smulbb if index == first else asm.smultt)(result, a, b)
                self.scaling.apply(asm, result, CONSTANTS[0], CONSTANTS[1])
                self.scaling.store(asm, result, OUTPUT[index * self.scaling.width])
        asm.adds(OUTPUT, OUTPUT, count * self.scaling.width)


@dataclass(frozen=True)
class Extremum(LaneOp):
    name: ClassVar[str] = "extremum"
    constants: ClassVar[int] = 0
    largest: bool

    def emit(self, asm: DspAssembler, words: Sequence[Reg], count: int) -> None:
        best = asm.value("result")
        asm.pick_lanes(best, words[0], words[1], best, self.width, largest=self.largest)
        self._store_lanes(asm, best, count)


@dataclass(frozen=True)
class Clamp(LaneOp):
    """Constants: the lowest and the highest code in every lane. `unsigned` input loses 128."""

    name: ClassVar[str] = "clamp"
    constants: ClassVar[int] = 2
    unsigned: bool
    low: bool
    high: bool

    def emit(self, asm: DspAssembler, words: Sequence[Reg], count: int) -> None:
        (word,) = words
        if self.unsigned:
            asm.eor(word, word, in_each_lane(0x80, 1))
        for wanted, limit, largest in (
            (self.low, CONSTANTS[0], True),
            (self.high, CONSTANTS[1], False),
        ):
            if wanted:
                clamped = asm.value("result")
                asm.pick_lanes(clamped, word, limit, clamped, self.width, largest=largest)
                word = clamped
        self._store_lanes(asm, word, count)


@dataclass(frozen=True)
class Requantize(LaneOp):
    """Constants: the multiplier; the addend; the input's negated zero point."""

    name: ClassVar[str] = "requantize"
    constants: ClassVar[int] = 3
    scaling: Scaling

    def emit(self, asm: DspAssembler, words: Sequence[Reg], count: int) -> None:
        extend = asm.sxtab if self.width == 1 else asm.sxtah
        for index in range(count):
            result = asm.value("result")
            extend(result, CONSTANTS[2], words[0].ror(8 * self.width * index))
            self.scaling.apply(asm, result, CONSTANTS[0], CONSTANTS[1])
            store_code(asm, result, OUTPUT.post(self.scaling.width), self.scaling.width)
