"""Folds explicit zero padding into the convolution after it.

y = Pad(x, ((0, 0), (0, 1), (1, 2), (0, 0)))    ->    z = Conv2d(x, padding=(0, 1, 1, 2))
z = Conv2d(y)
"""

from __future__ import annotations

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

    Permutes and views of unit axes may lie between the two. Pools keep their `Pad`: a max pool's
    own padding never wins, and a zero can.
    """

    def rewrite(self, graph: TypedGraph) -> bool:
        modified = False
        for node, _ in graph.ops(ops.Conv2d):
            while _fold(node):
                modified = True
        return modified


def _fold(node: Node) -> bool:
    moves, source = [], operands(node)[0]
    while isinstance(source.target, ops.Permute | ops.Reshape):
        moves.append(source)
        source = operands(source)[0]
    pad, padded = op_of(source, ops.Pad), type_of(source)
    if pad is None or pad.fill(padded) != (padded.quant.zero_point if padded.quant else 0):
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

    x = operands(source)[0]
    with Builder.before(node) as b:
        for move, stage in stages:
            if permute := op_of(move, ops.Permute):
                x = b.add(permute, x)
            else:
                sizes = zip(type_of(move).shape, stage, strict=True)
                x = reshape(b, x, [size - sum(pair) for size, pair in sizes])
    conv = op_of(node, ops.Conv2d)
    assert conv is not None
    added = zip(conv.window.padding, (*amounts[1], *amounts[2]), strict=True)
    top, bottom, left, right = map(sum, added)
    node.target = replace(conv, window=replace(conv.window, padding=(top, bottom, left, right)))
    node.args = (x,)
    return True


def _follow(move: Node, amounts: tuple[Pair, ...]) -> tuple[Pair, ...] | None:
    """The amounts per axis after a permute or a reshape; None if it splits or merges axes."""
    if permute := op_of(move, ops.Permute):
        return reorder(amounts, permute.order)
    before, after = type_of(operands(move)[0]).shape, type_of(move).shape
    if [size for size in before if size > 1] != [size for size in after if size > 1]:
        return None
    kept = (pair for size, pair in zip(before, amounts, strict=True) if size > 1)
    return tuple(next(kept) if size > 1 else _NONE for size in after)
