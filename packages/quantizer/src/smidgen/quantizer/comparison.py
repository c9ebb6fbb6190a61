"""Comparing an integer graph with the float model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from smidgen.artifacts.accuracy import BEST_SNR_DB, OutputAccuracy
from smidgen.aten.toolkit import is_float, run_graph
from smidgen.ir.graph import TypedGraph

Samples = Sequence[Sequence[Tensor]]


@dataclass
class Energy:
    """Sums of squares of a signal and of the error in it."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, expected: Tensor, found: Tensor) -> None:
        expected = expected.double().flatten()
        error = (found.flatten() - expected)[expected.isfinite()]
        self.signal += float(expected.nan_to_num(0, 0, 0).square().sum())
        self.noise += float(error.square().sum())

    @property
    def snr_db(self) -> float:
        if not self.noise or not self.signal:
            return -BEST_SNR_DB if self.noise else BEST_SNR_DB
        return max(-BEST_SNR_DB, min(10 * math.log10(self.signal / self.noise), BEST_SNR_DB))


def float_outputs(module: GraphModule, samples: Samples, visit: Any = None) -> list[list[Tensor]]:
    results = (run_graph(module, sample, visit) for sample in samples)
    return [[x for x in outputs if isinstance(x, Tensor)] for outputs in results]


def integer_outputs(graph: TypedGraph, samples: Samples) -> list[list[Tensor]]:
    return [graph.decode(graph.execute(graph.encode(sample))) for sample in samples]


def compare_outputs(
    names: Sequence[str], expected: Samples, found: Samples
) -> list[OutputAccuracy]:
    return [
        _compare(name, torch.stack([x[i] for x in expected]), torch.stack([x[i] for x in found]))
        for i, name in enumerate(names)
    ]


def _compare(name: str, expected: Tensor, found: Tensor) -> OutputAccuracy:
    if not expected.is_floating_point():
        return OutputAccuracy(name, None, float((expected == found).double().mean()))
    energy, agreement = Energy(), None
    energy.add(expected, found)
    if expected.dim() == 3 and expected.shape[-1] > 1:  # samples of [batch, class]
        agreement = float((expected.argmax(-1) == found.argmax(-1)).double().mean())
    return OutputAccuracy(name, energy.snr_db, agreement)


def compare_layers(
    module: GraphModule, graph: TypedGraph, typed: Mapping[Node, Node], samples: Samples
) -> dict[Node, float]:
    """The signal-to-noise ratio at each float node of `typed`, which maps them into `graph`."""
    energies = {node: Energy() for node in typed if is_float(node)}
    wanted = {typed[node] for node in energies}
    for sample in samples:
        values: dict[Node, Any] = {}

        def keep(node: Node, value: Any, values: dict[Node, Any] = values) -> None:
            if node in wanted:
                values[node] = value

        def compare(node: Node, result: Any, values: dict[Node, Any] = values) -> Any:
            if node in energies and typed[node] in values:
                energies[node].add(result, values[typed[node]].real)
            return result

        graph.execute(graph.encode(sample), keep)
        run_graph(module, sample, compare)
    return {node: energy.snr_db for node, energy in energies.items() if energy.signal}
