"""Fuses a residual addition into the convolution before it.

    y = Conv2d(x)
    z = Add(y, r)    ->    z = ResidualConv(x, r)

That saves writing and reading `y`, and its memory.
"""

from __future__ import annotations

from torch.fx import Node

from smidgen.cortex_m.kernels.kernel import Layer
from smidgen.cortex_m.kernels.selection import best_family
from smidgen.cortex_m.residual import ResidualConv
from smidgen.cortex_m.targets import DEFAULT_TARGET, Isa, Target, find_target
from smidgen.ir import Builder, TypedGraph, op_of, operands, ops, origin_of, replace_node, type_of
from smidgen.passes import TypedPass


class FuseResidualAddPass(TypedPass):
    """Fuses an `Add` into a convolution that nothing else reads, if `target` has a tuned kernel.

    The fused layer keeps the convolution's name and the bits of the two ops.
    """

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
        if not conv or not add.quant or len(source.users) > 1 or first is second:
            return False
        if type_of(first).shape != type_of(second).shape or op_of(residual, ops.Constant):
            return False
        (x,) = operands(source)
        fused = ResidualConv(conv, add, conv_first=source is first)
        inputs = type_of(x), type_of(residual)
        layer = Layer(fused, inputs, type_of(node), self.target, constants=(None, None))
        unfused = Layer(conv, inputs[:1], type_of(source), self.target, constants=(None,))
        if best_family(layer) < max(best_family(unfused), Isa.ARMV6M):
            return False
        with node.graph.inserting_before(node):
            replace_node(node, Builder(node.graph, origin_of(source)).add(fused, x, residual))
        return True
