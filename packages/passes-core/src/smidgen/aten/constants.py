"""Whatever in an ATen graph does not depend on its inputs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from smidgen.aten.toolkit import attribute, dtype_of, is_op, shape_of


class Constants:
    """Tells which nodes are constant, and computes them on demand.

    The graph keeps them as they are, so that quantization-aware training still reaches the
    parameters behind them.
    """

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._known: dict[Node, bool] = {}
        self._values: dict[Node, Any] = {}
        for node in module.graph.nodes:  # in order, so that no question recurses far
            self._is_constant(node)

    def __contains__(self, arg: object) -> bool:
        return not isinstance(arg, Node) or self._is_constant(arg)

    def value(self, arg: Any) -> Any:
        """`arg` with each node, which must be constant, replaced by its value."""
        return map_arg(arg, self._compute)

    def scalar(self, arg: Any) -> float | None:
        """The number that `arg` is, if it is a number or a constant with one element."""
        if not isinstance(arg, Node):
            return float(arg) if isinstance(arg, int | float) else None
        single = arg in self and dtype_of(arg) and math.prod(shape_of(arg)) == 1
        return float(self.value(arg)) if single else None

    def _is_constant(self, node: Node) -> bool:
        if node not in self._known:
            self._known[node] = node.op == "get_attr" or (
                node.op == "call_function"
                and not _is_random(node)
                and all(map(self._is_constant, node.all_input_nodes))
            )
        return self._known[node]

    def _compute(self, node: Node) -> Any:
        if node not in self._values:
            if node.op == "get_attr":
                found = attribute(self._module, node)
            else:
                assert callable(node.target)
                found = node.target(*self.value(node.args), **self.value(node.kwargs))
            self._values[node] = found.detach() if isinstance(found, torch.Tensor) else found
        return self._values[node]


def _is_random(node: Node) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return seeded and not (is_op(node, "dropout") and not node.args[2])
