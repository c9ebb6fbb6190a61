"""Values that are whole numbers for every input, such as masks, lengths and their sums.

Their ranges follow from the inputs' types, so they need no calibration, and a step of one holds
them exactly. That is what makes `arange(n) < lengths` come out right for every length.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from smidgen.aten.constants import Constants
from smidgen.aten.grid import grid_of, is_noted_float
from smidgen.aten.registry import Role
from smidgen.aten.toolkit import arguments, dtype_of, is_float, is_op, is_whole, shape_of
from smidgen.ir.types import Quant

Range = tuple[float, float]

SMALL_NUMBERS = 128
"""An int32 or int64 input that is computed with is below this, unless its notes say otherwise."""

_COMPARISONS = ("lt", "le", "eq", "ne", "ge", "gt", "smidgen::difference")
_CASTS = ("to", "_to_copy")
_CLAMPS = ("relu", "clamp", "clip", "clamp_min", "clamp_max")
_PICKS = ("maximum", "minimum", *_CLAMPS, "where", "masked_fill", "constant_pad_nd")
_EXACT_IN_FLOAT = 2**24
_LARGEST_RESULT = 2**14
"""An int16 table is exact up to here, with room for the knot beyond a value."""


class WholeNumbers:
    """Finds them among the inputs that are computed with, and the calls.

    Attributes:
        ranges: The lowest and the highest that each can be.
        exact: The quantization of those that must be exact and that integers can hold: all of an
            integer dtype, and the floats that are compared.
    """

    def __init__(
        self, inputs: Iterable[Node], roles: Mapping[Node, Role], constants: Constants
    ) -> None:
        self._roles, self._constants = roles, constants
        self.ranges = {node: _input_range(node) for node in inputs if not is_float(node)}
        for node in roles:
            if (found := self._range(node)) and _fits(found, dtype_of(node)):
                self.ranges[node] = found
        self.exact: dict[Node, Quant] = {}
        compared = self._compared()
        for node in self.ranges:
            if (node in compared or not is_float(node)) and (quant := self._quant(node)):
                self.exact[node] = quant

    def _of(self, arg: Any) -> Range | None:
        if arg not in self._constants:
            return self.ranges.get(arg)
        value = torch.as_tensor(self._constants.value(arg)).double()
        whole = value.numel() and value.isfinite().all() and torch.equal(value, value.round())
        return (float(value.min()), float(value.max())) if whole else None

    def _range(self, node: Node) -> Range | None:
        role = self._roles[node]
        if dtype_of(node) == torch.bool:
            return 0, 1
        if any(x not in self.ranges and x not in self._constants for x in node.all_input_nodes):
            return None
        if role is Role.RESULT:
            source = node.all_input_nodes[0]
            return self.ranges[source] if is_op(source, "smidgen::difference") else None
        args = arguments(node) if hasattr(node.target, "_schema") else []
        if is_op(node, "smidgen::difference"):  # only its sign is used
            return (-1, 1) if all(map(self._of, args)) else None
        if is_op(node, *_PICKS):
            first = 1 if is_op(node, "where") else 0
            return self._hull([x for x in args[first:] if not isinstance(x, list | None)])
        if role is Role.SHARED or is_op(node, *_CASTS):
            return self._hull(args[0] if isinstance(args[0], list) else args[:1])
        return self._arithmetic(node, args)

    def _hull(self, args: Iterable[Any]) -> Range | None:
        found = [self._of(arg) for arg in args]
        ends = [end for pair in found if pair for end in pair]
        return (min(0, *ends), max(0, *ends)) if all(found) else None

    def _arithmetic(self, node: Node, args: list[Any]) -> Range | None:
        if is_op(node, "neg"):
            return _product(self._of(args[0]), (-1, -1))
        if is_op(node, "sum", "cumsum"):
            shape = shape_of(args[0])
            count = math.prod(shape) // math.prod(shape_of(node))
            return _product(
                self._of(args[0]), (0, shape[args[1]] if is_op(node, "cumsum") else count)
            )
        if is_op(node, "mul"):
            return _product(self._of(args[0]), self._of(args[1]))
        if not is_op(node, "add", "sub", "rsub"):
            return None
        first, second = reversed(args[:2]) if is_op(node, "rsub") else args[:2]
        a = self._of(first)
        b = _product(self._of(second), self._of(args[2] if is_op(node, "add") else -args[2]))
        return (a[0] + b[0], a[1] + b[1]) if a and b else None

    def _compared(self) -> set[Node]:
        found: set[Node] = set()
        for node in reversed(self.ranges):
            compares = is_op(node, *_COMPARISONS)
            if compares or (dtype_of(node) != torch.bool and (node in found or not is_float(node))):
                found.update(node.all_input_nodes)
        return found

    def _quant(self, node: Node) -> Quant | None:
        sources = [x for x in node.all_input_nodes if x not in self._constants]
        if dtype_of(node) == torch.bool:
            return Quant(1.0)
        if not all(x in self.exact for x in sources):
            return None
        if is_op(node, "smidgen::difference") or self._roles.get(node) is Role.RESULT:
            return Quant(1.0)
        low, high = self.ranges[node]
        moves = self._roles.get(node, Role.SHARED) is Role.SHARED or is_op(node, *_CASTS)
        if not moves and max(-low, high) > _LARGEST_RESULT:
            return None
        wide = any(self.exact[x].dtype == torch.int16 for x in sources)  # tables cannot narrow
        wide = wide or bool(node.op == "placeholder" and grid_of(node))
        return whole_quant(low, high, torch.int16 if wide else torch.int8)


def whole_quant(low: float, high: float, narrowest: torch.dtype) -> Quant | None:
    """A step of one that holds this range, if there is any."""
    low, high = min(low, 0), max(high, 0)
    if narrowest == torch.int8 and high - low <= 255:
        return Quant(1.0, min(127 - int(high), 0) + max(-128 - int(low), 0))
    return Quant(1.0, 0, torch.int16) if low >= -32768 and high <= 32767 else None


def _input_range(node: Node) -> Range:
    dtype = dtype_of(node)
    if dtype is None or dtype == torch.bool or dtype.is_complex:
        return 0, 1
    if not is_whole(node):
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if grid := grid_of(node):
        return grid.range
    return (-_EXACT_IN_FLOAT, _EXACT_IN_FLOAT) if is_noted_float(node) else (0, SMALL_NUMBERS - 1)


def _fits(found: Range, dtype: torch.dtype | None) -> bool:
    """Integer dtypes wrap, which we do not copy."""
    if dtype is None or dtype == torch.bool or dtype.is_floating_point or dtype.is_complex:
        return True
    return torch.iinfo(dtype).min <= found[0] and found[1] <= torch.iinfo(dtype).max


def _product(a: Range | None, b: Range | None) -> Range | None:
    corners = [x * y for x in a or () for y in b or ()]
    return (min(corners), max(corners)) if corners else None
