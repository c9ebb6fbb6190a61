"""Permutes, slices, concatenations, patterned takes and padding, as strided copies and fills.

Each moves the widest unit that keeps every access aligned, a few units to a turn of its loop.
Neighbouring words move together. From the Cortex-M4 up, long pieces move by words at any address.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from smidgen.cortex_m.assembler import R0, R1, R3, R5, R6, R7, Assembler, Mem, Reg, Routine
from smidgen.cortex_m.kernels.armv6m.access import assembler_for
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Layer, Offer, Output, Work
from smidgen.cortex_m.kernels.strided_copies import (
    NO_PATTERN,
    Copy,
    copies_of,
    copying_kernel,
    fill_word,
    padded_copy,
)
from smidgen.cortex_m.kernels.strides import Stride, dense_steps, merged
from smidgen.cortex_m.kernels.timing import unaligned
from smidgen.cortex_m.targets import Target
from smidgen.firmware.cores import Isa
from smidgen.ir import ops

_UNIT, _SPARE = Reg(2, "data"), R3
_COUNTERS = Reg(4, "turns"), Reg(5, "outer turns")
_CARRIERS = _UNIT, _SPARE, R5, R7
"""Words that move together. Four leave one register for a counter, and none for strides."""

_UNROLL = 8
_LEAST_UNALIGNED_PIECE = 8
_OFFSET_UNITS = 32
"""A load or a store reaches so many units from its pointer."""


def rearrange(layer: Layer) -> Iterator[Offer]:
    copies = copies_of(layer)
    if copies is None:
        yield NO_PATTERN
        return
    for unroll in _UNROLL, 1:
        routine_for = partial(_routine, unroll=unroll, target=layer.target)
        kernel = copying_kernel("armv6m", layer, copies, routine_for)
        stalls = (_stalls(copy, unroll, layer.target) for copy in copies)
        calls = zip(kernel.flat_calls, stalls, strict=True)
        yield replace(kernel, calls=tuple(replace(call, work=work) for call, work in calls))


def pad(layer: Layer, op: ops.Pad) -> Iterator[Offer]:
    """The input moves first, so that the output may overlap it, and then each border is filled."""
    inside, word = padded_copy(layer, op), fill_word(op, layer.inputs[0])
    for unroll in _UNROLL, 1:
        moving = _routine(inside, unroll, layer.target)
        stalls = _stalls(inside, unroll, layer.target)
        calls = [Call(moving, (Input(), Output(inside.destination)), work=stalls)]
        calls += [
            Call(_routine(each, unroll, layer.target, fills=True), (Output(each.destination), word))
            for each in _borders(layer, op)
        ]
        yield Kernel("armv6m pad", tuple(calls), leads=(inside.lead,))


def _borders(layer: Layer, op: ops.Pad) -> Iterator[Copy]:
    """Each axis has up to two. They span the input along earlier axes, and all of later ones."""
    (x,), shape = layer.inputs, layer.output.shape
    steps = dense_steps(shape, x.dtype.itemsize)
    corner = 0  # of the input, along the earlier axes
    for axis, (before, after) in enumerate(op.amounts):
        for start, size in (0, before), (before + x.shape[axis], after):
            if size:
                sizes = *x.shape[:axis], size, *shape[axis + 1 :]
                loops = map(Stride, sizes, zip(steps, steps, strict=True))
                border = Copy.of(loops, x.dtype.itemsize)
                yield border._replace(destination=corner + start * steps[axis])
        corner += before * steps[axis]


def _aligned_unit(copy: Copy) -> int:
    steps = (step for loop in copy.loops for step in loop.steps)
    return math.gcd(4, copy.piece, copy.source, copy.destination, *steps)


def _by_unaligned_words(copy: Copy, unroll: int, target: Target) -> bool:
    long = copy.piece >= _LEAST_UNALIGNED_PIECE and unroll > 1
    return long and target.isa >= Isa.DSP and _aligned_unit(copy) == 1


def _stalls(copy: Copy, unroll: int, target: Target) -> Work:
    """What unaligned words add, which the routine's code does not tell."""
    if not _by_unaligned_words(copy, unroll, target):
        return Work()
    words = math.prod(loop.size for loop in copy.loops) * (copy.piece // 4)
    return unaligned(words, 1, target, stores=words)


def _routine(copy: Copy, unroll: int, target: Target, *, fills: bool = False) -> Routine:
    """With `fills`, it only writes, and the source's steps do not count."""
    unit = _aligned_unit(copy)
    if not fills and _by_unaligned_words(copy, unroll, target):
        unit = 4
    elif unit == 4 and unroll > 1 and copy.piece > 4:
        unit = math.gcd(copy.piece, 4 * len(_CARRIERS))
    loops = merged([*copy.loops, Stride(copy.piece // unit, (unit, unit))])
    if not copy.in_order and copy.piece == unit and loops and loops[-1].size < unroll:
        loops.sort(key=lambda loop: loop.size)  # a transposition is best along its longest axis
    name, arguments = ("fill", "destination, word") if fills else ("copy", "source, destination")
    asm = assembler_for(target, name, f"{copy.piece}-byte pieces. Arguments: {arguments}.")
    strides = loops[-1].steps if loops else (0, 0)
    _Copier(asm, unit, copy.piece % unit, unroll, strides, fills=fills).copy(loops, (0, 0))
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
    """Moves `unit` bytes at a time, and after each run of the innermost loop a `tail` of bytes."""

    def __init__(
        self,
        asm: Assembler,
        unit: int,
        tail: int,
        unroll: int,
        strides: Sequence[int],
        *,
        fills: bool,
    ) -> None:
        self.asm, self.unit, self.tail, self.unroll = asm, unit, tail, unroll
        # A fill's words must outlast the spare register's uses.
        self.words = ((_UNIT, R5, R6, R7) if fills else _CARRIERS)[: max(unit // 4, 1)]
        self.counters = _COUNTERS[:1] if unit > 4 else _COUNTERS
        strides = (0, 0) if unit > 4 else strides
        if fills:
            for word in self.words:
                asm.movs(word, R1)
            asm.movs(R1, R0)
        self.source = (
            None if fills else _Pointer(asm, Reg(0, "source"), Reg(6, "source stride"), strides[0])
        )
        self.destination = _Pointer(
            asm, Reg(1, "destination"), Reg(7, "destination stride"), strides[1]
        )

    def copy(self, loops: Sequence[Stride], start: Sequence[int]) -> None:
        if not loops:
            self._copy_unit(start, self.unit)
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
            for pointer, position in self._with_pointers(place(done)):
                pointer.position = position
        for index in range(done, size):
            self.copy(inner, place(index))
        for byte in range(0 if inner else self.tail):
            self._copy_unit([end + byte for end in place(size)], 1)

    def _counter(self, inner: Sequence[Stride]) -> Reg | Mem:
        return self.counters[len(inner)] if len(inner) < len(self.counters) else self.asm.local()

    def _with_pointers(self, positions: Sequence[int]) -> list[tuple[_Pointer, int]]:
        pairs = zip((self.source, self.destination), positions, strict=True)
        return [(pointer, position) for pointer, position in pairs if pointer]

    def _seek(self, positions: Sequence[int]) -> None:
        for pointer, position in self._with_pointers(positions):
            pointer.seek(position)

    def _copy_unit(self, positions: Sequence[int], unit: int) -> None:
        asm = self.asm
        if unit > 4:
            self._seek(positions)
            for pointer, _ in self._with_pointers(positions):
                transfer = asm.ldm if pointer is self.source else asm.stm
                transfer(pointer.register.updated, self.words)
                pointer.position += unit
            return
        accesses = {1: (asm.ldrb, asm.strb), 2: (asm.ldrh, asm.strh), 4: (asm.ldr, asm.str_)}
        load, store = accesses[unit]
        for pointer, position in self._with_pointers(positions):
            (load if pointer is self.source else store)(_UNIT, pointer.reach(position, unit))
