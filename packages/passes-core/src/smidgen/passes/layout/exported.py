"""An exported ATen graph as the permute passes see it: a table answers for its operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from smidgen.aten import axes
from smidgen.aten.aliasing import visible_writes
from smidgen.aten.editor import add_attribute, call_before, set_argument
from smidgen.aten.mutation import out_of_place
from smidgen.aten.toolkit import named_arguments, operator_name, stored_tensor
from smidgen.aten.values import Snapshot
from smidgen.ir.ops.permute import reorder
from smidgen.ir.types import Shape
from smidgen.passes.layout.axes import only_unit_axes_differ
from smidgen.passes.layout.dialect import Behaviour, Dialect, source_of

aten = torch.ops.aten

_METADATA_CHECK = "_assert_tensor_metadata"
_DYNAMIC_SIZE = 16
"""What a symbolic size counts as when costs are compared."""
_NEVER = 2**200
"""The cost of permuting a list of results, which keeps `split` with its `getitem`s."""


def depends_on_memory(module: GraphModule) -> bool:
    """Whether results could change with strides or aliasing, which removing a permute changes."""
    names = {_name(node) for node in module.graph.nodes}
    reads_strides = any("as_strided" in name or name == "sym_stride" for name in names)
    return reads_strides or bool(visible_writes(module.graph))


class AtenDialect(Dialect):
    """`elementwise` names more overloads, or their packets, that are so.

    Shapes are tracked in a table during the edits. `finish` then brings `meta["val"]` up to date.
    """

    def __init__(self, module: GraphModule, elementwise: Collection[object] = ()) -> None:
        self.graph = module.graph
        self._module = module
        self._elementwise = elementwise
        self._before = Snapshot(module)
        self._before.refresh(module)  # fills in missing values
        self._editing = False
        self._orders: dict[Node, Shape | None] = {}
        self._shapes: dict[Node, Shape] = {}
        self._dtypes: dict[Node, torch.dtype] = {}
        self._dynamic: set[Node] = set()
        self._lists: set[Node] = set()
        for node in self.graph.nodes:
            self._read_value(node)
        # New nodes are spelled like the graph's own.
        calls = [node for node in self.graph.nodes if operator_name(node)]
        moves = [node for node in calls if _name(node) in axes.PERMUTES]
        self._copies = any(operator_name(node).endswith("_copy") for node in moves)
        self._core = all(_has_tag(node, torch.Tag.core) or "::" in _name(node) for node in calls)

    def finish(self) -> None:
        self._before.refresh(self._module)

    def shape(self, node: Node) -> Shape:
        return self._shapes[node]

    def nbytes(self, node: Node) -> int:
        size = math.prod(self._shapes[node]) * self._dtypes[node].itemsize
        return _NEVER if node in self._lists else size

    def is_static(self, node: Node) -> bool:
        return node in self._shapes and node not in self._dynamic and node not in self._lists

    def users(self, node: Node) -> list[Node]:
        return [user for user in node.users if operator_name(user) != _METADATA_CHECK]

    def order(self, node: Node) -> Shape | None:
        if node not in self._orders:
            self._orders[node] = self._find_order(node)
        return self._orders[node]

    def is_reshape(self, node: Node) -> bool:
        if _name(node) not in axes.RESHAPES:
            return False
        source = source_of(node)
        return (
            self.is_static(node)
            and self.is_static(source)
            and self._dtypes[node] == self._dtypes[source]
            and math.prod(self._shapes[node]) == math.prod(self._shapes[source])
        )

    def is_constant(self, node: Node) -> bool:
        while _name(node) in axes.PER_TENSOR | axes.IDENTITIES:
            node = source_of(node)
        return stored_tensor(self._module, node) is not None

    def behaviour(self, node: Node) -> Behaviour | None:
        if node not in self._shapes or not node.all_input_nodes:
            return None
        if node.target is operator.getitem:
            source = source_of(node)
            return Behaviour([source], len(self._shapes[node])) if source in self._lists else None
        if not (name := _name(node)) or self.order(node) is not None:
            return None
        given = named_arguments(node)
        if name in axes.SIZE_ARGUMENT and not self.is_reshape(node):
            return self._broadcasting(node, [source_of(node)])
        if self._is_elementwise(node, name, given):
            tensors = [x for x in node.all_input_nodes if _is_tensor(x)]
            return self._broadcasting(node, tensors)
        return self._along_axes(node, name, given)

    def begin_edit(self) -> None:
        if self._editing:
            return
        self._editing = True
        for node in list(self.graph.nodes):
            # Once a copy has gone, an in-place operator could write to another value's memory.
            node.target = out_of_place(node) or node.target
            if operator_name(node) == _METADATA_CHECK:
                self.graph.erase_node(node)

    def remap(self, node: Node, order: Shape, shape: Shape) -> None:
        if self.behaviour(node) is None:
            node.target = self._reshape_operator(_name(node) in ("squeeze", "unsqueeze"))
            node.args, node.kwargs = (source_of(node), list(shape)), {}
        elif node.target is not operator.getitem:
            for key, value in axes.remapped_arguments(
                _name(node), named_arguments(node), order
            ).items():
                set_argument(node, key, value)
        self._shapes[node] = shape

    def permute(self, x: Node, order: Shape, anchor: Node, like: Node) -> Node:
        target = aten.permute_copy.default if self._copies else aten.permute.default
        node = call_before(anchor, target, x, list(order), like=like)
        if x in self._dynamic:
            self._dynamic.add(node)
        return self._record(node, reorder(self._shapes[x], order), x)

    def reshape(self, x: Node, shape: Shape, anchor: Node, like: Node) -> Node:
        target = self._reshape_operator(only_unit_axes_differ(self._shapes[x], shape))
        return self._record(call_before(anchor, target, x, list(shape), like=like), shape, x)

    def rearranged(self, constant: Node, order: Shape, shape: Shape, anchor: Node) -> Node:
        if (tensor := stored_tensor(self._module, constant)) is not None:
            data = tensor.permute(order).reshape(shape)
            node = add_attribute(self._module, anchor, f"{anchor.name}_constant", data)
        elif _name(constant) in axes.IDENTITIES:
            return self.rearranged(source_of(constant), order, shape, anchor)
        else:
            data_node = self.rearranged(source_of(constant), order, shape, anchor)
            node = call_before(anchor, constant.target, data_node, *constant.args[1:])
            node.kwargs = constant.kwargs
        return self._record(node, shape, constant)

    def _read_value(self, node: Node) -> None:
        value = node.meta.get("val")
        parts = value if isinstance(value, list | tuple) else ()
        if parts and all(isinstance(x, Tensor) and x.dim() == parts[0].dim() for x in parts):
            self._lists.add(node)
            value = parts[0]
        if not isinstance(value, Tensor):
            return
        shape = tuple(size if isinstance(size, int) else _DYNAMIC_SIZE for size in value.shape)
        if 0 not in shape:
            self._shapes[node], self._dtypes[node] = shape, value.dtype
            if not all(isinstance(size, int) for size in value.shape):
                self._dynamic.add(node)

    def _record(self, node: Node, shape: Shape, source: Node) -> Node:
        self._shapes[node], self._dtypes[node] = shape, self._dtypes[source]
        return node

    def _find_order(self, node: Node) -> Shape | None:
        """Every spelling shows its order on a tensor whose sizes number its axes."""
        if _name(node) not in axes.PERMUTES or len(node.all_input_nodes) > 1:
            return None
        if not self._shapes.get(source_of(node)) or not isinstance(node.args[0], Node):
            return None
        probe = torch.empty([*range(2, len(self._shapes[source_of(node)]) + 2)], device="meta")
        target: Any = out_of_place(node) or node.target
        found = target(probe, *node.args[1:], **node.kwargs)
        return tuple(size - 2 for size in found.shape)

    def _reshape_operator(self, fits_any_strides: bool) -> Any:
        if self._copies:
            return aten.view_copy.default
        return aten.view.default if self._core or fits_any_strides else aten.reshape.default

    def _is_elementwise(self, node: Node, name: str, given: dict[str, Any]) -> bool:
        target: Any = out_of_place(node) or node.target
        if target in self._elementwise or target.overloadpacket in self._elementwise:
            return name not in axes.NOT_ELEMENTWISE
        if name == "dropout":
            return not given["train"]
        if name == "to" and "other" in given:
            return False
        listed = name in axes.ELEMENTWISE or torch.Tag.pointwise in target.tags
        return listed and torch.Tag.nondeterministic_seeded not in target.tags

    def _broadcasting(self, node: Node, tensors: list[Node]) -> Behaviour | None:
        rank = len(self._shapes[node])
        if node in self._lists or not all(x in self._shapes for x in tensors):
            return None
        # A single number of lower rank fits any order.
        ranks = {x: len(self._shapes[x]) for x in tensors}
        followed = [x for x in tensors if ranks[x] == rank or math.prod(self._shapes[x]) > 1]
        if any(ranks[x] > rank or (ranks[x] < rank and x in self._dynamic) for x in followed):
            return None
        return Behaviour(followed, rank) if followed else None

    def _along_axes(self, node: Node, name: str, given: dict[str, Any]) -> Behaviour | None:
        first, *rest = given.values() or [None]
        operands = [x for x in pytree.tree_leaves(first) if isinstance(x, Node)]
        others = [x for x in pytree.tree_leaves(rest) if isinstance(x, Node)]
        ranks = {len(self._shapes.get(x, ())) for x in operands}
        if len(ranks) != 1 or not (rank := ranks.pop()) or set(operands) & set(others):
            return None
        dims = given.get(axes.AXIS_ARGUMENT.get(name, "dim"))
        if any(isinstance(axis, Node) for axis in pytree.tree_leaves(dims)):
            return None
        named = isinstance(dims, int) or bool(dims)
        if name in axes.REDUCTIONS or (name in axes.SELECTIONS and named):
            return Behaviour(
                operands, rank, () if given.get("keepdim") else axes.axes_of(dims, rank)
            )
        is_pad = name in axes.PADS and given.get("mode", "constant") == "constant"
        return (
            Behaviour(operands, rank) if is_pad or (name in axes.AXIS_ARGUMENT and named) else None
        )


def _name(node: Node) -> str:
    name = operator_name(node).removesuffix("_copy")
    return name[:-1] if name.endswith("_") and out_of_place(node) else name


def _has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def _is_tensor(node: Node) -> bool:
    """Whether the node gives a tensor, or may: a size or a number is known not to."""
    return not isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat)
