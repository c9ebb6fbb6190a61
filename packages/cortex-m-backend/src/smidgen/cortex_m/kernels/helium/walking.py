"""Nested loops that move several pointers by constant steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from smidgen.cortex_m.assembler import Reg
from smidgen.cortex_m.kernels.helium.isa import HeliumAssembler
from smidgen.cortex_m.kernels.strides import Stride


def walk(
    asm: HeliumAssembler,
    loops: Sequence[Stride],
    pointers: Sequence[Reg],
    counters: Sequence[Reg],
    body: Callable[[], Sequence[int]],
) -> Sequence[int]:
    """Emit `body` inside `loops`, whose steps are in bytes, one for each pointer.

    Both `body` and this function return how far their code moves the pointers.
    """
    if not loops:
        return body()
    size, steps = loops[0]
    with asm.loop(counters[0], size):
        moved = walk(asm, loops[1:], pointers, counters[1:], body)
        for pointer, step, done in zip(pointers, steps, moved, strict=True):
            asm.add_constant(pointer, pointer, step - done)
    return [size * step for step in steps]
