"""Turning the quantize and dequantize nodes of a converted graph into notes on a float one."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from smidgen.aten.constants import Constants
from smidgen.aten.grid import GRID_KEY, SCALES_KEY, Grid, along
from smidgen.aten.toolkit import arguments, is_op, named_arguments, shape_of, trace_origin
from smidgen.errors import UnsupportedError
from smidgen.ir.graph import ORIGIN_KEY, blaming

_QUANTIZE = "quantized_decomposed::quantize_per_tensor"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor"
_DEQUANTIZE_CHANNELS = "quantized_decomposed::dequantize_per_channel"


def is_converted(module: GraphModule) -> bool:
    """Whether PT2E has converted the graph."""
    return any(map(_is_quantization, module.graph.nodes))


def strip_quantization(module: GraphModule) -> None:
    """Record each activation's `Grid` and each weight's scales, and drop the activations' Q/DQ."""
    constants = Constants(module)
    for node in list(module.graph.nodes):
        if node in constants and _is_quantization(node):
            _record_scales(node, constants)
    for node in list(module.graph.nodes):
        if _is_quantization(node) and node not in constants and node.users:
            with blaming(trace_origin(node.all_input_nodes[0])):
                _strip_pair(node, constants)
    module.graph.eliminate_dead_code()
    # Where every user rounds a value alike, the producer can round it itself.
    for node in list(module.graph.nodes):
        users = list(node.users)
        grids = {user.meta.get(GRID_KEY) if is_op(user, "alias") else None for user in users}
        if GRID_KEY not in node.meta and len(grids) == 1 and None not in grids:
            node.meta[GRID_KEY] = grids.pop()
            for user in users:
                user.replace_all_uses_with(node)
                module.graph.erase_node(user)


def _is_quantization(node: Node) -> bool:
    namespace = getattr(node.target, "namespace", "")
    return namespace in ("quantized_decomposed", "torchao", "quant")


def _record_scales(node: Node, constants: Constants) -> None:
    if is_op(node, _DEQUANTIZE):
        node.meta[SCALES_KEY] = torch.as_tensor(constants.value(node.args[1]), dtype=torch.float64)
        scale, zero_point, low, high, dtype = constants.value(arguments(node)[1:6])
        if dtype in (torch.int8, torch.uint8) or (dtype == torch.int16 and not zero_point):
            node.meta[GRID_KEY] = Grid.of(scale, zero_point, low, high, dtype)
    elif is_op(node, _DEQUANTIZE_CHANNELS):
        scales, axis = constants.value(node.args[1]), named_arguments(node)["axis"]
        node.meta[SCALES_KEY] = along(scales.double(), axis, len(shape_of(node)))


def _strip_pair(node: Node, constants: Constants) -> None:
    source, *parameters = arguments(node)
    if not is_op(node, _QUANTIZE) or any(arg not in constants for arg in parameters):
        raise UnsupportedError(
            f"its result goes through {node.target}",
            "quantize activations statically and per tensor, with float inputs and outputs",
        )
    grid = Grid.of(*constants.value(parameters[:5]))
    for user in list(node.users):
        if not is_op(user, _DEQUANTIZE) or Grid.of(*constants.value(arguments(user)[1:6])) != grid:
            raise UnsupportedError(
                "its integer codes are used directly, not dequantized as they were quantized",
                "compile the graph as convert_pt2e returns it",
            )
        with node.graph.inserting_before(node):
            rounded = node.graph.call_function(torch.ops.aten.alias.default, (source,))
        rounded.meta = {"val": source.meta["val"], GRID_KEY: grid, ORIGIN_KEY: trace_origin(source)}
        user.replace_all_uses_with(rounded)
        node.graph.erase_node(user)
