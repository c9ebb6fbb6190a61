"""How much of a layer's windows lies inside its input, which says how often border code runs."""

from __future__ import annotations

from smidgen.cortex_m.kernels.geometry import Axis


def mean_taps(axis: Axis) -> float:
    """The taps of a window that fall inside the input, on average."""
    return sum(len(outputs) * len(taps) for outputs, taps in axis.regions()) / axis.size


def whole_windows(axis: Axis) -> int:
    """How many windows have all of their taps inside the input."""
    return sum(len(outputs) for outputs, taps in axis.regions() if len(taps) == axis.kernel)


def empty_share(axis: Axis) -> float:
    """The share of the windows that lie wholly in the padding."""
    return sum(len(outputs) for outputs, taps in axis.regions() if not taps) / axis.size
