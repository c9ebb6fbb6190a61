"""The loop of a recurrent layer."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from smidgen.ir.graph import Builder, Interpreter, TypedGraph, operands, type_of, types_of
from smidgen.ir.op import Op, require
from smidgen.ir.ops.concat import concat
from smidgen.ir.ops.slice import narrow
from smidgen.ir.types import TensorType, Value


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Runs `body(sequence[t : t + 1], *states) -> states` for each `t` along axis 0.

    Its inputs are the sequence and the initial states, each of which has a leading unit axis.
    Its results are the first state after every step, joined along axis 0 in the sequence's
    order, and then each final state. With `reverse`, `t` runs backwards.
    """

    body: TypedGraph
    reverse: bool = False

    @property
    def is_pure(self) -> bool:
        return all(op.is_pure for _, op in self.body.ops(Op))

    def infer(self, sequence: TensorType, *states: TensorType) -> tuple[TensorType, ...]:
        step = sequence.with_shape((1, *sequence.shape[1:]))
        require([*map(type_of, self.body.inputs)] == [step, *states], "its body takes other types")
        require([*map(type_of, self.body.outputs)] == [*states], "its body changes a state's type")
        require(all(state.shape[0] == 1 for state in states), "a state lacks the step axis")
        return states[0].with_shape((sequence.shape[0], *states[0].shape[1:])), *states

    def __call__(self, sequence: Value, *states: Value) -> tuple[Value, ...]:
        current, history = [state.data for state in states], {}
        body, steps = Interpreter(self.body), sequence.data.split(1)
        for t in self._times(len(steps)):
            current = body.run([steps[t], *current])
            history[t] = current[0]
        joined = torch.cat([history[t] for t in sorted(history)])
        finals = (Value(data, state.quant) for data, state in zip(current, states, strict=True))
        return Value(joined, states[0].quant), *finals

    def unroll(self, b: Builder, sequence: Node, *states: Node) -> list[Node]:
        """Add one copy of the body per step, and return the results."""
        current, history = list(states), {}
        for t in self._times(type_of(sequence).shape[0]):
            current = b.inline(self.body, narrow(b, sequence, {0: range(t, t + 1)}), *current)
            history[t] = current[0]
        return [concat(b, [history[t] for t in sorted(history)], 0), *current]

    def macs(self, *inputs: TensorType) -> int:
        per_step = sum(op.macs(*map(type_of, operands(node))) for node, op in self.body.ops(Op))
        return per_step * inputs[0].shape[0]

    def _times(self, steps: int) -> range:
        return range(steps - 1, -1, -1) if self.reverse else range(steps)


def turns_of(scan: Node) -> int:
    """How often the body of a `Scan` node runs."""
    return types_of(scan)[0].shape[0]
