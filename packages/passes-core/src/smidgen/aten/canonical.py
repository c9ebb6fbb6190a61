"""Rewriting an exported graph in the operators that have a spelling."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from smidgen.aten.constants import Constants
from smidgen.aten.editor import Editor, by_position, inline, replace
from smidgen.aten.masks import recognise_softmax_masks
from smidgen.aten.mutation import remove_in_place_ops
from smidgen.aten.registry import DECOMPOSITIONS, is_spelled, lookup
from smidgen.aten.static import flatten_graph
from smidgen.aten.toolkit import arguments, is_op, names_of, picked_results, trace_origin
from smidgen.errors import UnsupportedError
from smidgen.ir.graph import blaming

_DEEPEST_DECOMPOSITION = 6


def canonicalize(module: GraphModule, keep: Collection[object] = ()) -> GraphModule:
    """Rewrite the graph in place; it computes the same. Operators in `keep` stay whole."""
    flatten_graph(module)
    remove_in_place_ops(module)
    module.graph.eliminate_dead_code()
    editor, constants = Editor(), Constants(module)
    node = next(iter(module.graph.nodes))
    while node.op != "output":
        previous = node.prev
        rewritten = False
        if node.op == "call_function" and node not in constants and node.target not in keep:
            with blaming(trace_origin(node)):
                rewritten = _decompose(node, editor, constants)
        node = previous.next if rewritten else node.next  # new nodes get their turn too
    recognise_softmax_masks(module, editor, constants)
    for node in module.graph.nodes:
        if is_op(node, "view.default", "_unsafe_view"):  # rewrites may have changed the strides
            node.target = torch.ops.aten.reshape.default
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def only_first_result() -> UnsupportedError:
    return UnsupportedError(
        "only its first result is supported, not indices or statistics",
        "leave out return_indices, or use argmax",
    )


def _decompose(node: Node, editor: Editor, constants: Constants) -> bool:
    if not names_of(node):
        return False
    args, rule = arguments(node), lookup(DECOMPOSITIONS, node)
    if rule and (rule.when is None or rule.when(constants, *args)):
        graph = editor.trace(rule.function, args)
    elif is_spelled(node) or (core := _core_form(node, editor, _DEEPEST_DECOMPOSITION)) is None:
        return False
    else:
        graph = core
    results = inline(graph, node, args)
    if not isinstance(results, Node) and any(results[i] is None for i in picked_results(node)):
        raise only_first_result()
    replace(node, results)
    return True


def _core_form(node: Node, editor: Editor, depth: int) -> Graph | None:
    """PyTorch's own decomposition of an operator, if we know all that it is made of."""
    if not depth or not isinstance(node.target, OpOverload):
        return None
    try:
        graph = editor.trace(by_position(node.target), arguments(node), to_core=True)
    except Exception:  # tracing fails in many ways, and the operator is then refused by name
        return None
    for part in graph.nodes:
        if part.op in ("placeholder", "output") or is_spelled(part):
            continue
        if part.target is node.target or torch.Tag.nondeterministic_seeded in _tags(part):
            return None
        constant = part.op == "call_function" and not part.all_input_nodes
        if not (constant or lookup(DECOMPOSITIONS, part) or _core_form(part, editor, depth - 1)):
            return None
    return graph


def _tags(node: Node) -> Collection[torch.Tag]:
    return getattr(node.target, "tags", ())
