"""What all families must know of the ops' fixed-point arithmetic."""

from __future__ import annotations

from smidgen.ir import Rescale, TensorType, ops


def rounding_addend(zero_point: int, shift: int) -> int:
    """Added ahead of a shift down, it rounds halves up and leaves the zero point in the result."""
    half = (1 << shift) // 2
    return (zero_point << shift) + half


def keeps_codes(op: ops.Requantize, x: TensorType) -> bool:
    """Whether it only clamps, or only flips the sign bit between uint8 and int8."""
    same_zero = op.q.zero_point - op.q.limits[0] == x.q.zero_point - x.q.limits[0]
    same_width = op.q.dtype.itemsize == x.dtype.itemsize
    return same_zero and same_width and op.rescale(x) == Rescale.of(1.0)
