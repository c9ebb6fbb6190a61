"""What the family's kernels have in common as candidates."""

from __future__ import annotations

from smidgen.cortex_m.kernels.dsp.instructions import issues_two
from smidgen.cortex_m.kernels.kernel import Declined, Work
from smidgen.cortex_m.targets import Target

OVERFLOW = Declined("its sums could overflow 32 bits")


def kernel_name(kind: str, *, compact: bool = False) -> str:
    """The name in the report. A `compact` kernel has the least code, with no loop unrolled."""
    return f"dsp {kind}, compact" if compact else f"dsp {kind}"


def unaligned(accesses: float, step: int, target: Target) -> Work:
    """What so many accesses to words add if their addresses are any multiples of `step`.

    A routine's code does not tell that. By the M4's manual, a word that is off by two bytes takes
    one cycle more and an odd one two. The M7 is taken to need one more for either.
    """
    odd = 1 if issues_two(target) else 2
    extra = 0, odd, 1, odd
    return Work(cycles=accesses * sum(extra[turn * step % 4] for turn in range(4)) / 4)
