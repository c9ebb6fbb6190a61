"""Leaves only ops that a Cortex-M has kernels for."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from smidgen.artifacts.options import Optimize, Options
from smidgen.cortex_m.selection import candidates_of
from smidgen.cortex_m.targets import DEFAULT_TARGET, Target, find_target
from smidgen.ir import Composite, Op, TypedGraph, ops, remove_unused
from smidgen.ir.composite import expand
from smidgen.passes import TypedPass
from smidgen.passes.delay_lines import delay_line_of

_PRESET_KEY = "smidgen_optimize"


class ConvertToCortexMPass(TypedPass):
    """Decomposes whatever other passes would have, and refuses a layer that no kernel runs.

    It chooses no kernel: the search in `compile_graph` does. The graph still runs as the reference.

    Args:
        target: The core or the chip, such as `cortex-m4`.
        optimize: `speed`, `size` or `ram`: what `compile_graph` does unless it is told otherwise.
    """

    enters_loops: ClassVar[bool] = False  # it copies each body as it converts it

    def __init__(self, target: str | Target = DEFAULT_TARGET, optimize: Optimize = "speed") -> None:
        self.target = find_target(target)
        self.optimize = Options(optimize=optimize).optimize

    def rewrite(self, graph: TypedGraph) -> bool:
        graph.meta[_PRESET_KEY] = self.optimize
        return self._convert(graph)

    def _convert(self, graph: TypedGraph) -> bool:
        modified = _decompose(graph)
        for node, op in graph.ops(Op):
            if isinstance(op, ops.Scan):
                body = op.body.copy()  # copies of the graph share the op
                modified |= self._convert(body)
                node.target = replace(op, body=body)
            elif not isinstance(op, ops.FREE_OPS):
                # Every layer has one, or is refused here.
                _ = candidates_of(node, self.target).portable_kernel
        return modified


def take_preset(graph: TypedGraph) -> Optimize | None:
    """What a graph was converted for, which it then forgets. None if it is not converted."""
    preset: Optimize | None = graph.meta.pop(_PRESET_KEY, None)
    return preset


def _decompose(graph: TypedGraph) -> bool:
    """Expand all composites but the `Delay` ops of delay lines, which become rings."""
    remove_unused(graph)
    lines = filter(None, (delay_line_of(graph, state) for state in graph.signature.state))
    taps = {user for each in lines for user in each.line.users}
    modified = False
    while composites := [node for node, _ in graph.ops(Composite) if node not in taps]:
        for node in composites:
            expand(node)
        modified = True
    remove_unused(graph)
    for node, clamp in graph.ops(ops.Clamp):
        if clamp.quant:
            node.target, modified = clamp.in_codes(), True
    return modified
