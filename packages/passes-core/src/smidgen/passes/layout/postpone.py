"""Moves permutes below views that only add or drop unit axes, where they can meet the next.

p = permute(x, (1, 0, 2))              v = view(x, (1, 3, 12, 64))
v = view(p, (1, 12, 3, 64))      ->    p = permute(v, (0, 2, 1, 3))
"""

from __future__ import annotations

from torch.fx import Node

from smidgen.ir.ops.permute import inverse, reorder
from smidgen.passes.layout.axes import across_reshape, is_sorted, only_unit_axes_differ
from smidgen.passes.layout.base import PermutePass
from smidgen.passes.layout.dialect import Dialect, source_of


class PostponePermuteOpBelowSqueezeOrUnsqueezeLikeView(PermutePass):
    """Moves a permute below a view that only adds or drops unit axes, if that is its one user.

    Works on exported ATen graphs and on typed graphs.
    """

    def sweep(self, dialect: Dialect) -> bool:
        # Last first, so that a permute finds the view that the next one has left behind.
        return any([_postpone(dialect, node) for node in reversed(dialect.permutes())])  # noqa: C419


def _postpone(dialect: Dialect, node: Node) -> bool:
    order, view = dialect.order(node), node
    assert order is not None
    while len(users := dialect.users(view)) == 1 and _only_unit_axes(dialect, users[0], view):
        view = users[0]
    if dialect.shape(view) == dialect.shape(node):
        return False
    back = across_reshape(dialect.shape(node), dialect.shape(view), inverse(order))
    assert back is not None
    dialect.begin_edit()
    x = dialect.viewed(source_of(node), reorder(dialect.shape(view), back), view, view)
    dialect.replace(view, x if is_sorted(back) else dialect.permute(x, inverse(back), view, node))
    return True


def _only_unit_axes(dialect: Dialect, view: Node, source: Node) -> bool:
    if not dialect.is_reshape(view) or source_of(view) is not source:
        return False
    return only_unit_axes_differ(dialect.shape(source), dialect.shape(view))
