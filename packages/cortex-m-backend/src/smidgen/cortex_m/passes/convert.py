"""Gives each layer its kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, get_args

from torch.fx import Node

from smidgen.cortex_m.arena import spare_scratch
from smidgen.cortex_m.kernels.kernel import Optimize
from smidgen.cortex_m.kernels.selection import KERNEL_FREE, KERNEL_KEY, layer_of, select_kernel
from smidgen.cortex_m.residual import ResidualConv
from smidgen.cortex_m.smallest import kernel_choices, smallest_together
from smidgen.cortex_m.targets import DEFAULT_TARGET, Target, find_target
from smidgen.ir import (
    Composite,
    Op,
    SmidgenError,
    TypedGraph,
    blaming,
    expand_composites,
    ops,
    origin_of,
    remove_unused,
)
from smidgen.passes import TypedPass


class ConvertToCortexMPass(TypedPass):
    """Selects each layer's kernel for `target`, packs its weights and sizes its scratch.

    The result is a `Kernel` in `node.meta["smidgen_kernel"]`; the graph still runs as the
    reference. Whatever other passes would have decomposed is decomposed here, and a layer that no
    kernel runs is refused by name.

    Args:
        target: The core, such as `cortex-m4`.
        optimize: `speed` takes each layer's fastest kernel, and `size` the kernels that together
            need the least flash.
    """

    enters_loops: ClassVar[bool] = False  # the smallest kernels are chosen for all layers at once

    def __init__(self, target: str | Target = DEFAULT_TARGET, optimize: Optimize = "speed") -> None:
        if optimize not in get_args(Optimize):
            raise SmidgenError(f"cannot optimize for {optimize!r}", "choose 'speed' or 'size'")
        self.target = find_target(target)
        self.optimize = optimize

    def rewrite(self, graph: TypedGraph) -> bool:
        before = [(node.target, node.meta.get(KERNEL_KEY)) for node in _nodes(graph)]
        _make_primitive(graph)
        nodes = [node for node in _nodes(graph) if not isinstance(node.target, KERNEL_FREE)]
        choices = []
        for node in nodes:
            layer = layer_of(node, self.target, self.optimize)
            with blaming(origin_of(node)):
                fastest = self.optimize == "speed"
                choices.append([select_kernel(layer)] if fastest else kernel_choices(layer))
        for node, kernel in zip(nodes, smallest_together(choices, self.target), strict=True):
            node.meta[KERNEL_KEY] = kernel
        if self.optimize == "speed":
            self._offer_spare_scratch(graph)
        return before != [(node.target, node.meta.get(KERNEL_KEY)) for node in _nodes(graph)]

    def _offer_spare_scratch(self, graph: TypedGraph) -> None:
        """Away from the peak, a kernel can have a larger tile at no cost in RAM."""
        takers = {
            node: kernel
            for node in graph.graph.nodes
            if (kernel := node.meta.get(KERNEL_KEY)) and kernel.scratch_bytes
        }
        for node, spare in spare_scratch(graph).items() if takers else ():
            if node in takers and spare > takers[node].scratch_bytes:
                layer = layer_of(node, self.target, self.optimize)
                node.meta[KERNEL_KEY] = select_kernel(replace(layer, spare_bytes=spare))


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
