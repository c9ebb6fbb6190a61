"""One direction of a recurrent layer, over `x[time, batch, feature]`.

The forms that PyTorch has become its own layers, which compile to a loop. The others are unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.importers.refusals import require_few_steps
from smidgen.importers.shared.movement import split

Activation = Callable[[Tensor], Tensor]
States = tuple[Tensor, ...]


class Parameters(NamedTuple):
    """In PyTorch's order of gates: input, forget, cell, output; or reset, update, new."""

    input_weight: Tensor
    state_weight: Tensor
    input_bias: Tensor
    state_bias: Tensor


@dataclass(frozen=True)
class Lstm:
    """`activations` are for the gates, the cell's input and its output. The states are (h, c)."""

    parameters: Parameters
    activations: Sequence[Activation] = (torch.sigmoid, torch.tanh, torch.tanh)
    peepholes: Sequence[Tensor] = ()
    """For the input, forget and output gates."""
    cell_limit: float | None = None

    def in_pytorch(self, x: Tensor, states: States) -> States | None:
        plain = tuple(self.activations) == Lstm.activations
        if not plain or self.peepholes or self.cell_limit is not None:
            return None
        return torch.lstm(x, states, self.parameters, *_ONE_LAYER)

    def step(self, x: Tensor, h: Tensor, c: Tensor) -> States:
        gate, squash_input, squash_output = self.activations
        from_input, from_state = _projections(self.parameters, x, h)
        enter, forget, new, leave = _gates(from_input + from_state, 4)
        if self.peepholes:
            enter, forget = enter + self.peepholes[0] * c, forget + self.peepholes[1] * c
        c = gate(forget) * c + gate(enter) * squash_input(new)
        if self.cell_limit is not None:
            c = c.clamp(-self.cell_limit, self.cell_limit)
        if self.peepholes:
            leave = leave + self.peepholes[2] * c
        return gate(leave) * squash_output(c), c


@dataclass(frozen=True)
class Gru:
    """`activations` are for the gates and the new state."""

    parameters: Parameters
    activations: Sequence[Activation] = (torch.sigmoid, torch.tanh)
    resets_after: bool = True
    """Whether the reset gate applies after the state's weights, as in PyTorch."""

    def in_pytorch(self, x: Tensor, states: States) -> States | None:
        if tuple(self.activations) != Gru.activations or not self.resets_after:
            return None
        return torch.gru(x, states[0], self.parameters, *_ONE_LAYER)

    def step(self, x: Tensor, h: Tensor) -> States:
        gate, squash = self.activations
        size, (input_weight, weight, input_bias, bias) = h.shape[-1], self.parameters
        gates, new = split(F.linear(x, input_weight, input_bias), -1, [2 * size, size])
        reset, update = _gates(gate(gates + F.linear(h, weight[:-size], bias[:-size])), 2)
        if self.resets_after:
            recalled = reset * F.linear(h, weight[-size:], bias[-size:])
        else:
            recalled = F.linear(reset * h, weight[-size:], bias[-size:])
        candidate = squash(new + recalled)
        return (candidate + update * (h - candidate),)


@dataclass(frozen=True)
class Rnn:
    parameters: Parameters
    activations: Sequence[Activation] = (torch.tanh,)

    def in_pytorch(self, x: Tensor, states: States) -> States | None:
        if tuple(self.activations) != Rnn.activations:
            return None
        return torch.rnn_tanh(x, states[0], self.parameters, *_ONE_LAYER)

    def step(self, x: Tensor, h: Tensor) -> States:
        from_input, from_state = _projections(self.parameters, x, h)
        return (self.activations[0](from_input + from_state),)


# With biases, one layer, no dropout, not in training, one direction, time first.
_ONE_LAYER = (True, 1, 0.0, False, False, False)


def recur(cell: Lstm | Gru | Rnn, x: Tensor, states: States, *, reverse: bool = False) -> States:
    """Every step's hidden state, then each final state. States are `[1, batch, hidden]`."""
    require_few_steps(len(x))
    x = x.flip(0) if reverse else x
    results = cell.in_pytorch(x, states)
    if results is None:
        steps = []
        for time in range(len(x)):
            states = cell.step(x.narrow(0, time, 1), *states)
            steps.append(states[0])
        results = torch.cat(steps), *states
    sequence, *finals = results
    return sequence.flip(0) if reverse else sequence, *finals


def _projections(parameters: Parameters, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    return (
        F.linear(x, parameters.input_weight, parameters.input_bias),
        F.linear(h, parameters.state_weight, parameters.state_bias),
    )


def _gates(x: Tensor, count: int) -> States:
    return split(x, -1, [x.shape[-1] // count] * count)
