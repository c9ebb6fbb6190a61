"""Reading the nodes of an exported ATen graph."""

from __future__ import annotations

import builtins
import contextlib
import operator
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from smidgen.aten.model_file import model_file_of
from smidgen.errors import Origin
from smidgen.ir.graph import ORIGIN_KEY
from smidgen.ir.types import Shape

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n *(.*)')
_NOT_THE_USERS = (str(Path(torch.__file__).parent) + os.sep, str(Path(contextlib.__file__)), "<")
_OUR_FOLDER = re.compile(r"[/\\]smidgen[/\\](aten|quantizer)([/\\]\w+)+\.py$")


def schema_of(node: Node) -> torch.FunctionSchema | None:
    """The schema of the operator that a node calls, if it calls one."""
    return node.target._schema if isinstance(node.target, torch._ops.OpOverload) else None


def operator_name(node: Node) -> str:
    """`"relu"` for any overload of `aten.relu`, `"library::op"` outside ATen, else `""`."""
    schema = schema_of(node)
    return schema.name.removeprefix("aten::") if schema else ""


def names_of(node: Node) -> tuple[str, ...]:
    """The names that a node's operator is looked up by: `("max.dim", "max")`."""
    name = operator_name(node)
    return (f"{name}.{node.target._overloadname}", name) if name else ()  # type: ignore[union-attr]


def is_op(node: Any, *names: str) -> bool:
    """Whether `node` calls one of these operators."""
    return isinstance(node, Node) and any(name in names for name in names_of(node))


def named_arguments(node: Node) -> dict[str, Any]:
    """Every argument in the schema's order, with the defaults filled in."""
    assert isinstance(node.target, OpOverload)
    return {
        formal.name: (
            node.args[i]
            if i < len(node.args)
            else node.kwargs.get(formal.name, formal.default_value)
        )
        for i, formal in enumerate(node.target._schema.arguments)
    }


def arguments(node: Node) -> list[Any]:
    return list(named_arguments(node).values())


def shape_of(node: Node) -> Shape:
    return tuple(node.meta["val"].shape)


def same_shape(a: Node, b: Node) -> bool:
    """As text, since comparing sizes that are dynamic would fix them."""
    return str(shape_of(a)) == str(shape_of(b))


def dtype_of(node: Node) -> torch.dtype | None:
    """None for a node whose result is not one tensor."""
    result = node.meta.get("val")
    return result.dtype if isinstance(result, Tensor) else None


def is_dynamic(node: Node) -> bool:
    """Whether a node's size, or the number that it is, is not known yet."""
    result = node.meta.get("val")
    sizes = result.shape if isinstance(result, Tensor) else [result]
    return any(isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) for size in sizes)


def is_float(node: Node) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and dtype.is_floating_point


def is_whole(node: Node) -> bool:
    """Whether the node has one of the dtypes that indices and counts come in."""
    return dtype_of(node) in (torch.int32, torch.int64)


def is_truncation(node: Node) -> bool:
    """Whether it casts floats to int32 or int64."""
    return is_op(node, "to", "_to_copy") and is_whole(node) and is_float(node.all_input_nodes[0])


def picked_results(node: Node) -> dict[int, Node]:
    """For a node with several results, the `getitem` node of each one that is used."""
    users = (user for user in node.users if user.target is operator.getitem)
    return {user.args[1]: user for user in users}  # type: ignore[misc]


def tensor_inputs(module: GraphModule) -> list[Node]:
    """The placeholders that are tensors; export has built the others' values into the graph."""
    return [node for node in module.graph.find_nodes(op="placeholder") if dtype_of(node)]


def input_name(node: Node) -> str:
    """The argument's name in `forward`; FX numbers one that is also a builtin's, as `input` is."""
    if file := model_file_of(node.graph):
        return file.inputs[node.graph.find_nodes(op="placeholder").index(node)].name
    plain = node.name.removesuffix("_1")
    return plain if hasattr(builtins, plain) else node.name


def attribute(module: GraphModule, node: Node) -> Any:
    """What a `get_attr` node reads."""
    return operator.attrgetter(str(node.target))(module)


def stored_tensor(module: GraphModule, node: object) -> Tensor | None:
    """The tensor that a `get_attr` node reads."""
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    value = attribute(module, node)
    return value.detach() if isinstance(value, Tensor) else None


def modules_of(node: Node) -> list[tuple[str, str]]:
    """The name and the qualified class of each module that a node is in, outermost first."""
    return [
        (name, kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}")
        for name, kind in (node.meta.get("nn_module_stack") or {}).values()
    ]


def is_users_file(path: str) -> bool:
    """Whether a frame of a stack trace is in the model's code, and not PyTorch's or ours."""
    return not path.startswith(_NOT_THE_USERS) and not _OUR_FOLDER.search(path)


def trace_origin(node: Node) -> Origin:
    """The layer and source line that a node was exported from."""
    if known := node.meta.get(ORIGIN_KEY):
        assert isinstance(known, Origin)
        return known
    if node.op == "placeholder":
        return Origin(input_name(node), "input")
    modules, names = modules_of(node), names_of(node)
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if is_users_file(frame[0])]
    return Origin(
        (modules[-1][0] if modules else "") or node.name,
        names[1].rstrip("_") if names else getattr(node.target, "__name__", str(node.target)),
        "{}:{}: {}".format(*own[-1]) if own else "",
    )


def run_call(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """The result of one call, for these values of the nodes that it reads."""
    assert callable(node.target)
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    return node.target(*args, **kwargs)


def run_graph(
    module: GraphModule, inputs: Sequence[Tensor], visit: Callable[[Node, Any], Any] | None = None
) -> list[Any]:
    """The flat outputs for one tensor per input. `visit` sees each result and may replace it."""
    values: dict[Node, Any] = dict(zip(tensor_inputs(module), inputs, strict=True))
    pending = {node: len(node.users) for node in module.graph.nodes}
    with torch.no_grad():
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = attribute(module, node)
            elif node.op in ("call_function", "call_module"):
                function = node.target if callable(node.target) else attribute(module, node)
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = function(*args, **kwargs)
                for used in node.all_input_nodes:
                    pending[used] -= 1
                    if not pending[used]:
                        del values[used]
            if visit and node in values:
                values[node] = visit(node, values[node])
    return list(map_arg(flat_outputs(module), values.__getitem__))


def flat_outputs(module: GraphModule) -> list[Any]:
    """The leaves of what a graph returns: nodes, and fixed values such as None."""
    return list(pytree.tree_leaves(module.graph.output_node().args[0]))


def tensor_outputs(module: GraphModule) -> list[Node]:
    """What a graph returns, without the fixed values."""
    return [x for x in flat_outputs(module) if isinstance(x, Node)]


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors among nested arguments or results."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
