"""What softmax and normalization share: passes over a row, and a table lookup between them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from smidgen.cortex_m.assembler import Assembler, Reg
from smidgen.cortex_m.kernels.armv6m.access import load_code

ROW_END, INDEX, CODE = Reg(0, "row's end"), Reg(2, "index"), Reg(3, "code")


@contextmanager
def over_row(asm: Assembler, length: int, width: int) -> Iterator[None]:
    """Run the block with each of the row's codes in `CODE`."""
    asm.constant(INDEX, -length * width)
    top = asm.place("code")
    load_code(asm, CODE, ROW_END[INDEX], width)
    yield
    asm.adds(INDEX, INDEX, width)
    asm.branch(top, "ne", turns=length)


def interpolate(asm: Assembler, value: Reg, table: Reg) -> None:
    """Look the upper half of `value` up in a table without negative entries, in place.

    Changes `CODE` and `INDEX`.
    """
    knot, base = CODE, INDEX
    asm.lsrs(knot, value, 23)
    asm.lsls(knot, knot, 1)
    asm.add(knot, knot, table)
    asm.ldrh(base, knot[0])
    asm.ldrh(knot, knot[2])
    asm.subs(knot, knot, base)
    asm.lsls(value, value, 9)
    asm.lsrs(value, value, 25)
    asm.muls(value, value, knot)
    asm.asrs(value, value, 7)
    asm.adcs(value, value, base)
