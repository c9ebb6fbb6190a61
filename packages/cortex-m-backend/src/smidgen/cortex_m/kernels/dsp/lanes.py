"""The arithmetic of elementwise ops, on one word of each input.

r2  output    r4, r5  a word of each input    r6, r7, r12  results    r8-r11  constants
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from smidgen.cortex_m.assembler import R2, R4, R5, Reg
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler, in_each_lane, registers
from smidgen.cortex_m.kernels.dsp.scaling import Scaling

OUTPUT, A, B = R2.named("output"), R4.named("first word"), R5.named("second word")
CONSTANTS = registers("constant", 8, 9, 10, 11)
_X, _Y, _Z = registers("result", 6, 7, 12)


@dataclass(frozen=True)
class Step:
    """An op's arithmetic on elements of `width` bytes. A layer's numbers are in `CONSTANTS`."""

    name: ClassVar[str]
    width: int

    def emit(self, asm: DspAssembler, count: int) -> None:
        """Store the results of the first `count` elements of `A` and `B`.

        An op of two inputs keeps both, since one may be broadcast.
        """
        raise NotImplementedError

    def _store_lanes(self, asm: DspAssembler, word: Reg, count: int) -> None:
        if count * self.width == 4:
            asm.str_(word, OUTPUT.post(4))
            return
        for index in range(count):
            if index:
                asm.lsrs(word, word, 8)
            asm.store_code(word, OUTPUT.post(self.width), self.width)


@dataclass(frozen=True)
class Add(Step):
    """Constants: both multipliers as halfwords; everything that does not depend on the inputs."""

    name: ClassVar[str] = "add"
    shift: int
    output_width: int

    def emit(self, asm: DspAssembler, count: int) -> None:
        results = (_X, _Y)[: 2 // self.width]
        for first in range(0, count, len(results)):
            if first:
                asm.pkhtb(_X, B, A.asr(16))
            else:
                asm.pkhbt(_X, A, B.lsl(16))
            if self.width == 1:
                asm.widen(_X, _Y, _X)
            for both in results[: count - first]:
                asm.smlad(both, both, CONSTANTS[0], CONSTANTS[1])
                asm.ssat(both, 8 * self.output_width, both.asr(self.shift))
                asm.store_code(both, OUTPUT.post(self.output_width), self.output_width)


@dataclass(frozen=True)
class Multiply(Step):
    """Constants: the multiplier; the addend; each input's negated zero point in both halfwords."""

    name: ClassVar[str] = "multiply"
    scaling: Scaling

    def emit(self, asm: DspAssembler, count: int) -> None:
        # An int8 word widens to its even elements, then to its odd ones.
        rounds, (a, b) = 2 // self.width, (_X, _Y) if self.width == 1 else (A, B)
        for first in range(min(rounds, count)):
            if self.width == 1:
                asm.sxtab16(a, CONSTANTS[2], A.ror(8 * first))
                asm.sxtab16(b, CONSTANTS[3], B.ror(8 * first))
            for index in range(first, count, rounds):
                (asm.smulbb if index == first else asm.smultt)(_Z, a, b)
                self.scaling.apply(asm, _Z, CONSTANTS[0], CONSTANTS[1])
                asm.store_code(_Z, OUTPUT[index * self.scaling.width], self.scaling.width)
        asm.adds(OUTPUT, OUTPUT, count * self.scaling.width)


@dataclass(frozen=True)
class Extremum(Step):
    name: ClassVar[str] = "extremum"
    largest: bool

    def emit(self, asm: DspAssembler, count: int) -> None:
        asm.pick_lanes(_X, A, B, _X, self.width, largest=self.largest)
        self._store_lanes(asm, _X, count)


@dataclass(frozen=True)
class Clamp(Step):
    """Constants: the lowest and the highest code in every lane. `unsigned` input loses 128."""

    name: ClassVar[str] = "clamp"
    unsigned: bool
    low: bool
    high: bool

    def emit(self, asm: DspAssembler, count: int) -> None:
        if self.unsigned:
            asm.eor(A, A, in_each_lane(0x80, 1))
        if self.low:
            asm.pick_lanes(A, A, CONSTANTS[0], _X, self.width, largest=True)
        if self.high:
            asm.pick_lanes(A, A, CONSTANTS[1], _X, self.width, largest=False)
        self._store_lanes(asm, A, count)


@dataclass(frozen=True)
class Requantize(Step):
    """Constants: the multiplier; the addend; the input's negated zero point."""

    name: ClassVar[str] = "requantize"
    scaling: Scaling

    def emit(self, asm: DspAssembler, count: int) -> None:
        extend = asm.sxtab if self.width == 1 else asm.sxtah
        for index in range(count):
            extend(_X, CONSTANTS[2], A.ror(8 * self.width * index))
            self.scaling.apply(asm, _X, CONSTANTS[0], CONSTANTS[1])
            asm.store_code(_X, OUTPUT.post(self.scaling.width), self.scaling.width)
