"""Small steps that this family's generators share: signed codes, and words in the frame."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R8,
    R9,
    R10,
    R11,
    R12,
    SP,
    Assembler,
    Mem,
    Reg,
    Thumb2Assembler,
    registers,
)
from smidgen.cortex_m.targets import Target

Word = TypeVar("Word")
"""In a parameter block: an int when it is packed, and a place in the frame when it is read."""

HIGH = (R8, R9, R10, R11, R12, LR)
"""Only `mov`, `add` and `cmp` can name these, which is just enough for accumulators."""


def assembler_for(target: Target, name: str, summary: str) -> Assembler:
    """With Thumb-2, constants are built by instructions, so the code can be execute-only."""
    return (Thumb2Assembler if target.thumb2 else Assembler)(name, summary, target.pipeline)


def load_code(asm: Assembler, target: Reg, address: Mem, width: int) -> None:
    """Load a signed code of `width` bytes. On Armv6-M that takes two, or an index."""
    if asm.wide or isinstance(address.offset, Reg):
        (asm.ldrsb if width == 1 else asm.ldrsh)(target, address)
    else:
        (asm.ldrb if width == 1 else asm.ldrh)(target, address)
        (asm.sxtb if width == 1 else asm.sxth)(target, target)


def copy_word(asm: Assembler, target: Reg | Mem, source: Mem, spare: Reg) -> None:
    """Copy a word of the frame to another, or to a high register. Keeps the flags."""
    asm.ldr(spare, source)
    asm.move(target, spare)


def add_word(asm: Assembler, target: Reg, addend: Mem, spare: Reg) -> None:
    """Add a word of the frame to a register. Keeps the flags."""
    asm.ldr(spare, addend)
    asm.add(target, target, spare)


def compare_word(asm: Assembler, value: Reg, other: Mem, spare: Reg) -> None:
    asm.ldr(spare, other)
    asm.cmp(value, spare)


def address_of(asm: Assembler, target: Reg, local: Mem) -> None:
    assert isinstance(local.offset, int)
    asm.add(target, SP, local.offset)


def keep(asm: Assembler, *registers: Reg) -> list[Mem]:
    """Store registers in new words of the frame."""
    slots = [asm.local() for _ in registers]
    for register, slot in zip(registers, slots, strict=True):
        asm.str_(register, slot)
    return slots


def read_parameters(asm: Assembler, kind: type[Any], source: Reg) -> Any:
    """Copy a parameter block, a named tuple of words, into the frame, and move `source` past it.

    Returns the block with each word's place in the frame as its value. Changes r0 and r4 to r7.
    """
    count, carriers = len(kind._fields), registers("", 4, 5, 6, 7)
    start = asm.local(4 * count)
    address_of(asm, R0, start)
    for done in range(0, count, len(carriers)):
        asm.ldm(source.updated, carriers[: count - done])
        asm.stm(R0.updated, carriers[: count - done])
    return kind(*(start + 4 * index for index in range(count)))


def pack_words(values: Iterable[int]) -> bytes:
    """Numbers as little-endian words, modulo `2**32`."""
    return np.array([value & 0xFFFFFFFF for value in values], "<u4").tobytes()


def whole_words(content: bytes) -> bytes:
    return content + bytes(-len(content) % 4)
