"""What the family's kernels have in common as candidates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Data, Kernel, Loop
from smidgen.cortex_m.kernels.slices import joined
from smidgen.cortex_m.kernels.tiling import Tiling


def kernel_name(kind: str, *, compact: bool = False) -> str:
    """The name in the report. A `compact` kernel has the least code, with no loop unrolled."""
    return f"dsp {kind}, compact" if compact else f"dsp {kind}"


def in_slices(
    kernel: Kernel, geometry: Geometry, size: int, call_for: Callable[[slice], Call]
) -> Kernel:
    """A kernel of one call for each image, in slices of `size` channels. The last may overlap.

    Args:
        call_for: The call for some channels. Its third argument is their weights.
    """
    starts, slices = Tiling(geometry.channels, size).starts().tolist(), []
    for first in starts:
        call = call_for(slice(first, first + size))
        weights = call.arguments[2]
        assert isinstance(weights, Data)
        calls = (Loop(geometry.batch, (call,)),)
        slices.append(replace(kernel, calls=calls, block_bytes=len(weights.content)))
    return joined(slices, size, [first * geometry.output_width for first in starts])
