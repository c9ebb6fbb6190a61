"""Branches, loops and functions, which are unrolled, and sequences, which are lists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from smidgen.importers.network import Network
from smidgen.importers.onnx.reader import CALL
from smidgen.importers.recorder import integer, integers, known
from smidgen.importers.refusals import require_few_steps, unsupported
from smidgen.importers.shared import movement
from smidgen.importers.shared.control import choose
from smidgen.importers.table import Table
from smidgen.importers.walk import Place

table = Table()


@table.add(CALL)
def _call(*inputs: Any, body: Network, at: Place) -> tuple[Any, ...]:
    return at.run(body, [*inputs, *[None] * (len(body.inputs) - len(inputs))])


@table.add("If")
def _if(condition: Tensor, *, then_branch: Network, else_branch: Network, at: Place) -> Any:
    return choose(condition, lambda: at.run(then_branch), lambda: at.run(else_branch))


@table.add("Loop")
def _loop(
    count: Tensor | None, condition: Tensor | None = None, *initial: Any, body: Network, at: Place
) -> tuple[Any, ...]:
    most = math.inf if count is None else integer(count, "number of rounds")
    goes_on = torch.tensor(True) if condition is None else condition
    carried, rounds = list(initial), list[list[Tensor]]()
    while len(rounds) < most and (condition is None or bool(known(goes_on, "number of rounds"))):
        require_few_steps(len(rounds) + 1)
        goes_on, *results = at.run(body, [torch.tensor(len(rounds)), goes_on, *carried])
        carried = results[: len(initial)]
        rounds.append(results[len(initial) :])
    return *carried, *map(torch.stack, zip(*rounds, strict=True))


@table.add("Scan")
def _scan(
    *inputs: Tensor,
    body: Network,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    at: Place,
) -> tuple[Any, ...]:
    if at.layer.opset < 9:
        raise unsupported("it is the Scan of opset 8", "export the model with a later opset")
    carried, sequences = list(inputs[:-num_scan_inputs]), []
    for index, x in enumerate(inputs[-num_scan_inputs:]):
        axis = _entry(scan_input_axes, index)
        require_few_steps(x.shape[axis])
        steps = [x.select(axis, time) for time in range(x.shape[axis])]
        sequences.append(steps[::-1] if _entry(scan_input_directions, index) else steps)
    rounds = []
    for step in zip(*sequences, strict=True):
        results = list(at.run(body, [*carried, *step]))
        rounds.append(results[len(carried) :])
        carried = results[: len(carried)]
    stacked = []
    for index, parts in enumerate(zip(*rounds, strict=True)):
        ordered = parts[::-1] if _entry(scan_output_directions, index) else parts
        stacked.append(torch.stack(ordered, _entry(scan_output_axes, index)))
    return *carried, *stacked


def _entry(values: Sequence[int], index: int) -> int:
    return values[index] if values else 0


@table.add("SequenceEmpty")
def _sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@table.add("SequenceConstruct")
def _sequence_construct(*parts: Tensor) -> list[Tensor]:
    return list(parts)


@table.add("SequenceInsert")
def _sequence_insert(
    parts: list[Tensor], x: Tensor, position: Tensor | None = None
) -> list[Tensor]:
    place = len(parts) if position is None else integer(position, "position")
    return [*parts[:place], x, *parts[place:]]


@table.add("SequenceAt")
def _sequence_at(parts: list[Tensor], position: Tensor) -> Tensor:
    return parts[integer(position, "position")]


@table.add("SequenceLength")
def _sequence_length(parts: list[Tensor]) -> Tensor:
    return torch.tensor(len(parts))


@table.add("SplitToSequence")
def _split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is not None and split.dim():
        return list(movement.split(x, axis, integers(split, "sizes")))
    size = 1 if split is None else integer(split, "sizes")
    require_few_steps(x.shape[axis] // size)
    starts = range(0, x.shape[axis], size)
    parts = [movement.sliced(x, axis, slice(start, start + size)) for start in starts]
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else parts


@table.add("ConcatFromSequence")
def _concat_from_sequence(parts: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(parts, axis) if new_axis else movement.joined(parts, axis)
