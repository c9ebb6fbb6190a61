"""How a model's inputs and outputs are stored."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from smidgen.aten import toolkit
from smidgen.aten.always_float import inputs_with_missing_values
from smidgen.aten.analysis import Analysis
from smidgen.aten.call import Call
from smidgen.aten.grid import grid_of
from smidgen.aten.masks import MASK_KEY
from smidgen.aten.model_file import FilePort, is_for_buffers_only, model_file_of
from smidgen.aten.state import lifted_buffers
from smidgen.aten.time_axis import is_time_first
from smidgen.aten.whole_numbers import SMALL_NUMBERS
from smidgen.errors import UnsupportedError
from smidgen.ir.graph import Builder, TypedGraph, op_of, type_of
from smidgen.ir.op import Op
from smidgen.ir.ops import Embedding, Quantize
from smidgen.ir.ops.permute import axis_to_end, inverse, permute, reorder
from smidgen.ir.ops.requantize import requantize
from smidgen.ir.signature import Port, Signature
from smidgen.ir.types import BOOLEAN, Quant, Shape, TensorType

_OWN_CODES = (torch.uint8, torch.int8, torch.int16)
"""Inputs of these dtypes, such as pixels and audio samples, are stored as they are."""


class ChannelsLast(NamedTuple):
    """Which ports are stored with their channels last."""

    inputs: bool
    outputs: bool


def stored_order(rank: int, channels_last: bool) -> Shape | None:
    return axis_to_end(rank, 1) if channels_last and rank in (3, 4) else None


def stored_type(call: Call, given: FilePort, channels_last: bool) -> TensorType:
    """The type of an input's buffer."""
    order, dtype = stored_order(len(call.shape), channels_last), toolkit.dtype_of(call.node)
    shape = reorder(call.shape, order) if order else call.shape
    if call.node in call.analysis.indices:
        return TensorType(shape, torch.int32)
    if dtype is None or dtype.is_complex:
        raise UnsupportedError("it is complex", "pass the real and imaginary parts separately")
    if given.quant or given.in_float or not call.quantized:
        return TensorType.of(shape, given.quant)
    if toolkit.is_whole(call.node):
        grid = grid_of(call.node)
        return TensorType.of(shape, grid.quant if grid else Quant(1.0))
    if dtype in _OWN_CODES:
        return TensorType.of(shape, Quant(1.0, 0, dtype))
    return TensorType.of(shape, call.quant if call.node.users else BOOLEAN)


def from_stored(b: Builder, x: Node, shape: Shape, channels_last: bool) -> Node:
    """An input's buffer as the model sees it: signed, and in PyTorch's axis order."""
    if quant := type_of(x).quant:
        x = requantize(b, x, None if is_for_buffers_only(quant) else signed(quant))
    order = stored_order(len(shape), channels_last)
    return permute(b, x, inverse(order)) if order else x


def to_stored(b: Builder, x: Node, quant: Quant | None, channels_last: bool) -> Node:
    """An output's buffer, in `quant` if that is given."""
    order = stored_order(type_of(x).rank, channels_last)
    x = permute(b, x, order) if order else x
    if quant is None or type_of(x).dtype == torch.int32:
        return x
    if is_for_buffers_only(quant):
        return b.add(Quantize(quant), requantize(b, x, None))
    inside = signed(quant)
    x = requantize(b, x, inside) if type_of(x).quant else b.add(Quantize(inside), x)
    return requantize(b, x, quant)


def signed(quant: Quant) -> Quant:
    """Only buffers are uint8. Inside the graph the same numbers are int8 codes."""
    return Quant(quant.scale, quant.zero_point - 128) if quant.dtype == torch.uint8 else quant


def signature(
    module: GraphModule, graph: TypedGraph, analysis: Analysis, last: ChannelsLast
) -> Signature:
    """The ports of `graph`, which was imported from `module`."""
    with_gaps = inputs_with_missing_values(analysis)

    def port(name: str, node: Node, channels_last: bool = last.outputs) -> Port:
        shape, dtype = toolkit.shape_of(node), node.meta["val"].dtype
        order = stored_order(len(shape), channels_last)
        return Port(name, shape, dtype, order, takes_nan=node in with_gaps)

    inputs = [
        _with_limits(port(toolkit.input_name(node), node, last.inputs), node, stored)
        for node, stored in zip(toolkit.tensor_inputs(module), graph.inputs, strict=True)
    ]
    takes, returns = structures(module)
    leaves = toolkit.flat_outputs(module)
    lifted = [f"next_{name}" for name in lifted_buffers(module.graph)]
    names = [*output_names(returns, len(leaves) - len(lifted)), *lifted]
    if file := model_file_of(module.graph):
        names = [output.name for output in file.outputs]
        inputs = [replace(x, file_quant=y.quant) for x, y in zip(inputs, file.inputs, strict=True)]
    outputs = [port(name, x) for name, x in zip(names, leaves, strict=True) if isinstance(x, Node)]
    fixed = tuple((i, leaf) for i, leaf in enumerate(leaves) if not isinstance(leaf, Node))
    if not inputs or not outputs:
        raise UnsupportedError(
            "the model takes no tensor or returns none", "give forward() a tensor in and out"
        )
    given = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    numbers = tuple((i, x) for i, x in enumerate(given) if isinstance(x, int | float | str))
    return Signature(
        tuple(inputs), tuple(outputs), takes, returns, fixed, numbers, is_time_first(module)
    )


def structures(module: GraphModule) -> tuple[pytree.TreeSpec | None, pytree.TreeSpec | None]:
    """How `forward` nests its arguments and its results, where the graph recorded that."""
    recorded = getattr(module.graph._codegen, "pytree_info", None)
    if recorded is None:
        result = module.graph.output_node().args[0]
        count = len(toolkit.flat_outputs(module)) - len(lifted_buffers(module.graph))
        single = isinstance(result, Node) or (count == 1 and lifted_buffers(module.graph))
        return None, pytree.tree_structure(0 if single else (0,) * count)
    return recorded.in_spec, recorded.out_spec


def output_names(structure: pytree.TreeSpec | None, count: int) -> list[str]:
    if structure is None or structure.is_leaf():
        return ["output"]
    paths, _ = pytree.tree_flatten_with_path(pytree.tree_unflatten(range(count), structure))
    keys = [[getattr(key, "key", getattr(key, "name", None)) for key in path] for path, _ in paths]
    return [
        ".".join(map(str, path)) if None not in path else f"output_{i}"
        for i, path in enumerate(keys)
    ]


def _with_limits(port: Port, node: Node, stored: Node) -> Port:
    if node.meta.get(MASK_KEY):
        return replace(port, limit=2)
    if toolkit.is_whole(node) and type_of(stored).quant == Quant(1.0):
        return replace(port, limit=SMALL_NUMBERS)
    indices = _valid_indices(stored)
    return replace(port, lowest=indices.start, limit=indices.stop) if indices else port


def _valid_indices(node: Node) -> range | None:
    """What the embeddings that these indices reach allow; None if they reach none.

    Those that read them all must each have the row. Otherwise, parts may go to different ones.
    """
    if type_of(node).dtype != torch.int32:
        return None
    if tables := [op for user in node.users if (op := op_of(user, Embedding))]:
        return range(max(op.lowest_index for op in tables), min(len(op.rows) for op in tables))
    results = (x for x in node.users if op_of(x, Op) and isinstance(type_of(x), TensorType))
    parts = [*filter(None, map(_valid_indices, results))]
    return range(min(x.start for x in parts), max(x.stop for x in parts)) if parts else None
