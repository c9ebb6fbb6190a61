"""Ops that are defined by simpler ops."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.fx import Node

from smidgen.ir.graph import Builder, Interpreter, TypedGraph, operands, replace_node
from smidgen.ir.op import Op
from smidgen.ir.types import TensorType, Value


@dataclass(frozen=True, eq=False)
class Composite(Op):
    """An op whose reference is its expansion, so expanding it never changes a bit."""

    def expand(self, b: Builder, *inputs: Any) -> Node:
        """Add the simpler ops, which may be composites themselves."""
        raise NotImplementedError

    def compute(self, *inputs: Value) -> Tensor:
        types = tuple(x.type for x in inputs)
        if types not in self._expansions:
            b = Builder()
            nodes = [b.input(f"x{i}", stored) for i, stored in enumerate(types)]
            self._expansions[types] = Interpreter(b.finish(self.expand(b, *nodes)))
        return self._expansions[types].run([x.data for x in inputs])[0]

    @cached_property
    def _expansions(self) -> dict[tuple[TensorType, ...], Interpreter]:
        """By the inputs' types, since a stream runs the op at each of its steps."""
        return {}


def expand(node: Node) -> None:
    """Put a composite's simpler ops in its place."""
    assert isinstance(node.target, Composite)
    with Builder.before(node) as b:
        result = node.target.expand(b, *operands(node))
    replace_node(node, result)


def expand_composites(graph: TypedGraph, *kinds: type[Composite]) -> bool:
    """Expand every op of these kinds in place, and say whether there were any."""
    expanded = False
    while found := [node for node, op in graph.ops(Composite) if isinstance(op, kinds)]:
        for node in found:
            expand(node)
        expanded = True
    return expanded
