"""Gives each layer its candidates."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from torch.fx import Node

from smidgen.artifacts.options import Optimize, Options
from smidgen.cortex_m.kernels.selection import KERNEL_FREE, KERNEL_KEY, candidates_of
from smidgen.cortex_m.residual import ResidualConv
from smidgen.cortex_m.targets import DEFAULT_TARGET, Target, find_target
from smidgen.ir import Composite, Op, TypedGraph, expand_composites, ops, remove_unused
from smidgen.passes import TypedPass

OPTIMIZE_KEY = "smidgen_optimize"
"""Where in its `meta` a converted graph keeps what it is to be optimized for."""


class ConvertToCortexMPass(TypedPass):
    """Asks the kernel families of `target` for each layer's candidates.

    The search in `compile_graph` chooses among them. Until then `node.meta["smidgen_kernel"]` has
    the fastest, and the graph still runs as the reference. Whatever other passes would have
    decomposed is decomposed here, and a layer that no kernel runs is refused by name.

    Args:
        target: The core, such as `cortex-m4`.
        optimize: `speed`, `size` or `ram`: what `compile_graph` does unless it is told otherwise.
    """

    enters_loops: ClassVar[bool] = False  # it copies each body as it makes it primitive

    def __init__(self, target: str | Target = DEFAULT_TARGET, optimize: Optimize = "speed") -> None:
        self.target = find_target(target)
        self.optimize = Options(optimize=optimize).optimize

    def rewrite(self, graph: TypedGraph) -> bool:
        before = [(node.target, node.meta.get(KERNEL_KEY)) for node in _nodes(graph)]
        _make_primitive(graph)
        note_kernels(graph, self.target, self.optimize)
        graph.meta[OPTIMIZE_KEY] = self.optimize
        return before != [(node.target, node.meta.get(KERNEL_KEY)) for node in _nodes(graph)]


def note_kernels(graph: TypedGraph, target: Target, optimize: Optimize) -> None:
    """Give each layer of a primitive graph its candidates, and the fastest as its kernel."""
    for node in _nodes(graph):
        if not isinstance(node.target, KERNEL_FREE):
            node.meta[KERNEL_KEY] = candidates_of(node, target, optimize).fastest.kernel


def _nodes(graph: TypedGraph) -> list[Node]:
    """The ops' nodes, with those of its body in the place of each loop."""
    return [
        inner
        for node, op in graph.ops(Op)
        for inner in (_nodes(op.body) if isinstance(op, ops.Scan) else [node])
    ]


def _make_primitive(graph: TypedGraph) -> None:
    while kinds := {type(op) for _, op in graph.ops(Composite)} - {ResidualConv}:
        expand_composites(graph, *kinds)
    remove_unused(graph)
    for node, clamp in graph.ops(ops.Clamp):
        if clamp.quant:
            node.target = clamp.in_codes()
    for node, scan in graph.ops(ops.Scan):
        body = scan.body.copy()  # copies of the graph share the op
        _make_primitive(body)
        node.target = replace(scan, body=body)
