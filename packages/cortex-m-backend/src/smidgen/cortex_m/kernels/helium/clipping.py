"""Code that works out, as it runs, which taps of a window fall inside the input."""

from __future__ import annotations

from smidgen.cortex_m.assembler import Label, Reg
from smidgen.cortex_m.kernels.geometry import Axis
from smidgen.cortex_m.kernels.helium.isa import HeliumAssembler


def clip(
    asm: HeliumAssembler, axis: Axis, position: Reg, first: Reg, count: Reg, spare: Reg, none: Label
) -> None:
    """For the window that starts at `position`: its first tap inside, and how many there are.

    Branches to `none` if the window lies wholly in the padding.
    """
    asm.constant(count, axis.kernel)
    if axis.after:
        asm.constant(first, axis.extent + axis.dilation - 1)
        asm.sub(first, first, position)
        asm.divide(first, axis.dilation, spare)
        asm.cmp(first, count)
        asm.when("lt", "mov", count, first)
    if axis.before:
        asm.constant(first, axis.dilation - 1)
        asm.sub(first, first, position)
        asm.divide(first, axis.dilation, spare)
        asm.usat(first, 31, first)
    else:
        asm.constant(first, 0)
    if axis.padded:
        asm.subs(count, count, first)
        asm.branch(none, "le", taken=axis.empty_share)
