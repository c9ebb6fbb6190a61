"""Running a saved build on stored samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from smidgen.artifacts import Build, Report, batches, load
from smidgen.artifacts.figures import printable
from smidgen.cli.array_files import ArrayFiles
from smidgen.cli.samples import read_labels, read_samples
from smidgen.cli.terminal import progress
from smidgen.ir import type_of

_MOST_SATURATED = 0.05
_FLOAT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class RunResult:
    """What `smidgen run` found.

    Attributes:
        report: The build's report, with what this run measured.
        on: Where it ran.
        samples: How many times it ran.
        outputs: Each output in PyTorch's form, joined over the samples.
        differing: The samples whose results are not the reference's.
        top1: The share of rows whose highest score is their label's, if there are labels.
        profiled: Whether each layer's instructions were counted.
        warnings: What looks wrong about the inputs.
    """

    report: Report
    on: str
    samples: int
    outputs: list[Tensor]
    differing: list[int]
    top1: float | None
    profiled: bool
    warnings: list[str]


def run_saved(folder: Path, arrays: ArrayFiles | None, on: str, profile: bool) -> RunResult:
    """Run on the arrays, or once on zeros."""
    build = load(folder)
    graph, ports = build.graph, build.graph.signature.inputs
    zeros = [tuple(torch.zeros(port.shape, dtype=port.dtype) for port in ports)]
    first = type_of(graph.inputs[0])
    camera = first.quant if first.dtype == torch.uint8 else None
    samples = read_samples(arrays, ports, camera) if arrays else zeros
    runs = [batches.split(sample, graph) for sample in samples]
    buffers = [graph.encode(run.samples[0]) for run in runs]
    progress.info("Running on %s", on)
    results = build.execute(buffers, on)
    differing = []
    if on != "reference":
        progress.info("Comparing with the reference")
        pairs = enumerate(zip(results, build.execute(buffers), strict=True))
        differing = [index for index, pair in pairs if not all(map(_agree, *pair))]
    if profile:
        progress.info("Counting each layer's instructions")
        build.report = build.measure(buffers[:1], profile=True)
    decoded = [run.join([graph.decode(found)]) for run, found in zip(runs, results, strict=True)]
    outputs = [_joined(parts) for parts in zip(*decoded, strict=True)]
    warnings = _saturation_warnings(build, samples)
    top1 = _top1(outputs, read_labels(arrays, ports, len(outputs[0]))) if arrays else None
    return RunResult(build.report, on, len(runs), outputs, differing, top1, profile, warnings)


def _top1(outputs: Sequence[Tensor], labels: Tensor | None) -> float | None:
    scores = outputs[0]
    classifies = len(outputs) == 1 and scores.dim() == 2 and scores.is_floating_point()
    if labels is None or not classifies or scores.shape[1] <= max(int(labels.max()), 1):
        return None
    return float((scores.argmax(1) == labels).double().mean())


def _agree(found: Tensor, expected: Tensor) -> bool:
    found = found.reshape(expected.shape)
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    margin = _FLOAT_TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=margin, equal_nan=True)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_1d(part) for part in parts])


def _saturation_warnings(build: Build, samples: Sequence[Sequence[Tensor]]) -> list[str]:
    """Inputs that were scaled otherwise than the calibration samples give nonsense quietly."""
    warnings = []
    for index, node in enumerate(build.graph.inputs):
        if quant := type_of(node).quant:
            low, high = quant.range
            values = _joined([sample[index] for sample in samples]).float()
            outside = (values < low - quant.scale) | (values > high + quant.scale)
            if (share := float(outside.float().mean())) > _MOST_SATURATED:
                name = printable(build.graph.signature.inputs[index].name)
                warnings.append(
                    f"{share:.0%} of input '{name}' lies outside {low:.4g} to {high:.4g} and is "
                    "clipped; prepare inputs as the calibration samples were"
                )
    return warnings
