"""The rules that a typed graph keeps between passes."""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from smidgen.errors import GraphError
from smidgen.ir.graph import TYPE_KEY, TypedGraph, blaming, operands, origin_of, types_of
from smidgen.ir.op import Op, require
from smidgen.ir.types import TensorType


def verify(graph: TypedGraph) -> None:
    """Raise a `SmidgenError` that names the first node to break a rule.

    Nodes come after their inputs, every target is an `Op`, every recorded type is the one that
    the op infers, and the inputs and outputs have the shapes in the signature. A node that was
    added with plain `torch.fx` calls is given its type here.
    """
    defined: set[Node] = set()
    for node in graph.graph.nodes:
        with blaming(origin_of(node)):
            require(defined.issuperset(node.all_input_nodes), "it is used before its inputs exist")
            if node.op != "output":
                _verify_node(node)
        defined.add(node)
    for ports, nodes in (
        (graph.signature.inputs, graph.inputs),
        (graph.signature.outputs, graph.outputs),
    ):
        require(len(ports) == len(nodes), "the number of inputs or outputs has changed")
        for port, node in zip(ports, nodes, strict=True):
            shape = tuple(port.shape[axis] for axis in port.order) if port.order else port.shape
            found = [stored.shape for stored in types_of(node)]
            require(found == [shape or (1,)], f"'{port.name}' has shape {found}, not {shape}")


def _verify_node(node: Node) -> None:
    if node.op == "placeholder":
        require(TYPE_KEY in node.meta, "the input has no type")
    else:
        if not isinstance(node.target, Op):
            raise GraphError(
                f"its target {node.target} is not a typed op",
                "add nodes to a typed graph with smidgen.ir.Builder and smidgen.ir.ops",
            )
        require(not node.kwargs and len(operands(node)) == len(node.args), "it has non-tensor args")
        try:
            inferred = node.target.infer(*(arg.meta[TYPE_KEY] for arg in operands(node)))
        except (TypeError, AttributeError) as error:
            raise GraphError(f"its inputs do not fit {node.target.__name__}: {error}") from error
        recorded = node.meta.setdefault(TYPE_KEY, inferred)
        require(inferred == recorded, f"it computes {inferred} but is typed {recorded}")
    for result in types_of(node):
        _verify_type(result)


def _verify_type(stored: TensorType) -> None:
    require(stored.shape and min(stored.shape) > 0, f"{stored} has no elements or no axes")
    if (quant := stored.quant) is None:
        require(stored.dtype in (torch.float32, torch.int32), f"{stored} lacks a quantization")
        return
    require(stored.dtype == quant.dtype, f"{stored} is quantized for another dtype")
    require(math.isfinite(quant.scale) and quant.scale > 0, f"{stored} has an invalid scale")
    low, high = (0, 0) if quant.dtype == torch.int16 else quant.limits
    require(low <= quant.zero_point <= high, f"{stored} has an invalid zero point")
