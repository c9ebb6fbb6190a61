"""Hardswish: a clamp before it for calibration, and its expansion for the backends."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from smidgen.aten.aliasing import visible_writes
from smidgen.aten.editor import call_before
from smidgen.aten.toolkit import named_arguments, operator_name
from smidgen.aten.values import Snapshot
from smidgen.ir import TypedGraph, expand_composites, ops
from smidgen.passes.base import TypedPass

_FLAT_BELOW = -3.0


class ClampHardswishPass(PassBase):
    """Clamps each hardswish's input at -3 in a float ATen graph, before annotation.

    Hardswish is zero from there down, so no result changes, and the producer spends no codes on
    lower values. An input that is already limited so is left alone.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        graph, aten = graph_module.graph, torch.ops.aten
        found = [node for node in graph.nodes if operator_name(node) in ("hardswish", "hardswish_")]
        found = [node for node in found if not _is_limited(node.all_input_nodes[0])]
        if not found:
            return PassResult(graph_module, False)
        before, visible = Snapshot(graph_module), visible_writes(graph)
        for node in found:
            clamp = aten.clamp_.default if node in visible else aten.clamp.default
            node.update_arg(0, call_before(node, clamp, node.args[0], _FLAT_BELOW))
        before.refresh(graph_module)
        return PassResult(graph_module, True)


def _is_limited(node: Node) -> bool:
    name = operator_name(node).removesuffix("_")
    if name in ("clamp", "clip", "clamp_min", "hardtanh"):
        low = named_arguments(node)["min_val" if name == "hardtanh" else "min"]
        return isinstance(low, int | float) and low >= _FLAT_BELOW
    return name in ("relu", "relu6")


class DecomposeHardswishPass(TypedPass):
    """Turns hardswish into an exact table for int8, and into a clamp and a multiply for int16."""

    def rewrite(self, graph: TypedGraph) -> bool:
        return expand_composites(graph, ops.Hardswish)
