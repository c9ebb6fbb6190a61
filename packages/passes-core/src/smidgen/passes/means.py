"""Reductions as pools."""

from __future__ import annotations

from smidgen.ir import TypedGraph, expand_composites, ops
from smidgen.passes.base import TypedPass


class DecomposeMeanPass(TypedPass):
    """Turns means, sums and maxima over any axes, and adaptive pools, into plain pools.

    Permutes can move across a reduction but not across a pool, so this is best run after the
    layout passes.
    """

    def rewrite(self, graph: TypedGraph) -> bool:
        return expand_composites(graph, ops.Mean, ops.ReduceMax, ops.AdaptivePool2d)
