"""Complex arithmetic for butterflies: one number in two registers, or on Helium two in a vector.

Operations run in `scheduled` code, and give their results as new values.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

from smidgen.cortex_m.assembler import Mem, QReg, SReg, registers
from smidgen.cortex_m.assembler.operands import Register
from smidgen.cortex_m.kernels.fpu.isa import (
    FLOAT,
    LANES,
    FloatAssembler,
    FpuAssembler,
    VectorAssembler,
    bits_of,
    singles,
)
from smidgen.cortex_m.kernels.helium.isa import VECTORS, WORDS

COMPLEX = 2 * FLOAT
"""The bytes of a complex number."""

Z = TypeVar("Z")
"""The registers of a complex number."""

_FACTOR_REGISTERS = registers("factor", 8, 9, 10, 11, 12)


class ComplexUnit(ABC, Generic[Z]):
    """The arithmetic of one stage at a time.

    Attributes:
        numbers: How many complex numbers a `Z` holds.
        reach: The largest offset of a load or a store.
        pool: The registers that the stage has for values.
    """

    numbers: ClassVar[int]
    reach: ClassVar[int]
    asm: FloatAssembler
    pool: Sequence[Register]

    def set_factors(self, factors: Sequence[float]) -> None:
        """Load the real factors that `blend` will be asked for, ahead of a stage's loops."""
        self._factors = dict(zip(factors, _FACTOR_REGISTERS[: len(factors)], strict=True))
        for factor, register in self._factors.items():
            self.asm.constant(register, bits_of(factor))

    @abstractmethod
    def hold(self, addresses: Sequence[Mem]) -> list[Z]:
        """Load these numbers ahead of a loop, or none if there is no room for them."""

    @abstractmethod
    def load(self, address: Mem) -> Z: ...

    @abstractmethod
    def store(self, z: Z, addresses: Sequence[Mem]) -> None:
        """At one address, or each of its `numbers` at its own."""

    @abstractmethod
    def add(self, a: Z, b: Z, quarter_turns: int = 0) -> Z:
        """`a + b * i ** quarter_turns`."""

    @abstractmethod
    def blend(self, *terms: tuple[float, Z]) -> Z:
        """The sum of some numbers, each times a real factor."""

    @abstractmethod
    def multiply(self, a: Z, b: Z) -> Z: ...


_Parts = Sequence[SReg]
"""The real and the imaginary one."""


class ScalarComplex(ComplexUnit[_Parts]):
    """It multiplies and adds apart, which on an M4 is faster than `vfma`."""

    numbers, reach = 1, 1020 - FLOAT
    asm: FpuAssembler
    _FIRST_FACTOR = 26

    def __init__(self, asm: FpuAssembler) -> None:
        self.asm = asm

    def set_factors(self, factors: Sequence[float]) -> None:
        super().set_factors(factors)
        self._reals = dict(zip(factors, singles(self._FIRST_FACTOR, len(factors)), strict=True))
        self.asm.set_floats([*self._reals.values()], [*self._factors.values()])

    def hold(self, addresses: Sequence[Mem]) -> list[_Parts]:
        self.pool = singles(0, self._FIRST_FACTOR)[2 * len(addresses) :]
        return [self._load(singles(2 * index, 2), at) for index, at in enumerate(addresses)]

    def load(self, address: Mem) -> _Parts:
        return self._load(self._new(), address)

    def _load(self, z: _Parts, address: Mem) -> _Parts:
        for index, part in enumerate(z):
            self.asm.emit("vldr", part, address + FLOAT * index)
        return z

    def store(self, z: _Parts, addresses: Sequence[Mem]) -> None:
        _store_parts(self.asm, z, *addresses)

    def add(self, a: _Parts, b: _Parts, quarter_turns: int = 0) -> _Parts:
        z, (re, im) = self._new(), b
        # The two parts of `b` turned, each with its sign.
        turned = [
            ((re, 1), (im, 1)),
            ((im, -1), (re, 1)),
            ((re, -1), (im, -1)),
            ((im, 1), (re, -1)),
        ]
        for result, own, (other, sign) in zip(z, a, turned[quarter_turns], strict=True):
            self.asm.emit("vadd.f32" if sign > 0 else "vsub.f32", result, own, other)
        return z

    def blend(self, *terms: tuple[float, _Parts]) -> _Parts:
        first, *rest = (self._scaled(x, self._reals[factor]) for factor, x in terms)
        return self.add(first, rest[0]) if rest else first

    def multiply(self, a: _Parts, b: _Parts) -> _Parts:
        by_real, by_imaginary = (self._scaled(a, part) for part in b)
        return self.add(by_real, by_imaginary, 1)

    def _scaled(self, x: _Parts, factor: SReg) -> _Parts:
        z = self._new()
        for result, part in zip(z, x, strict=True):
            self.asm.vmul_f32(result, part, factor)
        return z

    def _new(self) -> _Parts:
        return self.asm.single("real part"), self.asm.single("imaginary part")


def _store_parts(asm: FloatAssembler, z: _Parts, address: Mem) -> None:
    for index, part in enumerate(z):
        asm.emit("vstr", part, address + FLOAT * index)


class VectorComplex(ComplexUnit[QReg]):
    numbers, reach = 2, 508 - COMPLEX
    asm: VectorAssembler

    _IN_HALVES = QReg(7, "result")
    """Only a pinned vector has floats that can be named."""

    def __init__(self, asm: VectorAssembler) -> None:
        self.asm, self.pool = asm, VECTORS[: self._IN_HALVES.number]

    def hold(self, addresses: Sequence[Mem]) -> list[QReg]:
        return []

    def load(self, address: Mem) -> QReg:
        return self.asm.fetch_vector(WORDS, address, "numbers")

    def store(self, z: QReg, addresses: Sequence[Mem]) -> None:
        if len(addresses) == 1:
            self.asm.store(WORDS, z, *addresses)
            return
        self.asm.emit("vmov", self._IN_HALVES, z)
        for index, address in enumerate(addresses):
            _store_parts(self.asm, singles(LANES * self._IN_HALVES.number + 2 * index, 2), address)

    def add(self, a: QReg, b: QReg, quarter_turns: int = 0) -> QReg:
        z = self.asm.vector("numbers")
        if quarter_turns % 2:
            self.asm.emit("vcadd.f32", z, a, b, 90 * quarter_turns)
        else:
            self.asm.emit("vsub.f32" if quarter_turns else "vadd.f32", z, a, b)
        return z

    def blend(self, *terms: tuple[float, QReg]) -> QReg:
        z = self.asm.vector("numbers")
        for index, (factor, x) in enumerate(terms):
            self.asm.emit("vfma.f32" if index else "vmul.f32", z, x, self._factors[factor])
        return z

    def multiply(self, a: QReg, b: QReg) -> QReg:
        z = self.asm.vector("numbers")
        self.asm.emit("vcmul.f32", z, a, b, 0)
        self.asm.emit("vcmla.f32", z, a, b, 90)
        return z
