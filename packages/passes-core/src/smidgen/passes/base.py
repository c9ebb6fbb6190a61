"""The base class of passes over the typed graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from smidgen.aten import import_graph
from smidgen.errors import GraphError
from smidgen.ir import TypedGraph, ops, remove_unused

_SPARE_ROUNDS, _ROUNDS_PER_NODE = 100, 4
"""Each round removes or moves a node, so a graph that takes more than this is in a cycle."""


class TypedPass(PassBase):
    """A pass over the typed graph: implement `rewrite`.

    Called on a float ATen or a converted Q/DQ graph, it imports that first and returns the typed
    graph. Ops that `rewrite` leaves without users are erased.
    """

    enters_loops: ClassVar[bool] = True
    """Whether `rewrite` is also given the body of each `Scan`."""

    def rewrite(self, graph: TypedGraph) -> bool:
        """Edit `graph` in place, and say whether it changed."""
        raise NotImplementedError

    def call(self, graph_module: GraphModule) -> PassResult:
        graph = import_graph(graph_module)
        return PassResult(graph, rewrite_typed(graph, self.rewrite, self.enters_loops))


def to_fixed_point(sweep: Callable[[], bool], graph: Graph) -> bool:
    """Repeat `sweep` until it changes nothing, and say whether it ever did."""
    for rounds in range(_SPARE_ROUNDS + _ROUNDS_PER_NODE * len(graph.nodes)):
        if not sweep():
            return rounds > 0
    raise GraphError("its rewrites undo each other and never end")


def rewrite_typed(
    graph: TypedGraph, rewrite: Callable[[TypedGraph], bool], enter_loops: bool = True
) -> bool:
    """Apply `rewrite` to the loops' bodies and then to `graph`, and say whether any changed."""
    modified = False
    for node, scan in graph.ops(ops.Scan) if enter_loops else ():
        body = scan.body.copy()  # copies of the graph share the op
        if rewrite_typed(body, rewrite):
            node.target = replace(scan, body=body)
            modified = True
    if rewrite(graph):
        remove_unused(graph)
        modified = True
    return modified
