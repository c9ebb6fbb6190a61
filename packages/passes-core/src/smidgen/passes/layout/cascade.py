"""Fuses each permute with the one before it.

    p = permute(x, (0, 2, 1))              p = permute(x, (0, 2, 1))
    a = permute(p, (0, 2, 1))        ->    b = permute(x, (2, 0, 1))
    b = permute(p, (1, 0, 2))              return x, b, p
    return a, b, p

Reshapes may lie between the two. Both then act on the factors that the shapes have in common, so
a pixel shuffle between two channels-last convolutions ends as one permute instead of three.
"""

from __future__ import annotations

from torch.fx import Node

from smidgen.ir.ops.permute import reorder
from smidgen.ir.types import Shape
from smidgen.passes.layout.axes import Move, fuse, is_free, is_sorted
from smidgen.passes.layout.base import PermutePass
from smidgen.passes.layout.dialect import Dialect, source_of

_MAX_RANK = 6
"""Fusing makes no permute of a higher rank than TOSA's."""


class FuseCascadedTransposeOrPermuteOps(PermutePass):
    """Turns each chain of permutes and transposes into one, or none.

    A chain may cross views. Each user of a shared permute is fused by itself, and equal permutes
    of one value become one. Works on exported ATen graphs and on typed graphs.
    """

    def sweep(self, dialect: Dialect) -> bool:
        modified = False
        seen: dict[tuple[Node, Shape], Node] = {}
        for node in dialect.permutes():
            source, order = source_of(node), dialect.order(node)
            assert order is not None
            twin = seen.get((source, order))
            if is_sorted(order) or (twin and not twin._erased):
                dialect.begin_edit()
                dialect.replace(node, twin or source)
                modified = True
            elif _fuse_with_previous(dialect, node, order):
                modified = True
            else:
                seen[source, order] = node
        return modified


def _fuse_with_previous(dialect: Dialect, node: Node, order: Shape) -> bool:
    chain = [source_of(node)]
    while dialect.is_reshape(chain[-1]):
        chain.append(source_of(chain[-1]))
    if (previous := dialect.order(chain[-1])) is None:
        return False
    x = source_of(chain[-1])
    first, second = Move(dialect.shape(x), previous), Move(dialect.shape(chain[0]), order)
    direct = len(chain) == 1
    move = Move(first.shape, reorder(previous, order)) if direct else fuse(first, second)
    if move is None or len(move.order) > max(_MAX_RANK, len(previous), len(order)):
        return False
    shared = any(len(dialect.users(link)) > 1 for link in chain)
    if shared and is_free(*second) and not is_free(*move):
        return False  # the first permute stays, so this would move the bytes twice

    dialect.begin_edit()
    if not is_sorted(move.order) and (direct or not is_free(*move)):
        x = dialect.permute(dialect.viewed(x, move.shape, node, node), move.order, node, node)
    dialect.replace(node, dialect.viewed(x, dialect.shape(node), node, node))
    return True
