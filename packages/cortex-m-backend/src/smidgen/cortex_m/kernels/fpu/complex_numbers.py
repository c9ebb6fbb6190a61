"""Complex arithmetic for butterflies: one number in two registers, or on Helium two in a vector.

An operation takes a free register for its result, and `release` gives registers back.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from smidgen.cortex_m.assembler import Mem, QReg, Reg, SReg
from smidgen.cortex_m.kernels.fpu.isa import (
    FLOAT,
    FloatAssembler,
    FpuAssembler,
    VectorAssembler,
    bits_of,
    singles,
)

COMPLEX = 2 * FLOAT
"""The bytes of a complex number."""

Terms = Sequence[tuple[float, int]]
"""Real factors, each with the number that it multiplies."""

_FACTOR_REGISTERS = tuple(Reg(number, "factor") for number in range(8, 13))


class ComplexUnit(ABC):
    """Numbers are known by the index of their register, or of their pair of registers.

    Attributes:
        numbers: How many complex numbers a register holds.
        reach: The largest offset of a load or a store.
    """

    numbers: ClassVar[int]
    reach: ClassVar[int]

    def __init__(self, asm: FloatAssembler, registers: int) -> None:
        self.asm = asm
        self._free = list(range(registers))
        self._factors: dict[float, Reg] = {}

    def take(self) -> int:
        return self._free.pop(0)

    def release(self, *numbers: int) -> None:
        self._free = sorted([*self._free, *numbers])

    def set_factors(self, factors: Sequence[float]) -> None:
        """Load the real factors that `blend` will be asked for, ahead of a loop."""
        self._factors = dict(zip(factors, _FACTOR_REGISTERS[: len(factors)], strict=True))
        for factor, register in self._factors.items():
            self.asm.constant(register, bits_of(factor))

    @abstractmethod
    def load(self, address: Mem) -> int: ...

    @abstractmethod
    def store(self, z: int, address: Mem) -> None: ...

    @abstractmethod
    def add(self, a: int, b: int, quarter_turns: int = 0) -> int:
        """`a + b * i ** quarter_turns`."""

    @abstractmethod
    def blend(self, terms: Terms) -> int:
        """The sum of the terms."""

    @abstractmethod
    def multiply(self, a: int, b: int) -> int: ...


class ScalarComplex(ComplexUnit):
    """It multiplies and adds apart, which on an M4 is faster than `vfma`."""

    numbers, reach = 1, 1020 - FLOAT
    _PAIRS = 13  # the registers after them hold factors

    def __init__(self, asm: FpuAssembler) -> None:
        super().__init__(asm, self._PAIRS)
        self._scalar = asm
        self._reals: dict[float, SReg] = {}

    def set_factors(self, factors: Sequence[float]) -> None:
        super().set_factors(factors)
        self._reals = dict(zip(factors, singles(2 * self._PAIRS, len(factors)), strict=True))
        self._scalar.set_floats([*self._reals.values()], [*self._factors.values()])

    def load(self, address: Mem) -> int:
        z = self.take()
        for index, part in enumerate(_parts(z)):
            self.asm.emit("vldr", part, address + FLOAT * index)
        return z

    def store(self, z: int, address: Mem) -> None:
        for index, part in enumerate(_parts(z)):
            self.asm.emit("vstr", part, address + FLOAT * index)

    def add(self, a: int, b: int, quarter_turns: int = 0) -> int:
        z, (re, im) = self.take(), _parts(b)
        # The two parts of `b` turned, each with its sign.
        turned = [
            ((re, 1), (im, 1)),
            ((im, -1), (re, 1)),
            ((re, -1), (im, -1)),
            ((im, 1), (re, -1)),
        ]
        for result, own, (other, sign) in zip(
            _parts(z), _parts(a), turned[quarter_turns], strict=True
        ):
            self.asm.emit("vadd.f32" if sign > 0 else "vsub.f32", result, own, other)
        return z

    def blend(self, terms: Terms) -> int:
        products = [self._scaled(x, self._reals[factor]) for factor, x in terms]
        if len(products) == 1:
            return products[0]
        z = self.add(*products)
        self.release(*products)
        return z

    def multiply(self, a: int, b: int) -> int:
        by_real, by_imaginary = (self._scaled(a, part) for part in _parts(b))
        z = self.add(by_real, by_imaginary, 1)
        self.release(by_real, by_imaginary)
        return z

    def _scaled(self, x: int, factor: SReg) -> int:
        z = self.take()
        for result, part in zip(_parts(z), _parts(x), strict=True):
            self._scalar.vmul_f32(result, part, factor)
        return z


def _parts(z: int) -> list[SReg]:
    return singles(2 * z, 2)


class VectorComplex(ComplexUnit):
    """Helium's complex instructions forbid a result in a source's register, and none is."""

    numbers, reach = 2, 508 - COMPLEX

    def __init__(self, asm: VectorAssembler) -> None:
        super().__init__(asm, 8)

    def load(self, address: Mem) -> int:
        z = self.take()
        self.asm.emit("vldrw.u32", QReg(z), address)
        return z

    def store(self, z: int, address: Mem) -> None:
        self.asm.emit("vstrw.32", QReg(z), address)

    def store_one(self, z: int, which: int, address: Mem) -> None:
        """Store the first or the second of a vector's numbers."""
        for index, part in enumerate(_parts(2 * z + which)):
            self.asm.emit("vstr", part, address + FLOAT * index)

    def add(self, a: int, b: int, quarter_turns: int = 0) -> int:
        z = self.take()
        if quarter_turns % 2:
            self.asm.emit("vcadd.f32", QReg(z), QReg(a), QReg(b), 90 * quarter_turns)
        else:
            self.asm.emit("vsub.f32" if quarter_turns else "vadd.f32", QReg(z), QReg(a), QReg(b))
        return z

    def blend(self, terms: Terms) -> int:
        z = self.take()
        for index, (factor, x) in enumerate(terms):
            mnemonic = "vfma.f32" if index else "vmul.f32"
            self.asm.emit(mnemonic, QReg(z), QReg(x), self._factors[factor])
        return z

    def multiply(self, a: int, b: int) -> int:
        z = self.take()
        self.asm.emit("vcmul.f32", QReg(z), QReg(a), QReg(b), 0)
        self.asm.emit("vcmla.f32", QReg(z), QReg(a), QReg(b), 90)
        return z
