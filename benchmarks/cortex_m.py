"""The MLPerf Tiny models on emulated Cortex-M cores: instructions, RAM and flash.

    python -m benchmarks.cortex_m --data DIR --baselines DIR   published weights, beside CMSIS-NN
    python -m benchmarks.cortex_m                              random weights, against the record
    python -m benchmarks.cortex_m --record                     write that record anew

Every run must give the reference's bits. The counts are QEMU's instructions, not cycles.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import mlperf_tiny, recorded
from benchmarks.checks import accuracy_row, require_same_bits
from benchmarks.mlperf_tiny import Benchmark
from benchmarks.tables import print_table
from smidgen.artifacts import Build, Report
from smidgen.cortex_m import CortexMPassManager, CortexMQuantizer
from smidgen.cortex_m.compiler import Settings, build_converted
from smidgen.cortex_m.targets import find_target
from smidgen.ir import TypedGraph
from smidgen.quantizer import import_model

CORES = ("cortex-m0plus", "cortex-m4", "cortex-m55")
CHECKED_SAMPLES = 2

Baselines = dict[str, dict[str, dict[str, int]]]
"""CMSIS-NN's figures by core, model and name."""


@dataclass(frozen=True)
class Measurement:
    """One model on one core. `removal` says whether constant channels were removed."""

    model: str
    core: str
    removal: bool
    report: Report

    @property
    def instructions(self) -> int:
        assert self.report.instructions is not None
        return self.report.instructions

    @property
    def ram_bytes(self) -> int:
        """The arena and the stack."""
        assert self.report.arena_bytes is not None and self.report.stack_bytes is not None
        return self.report.arena_bytes + self.report.stack_bytes


def imported_graph(benchmark: Benchmark) -> TypedGraph:
    """The first half of `cortex_m.compile`, which is the same for every core."""
    return import_model(
        benchmark.model,
        benchmark.example_inputs,
        calibration=[benchmark.calibration],
        quantizer=CortexMQuantizer(),
        channels_last=True,
    ).graph


def build_for(graph: TypedGraph, core: str, optimize: str, *, removal: bool) -> Build:
    """The second half of `cortex_m.compile`."""
    settings = Settings(find_target(core), "tiny", optimize)
    manager = CortexMPassManager(core, optimize=optimize, remove_constant_channels=removal)
    return build_converted(manager.transform(graph.copy()), settings, None)


def measure(build: Build, benchmark: Benchmark, *, profile: bool) -> Report:
    """Run on QEMU, which leaves its figures in the report, and insist on the reference's bits."""
    require_same_bits(build, benchmark, "qemu", CHECKED_SAMPLES)
    if profile:
        build.measure([build.graph.encode([benchmark.evaluation[:1]])], profile=True)
    return build.report


def print_profile(measurement: Measurement) -> None:
    rows = (
        [
            layer.layer,
            layer.kernel,
            "x".join(map(str, layer.shape)),
            layer.macs or None,
            layer.instructions,
            layer.instructions / layer.macs if layer.macs and layer.instructions else None,
            layer.constant_bytes,
        ]
        for layer in measurement.report.layers
    )
    header = "Layer", "Kernel", "Output", "MACs", "Instructions", "Per MAC", "Constants"
    removal = "" if measurement.removal else ", without channel removal"
    print_table(f"{measurement.model} on {measurement.core}{removal}", header, rows)


def print_totals(title: str, measurements: Sequence[Measurement], baselines: Baselines) -> None:
    """RAM is arena plus stack here, and CMSIS-NN's leaves out the stack."""
    header = ["Core", "Model", "Instructions", "RAM", "Flash"]
    if baselines:
        header += ["CMSIS-NN instructions", "RAM", "Flash", "Times fewer"]
    rows: list[list[object]] = []
    gains: dict[str, list[float]] = {}
    for each in sorted(measurements, key=lambda each: each.core):
        row = [each.core, each.model, each.instructions, each.ram_bytes, each.report.flash_bytes]
        if theirs := baselines.get(each.core, {}).get(each.model):
            gain = theirs["instructions"] / each.instructions
            row += [theirs["instructions"], theirs["ram_bytes"], theirs["flash_bytes"], gain]
            if each.model in mlperf_tiny.CNNS:
                gains.setdefault(each.core, []).append(gain)
        rows.append(row + [None] * (len(header) - len(row)))
    print_table(title, header, rows)
    means = [
        f"{statistics.geometric_mean(each):.2f} on {core}"
        for core, each in gains.items()
        if len(each) == len(mlperf_tiny.CNNS)
    ]
    if means:
        print(f"\nGeometric mean over the three CNNs: {', '.join(means)}.")


def check_record(measurements: Sequence[Measurement], *, rewrite: bool) -> None:
    counts: recorded.Counts = {}
    for each in measurements:
        counts.setdefault(each.core, {})[each.model] = each.instructions
    if rewrite:
        recorded.update(counts)
        print(f"\nWrote {recorded.RECORD.name}.")
    elif found := recorded.regressions(counts, recorded.read()):
        sys.exit("\n".join([*found, "If that is intended: python -m benchmarks.cortex_m --record"]))
    else:
        print(f"\nNo count is more than {recorded.TOLERANCE:.0%} above its record.")


def builds(graph: TypedGraph, options: argparse.Namespace) -> Iterator[tuple[str, bool, Build]]:
    # Random weights leave no channel constant, so they have nothing to compare.
    for removal in (True, False) if options.data and not options.quick else (True,):
        for core in options.core or CORES:
            yield core, removal, build_for(graph, core, options.optimize, removal=removal)


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cortex_m",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--data", type=Path, help="a folder with the models' weights and samples")
    add("--baselines", type=Path, help="a folder with CMSIS-NN's figures in totals.json")
    add("--model", action="append", choices=mlperf_tiny.NAMES, help="only this one; may repeat")
    add("--core", action="append", help=f"instead of {', '.join(CORES)}; may repeat")
    add("--optimize", choices=("speed", "size"), default="speed")
    add("--profile", action="store_true", help="print each layer's instructions too")
    add("--quick", action="store_true", help="skip accuracy and the runs without channel removal")
    add("--record", action="store_true", help="record the counts for random weights")
    options = parser.parse_args(arguments)
    for folder in filter(None, (options.data, options.baselines)):
        if not folder.is_dir():
            parser.error(f"there is no folder {folder}")
    if options.record and (options.data or options.optimize != "speed"):
        parser.error("the record is for random weights and --optimize speed")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    baselines: Baselines = {}
    if options.baselines:
        baselines = json.loads((options.baselines / "totals.json").read_bytes())["cmsis-nn"]
    if not options.data:
        print("No --data was given: the weights are random, and accuracy is not measured.")
    measurements, accuracies = [], []
    for name in options.model or mlperf_tiny.NAMES:
        benchmark = mlperf_tiny.load(name, options.data)
        for index, (core, removal, build) in enumerate(builds(imported_graph(benchmark), options)):
            report = measure(build, benchmark, profile=options.profile)
            measurements.append(Measurement(name, core, removal, report))
            if options.profile:
                print_profile(measurements[-1])
            if index == 0 and options.data and not options.quick:
                accuracies.append(accuracy_row(build, benchmark, "host"))

    for removal, title in ((True, "Bit-exact on QEMU"), (False, "Without channel removal")):
        if chosen := [each for each in measurements if each.removal == removal]:
            print_totals(title, chosen, baselines)
    if accuracies:
        print_table("Accuracy", ("Model", "Samples", "Metric", "Float", "Generated C"), accuracies)
    if not options.data and options.optimize == "speed":
        gated = [each for each in measurements if options.record or each.core in CORES]
        check_record(gated, rewrite=options.record)


if __name__ == "__main__":
    main()
