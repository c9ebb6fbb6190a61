"""The typed graph as the permute passes see it: each op answers for itself."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from torch.fx import Node

from smidgen.ir import Builder, Op, TensorType, TypedGraph, op_of, ops, origin_of, type_of
from smidgen.ir.graph import TYPE_KEY
from smidgen.ir.ops.permute import reorder
from smidgen.ir.types import Shape
from smidgen.passes.layout.dialect import Behaviour, Dialect


class TypedDialect(Dialect):
    """`elementwise` names the overloads, or their packets, of `Custom` ops that are so."""

    def __init__(self, graph: TypedGraph, elementwise: Collection[object] = ()) -> None:
        self.graph = graph.graph
        self._elementwise = elementwise

    def shape(self, node: Node) -> Shape:
        return type_of(node).shape

    def nbytes(self, node: Node) -> int:
        return type_of(node).nbytes

    def order(self, node: Node) -> Shape | None:
        return node.target.order if isinstance(node.target, ops.Permute) else None

    def is_reshape(self, node: Node) -> bool:
        return isinstance(node.target, ops.Reshape)

    def is_constant(self, node: Node) -> bool:
        return isinstance(node.target, ops.Constant)

    def behaviour(self, node: Node) -> Behaviour | None:
        if not isinstance(node.target, Op) or not isinstance(type_of(node), TensorType):
            return None
        rank = type_of(node).rank
        return (
            Behaviour(node.all_input_nodes, rank) if self.accepts(node, (*range(rank),)) else None
        )

    def accepts(self, node: Node, order: Shape) -> bool:
        return self._permuted(node, order) is not None

    def remap(self, node: Node, order: Shape, shape: Shape) -> None:
        op = ops.Reshape(shape) if self.is_reshape(node) else self._permuted(node, order)
        assert op is not None
        node.target = op
        node.meta[TYPE_KEY] = type_of(node).with_shape(shape)

    def permute(self, x: Node, order: Shape, anchor: Node, like: Node) -> Node:
        return self._add(ops.Permute(order), anchor, like, x)

    def reshape(self, x: Node, shape: Shape, anchor: Node, like: Node) -> Node:
        return self._add(ops.Reshape(shape), anchor, like, x)

    def rearranged(self, constant: Node, order: Shape, shape: Shape, anchor: Node) -> Node:
        op = op_of(constant, ops.Constant)
        assert op is not None
        data = op.data.permute(order).reshape(shape).contiguous()
        return self._add(replace(op, data=data), anchor, constant)

    def _add(self, op: Op, anchor: Node, like: Node, *inputs: Node) -> Node:
        with self.graph.inserting_before(anchor):
            return Builder(self.graph, origin_of(like)).add(op, *inputs)

    def _permuted(self, node: Node, order: Shape) -> Op | None:
        op = node.target
        assert isinstance(op, Op)
        if not isinstance(op, ops.Custom):
            return op.permuted(order)
        if not any(name in self._elementwise for name in (op.overload, op.overload.overloadpacket)):
            return None
        types = [*op.inputs, type_of(node)]
        if any(each.rank != len(order) for each in types):
            return None
        *inputs, result = (each.with_shape(reorder(each.shape, order)) for each in types)
        return replace(op, inputs=tuple(inputs), results=result)
