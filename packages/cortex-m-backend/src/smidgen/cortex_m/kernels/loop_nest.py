"""Nested loops that move several pointers by constant steps, for any instruction set."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from smidgen.cortex_m.assembler import Assembler, Mem, Reg
from smidgen.cortex_m.kernels.strides import Stride


def loop_nest(
    asm: Assembler,
    loops: Sequence[Stride],
    pointers: Sequence[Reg],
    body: Callable[[], Sequence[int]],
    *,
    counters: Sequence[Reg] = (),
    spare: Reg | None = None,
) -> Sequence[int]:
    """Emit `body` inside `loops`, outermost first, whose steps are bytes for each pointer.

    Both `body` and this function return how far their code moves each pointer.

    Args:
        counters: For the outer loops. The other loops count in the frame.
        spare: For counting in the frame, and on Armv6-M for long steps.
    """
    if not loops:
        return body()
    size, steps = loops[0]
    counter: Reg | Mem = counters[0] if counters else asm.local()
    with asm.loop(counter, size, spare=spare):
        moved = loop_nest(asm, loops[1:], pointers, body, counters=counters[1:], spare=spare)
        for pointer, step, done in zip(pointers, steps, moved, strict=True):
            asm.add_constant(pointer, pointer, step - done, spare)
    return [size * step for step in steps]
