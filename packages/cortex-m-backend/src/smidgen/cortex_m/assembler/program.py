"""The lines of a routine, before and after they are laid out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeAlias, TypeVarTuple

from smidgen.cortex_m.assembler.encoding import is_narrow
from smidgen.cortex_m.assembler.operands import SYMBOL, Condition, Label, Operand, Reg, spell

if TYPE_CHECKING:
    from smidgen.cortex_m.assembler.flow import Flow

_Operands = TypeVarTuple("_Operands")

Count: TypeAlias = float | str
"""A number, which may be a mean, or the name under which each call gives one in `Call.counts`."""


class AssemblerError(Exception):
    """A kernel generator asked for code that cannot be encoded: a fault in the generator."""


class Odds(NamedTuple):
    """How often a branch is taken, in one of three ways. With none, it is taken every other time.

    Attributes:
        turns: It closes a loop that runs so many times whenever it is entered.
        taken: The share of its runs in which it is taken.
        times: How often it is taken in one call of the routine.
    """

    turns: Count | None = None
    taken: Count | None = None
    times: Count | None = None


ALWAYS = Odds(taken=1)


@dataclass(frozen=True)
class Instruction:
    """`odds` has the places to which it can branch."""

    mnemonic: str
    operands: tuple[Operand, ...] = ()
    odds: tuple[tuple[Label, Odds], ...] = ()

    @cached_property
    def size(self) -> int:
        return 2 if is_narrow(self.mnemonic, self.operands) else 4

    def __str__(self) -> str:
        return f"{self.mnemonic:<7} {', '.join(map(spell, self.operands))}".rstrip()


@dataclass(frozen=True)
class Branch:
    """Becomes whichever instructions reach the target."""

    target: Label
    condition: Condition | None = None
    odds: Odds = ALWAYS


@dataclass(frozen=True)
class LoadLiteral:
    """Becomes a load from a literal pool within reach."""

    register: Reg
    value: int


@dataclass(frozen=True)
class Pool:
    """Aligned words among the instructions."""

    entries: tuple[tuple[Label, int], ...]


@dataclass(frozen=True)
class Comment:
    text: str


Line: TypeAlias = Instruction | Branch | LoadLiteral | Pool | Label | Comment


class _Emitter(Protocol):
    def emit(self, mnemonic: str, *operands: Operand) -> None: ...


class Opcode(Generic[*_Operands]):
    """Declares an instruction, with its operands' types, as a method of an assembler.

    `vadd_i32 = Opcode[QReg, QReg, QReg]()` emits `vadd.i32`, and `and_` emits `and`.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._mnemonic = name.rstrip("_").replace("_", ".")

    def __get__(self, assembler: _Emitter, owner: type) -> Callable[[*_Operands], None]:
        if assembler is None:  # looked up on the class
            return self
        return partial(assembler.emit, self._mnemonic)  # type: ignore[return-value]


@dataclass(frozen=True)
class Routine:
    """A finished function that keeps the AAPCS. Equal routines are one piece of code.

    Attributes:
        name: what it does, as the stem of a C identifier.
        text: its body; `render` makes it a function.
        size: its bytes of flash, to within a few.
        stack: the bytes of stack that it uses.
        flow: its blocks, and how often each runs.
    """

    name: str
    text: str = field(repr=False)
    size: int
    stack: int
    flow: Flow = field(repr=False, compare=False)

    def render(self, symbol: str, section: str = ".text") -> str:
        """Assembly that defines the global function `symbol`, after the directive `section`."""
        body = self.text.replace(SYMBOL, symbol)
        return _FUNCTION.format(section=section, symbol=symbol, body=body)


_FUNCTION = """\
    {section}
    .p2align 2
    .global {symbol}
    .type {symbol}, %function
    .thumb_func
{symbol}:
{body}
    .size {symbol}, . - {symbol}"""
