"""The arithmetic of axis orders: how permutes and reshapes combine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from operator import mul
from typing import NamedTuple

from smidgen.ir.ops.permute import inverse, reorder
from smidgen.ir.types import Shape

Factors = list[list[int]]
"""Per axis, the indices of the factors that it is the product of. A unit axis has none."""


class Move(NamedTuple):
    """`x.reshape(shape).permute(order)`."""

    shape: Shape
    order: Shape


def is_sorted(order: Sequence[int]) -> bool:
    return all(first < second for first, second in pairwise(order))


def is_free(shape: Shape, order: Shape) -> bool:
    """Whether only unit axes move, so that a reshape can stand in for the permute."""
    return is_sorted([axis for axis in order if shape[axis] > 1])


def only_unit_axes_differ(first: Shape, second: Shape) -> bool:
    return [size for size in first if size > 1] == [size for size in second if size > 1]


def across_reshape(before: Shape, after: Shape, order: Shape) -> Shape | None:
    """The order that gives `x.reshape(after)` the bytes of `x.permute(order)`, if there is one.

    There is none if the reshape merges axes that `order` separates or swaps. Unit axes stay put.
    """
    if is_free(before, order):
        return tuple(range(len(after)))
    if (refined := _refine(before, after)) is None:
        return None
    _, old, new = refined
    axes = _whole_axes(new, _flat(old, order))
    return None if axes is None else _with_unit_axes(axes, after, after)


def fuse(first: Move, second: Move) -> Move | None:
    """One move that leaves the bytes as `first` and then `second` do, if there is one.

    Where it can, it keeps `first`'s shape or else `second`'s, so that fewer reshapes are needed.
    """
    if is_free(*first):
        return second
    if is_free(*second):
        return first
    if (refined := _refine(reorder(*first), second.shape)) is None:
        return None
    sizes, middle, reshaped = refined
    source_axes = [middle[axis] for axis in inverse(first.order)]
    source, target = [*chain(*source_axes)], _flat(reshaped, second.order)
    result = reorder(*second)
    if (axes := _whole_axes(source_axes, target)) is not None:
        return Move(first.shape, _with_unit_axes(axes, first.shape, result))
    if (axes := _whole_axes([reshaped[axis] for axis in second.order], source)) is not None:
        back = _with_unit_axes(axes, result, first.shape)
        return Move(reorder(result, back), inverse(back))
    runs: Factors = []
    for factor in source:
        if runs and target.index(factor) == target.index(runs[-1][-1]) + 1:
            runs[-1].append(factor)
        else:
            runs.append([factor])
    shape = tuple(math.prod(sizes[factor] for factor in run) for run in runs)
    return Move(shape, tuple(sorted(range(len(runs)), key=lambda i: target.index(runs[i][0]))))


def _refine(first: Shape, second: Shape) -> tuple[list[int], Factors, Factors] | None:
    """The sizes of the factors that both shapes group, and the two groupings.

    (6, 4) and (2, 12) group (2, 3, 4); (6, 4) and (4, 6) have nothing in common.
    """
    edges = [[1, *accumulate(shape, mul)] for shape in (first, second)]
    cuts = sorted({*edges[0], *edges[1]})
    if any(high % low for low, high in pairwise(cuts)):
        return None
    old, new = (
        [list(range(cuts.index(low), cuts.index(high))) for low, high in pairwise(ends)]
        for ends in edges
    )
    return [high // low for low, high in pairwise(cuts)], old, new


def _flat(axes: Factors, order: Shape) -> list[int]:
    return [*chain(*reorder(axes, order))]


def _whole_axes(axes: Factors, sequence: list[int]) -> Shape | None:
    """The order of the non-unit axes that spells `sequence`; None if it tears an axis apart."""
    order = tuple(
        sorted((i for i, axis in enumerate(axes) if axis), key=lambda i: sequence.index(axes[i][0]))
    )
    return order if _flat(axes, order) == sequence else None


def _with_unit_axes(axes: Shape, shape: Shape, pattern: Shape) -> Shape:
    """A whole order from that of the non-unit axes, with unit axes where `pattern` has them."""
    fits = len(pattern) == len(shape) and pattern.count(1) == shape.count(1)
    real, units = iter(axes), (axis for axis, size in enumerate(shape) if size == 1)
    return tuple(next(real if size > 1 else units) for size in (pattern if fits else shape))
