"""What instructions operate on. `str` of each gives its assembly spelling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self, TypeAlias

Condition: TypeAlias = Literal[
    "eq", "ne", "hs", "lo", "mi", "pl", "vs", "vc", "hi", "ls", "ge", "lt", "gt", "le"
]

_PAIRS: tuple[tuple[Condition, Condition], ...] = (
    ("eq", "ne"), ("hs", "lo"), ("mi", "pl"), ("vs", "vc"), ("hi", "ls"), ("ge", "lt"), ("gt", "le")
)  # fmt: skip
OPPOSITE: dict[Condition, Condition] = dict(_PAIRS) | {b: a for a, b in _PAIRS}

SYMBOL = "$"
"""Stands in a routine's text for its symbol, which only the model that links it knows."""

FIRST_VALUE = 64
"""Registers from this number on are virtual: values, which get a real register later."""

_FIRST_SINGLE, _FIRST_VECTOR = 16, 48


@dataclass(frozen=True)
class Register:
    """Any register. Its `role` goes into the routine's header and plays no part in equality."""

    number: int
    role: str = field(default="", compare=False)

    first_key: ClassVar[int] = 0

    @property
    def key(self) -> int:
        """A number that no register of any other file has."""
        return self.number if self.number >= FIRST_VALUE else self.first_key + self.number

    def named(self, role: str) -> Self:
        return type(self)(self.number, role)

    def in_register(self, number: int) -> Register:
        """The real register for a value."""
        return type(self)(number, self.role)


@dataclass(frozen=True)
class Reg(Register):
    """A core register. `pointer[8]` and `pointer[index]` address memory."""

    __iter__ = None  # `__getitem__` is for addresses

    @property
    def low(self) -> bool:
        """Whether 16-bit instructions can name it."""
        return self.number < 8

    def __getitem__(self, offset: int | Reg | QReg | Shifted) -> Mem:
        return Mem(self, offset)

    def post(self, step: int) -> Mem:
        """Access the address in this register, then advance it by `step`."""
        return Mem(self, step, "post") if step else Mem(self)

    @property
    def updated(self) -> Updated:
        """The base of an `ldm` or `stm` that moves past what it transfers."""
        return Updated(self)

    def lsl(self, bits: int) -> Shifted:
        return Shifted(self, "lsl", bits)

    def lsr(self, bits: int) -> Shifted:
        return Shifted(self, "lsr", bits)

    def asr(self, bits: int) -> Shifted:
        return Shifted(self, "asr", bits)

    def ror(self, bits: int) -> Shifted:
        return Shifted(self, "ror", bits)

    def __str__(self) -> str:
        return {13: "sp", 14: "lr", 15: "pc"}.get(self.number, f"r{self.number}")


@dataclass(frozen=True)
class LowValue(Reg):
    """A value whose pool has only low registers, so that Armv6-M can compute with it."""

    @property
    def low(self) -> bool:
        return True

    def in_register(self, number: int) -> Reg:
        return Reg(number, self.role)


@dataclass(frozen=True)
class SReg(Register):
    """A 32-bit register of the floating-point and vector file."""

    first_key = _FIRST_SINGLE

    def __str__(self) -> str:
        return f"s{self.number}"


@dataclass(frozen=True)
class QReg(Register):
    """A 128-bit Helium register."""

    first_key = _FIRST_VECTOR

    def lane(self, index: int) -> Lane:
        return Lane(self, index)

    def uxtw(self, bits: int) -> Shifted:
        """As the offsets of a gather or scatter, scaled by `2**bits`."""
        return Shifted(self, "uxtw", bits)

    def __str__(self) -> str:
        return f"q{self.number}"


@dataclass(frozen=True)
class Lane:
    """One element of a vector; the instruction gives its width."""

    register: QReg
    index: int

    def __str__(self) -> str:
        return f"{self.register}[{self.index}]"


@dataclass(frozen=True)
class Shifted:
    """A register seen through the barrel shifter."""

    register: Reg | QReg
    kind: str
    bits: int

    def __str__(self) -> str:
        return f"{self.register}, {self.kind} #{self.bits}" if self.bits else str(self.register)


@dataclass(frozen=True)
class Updated:
    """A base register with write-back."""

    register: Reg

    def __str__(self) -> str:
        return f"{self.register}!"


@dataclass(frozen=True)
class Mem:
    """An address.

    With `mode` "argument", `offset` counts from the stack pointer at the routine's entry.
    """

    base: Reg | QReg
    offset: int | Reg | QReg | Shifted = 0
    mode: Literal["offset", "pre", "post", "argument"] = "offset"

    def __add__(self, distance: int) -> Mem:
        if not isinstance(self.offset, int) or self.mode in ("pre", "post"):
            raise TypeError(f"{self} has no fixed offset")
        return replace(self, offset=self.offset + distance)

    def __str__(self) -> str:
        if self.mode == "post":
            return f"[{self.base}], {spell(self.offset)}"
        inside = str(self.base) if self.offset == 0 else f"{self.base}, {spell(self.offset)}"
        return f"[{inside}]!" if self.mode == "pre" else f"[{inside}]"


@dataclass(frozen=True)
class Label:
    """A place in one routine; get one from `Assembler.label`."""

    name: str

    def __str__(self) -> str:
        return f".L{SYMBOL}_{self.name}"


@dataclass(frozen=True)
class Pooled:
    """A word for `ldr`, which the layout puts in a literal pool within reach."""

    value: int


Operand: TypeAlias = (
    Register | Lane | Shifted | Updated | Mem | Label | Pooled | int | str | tuple[Register, ...]
)
"""An `int` is an immediate, a `str` a keyword and a tuple a register list."""

R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, R10, R11, R12, SP, LR, PC = map(Reg, range(16))
Q0, Q1, Q2, Q3, Q4, Q5, Q6, Q7 = map(QReg, range(8))


def spell(operand: Operand) -> str:
    """An operand as assembly text."""
    if isinstance(operand, int):
        return f"#{operand:#x}" if operand > 0xFFFF else f"#{operand}"
    if isinstance(operand, tuple):
        return "{" + ", ".join(map(str, operand)) + "}"
    return str(operand)


def registers_in(operand: Operand) -> list[Register]:
    """Every register that an operand names."""
    if isinstance(operand, Register):
        return [operand]
    if isinstance(operand, Mem):
        return [operand.base, *registers_in(operand.offset)]
    if isinstance(operand, Lane | Shifted | Updated):
        return [operand.register]
    return list(operand) if isinstance(operand, tuple) else []


def renamed(operand: Any, given: Mapping[int, Register]) -> Any:
    """The operand with the registers that its values were given, by their numbers."""
    if isinstance(operand, Register):
        return given.get(operand.number, operand)
    if isinstance(operand, Mem):
        return Mem(renamed(operand.base, given), renamed(operand.offset, given), operand.mode)
    if isinstance(operand, Lane | Shifted | Updated):
        return replace(operand, register=renamed(operand.register, given))
    if isinstance(operand, tuple):
        return tuple(renamed(register, given) for register in operand)
    return operand


def overlaid(key: int) -> int:
    """The key of the vector that an S register is a quarter of, and any other key as it is."""
    is_single = _FIRST_SINGLE <= key < _FIRST_VECTOR
    return _FIRST_VECTOR + (key - _FIRST_SINGLE) // 4 if is_single else key


def registers(role: str, *numbers: int) -> tuple[Reg, ...]:
    """Several core registers with one role; 14 is lr."""
    return tuple(Reg(number, role) for number in numbers)
