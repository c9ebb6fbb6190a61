"""Computes at compile time whatever depends only on constants."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from smidgen.aten.aliasing import visible_writes
from smidgen.aten.editor import add_attribute, erase_unused
from smidgen.aten.mutation import out_of_place
from smidgen.aten.toolkit import named_arguments, operator_name, stored_tensor
from smidgen.aten.values import Snapshot
from smidgen.ir import Op, TypedGraph, Value, op_of, operands, ops, type_of
from smidgen.passes.base import rewrite_typed


class FoldConstantsPass(PassBase):
    """Replaces each operation on constants by its result, in an ATen or a typed graph.

    An ATen graph stays one. Random operators, custom ops and the Q/DQ nodes that give a weight
    its quantization stay too, and a graph that updates its state in place is left alone.
    """

    def call(self, graph_module: GraphModule) -> PassResult:
        if isinstance(graph_module, TypedGraph):
            return PassResult(graph_module, rewrite_typed(graph_module, _fold_typed))
        return PassResult(graph_module, _fold_aten(graph_module))


def _fold_typed(graph: TypedGraph) -> bool:
    modified = False
    for node, op in graph.ops(Op):
        sources = [op_of(source, ops.Constant) for source in operands(node)]
        if sources and all(sources) and not isinstance(op, ops.Custom | ops.Scan):
            result = op(*(Value(source.data, source.quant) for source in sources if source))
            node.target, node.args = ops.Constant(result.data.contiguous(), type_of(node).quant), ()
            modified = True
    return modified


def _fold_aten(module: GraphModule) -> bool:
    if visible_writes(module.graph):
        return False
    values: dict[Node, Any] = {}
    for node in module.graph.nodes:
        if (tensor := stored_tensor(module, node)) is not None:
            values[node] = tensor
        elif _is_repeatable(node) and all(source in values for source in node.all_input_nodes):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            with torch.no_grad():
                values[node] = (out_of_place(node) or node.target)(*args, **kwargs)
    computed = [node for node in values if node.op == "call_function"]
    needed = [
        node
        for node in computed
        if isinstance(values[node], Tensor) and any(user not in values for user in node.users)
    ]
    if not needed:
        return False
    before = Snapshot(module)
    for node in computed:
        node.target = out_of_place(node) or node.target
    for node in needed:
        node.replace_all_uses_with(add_attribute(module, node, f"{node.name}_folded", values[node]))
    erase_unused(computed)
    before.refresh(module)
    return True


def _is_repeatable(node: Node) -> bool:
    """Whether the node is ATen's own, and gives the same result on every run."""
    name = operator_name(node)
    if not name or "::" in name or name.startswith("_assert"):
        return node.target is operator.getitem
    if "dropout" in name:
        return named_arguments(node).get("train") is False
    return torch.Tag.nondeterministic_seeded not in node.target.tags  # type: ignore[union-attr]
