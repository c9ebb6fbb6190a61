"""Reading and adding ATen nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from smidgen.aten.toolkit import attribute, named_arguments
from smidgen.ir.graph import ORIGIN_KEY

_PROVENANCE = (
    "nn_module_stack",
    "stack_trace",
    "source_fn_stack",
    "torch_fn",
    "custom",
    ORIGIN_KEY,
)


def schema_of(node: Node) -> torch.FunctionSchema | None:
    """The schema of the operator that a node calls, if it calls one."""
    return node.target._schema if isinstance(node.target, torch._ops.OpOverload) else None


def operator_name(node: Node) -> str:
    """`"relu"` for any overload of `aten.relu`, `"library::op"` outside ATen, else `""`."""
    schema = schema_of(node)
    return schema.name.removeprefix("aten::") if schema else ""


def set_argument(node: Node, name: str, value: Any) -> None:
    """Set an operator call's argument, by position unless it can only be a keyword."""
    schema = schema_of(node)
    assert schema is not None
    positional = [formal.name for formal in schema.arguments if not formal.kwarg_only]
    if name in node.kwargs or name not in positional:
        node.update_kwarg(name, value)
        return
    given = {**named_arguments(node), name: value}
    leading = positional[: max(positional.index(name) + 1, len(node.args))]
    node.args = tuple(given[key] for key in leading)
    node.kwargs = {key: arg for key, arg in node.kwargs.items() if key not in leading}


def call_before(anchor: Node, target: Any, *args: Any, like: Node | None = None) -> Node:
    """Add a call just before `anchor`, as part of its layer or of `like`'s."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_function(target, args)
    meta = (like or anchor).meta
    node.meta.update({key: meta[key] for key in _PROVENANCE if key in meta})
    return node


def stored_tensor(module: GraphModule, node: object) -> Tensor | None:
    """The tensor that a `get_attr` node reads."""
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    value = attribute(module, node)
    return value.detach() if isinstance(value, Tensor) else None


def add_attribute(module: GraphModule, anchor: Node, stem: str, value: Tensor) -> Node:
    """Store `value` in the module and read it just before `anchor`."""
    name = stem
    while hasattr(module, name):
        name += "_"
    if isinstance(value, torch.nn.Parameter):
        module.register_parameter(name, value)
    else:
        module.register_buffer(name, value.detach().contiguous())
    with module.graph.inserting_before(anchor):
        return module.graph.get_attr(name)


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase those of `nodes` that nothing uses, and the pure nodes that only they used."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not node._erased and not node.users and not node.is_impure():
            pending += node.all_input_nodes
            node.graph.erase_node(node)
