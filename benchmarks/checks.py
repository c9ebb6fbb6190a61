"""Whether a build computes the right thing: the reference's bits, and the float model's answers."""

from __future__ import annotations

import sys

import torch

from benchmarks import mlperf_tiny
from benchmarks.mlperf_tiny import Benchmark
from smidgen.artifacts import Build


def require_same_bits(build: Build, benchmark: Benchmark, on: str, count: int) -> None:
    """Exit unless the first `count` evaluation samples give the reference's bits."""
    samples = [build.graph.encode([x]) for x in benchmark.evaluation[:count].split(1)]
    for ours, reference in zip(build.execute(samples, on), build.execute(samples), strict=True):
        if not all(map(torch.equal, ours, reference)):
            sys.exit(f"{benchmark.name} for {build.report.target} differs on {on}")


def accuracy_row(build: Build, benchmark: Benchmark, on: str) -> list[object]:
    """The model, the sample count, the metric, and that for the float model and for the build."""
    x = benchmark.evaluation
    with torch.no_grad():
        outputs = benchmark.model(x), build.run(x, on=on)
    if benchmark.name not in mlperf_tiny.CNNS:
        errors = [float((y - x).square().mean()) for y in outputs]
        return [benchmark.name, len(x), "mean squared error", *errors]
    labelled = benchmark.labels is not None
    wanted = benchmark.labels if labelled else outputs[0].argmax(1)
    rates = [100 * float((y.argmax(1) == wanted).double().mean()) for y in outputs]
    return [benchmark.name, len(x), "top-1, %" if labelled else "float's class, %", *rates]
