"""Finds delay lines: state that only drops its oldest frames and takes new ones at its end.

People and converters write them in several ways, so no pattern is matched. The ops that move the
state's elements run on their numbers instead, which shows where each element goes.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.ir import Op, Value, operands, ops, type_of

_MOVES = (ops.Concat, ops.Reshape, ops.Slice, ops.Take)


class DelayLine(NamedTuple):
    """A state whose every row, at each run, moves on by that row of `source`.

    Attributes:
        picks: For the state and each node that only moves its elements and the source's, where
            one row's elements lie in the state's row followed by the source's.
    """

    source: Node
    rows: int
    picks: dict[Node, Tensor]


def find_delay_line(state: Node, following: Node, taken: Collection[Node]) -> DelayLine | None:
    """The delay line if `following`, the next value of `state`, makes it one.

    Args:
        taken: Nodes that belong to other delay lines.
    """
    moved = _moved_from(state, taken)
    sources: set[Node] = set()
    pending = [following] if following in moved else []
    while pending:
        for operand in operands(pending.pop()):
            (pending.append if operand in moved else sources.add)(operand)
    if len(sources) != 1:
        return None
    (source,), shape = sources, type_of(state).shape
    old, new = type_of(state).numel, type_of(source).numel
    if new >= old:  # nothing stays for a second run
        return None
    numbers = {state: torch.arange(old), source: torch.arange(old, old + new)}
    for node in moved[1:]:
        if all(operand in numbers for operand in operands(node)):
            assert isinstance(node.target, Op)
            values = (Value(numbers[x].reshape(type_of(x).shape)) for x in operands(node))
            numbers[node] = node.target.compute(*values).flatten()
    for rows in sorted({math.prod(shape[:axis]) for axis in range(len(shape))}):
        if new % rows == 0:
            joined = torch.cat([numbers[x].view(rows, -1) for x in (state, source)], 1)
            if torch.equal(numbers[following], joined[:, new // rows :].flatten()):
                picks = _picks_by_row(moved, numbers, joined, source)
                return DelayLine(source, rows, picks) if following in picks else None
    return None


def _moved_from(state: Node, taken: Collection[Node]) -> list[Node]:
    """The state and what its elements are moved into, in the graph's order."""
    found, pending = {state}, [state]
    while pending:
        for user in pending.pop().users:
            if isinstance(user.target, _MOVES) and user not in found and user not in taken:
                found.add(user)
                pending.append(user)
    return sorted(found)


def _picks_by_row(
    moved: list[Node], numbers: dict[Node, Tensor], joined: Tensor, source: Node
) -> dict[Node, Tensor]:
    """For the nodes that take the same elements from every row of `joined`."""
    place = joined.flatten().argsort()
    row_starts = torch.arange(len(joined))[:, None] * joined.shape[1]
    picks: dict[Node, Tensor] = {}
    for node in moved:
        inside = all(operand in picks or operand is source for operand in operands(node))
        if inside and node in numbers and len(numbers[node]) % len(joined) == 0:
            found = place[numbers[node]].view(len(joined), -1) - row_starts
            if (found == found[0]).all():
                picks[node] = found[0]
    return picks
