"""In-place operators, and operators that act differently in training."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from smidgen.errors import UnsupportedError
from smidgen.ir.importing.aten import dtype_of, is_op, named_arguments, names_of, trace_origin


class AliasedWriteError(UnsupportedError):
    """A write is seen through another view, so the graph needs PyTorch's functionalization."""


def remove_in_place_ops(module: GraphModule) -> None:
    """Make each in-place call return a new tensor, where no other node can tell."""
    position = {node: i for i, node in enumerate(module.graph.nodes)}
    storage = {node: _storage(node) for node in module.graph.nodes}
    views: dict[object, list[Node]] = defaultdict(list)
    for node in list(module.graph.nodes):
        if _writes_first_argument(node):
            written = node.all_input_nodes[0]
            aliases = views[storage[written]]
            if any(alias.op == "get_attr" for alias in aliases):
                _check_buffer_write(node, aliases)
                continue
            for user in list(written.users):
                if position[user] > position[node]:
                    user.replace_input_with(written, node)
            seen = any(position[user] > position[node] for x in aliases for user in x.users)
            if seen or (pure := out_of_place(node)) is None:
                raise AliasedWriteError(
                    "it writes in place in a way that a plain call cannot replace",
                    "call run_decompositions({}) on the exported program first",
                    trace_origin(node),
                )
            storage[node] = storage[written]
            aliases.clear()
            node.target = pure
        views[storage[node]].append(node)


def require_inference(module: GraphModule) -> None:
    """Refuse dropout, batch statistics and updates of buffers."""
    for node in module.graph.nodes:
        if not names_of(node):
            continue
        named = named_arguments(node)
        active = (named.get("train") or named.get("training")) and named.get("p", 1)
        if is_op(node, "lstm", "gru", "rnn_tanh", "rnn_relu"):
            active = active and named["dropout"]
        tracked = named.get("use_input_stats") and named.get("running_mean") is not None
        if active or tracked or named.get("dropout_p"):
            raise UnsupportedError(
                "the model is in training mode, where this layer is random or uses the batch's "
                "statistics",
                "call model.eval() before exporting or compiling; after quantization-aware "
                "training, call torchao.quantization.pt2e.move_exported_model_to_eval(model)",
                trace_origin(node),
            )
    for node in reversed(module.graph.nodes):
        if _writes_first_argument(node) and node.all_input_nodes[0].op == "get_attr":
            _check_buffer_write(node, node.all_input_nodes[:1])
            module.graph.erase_node(node)


def _check_buffer_write(node: Node, aliases: list[Node]) -> None:
    """A counter that nothing reads, such as BatchNorm's, is harmless; any other write is state."""
    if node.users or any(user is not node for alias in aliases for user in alias.users):
        raise UnsupportedError(
            "it changes a buffer of the model, and a compiled model keeps no state of its own",
            "take the state as an input of forward() and return its new value",
            trace_origin(node),
        )


def _storage(node: Node) -> object:
    result = node.meta.get("val")
    return result.untyped_storage()._cdata if isinstance(result, Tensor) else node


def _writes_first_argument(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or not node.target._schema.arguments:
        return False
    alias = node.target._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def out_of_place(node: Node) -> OpOverload | None:
    """`aten.relu.default` for a call of `aten.relu_.default`; None if there is no such form."""
    if not _writes_first_argument(node):
        return None
    overload, name = names_of(node)
    plain = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    found = getattr(getattr(torch.ops.aten, plain, None), overload.rpartition(".")[2], None)
    if plain == name or not isinstance(found, OpOverload):
        return None
    formals = [formal.name for formal in found._schema.arguments]
    # In place, the result has the first operand's dtype, whatever the others have.
    others = {dtype_of(source) for source in node.all_input_nodes} - {dtype_of(node), torch.bool}
    return found if formals == list(named_arguments(node)) and not others else None
