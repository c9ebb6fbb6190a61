"""Gives each layer its kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar, get_args

from torch.fx import Node

from smidgen.cortex_m.allowance import within_allowance
from smidgen.cortex_m.arena import spare_scratch
from smidgen.cortex_m.kernels.choices import choices_for
from smidgen.cortex_m.kernels.kernel import Kernel, Layer, Optimize
from smidgen.cortex_m.kernels.selection import KERNEL_FREE, KERNEL_KEY, layer_of, select_kernel
from smidgen.cortex_m.residual import ResidualConv
from smidgen.cortex_m.smallest import small_together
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

_T = TypeVar("_T")


class ConvertToCortexMPass(TypedPass):
    """Selects each layer's kernel for `target`, packs its weights and sizes its scratch.

    The result is a `Kernel` in `node.meta["smidgen_kernel"]`; the graph still runs as the
    reference. Whatever other passes would have decomposed is decomposed here, and a layer that no
    kernel runs is refused by name.

    Args:
        target: The core, such as `cortex-m4`.
        optimize: `speed` takes each layer's fastest kernel, and `size` the kernels that together
            need about the least flash.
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
        layers = {node: layer_of(node, self.target, self.optimize) for node in nodes}
        if self.optimize == "size":
            _set_kernels(nodes, small_together(_for_each(layers, choices_for), self.target))
        else:
            _set_kernels(nodes, _for_each(layers, select_kernel))
            layers |= _offer_spare_scratch(graph, layers)
            fastest = [node.meta[KERNEL_KEY] for node in nodes]
            _set_kernels(nodes, within_allowance([*layers.values()], fastest))
        return before != [(node.target, node.meta.get(KERNEL_KEY)) for node in _nodes(graph)]


def _offer_spare_scratch(graph: TypedGraph, layers: Mapping[Node, Layer]) -> dict[Node, Layer]:
    """Away from the peak, a kernel can have a larger tile at no cost in RAM.

    Returns the layers that were offered more.
    """
    taken = {node: size for node in layers if (size := node.meta[KERNEL_KEY].scratch_bytes)}
    roomier = {
        node: replace(layers[node], spare_bytes=spare)
        for node, spare in (spare_scratch(graph) if taken else {}).items()
        if node in taken and spare > taken[node]
    }
    _set_kernels([*roomier], _for_each(roomier, select_kernel))
    return roomier


def _for_each(layers: Mapping[Node, Layer], function: Callable[[Layer], _T]) -> list[_T]:
    """The function's results. A refusal names the user's layer."""
    results = []
    for node, layer in layers.items():
        with blaming(origin_of(node)):
            results.append(function(layer))
    return results


def _set_kernels(nodes: Sequence[Node], kernels: Sequence[Kernel]) -> None:
    for node, kernel in zip(nodes, kernels, strict=True):
        node.meta[KERNEL_KEY] = kernel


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
