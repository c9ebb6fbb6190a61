"""In-place operators, and operators that act differently in training."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from smidgen.aten.editor import Editor, by_position, inline, replace
from smidgen.aten.toolkit import arguments, dtype_of, is_op, named_arguments, names_of, trace_origin
from smidgen.errors import UnsupportedError

DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
STATE_REMEDY = (
    "for compile(), keep it in a buffer of a fixed shape; or take it as an input of forward() and "
    "return its new value"
)


class AliasedWriteError(UnsupportedError):
    """A write is seen through another view, so the graph needs PyTorch's functionalization."""


class StateError(UnsupportedError):
    """A result depends on what an earlier call left behind, or on a cache that this one fills."""


def remove_in_place_ops(module: GraphModule) -> None:
    """Make each in-place call return a new tensor, where no other node can tell."""
    storage = storages(module)
    bypass_written_dropouts(module)
    position = {node: i for i, node in enumerate(module.graph.nodes)}
    views: dict[object, list[Node]] = defaultdict(list)
    for node in list(module.graph.nodes):
        if names_of(node) and any(formal.is_out for formal in node.target._schema.arguments):
            raise _aliased_write(node)
        if writes_first_argument(node):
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
                raise _aliased_write(node)
            storage[node] = storage[written]
            aliases.clear()
            node.target = pure
        views[storage[node]].append(node)


def _aliased_write(node: Node) -> AliasedWriteError:
    return AliasedWriteError(
        "it writes in place in a way that a plain call cannot replace",
        "call run_decompositions({}) on the exported program first",
        trace_origin(node),
    )


def expose_aliases(module: GraphModule) -> bool:
    """Replace calls that return a view without declaring it, and say whether there were any.

    PyTorch's functionalization goes by the declarations, and would miss a write through these.
    """
    bypassed, editor = bypass_written_dropouts(module), Editor()
    found = [node for node in module.graph.nodes if _is_undeclared_view(node)]
    for node in found:
        views = editor.trace(by_position(node.target), arguments(node), to_core=True)
        replace(node, inline(views, node, arguments(node)))
    return bypassed or bool(found)


def _is_undeclared_view(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or not node.target._can_decompose():
        return False
    declared = any(result.alias_info for result in node.target._schema.returns)
    return not declared and shares_memory_with_input(node)


def shares_memory_with_input(node: Node) -> bool:
    """Whether it did so while the graph was traced."""

    def memories(nodes: list[Node]) -> set[int]:
        values = pytree.tree_leaves([each.meta.get("val") for each in nodes])
        return {x.untyped_storage()._cdata for x in values if isinstance(x, Tensor)}

    return not memories([node]).isdisjoint(memories(node.all_input_nodes))


def bypass_written_dropouts(module: GraphModule) -> bool:
    """An idle dropout returns its very input, although export records a copy.

    This removes those for which a write would show the difference, and says if there was any.
    """
    storage = storages(module)
    written = {storage[node.all_input_nodes[0]] for node in storage if writes_first_argument(node)}
    found = [node for node in storage if _is_idle_dropout(node) and storage[node] in written]
    for node in found:
        node.replace_all_uses_with(node.all_input_nodes[0])
        module.graph.erase_node(node)
    return bool(found)


def _is_idle_dropout(node: Node) -> bool:
    return is_op(node, *DROPOUTS) and not (node.args[1] and node.args[2])


def require_inference(module: GraphModule) -> None:
    """Refuse dropout, batch statistics and updates of buffers."""
    for node in module.graph.nodes:
        if not names_of(node):
            continue
        named = named_arguments(node)
        active = (named.get("train") or named.get("training")) and named.get("p", 1)
        if is_op(node, "lstm", "gru", "rnn_tanh", "rnn_relu"):
            active = active and named["dropout"]
        if is_op(node, "_native_batch_norm_legit.no_stats"):  # core ATen's InstanceNorm
            active = False
        if active and is_op(node, "batch_norm") and named["running_mean"] is None:
            raise UnsupportedError(
                "it has no running statistics, so it uses the batch's even in eval mode",
                "train it with track_running_stats=True, or use an InstanceNorm or GroupNorm",
                trace_origin(node),
            )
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
        if writes_first_argument(node) and node.all_input_nodes[0].op == "get_attr":
            _check_buffer_write(node, node.all_input_nodes[:1])
            module.graph.erase_node(node)


def _check_buffer_write(node: Node, aliases: list[Node]) -> None:
    """A counter that nothing reads, such as BatchNorm's, is harmless; any other write is state."""
    if node.users or any(user is not node for alias in aliases for user in alias.users):
        raise StateError(
            "it changes a buffer of the model, and this graph keeps no state of its own",
            STATE_REMEDY,
            trace_origin(node),
        )


def storages(module: GraphModule) -> dict[Node, object]:
    """For each node, a key that it shares with the nodes of the same memory."""
    same: dict[object, object] = {}
    found: dict[Node, object] = {}
    for node in module.graph.nodes:
        own = _storage(node)
        if _is_idle_dropout(node):
            same[own] = found[node.all_input_nodes[0]]
        found[node] = same.get(own, own)
    return found


def _storage(node: Node) -> object:
    result = node.meta.get("val")
    # The literal behind a `torch.tensor(...)` is copied on each call, whatever its value shows.
    is_literal = node.users and all(is_op(user, "lift_fresh_copy") for user in node.users)
    if is_literal or not isinstance(result, Tensor):
        return node
    return result.untyped_storage()._cdata


def writes_first_argument(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or not node.target._schema.arguments:
        return False
    alias = node.target._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def is_write_back(node: Node) -> bool:
    """Whether it is the copy that export adds for a buffer or an input that was changed."""
    return is_op(node, "copy_") and "val" not in node.meta


def out_of_place(node: Node) -> OpOverload | None:
    """`aten.relu.default` for a call of `aten.relu_.default`; None if there is no such form."""
    if not writes_first_argument(node):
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
