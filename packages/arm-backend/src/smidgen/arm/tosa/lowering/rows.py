"""Ops on the rows of the last axis, done some rows at a time to keep their temporaries small."""

from __future__ import annotations

from collections.abc import Callable

from smidgen.arm.tosa import views
from smidgen.arm.tosa.program import Program, Variable


def in_groups(p: Program, compute: Callable[..., Variable], *inputs: Variable) -> Variable:
    """`compute(*inputs)` from groups of the first input's rows. The others broadcast to it."""
    x = inputs[0]
    axis = next((axis for axis, extent in enumerate(x.shape[:-1]) if extent > 1), None)
    if axis is None or x.numel <= p.limits.temporary:
        return compute(*inputs)
    return views.concat(p, _groups(p, compute, inputs, axis), axis)


def _groups(
    p: Program, compute: Callable[..., Variable], inputs: tuple[Variable, ...], axis: int
) -> list[Variable]:
    x = inputs[0]
    most = max(1, p.limits.temporary * x.shape[axis] // x.numel)
    return [
        in_groups(
            p,
            compute,
            *(views.crop(p, y, {axis: part}) if y.shape[axis] > 1 else y for y in inputs),
        )
        for part in views.pieces(x.shape[axis], most)
    ]
