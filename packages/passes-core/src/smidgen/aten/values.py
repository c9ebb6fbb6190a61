"""Keeps `node.meta["val"]` right after an edit, without tracing the model again."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from smidgen.aten.editor import call_before
from smidgen.aten.toolkit import operator_name, stored_tensor
from smidgen.errors import GraphError

_STRIDED_VIEWS = ("view", "_unsafe_view", "view_as")


class Snapshot:
    """A graph before an edit. Comparing with it finds the few nodes to evaluate again."""

    def __init__(self, module: GraphModule) -> None:
        self._calls = {node: _call(node) for node in module.graph.nodes}
        self._ports = _ports(module)

    def refresh(self, module: GraphModule) -> None:
        """Give a value to each node that is new, was edited or reads a value that changed.

        A `view` whose input no longer has the strides for it gets a contiguous copy.
        """
        mode = _fake_mode(module)
        changed: set[Node] = set()
        edited = len(self._calls) != len(module.graph.nodes)
        for node in list(module.graph.nodes):
            same = self._calls.get(node) == _call(node)
            edited |= not same
            if same and changed.isdisjoint(node.all_input_nodes):
                if "val" not in node.meta:  # as PT2E's conversion leaves some
                    with suppress(GraphError):
                        _evaluate(module, node, mode)
                continue
            old = _layout(node.meta.get("val"))
            _evaluate(module, node, mode)
            if old != _layout(node.meta.get("val")):
                changed.add(node)
        if edited:
            module.recompile()

    def verify(self, module: GraphModule) -> None:
        """Refresh the values, and raise unless the graph still runs with the same ports."""
        module.graph.lint()
        self.refresh(module)
        for kind, old, new in zip(("input", "output"), self._ports, _ports(module), strict=True):
            if len(old) != len(new):
                raise GraphError(f"it has {len(new)} {kind}s instead of {len(old)}")
            for index, (was, now) in enumerate(zip(old, new, strict=True)):
                if was and now and was != now:
                    raise GraphError(f"{kind} {index} has shape {now} instead of {was}")


def _call(node: Node) -> tuple[Any, ...]:
    return node.target, node.args, node.kwargs


def _ports(module: GraphModule) -> tuple[list[str], list[str]]:
    """The shapes of the inputs and of the outputs, as text because sizes may be symbols."""

    def shape(leaf: object) -> str:
        value = leaf.meta.get("val") if isinstance(leaf, Node) else None
        return str(tuple(value.shape)) if isinstance(value, Tensor) else ""

    inputs = module.graph.find_nodes(op="placeholder")
    outputs = pytree.tree_leaves([node.args for node in module.graph.find_nodes(op="output")])
    return [*map(shape, inputs)], [*map(shape, outputs)]


def _layout(value: object) -> list[str]:
    tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
    return [f"{tensor.shape} {tensor.stride()} {tensor.dtype}" for tensor in tensors]


def _fake_mode(module: GraphModule) -> FakeTensorMode:
    values = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    modes = (value.fake_mode for value in values if isinstance(value, FakeTensor))
    return next(modes, None) or FakeTensorMode()


def _evaluate(module: GraphModule, node: Node, mode: FakeTensorMode) -> None:
    def adopt(tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor) and tensor.fake_mode is mode:
            return tensor
        with mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

    def value(source: Node) -> Any:
        return pytree.tree_map_only(Tensor, adopt, source.meta["val"])

    if (tensor := stored_tensor(module, node)) is not None:
        node.meta["val"] = adopt(tensor)
    if not callable(node.target) or not all("val" in used.meta for used in node.all_input_nodes):
        return
    args: Any = map_arg(node.args, value)
    kwargs = map_arg(node.kwargs, value)
    try:
        with mode, torch.no_grad():
            if operator_name(node) in _STRIDED_VIEWS and not _can_view(args):
                source = node.all_input_nodes[0]
                copy = call_before(node, torch.ops.aten.clone.default, source)
                copy.kwargs = {"memory_format": torch.contiguous_format}
                copy.meta["val"] = args[0].contiguous()
                node.update_arg(0, copy)
                args = (copy.meta["val"], *args[1:])
            node.meta["val"] = node.target(*args, **kwargs)
    except Exception as error:
        raise GraphError(f"node '{node.name}' cannot run on its inputs: {error}") from error
    node.meta.pop("tensor_meta", None)


def _can_view(args: tuple[Any, ...]) -> bool:
    """Whether the view's input has strides that allow it: if so, `reshape` makes no copy."""
    source, shape = args[0], args[1].shape if isinstance(args[1], Tensor) else args[1]
    if isinstance(shape, torch.dtype) or source.is_contiguous():
        return True
    return source.reshape(shape).untyped_storage() is source.untyped_storage()
