"""The transforms of two to five points.

Each takes `load(leg)`, and yields each result with its index as soon as it is there. The caller
releases it. No more than six numbers are held at a time, which leaves Helium two for a twiddle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from smidgen.cortex_m.kernels.fpu.complex_numbers import ComplexUnit

Load = Callable[[int], int]
Results = Iterator[tuple[int, int]]

_TIMES_I, _NEGATED, _OVER_I = 1, 2, 3
_COS_1, _COS_2 = (math.cos(2 * math.pi * fifths / 5) for fifths in (1, 2))
_SIN_1, _SIN_2 = (math.sin(2 * math.pi * fifths / 5) for fifths in (1, 2))
_SIN_THIRD = math.sin(2 * math.pi / 3)

FACTORS = {2: (), 3: (-0.5, _SIN_THIRD), 4: (), 5: (_COS_1, _COS_2, _SIN_1, _SIN_2, -_SIN_1)}
"""By radix, for `ComplexUnit.set_factors`."""


def _sum_and_gap(unit: ComplexUnit, a: int, b: int) -> tuple[int, int]:
    results = unit.add(a, b), unit.add(a, b, _NEGATED)
    unit.release(a, b)
    return results


def _plus(unit: ComplexUnit, a: int, spent: int) -> int:
    z = unit.add(a, spent)
    unit.release(spent)
    return z


def _mirrored(unit: ComplexUnit, even: int, odd: int, first: int, second: int) -> Results:
    yield first, unit.add(even, odd, _OVER_I)
    last = unit.add(even, odd, _TIMES_I)
    unit.release(even, odd)
    yield second, last


def _two(unit: ComplexUnit, load: Load) -> Results:
    yield from enumerate(_sum_and_gap(unit, load(0), load(1)))


def _three(unit: ComplexUnit, load: Load) -> Results:
    first = load(0)
    outer, gap = _sum_and_gap(unit, load(1), load(2))
    yield 0, unit.add(first, outer)
    even, odd = _plus(unit, first, unit.blend([(-0.5, outer)])), unit.blend([(_SIN_THIRD, gap)])
    unit.release(first, outer, gap)
    yield from _mirrored(unit, even, odd, 1, 2)


def _four(unit: ComplexUnit, load: Load) -> Results:
    even_sum, even_gap = _sum_and_gap(unit, load(0), load(2))
    odd_sum, odd_gap = _sum_and_gap(unit, load(1), load(3))
    yield from zip((0, 2), _sum_and_gap(unit, even_sum, odd_sum), strict=True)
    yield from _mirrored(unit, even_gap, odd_gap, 1, 3)


def _five(unit: ComplexUnit, load: Load) -> Results:
    outer, outer_gap = _sum_and_gap(unit, load(1), load(4))
    inner, inner_gap = _sum_and_gap(unit, load(2), load(3))
    first = load(0)
    yield 0, _plus(unit, first, unit.add(outer, inner))
    evens = [
        _plus(unit, first, unit.blend([(of_outer, outer), (of_inner, inner)]))
        for of_outer, of_inner in ((_COS_1, _COS_2), (_COS_2, _COS_1))
    ]
    unit.release(first, outer, inner)
    odds = [
        unit.blend([(of_outer, outer_gap), (of_inner, inner_gap)])
        for of_outer, of_inner in ((_SIN_1, _SIN_2), (_SIN_2, -_SIN_1))
    ]
    unit.release(outer_gap, inner_gap)
    yield from _mirrored(unit, evens[0], odds[0], 1, 4)
    yield from _mirrored(unit, evens[1], odds[1], 2, 3)


BUTTERFLIES: dict[int, Callable[[ComplexUnit, Load], Results]] = {
    2: _two,
    3: _three,
    4: _four,
    5: _five,
}
