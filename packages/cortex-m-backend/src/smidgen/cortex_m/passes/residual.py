"""Offers to fuse a residual addition into the convolution before it.

    y = Conv2d(x)
    z = Add(y, r)    ->    z = ResidualConv(x, r)

That saves writing and reading `y`, and its memory, but `z` can overlap less. So the search takes
each pair apart again, and runs it fused only where that is better.
"""

from __future__ import annotations

from typing import ClassVar

from torch.fx import Node

from smidgen.cortex_m.kernels.selection import candidates_of
from smidgen.cortex_m.residual import ResidualConv
from smidgen.cortex_m.targets import DEFAULT_TARGET, Isa, Target, find_target
from smidgen.ir import Builder, TypedGraph, op_of, operands, ops, origin_of, replace_node, type_of
from smidgen.ir.graph import TYPE_KEY
from smidgen.passes import TypedPass

_PARTS_KEY = "smidgen_fused_from"
"""Where in its `meta` a fused node keeps that of the convolution and of the addition."""


class FuseResidualAddPass(TypedPass):
    """Fuses an `Add` into a convolution that nothing else reads, if `target` has a tuned kernel.

    The fused layer keeps the convolution's name and the bits of the two ops.
    """

    enters_loops: ClassVar[bool] = False

    def __init__(self, target: str | Target = DEFAULT_TARGET) -> None:
        self.target = find_target(target)

    def rewrite(self, graph: TypedGraph) -> bool:
        position = {node: index for index, node in enumerate(graph.graph.nodes)}
        modified = False
        for node, add in graph.ops(ops.Add):
            # The later of two convolutions is best: its residual is there when it starts.
            for source in sorted(operands(node), key=lambda each: -position.get(each, 0)):
                if self._fuse(node, add, source):
                    modified = True
                    break
        return modified

    def _fuse(self, node: Node, add: ops.Add, source: Node) -> bool:
        first, second = operands(node)
        conv, residual = op_of(source, ops.Conv2d), second if source is first else first
        if conv is None or not add.quant or len(source.users) > 1 or first is second:
            return False
        if type_of(first).shape != type_of(second).shape or op_of(residual, ops.Constant):
            return False
        family = max(candidates_of(source, self.target).best_family, Isa.ARMV6M)
        op = ResidualConv(conv, add, conv_first=source is first)
        with node.graph.inserting_before(node):
            fused = Builder(node.graph, origin_of(source)).add(op, *operands(source), residual)
        if not candidates_of(fused, self.target).of_family(family):
            node.graph.erase_node(fused)
            return False
        fused.meta[_PARTS_KEY] = source.meta, node.meta
        replace_node(node, fused)
        return True


def take_apart(graph: TypedGraph) -> dict[Node, Node]:
    """Put each fused layer's parts in its place, and return its node by that of the addition.

    The fused node stays in the graph, without users.
    """
    fusions = {}
    for fused, op in graph.ops(ResidualConv):
        with Builder.before(fused) as b:
            add = op.expand(b, *operands(fused))
        conv = operands(add)[0 if op.conv_first else 1]
        for part, meta in zip((conv, add), fused.meta.pop(_PARTS_KEY, ()), strict=False):
            part.meta = {**meta, TYPE_KEY: type_of(part)}
        fused.replace_all_uses_with(add)
        fusions[add] = fused
    return fusions
