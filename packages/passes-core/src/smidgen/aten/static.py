"""Making an exported graph one flat list of calls on tensors of known size."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from smidgen.aten.constants import Constants
from smidgen.aten.editor import Editor, erase_unused, inline, replace
from smidgen.aten.mutation import is_write_back, writes_first_argument
from smidgen.aten.toolkit import (
    attribute,
    dtype_of,
    is_dynamic,
    is_op,
    run_graph,
    shape_of,
    tensor_inputs,
    trace_origin,
)
from smidgen.errors import UnsupportedError

MOST_ELEMENTS = 2**26

_CHECKS = (
    "_assert_async", "_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range",
    "sym_constrain_range_for_size",
)  # fmt: skip


def flatten_graph(module: GraphModule) -> None:
    """Drop export's guards, and inline the regions that context managers leave."""
    checked: list[Node] = []
    for node in list(module.graph.nodes):
        sources = node.all_input_nodes
        if is_op(node, *_CHECKS) or (node.op == "call_module" and node.target == "_guards_fn"):
            module.graph.erase_node(node)
            checked += sources
        elif is_write_back(node) and _writes_input(node):
            replace(node, node.args[1])  # export's own write-back: our inputs are copies
        elif wrapped := _region(node):
            replace(node, _inline_region(module, node, wrapped[0], wrapped[1:]))
        elif node.target is torch.ops.higher_order.cond:
            _select_between_branches(module, node)
        elif node.op in ("call_module", "call_method"):
            raise UnsupportedError(
                f"the graph calls '{node.target}', which is no ATen operator",
                "give a graph from torch.export; after prepare_pt2e, call convert_pt2e first",
                trace_origin(node),
            )
    erase_unused(checked)


def _inline_region(module: GraphModule, before: Node, body: Any, args: Any) -> Any:
    region = copy.deepcopy(attribute(module, body))  # the user's program shares the original
    flatten_graph(region)
    region.graph.eliminate_dead_code()
    return inline(region.graph, before, args, inherit=False)


def _select_between_branches(module: GraphModule, cond: Node) -> None:
    """`torch.cond` as both of its branches and a `where`."""
    condition, *bodies, operands = cond.args
    chosen, other = (_inline_region(module, cond, body, operands) for body in bodies)
    is_tensor = isinstance(condition, Node) and dtype_of(condition)
    if not is_tensor or [*map(shape_of, chosen)] != [*map(shape_of, other)]:
        raise UnsupportedError(
            "its condition is no tensor, or its branches' results differ in shape",
            "compare tensors without .item(), and return one shape from both branches",
            trace_origin(cond),
        )
    replace(cond, Editor().call(cond, _select, condition, chosen, other))


def _select(condition: Tensor, chosen: Sequence[Tensor], other: Sequence[Tensor]) -> list[Tensor]:
    holds = condition.reshape(()) if condition.dtype == torch.bool else condition.reshape(()) != 0
    return [torch.where(holds, *pair) for pair in zip(chosen, other, strict=True)]


def _region(node: Node) -> tuple[Any, ...]:
    """The body and arguments of a `no_grad()` or `autocast(enabled=False)` block."""
    if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        return node.args[1:]
    if node.target is torch.ops.higher_order.wrap_with_autocast and not node.args[2]:
        return node.args[4:]
    return ()


def _writes_input(node: Node) -> bool:
    return node.all_input_nodes[0].op == "placeholder"


def fix_shapes(module: GraphModule, inputs: Sequence[Tensor] | None = None) -> None:
    """Give each node its shape for these inputs, or for the ones that it was exported with."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    like = inputs or [node.meta["val"] for node in tensor_inputs(module)]
    numbers: dict[Node, int | float] = {}

    def record(node: Node, result: object) -> object:
        if isinstance(result, Tensor) and node.op == "get_attr":
            result = mode.from_tensor(result, static_shapes=True)
        if isinstance(result, int | float):
            numbers[node] = result
        node.meta["val"] = result
        return result

    with mode:
        fakes = [torch.empty([_hint(size) for size in x.shape], dtype=x.dtype) for x in like]
        # A size that depends on the data stops this, and `require_static_shapes` then names it.
        with suppress(DataDependentOutputException, DynamicOutputShapeException):
            run_graph(module, fakes, record)
    _write_in(module, numbers)


def fold_constant_numbers(module: GraphModule) -> bool:
    """Write in each `.item()` of a parameter or buffer, and say whether there was any."""
    items = [node for node in module.graph.nodes if is_op(node, "item", "_local_scalar_dense")]
    if not items:
        return False
    constants = Constants(module)
    writes = filter(writes_first_argument, module.graph.nodes)
    if any(not is_op(node, "detach_") and node.args[0] in constants for node in writes):
        return False  # a value would depend on when it is read
    numbers = {node: constants.value(node) for node in items if node in constants}
    _write_in(module, numbers)
    return bool(numbers)


def _write_in(module: GraphModule, numbers: dict[Node, int | float]) -> None:
    for user in {user for node in numbers for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: numbers.get(x, x))
    for node in numbers:
        module.graph.erase_node(node)


def require_static_shapes(module: GraphModule) -> None:
    """Refuse a result whose size or value only the data decides."""
    for node in module.graph.nodes:
        if node.op == "call_function" and is_dynamic(node):
            raise UnsupportedError(
                "its size, or a Python number taken from it, depends on the data",
                "keep shapes fixed, and do this step in the firmware",
                trace_origin(node),
            )


def _hint(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else int(size.node.hint)
