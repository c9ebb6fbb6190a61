"""Permutes, slices, concatenations and patterned takes, as strided copies.

Each moves the widest unit that keeps every access aligned, a few units to a turn of its loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, R6, R7, Assembler, Mem, Reg, Routine
from smidgen.cortex_m.kernels.armv6m.access import assembler_for
from smidgen.cortex_m.kernels.kernel import Layer, Offer
from smidgen.cortex_m.kernels.strided_copies import NO_PATTERN, Copy, copies_of, copying_kernel
from smidgen.cortex_m.kernels.strides import Stride, merged

_UNIT, _SPARE = R2.named("data"), R3
_COUNTERS = R4.named("turns"), R5.named("outer turns")

_UNROLL = 8
_OFFSET_UNITS = 32
"""A load or a store reaches so many units from its pointer."""


def rearrange(layer: Layer) -> Iterator[Offer]:
    copies = copies_of(layer)
    if copies is None:
        yield NO_PATTERN
        return
    for unroll in _UNROLL, 1:
        routine_for = partial(_routine, unroll=unroll, assembler=assembler_for(layer.target))
        yield copying_kernel("armv6m", layer, copies, routine_for)


def _routine(copy: Copy, unroll: int, assembler: type[Assembler]) -> Routine:
    steps = (step for loop in copy.loops for step in loop.steps)
    unit = math.gcd(4, copy.piece, copy.source, copy.destination, *steps)
    loops = merged([*copy.loops, Stride(copy.piece // unit, (unit, unit))])
    if not copy.in_order and copy.piece == unit and loops and loops[-1].size < unroll:
        loops.sort(key=lambda loop: loop.size)  # a transposition is best along its longest axis
    asm = assembler("copy", f"Copies {copy.piece}-byte pieces. Arguments: source, destination.")
    _Copier(asm, unit, unroll, loops[-1].steps if loops else (0, 0)).copy(loops, (0, 0))
    return asm.finish()


@dataclass
class _Pointer:
    """A register that moves only when an offset cannot reach, or a loop needs it to.

    Attributes:
        stride: The innermost loop's step, which `stride_register` holds if it is not small.
        position: Where it points, in bytes from the start.
    """

    asm: Assembler
    register: Reg
    stride_register: Reg
    stride: int
    position: int = 0

    def __post_init__(self) -> None:
        if abs(self.stride) > 255:
            self.asm.constant(self.stride_register, self.stride)

    def seek(self, position: int) -> None:
        distance, self.position = position - self.position, position
        if distance == self.stride and abs(distance) > 255:
            self.asm.adds(self.register, self.register, self.stride_register)
        else:
            self.asm.add_constant(self.register, self.register, distance, _SPARE)

    def reach(self, position: int, unit: int) -> Mem:
        if not 0 <= position - self.position < _OFFSET_UNITS * unit:
            self.seek(position)
        return self.register[position - self.position]


class _Copier:
    def __init__(self, asm: Assembler, unit: int, unroll: int, strides: Sequence[int]) -> None:
        self.asm, self.unit, self.unroll = asm, unit, unroll
        self.pointers = (
            _Pointer(asm, R0.named("source"), R6.named("source stride"), strides[0]),
            _Pointer(asm, R1.named("destination"), R7.named("destination stride"), strides[1]),
        )

    def copy(self, loops: Sequence[Stride], start: Sequence[int]) -> None:
        if not loops:
            self._copy_unit(start)
            return
        (size, steps), *inner = loops
        per_turn = max(1, self.unroll // math.prod(loop.size for loop in inner))
        turns = size // per_turn

        def place(index: int) -> list[int]:
            return [first + index * step for first, step in zip(start, steps, strict=True)]

        done = turns * per_turn if turns > 1 else 0
        if done:
            self._seek(start)
            with self.asm.loop(self._counter(inner), turns, spare=_SPARE):
                for index in range(per_turn):
                    self.copy(inner, place(index))
                self._seek(place(per_turn))
            for pointer, position in zip(self.pointers, place(done), strict=True):
                pointer.position = position
        for index in range(done, size):
            self.copy(inner, place(index))

    def _counter(self, inner: Sequence[Stride]) -> Reg | Mem:
        return _COUNTERS[len(inner)] if len(inner) < len(_COUNTERS) else self.asm.local()

    def _seek(self, positions: Sequence[int]) -> None:
        for pointer, position in zip(self.pointers, positions, strict=True):
            pointer.seek(position)

    def _copy_unit(self, positions: Sequence[int]) -> None:
        asm = self.asm
        accesses = {1: (asm.ldrb, asm.strb), 2: (asm.ldrh, asm.strh), 4: (asm.ldr, asm.str_)}
        for access, pointer, position in zip(
            accesses[self.unit], self.pointers, positions, strict=True
        ):
            access(_UNIT, pointer.reach(position, self.unit))
