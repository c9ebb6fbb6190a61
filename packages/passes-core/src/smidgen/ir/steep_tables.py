"""Makes int16 tables right to about an input step where their function is steep.

An int16 table interpolates between knots that are 128 codes apart, which is far from `sqrt` or
`log` near 0. There the codes are magnified, and a further table holds what is still missing:

    y = Table(x)        ->    near = Add(x, -center)     saturating, at 1/128 of x's step
                              y = Add(Table(x), Table(near, knots=corrections))

The corrections end in 0 on both sides, so they change nothing elsewhere. Every target has these
ops, and a table that is good enough stays alone.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.ir import ops
from smidgen.ir.fixed_point import TABLE_FRACTION_BITS, interpolate, sample_table
from smidgen.ir.graph import Builder, TypedGraph, operands, origin_of, type_of
from smidgen.ir.ops.table import real_results
from smidgen.ir.types import Quant

_LOW, _HIGH = -32768, 32767
_KNOT_DISTANCE = 1 << TABLE_FRACTION_BITS

_TOLERATED = 1 / 512
"""Of the function's range: an int8 table's rounding. A smaller error is not worth more layers."""

_ZOOMS = (_KNOT_DISTANCE,), (16, _KNOT_DISTANCE)
"""The magnifications to try at one place. The last puts a knot on every code. A logarithm's table
is within an input step from 2,048 codes on, which is as far as a magnification of 16 reaches."""

_MOST_PLACES = 2
"""A function that is steep in more places, such as `floor`, keeps its plain table."""


class _Correction(NamedTuple):
    center: int
    zoom: int
    knots: Tensor


def correct_steep_tables(graph: TypedGraph) -> dict[Node, Node]:
    """Add the corrections in place, and return each corrected table with its new result.

    Run it once, when no more steps will join a table.
    """
    totals = {}
    for node, scan in graph.ops(ops.Scan):
        body = scan.body.copy()
        correct_steep_tables(body)
        node.target = replace(scan, body=body)
    for node, table in graph.ops(ops.Table):
        (x,) = operands(node)
        source = type_of(x).quant
        if table.knots is not None:  # a loop's body may have been corrected by itself
            continue
        if source and table.quant and source.dtype == torch.int16 and not _holds_int8(x):
            knots, corrections = _corrections(table.steps, source, table.quant)
            if corrections:
                node.target = ops.Table((), table.quant, knots)
                totals[node] = _add_corrections(node, x, corrections)
    return totals


def _holds_int8(x: Node) -> bool:
    """Widened int8 codes lie on the knots."""
    sources = [type_of(source).quant for source in operands(x)]
    widened = sources and sources[0] and sources[0].widened() == type_of(x).quant
    return isinstance(x.target, ops.Requantize) and bool(widened)


def _add_corrections(table: Node, x: Node, corrections: tuple[_Correction, ...]) -> Node:
    source, quant, users = type_of(x), type_of(table).q, list(table.users)
    total = table
    with Builder.before(table.next) as b:
        b.origin = origin_of(table)
        for center, zoom, knots in corrections:
            fine = replace(source.q, scale=source.q.scale / zoom)
            if center:
                code = torch.full((1,) * source.rank, center, dtype=torch.int16)
                near = b.add(ops.Add(-1.0, quant=fine), x, b.add(ops.Constant(code, source.q)))
            else:
                near = b.add(ops.Requantize(quant=fine), x)
            total = b.add(ops.Add(quant=quant), total, b.add(ops.Table((), quant, knots), near))
    for user in users:
        user.replace_input_with(table, total)
    return total


@lru_cache(maxsize=256)
def _corrections(
    steps: tuple[ops.Step, ...], source: Quant, quant: Quant
) -> tuple[Tensor, tuple[_Correction, ...]]:
    """The first table's knots, and the corrections to it if they are needed and enough."""
    codes = torch.arange(_LOW, _HIGH + 1)
    exact = quant.quantize(real_results(steps, source, codes)).long()
    neighbours = torch.stack(
        [exact[(codes - _LOW + by).clamp(0, len(codes) - 1)] for by in (-1, 0, 1)]
    )
    low, high = neighbours.amin(0), neighbours.amax(0)
    tolerated = max(_TOLERATED * float(exact.max() - exact.min()), 2)

    def excess(results: Tensor) -> Tensor:
        """How far each result is from any that an input within one step has."""
        return torch.maximum(low - results, results - high).clamp(min=0)

    # Outside the function's domain, these repeat the last code's result and not the last knot's.
    knots = sample_table(lambda at: exact[at.long().clamp(max=_HIGH) - _LOW].double())
    results = interpolate(knots, codes)
    found: list[_Correction] = []
    for _ in range(_MOST_PLACES):
        if excess(results).max() <= tolerated:
            break
        center = int(codes[excess(results).argmax()] + _KNOT_DISTANCE // 2) & -_KNOT_DISTANCE
        center = min(center, _HIGH + 1 - _KNOT_DISTANCE)
        nearby = (codes - center).abs() < 8 * _KNOT_DISTANCE
        for zooms in _ZOOMS:
            corrected, added = results, []
            for zoom in zooms:
                added.append(_correction(center, zoom, exact - corrected))
                near = ((codes - center) * zoom).clamp(_LOW, _HIGH)
                corrected = (corrected + interpolate(added[-1].knots, near)).clamp(_LOW, _HIGH)
            if excess(corrected)[nearby].max() <= 2:  # the tables' own rounding
                break
        results, found = corrected, found + added
    return knots, tuple(found) if excess(results).max() <= tolerated else ()


def _correction(center: int, zoom: int, missing: Tensor) -> _Correction:
    """`missing` has an element for each code."""

    def at(near: Tensor) -> Tensor:
        inside = (near > _LOW) & (near < _HIGH + 1 - _KNOT_DISTANCE)  # saturated codes read 0
        codes = (center + near / zoom).long().clamp(_LOW, _HIGH)
        return (missing[codes - _LOW] * inside).double()

    return _Correction(center, zoom, sample_table(at))
