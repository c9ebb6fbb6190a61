"""The base class of the passes that work on ATen and typed graphs alike."""

from __future__ import annotations

from collections.abc import Collection

from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from smidgen.ir import TypedGraph
from smidgen.passes.base import rewrite_typed, to_fixed_point
from smidgen.passes.layout.dialect import Dialect
from smidgen.passes.layout.exported import AtenDialect, depends_on_memory
from smidgen.passes.layout.typed import TypedDialect


class PermutePass(PassBase):
    """Repeats `sweep` to a fixed point. The graph stays of the kind that it was."""

    _elementwise: Collection[object] = ()

    def sweep(self, dialect: Dialect) -> bool:
        """Go over the graph once, and say whether it changed."""
        raise NotImplementedError

    def call(self, graph_module: GraphModule) -> PassResult:
        if isinstance(graph_module, TypedGraph):
            modified = rewrite_typed(
                graph_module, lambda graph: self._repeat(TypedDialect(graph, self._elementwise))
            )
        elif depends_on_memory(graph_module):
            modified = False
        else:
            dialect = AtenDialect(graph_module, self._elementwise)
            if modified := self._repeat(dialect):
                dialect.finish()
        return PassResult(graph_module, modified)

    def _repeat(self, dialect: Dialect) -> bool:
        return to_fixed_point(lambda: self.sweep(dialect), dialect.graph)
