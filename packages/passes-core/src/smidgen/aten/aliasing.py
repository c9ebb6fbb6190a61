"""Which in-place operators of an exported graph can be told from their pure forms."""

from __future__ import annotations

import operator

from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from smidgen.aten.mutation import DROPOUTS, out_of_place, shares_memory_with_input
from smidgen.aten.toolkit import named_arguments, operator_name, schema_of

_UNDECLARED_ALIASES = (*DROPOUTS, "type_as", "_unsafe_view")
"""Operators that may return their input although their schema does not say so."""


def written_by(node: Node) -> list[Node]:
    """The values that a node overwrites."""
    schema = schema_of(node)
    if schema is None or not schema.is_mutable:
        return []
    given = named_arguments(node)
    written = [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, Node)]


def visible_writes(graph: Graph) -> set[Node]:
    """The in-place nodes that their pure form cannot replace.

    Those write to an input or an attribute, or to memory that is read later under an older name.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    base: dict[Node, Node] = {}
    last_read: dict[Node, int] = {}  # per base, over the names that it has had so far
    visible = set()
    for node in graph.nodes:
        written = written_by(node)
        if written and out_of_place(node) is None:
            visible.add(node)
        for owner in (base[value] for value in written):
            if owner.op != "call_function" or last_read[owner] > position[node]:
                visible.add(node)
        base[node] = base[node.all_input_nodes[0]] if _may_alias(node) else node
        reads = [position[user] for user in node.users]
        last_read[base[node]] = max([last_read.get(base[node], 0), *reads])
    return visible


def _may_alias(node: Node) -> bool:
    if not node.all_input_nodes:
        return False
    if node.target is operator.getitem or operator_name(node) in _UNDECLARED_ALIASES:
        return True
    if shares_memory_with_input(node):
        return True
    schema = schema_of(node)
    return schema is not None and any(result.alias_info for result in schema.returns)
