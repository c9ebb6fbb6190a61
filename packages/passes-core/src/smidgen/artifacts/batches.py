"""Running a graph with static shapes on a batch of another size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from smidgen.errors import SmidgenError
from smidgen.ir import Port, Signature, TensorType, TypedGraph, type_of
from smidgen.ir.ops.embedding import noise_limit


@dataclass(frozen=True)
class Batch:
    """Inputs cut into samples of the compiled size.

    Attributes:
        samples: For each run, one tensor per input.
        rows: The size of the batch that was given; None if it needed no cutting.
        step: The size of the batch that was compiled.
    """

    samples: list[list[Tensor]]
    rows: int | None = None
    step: int = 1

    def join(self, results: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """The outputs for the whole batch."""
        if self.rows is None:
            return list(results[0])
        joined = [torch.cat(parts) for parts in zip(*results, strict=True)]
        return [tensor[: self.rows * len(tensor) // self._padded_rows] for tensor in joined]

    @property
    def _padded_rows(self) -> int:
        return len(self.samples) * self.step


def split(inputs: Sequence[Tensor], graph: TypedGraph) -> Batch:
    """Cut inputs along their first axis. A short last sample repeats its last row."""
    signature = graph.signature
    pairs = list(zip(inputs, signature.inputs, strict=True))
    if all(tensor.shape == port.shape for tensor, port in pairs):
        return Batch([list(inputs)])
    for tensor, port in pairs:
        if tensor.dim() != len(port.shape) or tensor.shape[1:] != port.shape[1:]:
            raise _wrong_shape(tensor, port)
    sizes = {(len(tensor), port.shape[0]) if port.shape else None for tensor, port in pairs}
    if len(sizes) > 1:
        raise _not_a_batch(inputs, signature, "the inputs do not share one batch axis")
    rows, step = len(inputs[0]), signature.inputs[0].shape[0]
    if not rows:
        raise SmidgenError("the inputs have no samples", "give at least one")
    if any(port.shape[:1] != (step,) for port in signature.outputs):
        raise _not_a_batch(inputs, signature, "an output does not start with the batch axis")
    if signature.time_first:
        raise _not_a_batch(inputs, signature, "the first axis is a recurrent layer's time")
    if step > 1 and _mixes_rows(graph):
        raise _not_a_batch(inputs, signature, "the first axis is no batch: its rows interact")
    picks = torch.arange(rows + -rows % step).clamp(max=rows - 1).split(step)
    return Batch([[tensor[pick] for tensor in inputs] for pick in picks], rows, step)


def _mixes_rows(graph: TypedGraph) -> bool:
    """Whether other rows change the first or last row's result, as along a sequence's time axis."""
    generator = torch.Generator().manual_seed(0)
    ports = zip(graph.signature.inputs, graph.inputs, strict=True)
    probe = [_random_input(graph, port, type_of(node), generator) for port, node in ports]

    def results(inputs: Sequence[Tensor], row: int) -> list[Tensor]:
        return [tensor[row] for tensor in graph.decode(graph.execute(graph.encode(inputs)))]

    return any(
        not torch.allclose(among_others, among_copies, atol=1e-6, equal_nan=True)
        for row in (0, -1)
        for among_others, among_copies in zip(
            results(probe, row), results([x[row].expand_as(x) for x in probe], row), strict=True
        )
    )


def _random_input(
    graph: TypedGraph, port: Port, stored: TensorType, generator: torch.Generator
) -> Tensor:
    if not port.dtype.is_floating_point:
        limit = noise_limit(graph, port, stored)
        return torch.randint(limit, port.shape, generator=generator).to(port.dtype)
    return torch.empty(port.shape).uniform_(
        *(stored.quant.range if stored.quant else (-1, 1)), generator=generator
    )


def _wrong_shape(tensor: Tensor, port: Port) -> SmidgenError:
    shape = tuple(tensor.shape)
    remedy = "give inputs of the example input's size; only the batch size may differ"
    if port.camera:
        remedy = f"give the bytes of {port.camera}"
    elif shape == port.shape[1:]:
        remedy = "add the batch axis, as x[None] does"
    elif len(shape) > 2 and (shape[-1], *shape[1:-1]) == port.shape[1:]:
        remedy = "they look channels-last: give PyTorch's order, as x.movedim(-1, 1) does"
    return SmidgenError(
        f"input '{port.name}' has shape {shape}, but the model was compiled for {port.shape}",
        remedy,
    )


def _not_a_batch(inputs: Sequence[Tensor], signature: Signature, reason: str) -> SmidgenError:
    given = ", ".join(str(tuple(tensor.shape)) for tensor in inputs)
    compiled = ", ".join(str(port.shape) for port in signature.inputs)
    return SmidgenError(
        f"the model was compiled for {compiled} and cannot loop over {given}: {reason}",
        "run it on one input of the compiled size at a time",
    )
