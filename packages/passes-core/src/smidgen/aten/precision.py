"""Which calls are computed in float, and which quantization the others give their results."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from smidgen.aten.analysis import Analysis
from smidgen.aten.grid import SCALES_KEY, Grid, covering, grid_of, is_noted_float
from smidgen.aten.registry import SPELLINGS, Role, lookup
from smidgen.aten.toolkit import arguments, dtype_of, is_float, is_op, picked_results, shape_of
from smidgen.ir.types import BOOLEAN, Quant


class Precision:
    """Reads the notes of a graph.

    A call is computed in float if it is noted so, or if integers lack something that they need:
    a quantization for its result or for a float input, or scales for its weights.

    Attributes:
        quantized: False ignores the notes, and computes everything in float.
        in_float: The calls that are computed in float, and the inputs that are stored so.
    """

    def __init__(self, module: GraphModule, analysis: Analysis, *, quantized: bool) -> None:
        self.quantized, self._analysis = quantized, analysis
        self._wanted: dict[Node, Quant | None] = {}
        self.in_float: set[Node] = set()
        values = [*module.graph.find_nodes(op="placeholder"), *analysis.roles]
        for node in reversed(values):
            self._wanted[node] = self._find_wanted(node)
        for node in values:
            if not quantized or is_noted_float(node) or self._needs_float(node):
                self.in_float.add(node)

    def grid(self, node: Node) -> Grid | None:
        """How a value is rounded: as noted, unless it is a whole number that must stay exact."""
        if not self.quantized:
            return None
        quant = self._analysis.whole.exact.get(node)
        if quant is None or dtype_of(node) in (None, torch.bool):
            return grid_of(node)
        return Grid(quant, quant.limits)

    def wanted(self, node: Node) -> Quant | None:
        """A value's own quantization, or that of the views and clamps that it feeds."""
        return self._wanted.get(node) if self.quantized else None

    def weight_scales(self, layer: Node) -> Tensor | None:
        """The scales of a layer's weight, which broadcast to it; None for float weights."""
        if not self.quantized:
            return None
        noted: Tensor | None = layer.meta.get(SCALES_KEY)
        return scales_of(arguments(layer)[1]) if noted is None else noted

    def _find_wanted(self, node: Node) -> Quant | None:
        if dtype_of(node) == torch.bool:
            return BOOLEAN
        if grid := self.grid(node):
            return grid.quant
        quants = []
        for user in node.users:
            passes = self._analysis.roles.get(user) in (Role.SHARED, Role.CLAMP)
            if not passes or (quant := self._wanted[user]) is None:
                return None
            quants.append(quant)
        return covering(*quants) if quants else None

    def _needs_float(self, node: Node) -> bool:
        if node.op == "placeholder":
            return is_float(node) and bool(node.users) and not self.wanted(node)
        role, sources = self._analysis.roles[node], self._analysis.variables(node)
        if role is Role.RESULT:
            return sources[0] in self.in_float
        floats = [source for source in sources if self._stays_float(source)]
        if not all(map(self.wanted, floats)):
            return True
        if role is Role.WEIGHTED and self.weight_scales(node) is None:
            return True
        if floats and dtype_of(node) and not self.wanted(self._end_of_table(node)):
            return True
        results = picked_results(node).values() or [self._end_of_table(node)]
        return role is not Role.SHARED and any(map(self._lacks_quant, results))

    def _stays_float(self, node: Node) -> bool:
        """Whether the value is float. A Q/DQ graph's is rounded at once, for all of its users."""
        real = node not in self._analysis.indices
        return real and node in self.in_float and (is_noted_float(node) or not self.grid(node))

    def _lacks_quant(self, node: Node) -> bool:
        real = is_float(node) or node in self._analysis.whole.ranges
        return real and not self.wanted(node)

    def _end_of_table(self, node: Node) -> Node:
        while self._analysis.continues_table(node) and not self.grid(node):
            (user,) = node.users
            if is_noted_float(user):
                break
            node = user
        return node


def scales_of(weight: Node) -> Tensor | None:
    """A weight's scales, also where it was quantized before being transposed or reshaped."""
    if SCALES_KEY in weight.meta:
        found: Tensor = weight.meta[SCALES_KEY]
        return found
    source = _moved_from(weight)
    if source is None or (scales := scales_of(source)) is None:
        return None
    moved = scales.expand(shape_of(source)).contiguous()
    return weight.target(moved, *weight.args[1:], **weight.kwargs)  # type: ignore[operator,no-any-return]


def given_quant(constant: object) -> Quant | None:
    """The quantization that a constant came in, if it came quantized."""
    while isinstance(constant, Node) and not is_op(constant, "constant_pad_nd"):
        if grid := grid_of(constant):
            return grid.quant
        constant = _moved_from(constant)
    return None


def _moved_from(node: Node) -> Node | None:
    spelling = lookup(SPELLINGS, node)
    moves = spelling and spelling.role is Role.SHARED and len(node.all_input_nodes) == 1
    return node.all_input_nodes[0] if moves else None
