"""The base class of passes over the typed graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from smidgen.aten import import_graph
from smidgen.ir import TypedGraph, ops, remove_unused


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
