"""Folds explicit zero padding into the convolution after it.

y = Pad(x, ((0, 0), (0, 1), (1, 2), (0, 0)))    ->    z = Conv2d(x, padding=(0, 1, 1, 2))
z = Conv2d(y)
"""

from __future__ import annotations

import math
from dataclasses import replace

from torch.fx import Node

from smidgen.ir import Builder, TypedGraph, op_of, operands, ops, type_of
from smidgen.ir.ops.permute import reorder
from smidgen.ir.ops.reshape import reshape
from smidgen.ir.types import Pair
from smidgen.passes.base import TypedPass

_NONE = (0, 0)


class FoldPadIntoConvPass(TypedPass):
    """Makes zeros around the height and width a convolution's own padding.

    Permutes and views of unit axes may lie between the two. A max pool's own padding never wins,
    so it takes only a `Pad` with the lowest value.
    """

    def rewrite(self, graph: TypedGraph) -> bool:
        modified = False
        for node, _ in graph.ops(ops.Conv2d) + graph.ops(ops.MaxPool2d):
            while _fold(node):
                modified = True
        return modified


def _fold(node: Node) -> bool:
    moves, source = [], operands(node)[0]
    while isinstance(source.target, ops.Permute | ops.Reshape):
        moves.append(source)
        source = operands(source)[0]
    pad, padded = op_of(source, ops.Pad), type_of(source)
    layer = node.target
    assert isinstance(layer, ops.Conv2d | ops.MaxPool2d)
    neutral = ops.Pad((), 0.0 if isinstance(layer, ops.Conv2d) else -math.inf)
    if pad is None or pad.fill(padded) != neutral.fill(padded):
        return False
    if any(len(move.users) > 1 for move in moves):
        return False

    amounts, stages = pad.amounts, []
    for move in reversed(moves):
        if (followed := _follow(move, amounts)) is None:
            return False
        amounts = followed
        stages.append((move, amounts))
    if amounts[0] != _NONE or amounts[3] != _NONE:
        return False
    added = zip(layer.window.padding, (*amounts[1], *amounts[2]), strict=True)
    top, bottom, left, right = map(sum, added)
    window = replace(layer.window, padding=(top, bottom, left, right))
    if isinstance(layer, ops.MaxPool2d) and not _always_sees_input(window):
        return False

    x = operands(source)[0]
    with Builder.before(node) as b:
        for move, stage in stages:
            if permute := op_of(move, ops.Permute):
                x = b.add(permute, x)
            else:
                sizes = zip(type_of(move).shape, stage, strict=True)
                x = reshape(b, x, [size - sum(pair) for size, pair in sizes])
    node.target = replace(layer, window=window)
    node.args = (x,)
    return True


def _always_sees_input(window: ops.Window) -> bool:
    rows, columns = window.kernel
    inside = max(window.padding[:2]) < rows and max(window.padding[2:]) < columns
    return inside and window.dilation == (1, 1)


def _follow(move: Node, amounts: tuple[Pair, ...]) -> tuple[Pair, ...] | None:
    """The amounts per axis after a permute or a reshape; None if it splits or merges axes."""
    if permute := op_of(move, ops.Permute):
        return reorder(amounts, permute.order)
    before, after = type_of(operands(move)[0]).shape, type_of(move).shape
    if [size for size in before if size > 1] != [size for size in after if size > 1]:
        return None
    kept = (pair for size, pair in zip(before, amounts, strict=True) if size > 1)
    return tuple(next(kept) if size > 1 else _NONE for size in after)
