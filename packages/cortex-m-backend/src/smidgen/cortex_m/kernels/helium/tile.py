"""What the kernels with weights share: a tile of eight sums in core registers, and its order.

`vmladava` adds 16 products to a core register, which must be an even one. All eight of those hold
sums, so the odd ones are all that a kernel has for pointers and counters.
"""

from __future__ import annotations

from smidgen.cortex_m.assembler import LR, R0, R2, R4, R5, R6, R7, R8, R9, R10, R12, QReg, Reg
from smidgen.cortex_m.kernels.helium.isa import WORDS, Access, HeliumAssembler
from smidgen.cortex_m.kernels.kernel import Call, Loop

SUMS = tuple(
    tuple(register.named("sum") for register in quad)
    for quad in ((R0, R2, R4, R6), (R8, R10, R12, LR))
)
"""Two quads of sums. Outside a tile they are free for any use."""

NEXT_WEIGHTS = R5.named("weights and parameters")
OUTPUT = R7.named("output")
ZERO_POINT = R9.named("output zero point")


def weight_access(width: int) -> Access:
    """Loads int8 weights into lanes as wide as the input's."""
    return WORDS if width == 1 else Access(1, width)


def multiply(
    asm: HeliumAssembler, width: int, total: Reg, x: QReg, weights: QReg, *, first: bool
) -> None:
    """Add the dot product of two vectors to a sum, or start the sum with it."""
    asm.lanewise("vmladav.s" if first else "vmladava.s", width, total, x, weights)


def repeated(count: int, calls: list[Call]) -> tuple[Call | Loop, ...]:
    return tuple(calls) if count == 1 else (Loop(count, tuple(calls)),)
