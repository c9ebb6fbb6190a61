"""Permutes that only shuffle within each row, as a flatten or a channel shuffle leaves.

A linear layer or a convolution takes such a shuffle of its input or its output into its weights. A
normalization or a softmax does not notice it, so the permute moves below and may meet its inverse.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.ir import Builder, Op, TypedGraph, op_of, operands, ops, replace_node, type_of
from smidgen.ir.ops.reshape import reshape
from smidgen.passes.channelwise import is_dense
from smidgen.passes.layout.dialect import source_of


def absorb_row_shuffles(graph: TypedGraph) -> bool:
    """Go over the graph once, and say whether it changed."""
    changes = [_into_columns(node, op) for node, op in graph.ops(ops.Weighted) if is_dense(node)]
    changes += [_into_rows(node) for node, _ in graph.ops(ops.Permute)]
    changes += [_below(node, op) for node, op in graph.ops(Op) if _ignores_order(node)]
    return any(changes)


def _shuffle(permute: Node, length: int) -> Tensor | None:
    """The position in its row that each element comes from, if all rows of `length` agree."""
    if (op := op_of(permute, ops.Permute)) is None:
        return None
    source = type_of(source_of(permute))
    rows = torch.arange(source.numel).view(source.shape).permute(op.order).reshape(-1, length)
    rows = rows - torch.arange(0, source.numel, length)[:, None]
    return rows[0] if rows[0].max() < length and (rows == rows[0]).all() else None


def _behind_reshapes(node: Node) -> Node:
    while op_of(node, ops.Reshape):
        node = source_of(node)
    return node


def _is_private_unary(node: Node) -> bool:
    elementwise = isinstance(node.target, Op) and node.target.elementwise
    return elementwise and len(node.users) == len(node.all_input_nodes) == 1


def _into_columns(node: Node, layer: ops.Weighted) -> bool:
    """Let a dense layer read its input unshuffled, across activations and concatenations."""
    columns = torch.arange(layer.weights.values.shape[-1])
    shuffled: dict[tuple[Node, Node], Node] = {}
    pending = [(node, source_of(node), 0)]
    while pending:
        user, value, start = pending.pop()
        length, permute = type_of(value).shape[-1], _behind_reshapes(value)
        concat = op_of(value, ops.Concat)
        if (shuffle := _shuffle(permute, length)) is not None:
            columns[start : start + length] = start + shuffle.argsort()
            shuffled[user, value] = source_of(permute)
        elif _is_private_unary(value):
            pending.append((value, source_of(value), start))
        elif concat and concat.axis == type_of(value).rank - 1 and len(value.users) == 1:
            for part in operands(value):
                pending.append((value, part, start))
                start += type_of(part).shape[-1]
    for (user, value), source in shuffled.items():
        with Builder.before(user) as b:
            user.replace_input_with(value, b.add(ops.Reshape(type_of(value).shape), source))
    if shuffled:
        values = layer.weights.values[..., columns]
        node.target = replace(layer, weights=replace(layer.weights, values=values))
    return bool(shuffled)


def _into_rows(permute: Node) -> bool:
    """Let a dense layer write its output shuffled."""
    source = source_of(permute)
    while len(source.users) == 1 and (op_of(source, ops.Reshape) or _is_private_unary(source)):
        source = source_of(source)
    layer = op_of(source, ops.Weighted)
    if layer is None or not is_dense(source) or len(source.users) > 1 or not permute.users:
        return False
    if (shuffle := _shuffle(permute, type_of(source).shape[-1])) is None:
        return False
    source.target = replace(layer, weights=layer.weights.channels(shuffle))
    permute.target = ops.Reshape(type_of(permute).shape)
    return True


def _ignores_order(node: Node) -> bool:
    return isinstance(node.target, ops.Normalize | ops.Softmax) and len(node.args) == 1


def _below(node: Node, op: Op) -> bool:
    chain = [source_of(node)]
    while op_of(chain[-1], ops.Reshape):
        chain.append(source_of(chain[-1]))
    permute, shape = chain[-1], type_of(node).shape
    if any(len(link.users) > 1 for link in chain) or _shuffle(permute, shape[-1]) is None:
        return False
    x, reorder = source_of(permute), op_of(permute, ops.Permute)
    assert reorder is not None
    if type_of(node).nbytes > type_of(x).nbytes:
        return False
    with Builder.before(node) as b:
        result = reshape(b, b.add(op, reshape(b, x, shape)), type_of(x).shape)
        replace_node(node, reshape(b, b.add(reorder, result), shape))
    return True
