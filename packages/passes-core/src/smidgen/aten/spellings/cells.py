"""One step of a recurrent layer, in typed ops.

Everything inside a step is int16, since its errors build up over time. Those ranges need no
calibration: the weights bound the products, and the gates saturate.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.aten.call import resolvable, step_of
from smidgen.ir.graph import Builder, type_of
from smidgen.ir.ops import Add, Clamp, Linear, Mul, Step, Table, Weights
from smidgen.ir.ops.requantize import requantize, same_width
from smidgen.ir.ops.slice import narrow
from smidgen.ir.types import Quant

SATURATED = 12.0
"""Past this, a sigmoid is within a quarter of an int16 step of 0 or 1."""


class Cell:
    """Builds a step from PyTorch's `weight_ih, weight_hh, bias_ih, bias_hh`.

    `scales` are those of the two weights, where they came quantized. `cell_limit` bounds an
    LSTM's cell state.
    """

    def __init__(
        self,
        b: Builder,
        parameters: Sequence[Tensor],
        scales: Sequence[Tensor | None],
        cell_limit: float | None = None,
    ) -> None:
        self.b = b
        self.parameters = parameters
        self.scales = scales
        self.cell_limit = cell_limit
        self.size = parameters[1].shape[1]

    def step(self, kind: str, x: Node, h: Node, c: Node | None = None) -> list[Node]:
        """The new states."""
        from_input = self._project(x, 0)
        from_state = self._project(h, 1)
        if c is not None:
            return self._lstm(self._gate_sum(from_input, from_state), h, c)
        if kind == "gru":
            return [self._gru(from_input, from_state, h)]
        hidden = self._squash("tanh", self._gate_sum(from_input, from_state))
        return [requantize(self.b, hidden, type_of(h).quant)]

    def _lstm(self, gates: Node, h: Node, c: Node) -> list[Node]:
        b, quant = self.b, type_of(c).quant
        both = self._squash("sigmoid", self._part(gates, 0, 2))
        candidate = self._squash("tanh", self._part(gates, 2))
        output = self._squash("sigmoid", self._part(gates, 3))
        added = b.add(Mul(quant=_wide(c, 1.0)), self._part(both, 0), candidate)
        kept = b.add(Mul(quant=quant), self._part(both, 1), c)
        c = b.add(Add(quant=quant), kept, added)
        if self.cell_limit and not (quant and quant.range[1] <= self.cell_limit):
            c = b.add(Clamp(-self.cell_limit, self.cell_limit, quant), c)
        # A table has 512 intervals, which a wide cell state would spread too thin.
        narrowed = (
            requantize(b, c, _wide(c, SATURATED)) if quant and quant.range[1] > SATURATED else c
        )
        return [b.add(Mul(quant=type_of(h).quant), output, self._squash("tanh", narrowed)), c]

    def _gru(self, from_input: Node, from_state: Node, h: Node) -> Node:
        b, quant = self.b, type_of(h).quant
        gates = self._gate_sum(self._part(from_input, 0, 2), self._part(from_state, 0, 2))
        both = self._squash("sigmoid", gates)
        recalled = b.add(
            Mul(quant=type_of(from_state).quant), self._part(both, 0), self._part(from_state, 2)
        )
        candidate = self._squash("tanh", self._gate_sum(self._part(from_input, 2), recalled))
        spread = _wide(h, 1.0 + (quant.span * quant.scale if quant else 0.0))
        difference = b.add(Add(-1.0, quant=spread), *same_width(b, h, candidate))
        kept = b.add(Mul(quant=spread), self._part(both, 1), difference)
        return b.add(Add(quant=quant), candidate, kept)

    def _project(self, x: Node, side: int) -> Node:
        weight, bias = self.parameters[side], self.parameters[2 + side]
        source = type_of(x).quant
        weights = Weights.of(weight, bias, source, self.scales[side])
        largest = source.span * source.scale if source else 0.0
        bound = float((weight.abs().sum(1) * largest + bias.abs()).max())
        return self.b.add(Linear(weights, quant=_wide(x, max(1.01 * bound, 1.0))), x)

    def _gate_sum(self, a: Node, b: Node) -> Node:
        quant = resolvable(_wide(a, SATURATED), max(step_of(a), step_of(b)))
        return self.b.add(Add(quant=quant), a, b)

    def _squash(self, function: str, x: Node) -> Node:
        return self.b.add(Table((Step(function),), _wide(x, 1.0)), x)

    def _part(self, x: Node, first: int, count: int = 1) -> Node:
        return narrow(self.b, x, {2: range(first * self.size, (first + count) * self.size)})


def _wide(like: Node, bound: float) -> Quant | None:
    """int16 up to `bound`, or None in a float graph."""
    return type_of(like).quant and Quant.covering(-bound, bound, torch.int16)
