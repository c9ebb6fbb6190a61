"""Running a command stream as it is compiled, because Vela gets some valid TOSA wrong."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.arm.ethos_u.interpreter import CommandStream, StreamError, stream_runner
from smidgen.arm.partitions import Partition
from smidgen.ir import BOOLEAN, Port, TensorType, TypedGraph, Value, type_of
from smidgen.ir.ops.embedding import noise_limit
from smidgen.ir.state import with_state

_SPREADS = 1.0, 0.1
"""Of the random codes. The whole range saturates some models, which would hide a fault."""


class CommandStreamCheck:
    """The reference's value of each node of a graph, for a sample and for random codes."""

    def __init__(self, graph: TypedGraph, sample: Sequence[Tensor] | None) -> None:
        samples = [random_sample(graph, spread, seed) for seed, spread in enumerate(_SPREADS, 1)]
        if sample is not None:
            samples.append(_with_initial_state(graph, sample))
        self._runs: list[dict[Node, Tensor]] = []
        for buffers in samples:
            self._runs.append({})
            graph.execute(buffers, partial(_keep, self._runs[-1]))

    def require_exact(self, partition: Partition, stream: CommandStream) -> None:
        """Raise a `StreamError` unless the stream of a part of the graph gives the same bits."""
        inputs = [[values[node] for node in partition.inputs] for values in self._runs]
        with stream_runner(stream, [*map(type_of, partition.outputs)]) as run:
            results = run(inputs)
        wrong = count = 0
        for values, buffers in zip(self._runs, results, strict=True):
            for node, found in zip(partition.outputs, buffers, strict=True):
                wrong += int((found != values[node]).sum())
                count += found.numel()
        if wrong:
            raise StreamError(f"{wrong:,} of {count:,} values differ from the reference")


def _with_initial_state(graph: TypedGraph, sample: Sequence[Tensor]) -> list[Tensor]:
    if len(sample) == len(graph.inputs):
        return list(sample)
    return with_state(graph.signature, sample, [state.initial for state in graph.signature.state])


def _keep(values: dict[Node, Tensor], node: Node, value: Any) -> None:
    if isinstance(value, Value):
        values[node] = value.data


def random_sample(graph: TypedGraph, spread: float = 1.0, seed: int = 0) -> list[Tensor]:
    """Valid input buffers, whose codes take this fraction of their range around zero."""
    generator = torch.Generator().manual_seed(seed)

    def buffer(port: Port, stored: TensorType) -> Tensor:
        if stored.quant == BOOLEAN or not port.dtype.is_floating_point:
            limit = noise_limit(graph, port, stored)
            return port.encode(torch.randint(limit, port.shape, generator=generator), stored)
        if stored.quant is None:
            return spread * torch.randn(stored.shape, generator=generator)
        zero = stored.q.zero_point
        low, high = (zero + round((end - zero) * spread) for end in stored.q.limits)
        return torch.randint(low, high + 1, stored.shape, generator=generator).to(stored.dtype)

    ports = zip(graph.signature.inputs, graph.inputs, strict=True)
    return [buffer(port, type_of(node)) for port, node in ports]
