"""ReLU and its relatives as output bounds, or else as integer clamps.

y = Conv2d(x)                 ->    y = Conv2d(x, bounds=(zero point, 127))
z = Clamp(y, low=0)
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Node

from smidgen.ir import Op, Quant, Rescaling, TypedGraph, operands, ops, replace_node, type_of
from smidgen.ir.ops.table import clamp_step
from smidgen.ir.types import Pair
from smidgen.passes.base import TypedPass


class ActivationFusionPass(TypedPass):
    """Makes relu, relu6, hardtanh and clamp the output bounds of a producer with one user.

    The producer may be behind data movement or a max pool. A clamp that has no such producer
    joins the int8 table that reads it, if there is one. A clamp that also changes the
    quantization stays, because fusing it would round differently.
    """

    def rewrite(self, graph: TypedGraph) -> bool:
        modified = False
        for node, op in graph.ops(Op):
            clamp = _in_codes(op)
            if not isinstance(clamp, ops.Requantize) or node.target is not op:
                continue
            (source,) = operands(node)
            if type_of(source) != type_of(node):
                continue
            if clamp.limits == clamp.q.limits or (
                _fuse_into_producers(source, clamp.limits) or _fuse_into_table(node, clamp.limits)
            ):
                replace_node(node, source)
                modified = True
        return modified


class QuantizedClampActivationPass(TypedPass):
    """Turns each quantized `Clamp` into a `Requantize` with bounds, which needs only integers."""

    def rewrite(self, graph: TypedGraph) -> bool:
        clamps = [(node, op) for node, op in graph.ops(ops.Clamp) if op.quant]
        for node, op in clamps:
            node.target = op.in_codes()
        return bool(clamps)


def _in_codes(op: object) -> object:
    return op.in_codes() if isinstance(op, ops.Clamp) and op.quant else op


def _fuse_into_producers(source: Node, bounds: Pair) -> bool:
    """Bound every op that computes elements of `source`, or none."""
    bounded: dict[Node, Op] = {}
    pending = [source]
    while pending:
        node = pending.pop()
        op = _in_codes(node.target)
        if len(node.users) > 1:
            return False
        if isinstance(op, Rescaling):
            low, high = (min(max(limit, bounds[0]), bounds[1]) for limit in op.limits)
            bounded[node] = replace(op, bounds=(low, high))
        elif isinstance(op, ops.Table) and type_of(node).dtype == torch.int8:
            if op.knots is None:
                bounded[node] = replace(op, steps=(*op.steps, _as_step(bounds, type_of(node).q)))
            else:
                bounded[node] = replace(op, knots=op.knots.clamp(*bounds))
        elif only_selects(op):
            pending += node.all_input_nodes
        else:
            return False
    for node, op in bounded.items():
        node.target = op
    return True


def only_selects(op: object) -> bool:
    """Whether clamping the op's inputs is the same as clamping its output."""
    if isinstance(op, ops.MaxPool2d):  # unless a window can lie wholly in the padding
        window = op.window
        inside = window.dilation == (1, 1) and max(window.padding) < min(window.kernel)
        return inside or not any(window.padding)
    return isinstance(
        op, ops.ReduceMax | ops.Permute | ops.Reshape | ops.Slice | ops.Take | ops.Concat
    )


def _fuse_into_table(clamp: Node, bounds: Pair) -> bool:
    user, *others = clamp.users or [clamp]
    op = user.target
    if others or not isinstance(op, ops.Table | ops.Hardswish):
        return False
    if not type_of(clamp).dtype == type_of(user).dtype == torch.int8:
        return False
    if isinstance(op, ops.Table) and op.knots is not None:
        user.target = replace(op, knots=op.knots[torch.arange(-128, 128).clamp(*bounds) + 128])
        return True
    steps = op.steps if isinstance(op, ops.Table) else (ops.Step("hardswish"),)
    fused = ops.Table((_as_step(bounds, type_of(clamp).q), *steps), op.quant)
    # Where the function is undefined, a table borrows a neighbour, which a clamp could change.
    expected = ops.Table(steps, op.quant).entries(type_of(clamp))
    expected = expected[torch.arange(-128, 128).clamp(*bounds) + 128]
    if not torch.equal(fused.entries(type_of(clamp)), expected):
        return False
    user.target = fused
    return True


def _as_step(bounds: Pair, quant: Quant) -> ops.Step:
    return clamp_step(*quant.dequantize(torch.tensor(bounds)).tolist())
