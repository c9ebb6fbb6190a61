"""How much flash kernels take, known without a cross compiler.

Constants and assembly are counted. C is estimated from its length, by factors fitted to GCC at
`-O2`. That can be several hundred bytes off for a function, either way. The rest errs high.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from smidgen.cortex_m.kernels.c_library import needed_by
from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.kernel import CFunction, Data, DueTest, Field, Kernel, Loop, Struct
from smidgen.cortex_m.kernels.portable.records import FLOAT_SOURCES
from smidgen.cortex_m.targets import Target
from smidgen.firmware.interface import StateBlock

_FIXED_BYTES = 128
"""The entry and the exit of `<name>_run`, the functions that locate buffers, and alignment."""

_BYTES_PER_TOKEN = {True: 0.765, False: 0.87}
"""With and without Thumb-2."""

_LIBRARY_BYTES = {"memcpy": 240, "memmove": 250, "memset": 160}
_SOFT_FLOAT_BYTES = {True: 1900, False: 3700}
"""libgcc's arithmetic, comparisons and conversions, with and without Thumb-2."""

_DIVISION_BYTES = 480
"""libgcc's, which the tests of a row group may call on a core without Thumb-2."""

_BYTES_PER_CALL = 4
_BYTES_PER_ARGUMENT = {True: 5, False: 6}
"""Without Thumb-2, most offsets come from a pool of literals."""

_BYTES_PER_LOOP = 16
_BYTES_PER_TEST = 28
"""A row group's loop tests whether each call is due, with up to three comparisons."""

_BYTES_PER_RESET = 24
"""The call with which `<name>_reset` fills one state."""


class Piece(NamedTuple):
    """Code or data that is in flash once, however many layers use it.

    Start-up code copies a constant that is `in_ram`, so that takes RAM too.
    """

    key: Hashable
    size: int
    constant: bool = False
    in_ram: bool = False


class FlashUse(NamedTuple):
    """The flash of one step: what it may share with others, and the code that calls it."""

    pieces: set[Piece]
    calling: int

    @property
    def total(self) -> int:
        return self.calling + sum(piece.size for piece in self.pieces)


def interface_flash(state: Sequence[StateBlock]) -> FlashUse:
    """What a build takes besides its layers. A first state is stored unless its bytes are alike."""
    stored = sum(round_up(len(block.initial), 4) for block in state if block.fill is None)
    called = {"memcpy" if block.fill is None else "memset" for block in state}
    library = {Piece(name, _LIBRARY_BYTES[name]) for name in called}
    return FlashUse(library, _FIXED_BYTES + _BYTES_PER_RESET * len(state) + stored)


def _pieces_of(kernel: Kernel, target: Target) -> set[Piece]:
    """All that a kernel refers to."""
    pieces: set[Piece] = set()
    if not target.thumb2 and any(isinstance(item, DueTest) for item in kernel.calls):
        pieces.add(Piece("division", _DIVISION_BYTES))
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


def _calling_bytes(kernel: Kernel, target: Target) -> int:
    """The kernel's share of `<name>_run`."""
    per_argument = _BYTES_PER_ARGUMENT[target.thumb2]
    calls = sum(_BYTES_PER_CALL + per_argument * len(x.arguments) for x in kernel.flat_calls)
    loops = (item for item in kernel.without_single_turns if isinstance(item, Loop))
    return calls + sum(
        _BYTES_PER_TEST if isinstance(loop, DueTest) else _BYTES_PER_LOOP for loop in loops
    )


def flash_use(kernel: Kernel, target: Target, inputs: Iterable[object] = ()) -> FlashUse:
    """The flash of a kernel, with those of its inputs that are constants."""
    constants = {_array(place, kernel) for place in inputs if isinstance(place, Data)}
    return FlashUse(_pieces_of(kernel, target) | constants, _calling_bytes(kernel, target))


@cache
def _compiled(function: CFunction, target: Target) -> tuple[Piece, ...]:
    """The function, with its helpers inlined, and what it takes from the C library."""
    needed = needed_by(function)
    tokens = [token for each in needed if each.function for token in each.tokens]
    own = Piece(function, round(len(tokens) * _BYTES_PER_TOKEN[target.thumb2]))
    library = [Piece(name, size) for name, size in _LIBRARY_BYTES.items() if name in tokens]
    macros = (each for each in needed if each.code.startswith("#define"))
    uses_floats = "float" in tokens or any("float" in macro.tokens for macro in macros)
    computes_in_float = function.source.name.startswith(FLOAT_SOURCES) and uses_floats
    if computes_in_float and not target.fpu:
        library.append(Piece("soft floats", _SOFT_FLOAT_BYTES[target.thumb2]))
    return own, *library


def _array(data: Data, reader: Kernel) -> Piece:
    size = round_up(len(data.content) + reader.overread, data.alignment)
    return Piece((data.content, data.element), size, constant=True, in_ram=data.in_ram)


def _leaves(value: Field) -> Iterator[Field]:
    if isinstance(value, Struct):
        value = tuple(field for _, field in value.fields)
    if isinstance(value, tuple):
        yield from (leaf for each in value for leaf in _leaves(each))
    else:
        yield value
