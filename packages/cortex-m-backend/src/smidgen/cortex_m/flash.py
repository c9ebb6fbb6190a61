"""How much flash kernels take, known without a cross compiler.

Constants and assembly are counted. C is estimated from its length, by factors fitted to GCC at
`-O2`. That errs high where GCC specialises a function that only one layer calls.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from smidgen.cortex_m.arena import Step
from smidgen.cortex_m.arena.program import round_up
from smidgen.cortex_m.codegen.library import needed_by
from smidgen.cortex_m.kernels.kernel import CFunction, Data, Field, Kernel, Loop, Struct
from smidgen.cortex_m.targets import Target

_BYTES_PER_TOKEN = {True: 0.72, False: 0.82}
"""With and without Thumb-2."""

_LIBRARY_BYTES = {"memcpy": 240, "memmove": 250, "memset": 160}
_BYTES_PER_CALL = 4
_BYTES_PER_ARGUMENT = 5
_BYTES_PER_LOOP = 16


class Piece(NamedTuple):
    """Code or data that is in flash once, however many layers use it."""

    key: Hashable
    size: int
    constant: bool = False


def _pieces_of(kernel: Kernel, target: Target) -> set[Piece]:
    """All that a kernel refers to."""
    pieces: set[Piece] = set()
    for call in kernel.flat_calls:
        if isinstance(call.function, CFunction):
            pieces.update(_compiled(call.function, target))
        else:
            pieces.add(Piece(call.function, call.function.size))
        for argument in call.arguments:
            if isinstance(argument, Struct):
                pieces.add(Piece(argument, 4 * sum(1 for _ in _leaves(argument)), constant=True))
            if isinstance(argument, Struct | Data):
                arrays = (leaf for leaf in _leaves(argument) if isinstance(leaf, Data))
                pieces.update(_array(data, kernel) for data in arrays)
    return pieces


def _calling_bytes(kernel: Kernel) -> int:
    """The kernel's share of `<name>_run`."""
    calls = kernel.flat_calls
    loops = sum(isinstance(item, Loop) for item in kernel.without_single_turns)
    arguments = sum(len(call.arguments) for call in calls)
    return _BYTES_PER_CALL * len(calls) + _BYTES_PER_ARGUMENT * arguments + _BYTES_PER_LOOP * loops


class Bill(NamedTuple):
    """The flash of one kernel: what it may share with others, and the code that calls it."""

    pieces: set[Piece]
    calling: int

    @property
    def constant_bytes(self) -> int:
        return sum(piece.size for piece in self.pieces if piece.constant)


def bill_of(kernel: Kernel, target: Target) -> Bill:
    return Bill(_pieces_of(kernel, target), _calling_bytes(kernel))


class Tally:
    """The flash of a changing set of kernels."""

    def __init__(self) -> None:
        self.size = 0
        self._users: Counter[Piece] = Counter()

    def add(self, bill: Bill, users: int = 1) -> None:
        self.size += users * bill.calling
        for piece in bill.pieces:
            was_used = self._users[piece] > 0
            self._users[piece] += users
            self.size += ((self._users[piece] > 0) - was_used) * piece.size

    def swap(self, old: Bill, new: Bill) -> None:
        self.add(old, -1)
        self.add(new)


class Footprint(NamedTuple):
    code: int = 0
    constants: int = 0

    @property
    def total(self) -> int:
        return self.code + self.constants


def footprints(steps: Iterable[Step], target: Target) -> dict[Step, Footprint]:
    """What each step, in loops too, adds to the flash of the steps before it."""
    seen: set[Piece] = set()
    found = {}
    for step in (inner for outer in steps for inner in outer.with_body):
        constants = {_array(place, step.kernel) for place in step.inputs if isinstance(place, Data)}
        new = (_pieces_of(step.kernel, target) | constants) - seen
        seen |= new
        code = sum(piece.size for piece in new if not piece.constant) + _calling_bytes(step.kernel)
        found[step] = Footprint(code, sum(piece.size for piece in new if piece.constant))
    return found


@cache
def _compiled(function: CFunction, target: Target) -> tuple[Piece, ...]:
    """The function, with its helpers inlined, and what it takes from the C library."""
    tokens = [token for each in needed_by(function) if each.function for token in each.tokens]
    own = Piece(function, round(len(tokens) * _BYTES_PER_TOKEN[target.thumb2]))
    return own, *(Piece(name, size) for name, size in _LIBRARY_BYTES.items() if name in tokens)


def _array(data: Data, reader: Kernel) -> Piece:
    size = round_up(len(data.content) + reader.overread, data.alignment)
    return Piece((data.content, data.element), size, constant=True)


def _leaves(value: Field) -> Iterator[Field]:
    if isinstance(value, Struct):
        value = tuple(field for _, field in value.fields)
    if isinstance(value, tuple):
        yield from (leaf for each in value for leaf in _leaves(each))
    else:
        yield value
