"""Recurrent layers over a sequence."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from smidgen.aten.spellings.recurrent import alongside, recurrent
from smidgen.importers.quantization import dequantized, rounded, scales_of
from smidgen.importers.recorder import known
from smidgen.importers.refusals import require_few_steps, unsupported
from smidgen.importers.shared.recurrent import Lstm, Parameters, Rnn, recur
from smidgen.importers.table import Table
from smidgen.importers.tflite.operators.elementwise import activation
from smidgen.importers.tflite.operators.results import declared_result
from smidgen.importers.walk import Place
from smidgen.ir.types import Quant

table = Table()

STATE_REMEDY = "export the model with its state as inputs and outputs"

_INPUT_WEIGHTS, _STATE_WEIGHTS, _PEEPHOLES = slice(0, 4), slice(4, 8), slice(8, 11)
_BIASES, _PROJECTION, _STATES, _NORMS = slice(11, 15), slice(15, 17), slice(17, 19), slice(19, None)
"""Where an LSTM's inputs are, after the sequence."""


def _start_from_zero(x: Tensor, at: Place) -> None:
    """The runtime keeps a layer's state until the firmware resets it.

    No file says whether the firmware does. Over a single step, a layer is of use only if not.
    """
    if len(x) == 1:
        raise unsupported(
            "it takes one step in each run, and keeps its state between", STATE_REMEDY
        )
    text = (
        "starts from a zero state in every run. TFLite Micro does so only if the firmware resets "
        "the interpreter before each run, and otherwise goes on from the last state."
    )
    at.note(text)
    logging.getLogger("smidgen").warning("Layer '%s' %s", at.layer.name, text)


@table.add("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(
    x: Tensor,
    *inputs: Any,
    fused_activation_function: int,
    cell_clip: float,
    time_major: bool,
    diagonal_recurrent_tensors: bool = False,
    at: Place,
) -> Tensor:
    extras = [*inputs[_PROJECTION], *inputs[_NORMS]]
    if diagonal_recurrent_tensors or inputs[0] is None or any(x is not None for x in extras):
        raise unsupported("it has a projection, layer norms, coupled gates or diagonal weights")
    x = x if time_major else x.transpose(0, 1)
    _start_from_zero(x, at)
    bias = torch.cat(inputs[_BIASES])
    weights = _stacked(inputs[_INPUT_WEIGHTS]), _stacked(inputs[_STATE_WEIGHTS])
    parameters = Parameters(*weights, bias, torch.zeros_like(bias))
    squash = activation(fused_activation_function)
    peepholes = [weight for weight in inputs[_PEEPHOLES] if weight is not None]
    # A cell state grows by less than 1 in each step.
    never_clips = cell_clip <= 0 or (squash is torch.tanh and cell_clip >= len(x))
    cell = Lstm(
        parameters, (torch.sigmoid, squash, squash), peepholes, None if never_clips else cell_clip
    )
    zeros = torch.zeros(1, x.shape[1], len(bias) // 4)
    quant = declared_result(at).quant
    if quant:
        cell_quant = at.network.variables[at.layer.inputs[1:][_STATES][1]].quant
        sequence = _quantized_lstm(cell, x, zeros, quant, cell_quant)
    else:
        sequence = recur(cell, x, (zeros, zeros))[0]
    return sequence if time_major else sequence.transpose(0, 1)


def _quantized_lstm(
    cell: Lstm, x: Tensor, zeros: Tensor, quant: Quant, cell_quant: Quant | None
) -> Tensor:
    """The gates are int16 with ranges of the compiler's own, as they are in the runtime."""
    if not cell.kind or cell_quant is None:
        raise unsupported("it is quantized, and has peepholes or another activation than tanh")
    limit = min(cell.cell_limit or math.inf, cell_quant.range[1])
    require_few_steps(len(x))
    sequence, last_cell, _ = recurrent(x, zeros, zeros, cell.parameters, "lstm", False, limit)
    # The cell state takes its quantization from the last one, which must therefore stay in use.
    result: Tensor = alongside(rounded(sequence, quant), rounded(last_cell, cell_quant))[0]
    return rounded(result, quant)


def _stacked(gates: Sequence[Tensor]) -> Tensor:
    """The four gates' weights as one matrix, in which each keeps its codes and its scale."""
    real = torch.cat([known(gate, "weights") for gate in gates])
    given = [scales_of(gate) for gate in gates]
    if any(scales is None for scales in given):
        return real
    scales = torch.cat([s.expand(len(gate)) for s, gate in zip(given, gates, strict=True)])
    codes = (real / scales[:, None]).nan_to_num().round().to(torch.int8)
    return dequantized(codes, scales, torch.zeros(1), 0)


@table.add("UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(
    x: Tensor,
    input_weight: Tensor,
    state_weight: Tensor,
    bias: Tensor,
    state: Tensor,
    *,
    fused_activation_function: int,
    time_major: bool,
    at: Place,
) -> Tensor:
    x = x if time_major else x.transpose(0, 1)
    _start_from_zero(x, at)
    parameters = Parameters(input_weight, state_weight, bias, torch.zeros_like(bias))
    cell = Rnn(parameters, [activation(fused_activation_function)])
    sequence = recur(cell, x, (torch.zeros(1, x.shape[1], len(bias)),))[0]
    return sequence if time_major else sequence.transpose(0, 1)
