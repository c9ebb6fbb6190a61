"""Loads, stores and words of the frame, for routines in any instruction set."""

from __future__ import annotations

from smidgen.cortex_m.assembler import Assembler, Mem, Reg

MAX_OFFSET = 4095
"""The largest offset that a Thumb-2 load or store can hold."""

MAX_STEP = 255
"""The most that one can also move its pointer by, and the most that it can reach back."""


def store_code(asm: Assembler, source: Reg, address: Mem, width: int) -> None:
    """Store a code of `width` bytes."""
    (asm.strb if width == 1 else asm.strh)(source, address)


def set_constant(asm: Assembler, target: Reg | Mem, value: int, spare: Reg) -> None:
    """Put a number into any register or word of the frame."""
    work = target if isinstance(target, Reg) and target.low else spare
    asm.constant(work, value)
    asm.move(target, work)


def add_to(
    asm: Assembler, target: Reg | Mem, value: int, carrier: Reg, spare: Reg | None = None
) -> None:
    """Add a number to a register, or through `carrier` to a word of the frame.

    Armv6-M needs `spare` for a large number.
    """
    if not value:
        return
    work = target if isinstance(target, Reg) else carrier
    asm.move(work, target)
    asm.add_constant(work, work, value, spare)
    asm.move(target, work)


class MovingPointer:
    """Reaches any distance from a pointer, and moves the pointer only when an offset cannot.

    Attributes:
        position: Where it points by now, in bytes from its start.
    """

    def __init__(self, asm: Assembler, register: Reg) -> None:
        self.asm, self.register, self.position = asm, register, 0

    def at(self, offset: int, *, then: int | None = None) -> Mem:
        """With Thumb-2, the address `offset` bytes from the pointer's start.

        Args:
            then: Where the pointer should end up, so that this access may take it there.
        """
        if not self.reaches(offset):
            self.move_to(offset)
        if then is not None and offset == self.position and abs(then - offset) <= MAX_STEP:
            self.position = then
            return self.register.post(then - offset)
        return self.register[offset - self.position]

    def reaches(self, offset: int) -> bool:
        return -MAX_STEP <= offset - self.position <= MAX_OFFSET

    def move_to(self, offset: int) -> None:
        self.asm.add_constant(self.register, self.register, offset - self.position)
        self.position = offset
