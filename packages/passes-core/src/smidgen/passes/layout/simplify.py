"""All the work on a typed graph's layout, to a joint fixed point."""

from __future__ import annotations

from torch.fx import Node

from smidgen.ir import Op, TypedGraph, op_of, ops, remove_unused, replace_node, type_of
from smidgen.ir.types import Shape
from smidgen.passes.base import TypedPass, to_fixed_point
from smidgen.passes.layout.axes import is_free
from smidgen.passes.layout.cascade import FuseCascadedTransposeOrPermuteOps
from smidgen.passes.layout.dialect import source_of
from smidgen.passes.layout.postpone import PostponePermuteOpBelowSqueezeOrUnsqueezeLikeView
from smidgen.passes.layout.regions import RemovePermutesAroundElementwiseOps
from smidgen.passes.layout.rows import absorb_row_shuffles
from smidgen.passes.layout.typed import TypedDialect


class SimplifyLayoutPass(TypedPass):
    """Repeats the three permute passes until none finds more, and disposes of what they leave.

    A leftover permute goes into a constant, into a dense layer's weights, or into a reshape if
    only unit axes move. Reshapes in a row become one.
    """

    def rewrite(self, graph: TypedGraph) -> bool:
        dialect = TypedDialect(graph)
        passes = (
            FuseCascadedTransposeOrPermuteOps(),
            PostponePermuteOpBelowSqueezeOrUnsqueezeLikeView(),
            RemovePermutesAroundElementwiseOps(),
        )

        def sweep() -> bool:
            remove_unused(graph)
            return (
                _simplify_moves(graph)
                or any(step.sweep(dialect) for step in passes)
                or absorb_row_shuffles(graph)
            )

        return to_fixed_point(sweep, graph.graph)


def _simplify_moves(graph: TypedGraph) -> bool:
    modified = False
    views: dict[tuple[Node, Shape], Node] = {}
    for node, op in graph.ops(Op):
        if not isinstance(op, ops.Permute | ops.Reshape):
            continue
        source, shape = source_of(node), type_of(node).shape
        if constant := op_of(source, ops.Constant):
            data = op(constant()).data.contiguous()
            node.target, node.args = ops.Constant(data, constant.quant), ()
            modified = True
        elif isinstance(op, ops.Reshape) or is_free(type_of(source).shape, op.order):
            base = source_of(source) if op_of(source, ops.Reshape) else source
            same = base if type_of(base).shape == shape else views.setdefault((base, shape), node)
            if same is not node:
                replace_node(node, same)
                modified = True
            elif base is not source or isinstance(op, ops.Permute):
                node.target, node.args = ops.Reshape(shape), (base,)
                modified = True
    return modified
