"""What the family's kernels have in common as candidates."""

from __future__ import annotations

from smidgen.cortex_m.kernels.kernel import Declined

OVERFLOW = Declined("its sums could overflow 32 bits")


def kernel_name(kind: str, *, compact: bool = False) -> str:
    """The name in the report. A `compact` kernel has the least code, with no loop unrolled."""
    return f"dsp {kind}, compact" if compact else f"dsp {kind}"
