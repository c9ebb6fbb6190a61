"""Removes the permutes around regions of ops that can work in any axis order.

    a = permute(x, NCHW)
    b = permute(y, NCHW)                   s = add(x, y)
    s = add(a, b)                    ->    z = mean(s, (1, 2))
    m = mean(s, (2, 3))
    z = permute(m, NHWC)

From each permute a region grows, up and down, over every node that can work in the order that
would cancel it. A minimum cut picks the nodes of the region that switch to that order, and they
do if the permutes at their border then cost less than before.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from smidgen.ir.ops.permute import inverse
from smidgen.ir.types import Shape
from smidgen.passes.layout.axes import across_reshape, is_sorted
from smidgen.passes.layout.base import PermutePass
from smidgen.passes.layout.borders import Switch, Values, behind_permutes
from smidgen.passes.layout.cut import best_switches
from smidgen.passes.layout.dialect import Dialect, source_of

_Wish = tuple[Node, Shape]
"""A value, and the order that it would be better in."""


class RemovePermutesAroundElementwiseOps(PermutePass):
    """Removes permutes around elementwise ops, cat, pad, slice, reductions and views.

    Axes and constants are remapped, regions may branch and join, and a graph's inputs and outputs
    keep their layout. Works on exported ATen graphs and on typed graphs.

    Args:
        extra_permutable_ops: More operators to treat as elementwise, as overloads such as
            `torch.ops.mylib.soft_clip.default` or as their packets.
    """

    def __init__(self, extra_permutable_ops: Iterable[object] | None = None) -> None:
        self._elementwise = frozenset(extra_permutable_ops or ())

    def sweep(self, dialect: Dialect) -> bool:
        modified = False
        tried: set[_Wish] = set()  # each region is grown once, which keeps a sweep linear
        for node in dialect.permutes():
            for upwards in (False, True):
                if node._erased:
                    break
                root, order = behind_permutes(dialect, node)
                wish = (root, order) if upwards else (node, inverse(order))
                if wish in tried or is_sorted(order):
                    continue
                twins = [] if upwards else _twins(dialect, node)
                region = _grow(dialect, [wish, *((twin, wish[1]) for twin in twins)], tried)
                if region and (chosen := best_switches(Values(dialect, region))):
                    Values(dialect, chosen).apply()
                    modified = True
        return modified


def _twins(dialect: Dialect, node: Node) -> list[Node]:
    siblings = dialect.users(source_of(node))
    return [other for other in siblings if dialect.order(other) == dialect.order(node)]


def _grow(dialect: Dialect, pending: list[_Wish], tried: set[_Wish]) -> dict[Node, Switch]:
    """Every node that the wishes reach, with the switch that would grant the first to arrive."""
    region: dict[Node, Switch] = {}
    reached: set[Node] = set()

    def join(node: Node, switch: Switch | None) -> None:
        if switch is None:
            return
        region[node] = switch
        pending.append((node, switch.result))
        for operand in switch.operands:
            if len(dialect.shape(operand)) == len(switch.order):
                pending.append((operand, switch.order))

    while pending:
        value, order = pending.pop()
        if value in reached or is_sorted(order):
            continue
        reached.add(value)
        tried.add((value, order))
        if dialect.is_constant(value):
            continue
        if value not in region:
            join(value, _giving(dialect, value, order))
        for user in dialect.users(value):
            if user not in region and (switch := _taking(dialect, user, value, order)):
                join(user, switch)
    return region


def _taking(dialect: Dialect, node: Node, value: Node, order: Shape) -> Switch | None:
    """The switch that makes `node` read `value` in `order`."""
    if behaviour := dialect.behaviour(node):
        if value not in behaviour.operands or behaviour.rank != len(order):
            return None
        kept = [axis for axis in range(behaviour.rank) if axis not in behaviour.dropped]
        result = tuple(kept.index(axis) for axis in order if axis in kept)
        return Switch(behaviour.operands, order, result) if dialect.accepts(node, order) else None
    if dialect.is_reshape(node) and source_of(node) is value:
        found = across_reshape(dialect.shape(value), dialect.shape(node), order)
        return None if found is None else Switch([value], order, found)
    return None


def _giving(dialect: Dialect, node: Node, result: Shape) -> Switch | None:
    """The switch that makes `node` give its result in the order `result`."""
    if behaviour := dialect.behaviour(node):
        kept = [axis for axis in range(behaviour.rank) if axis not in behaviour.dropped]
        moved = (kept[axis] for axis in result)
        order = tuple(next(moved) if axis in kept else axis for axis in range(behaviour.rank))
        return Switch(behaviour.operands, order, result) if dialect.accepts(node, order) else None
    if dialect.is_reshape(node):
        found = across_reshape(dialect.shape(node), dialect.shape(source_of(node)), result)
        return None if found is None else Switch([source_of(node)], found, result)
    return None
