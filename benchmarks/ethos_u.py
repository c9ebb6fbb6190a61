"""The MLPerf Tiny models on Ethos-U NPUs: Vela's cycles and SRAM, equal bits and accuracy.

    python -m benchmarks.ethos_u --data DIR --baselines DIR    published weights, beside the peers
    python -m benchmarks.ethos_u                               random weights

The VGF runs too if SMIDGEN_VULKAN_PREFIX is set. Command streams run on the interpreter.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import mlperf_tiny
from benchmarks.checks import accuracy_row, require_same_bits
from benchmarks.npu_figures import Figures, print_figures, print_layers, read_baselines
from benchmarks.tables import print_table
from smidgen import arm
from smidgen.quantizer import import_model

NPUS = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")
CHECKED_SAMPLES = 8
LARGEST_RATIOS = {"cycles": 1.02, "sram_bytes": 1.05}


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    baselines = read_baselines(options.baselines if options.data else None)
    if not options.data:
        print("No --data was given: the weights are random, so there are no peers or accuracy.")
    with_vgf = bool(os.environ.get("SMIDGEN_VULKAN_PREFIX"))
    figures, accuracies = [], []
    for name in options.model or mlperf_tiny.NAMES:
        benchmark = mlperf_tiny.load(name, options.data)
        graph = import_model(
            benchmark.model,
            benchmark.example_inputs,
            calibration=[benchmark.calibration],
            quantizer=arm.EthosUQuantizer(),
            channels_last=True,
        ).graph
        # The published autoencoder for TFLite has per-tensor weights, which need fewer scales.
        peer = "tflite" if name in mlperf_tiny.CNNS else "executorch"
        builds = []
        for target in NPUS:
            build = arm.compile_graph(
                graph, target=target, remove_constant_channels=not options.keep_channels
            )
            for place in ("tosa", "npu"):
                require_same_bits(build, benchmark, place, CHECKED_SAMPLES)
            builds.append(build)
            figures.append(Figures(name, build.report, peer, baselines))
            if options.profile:
                print_layers(figures[-1])
        if with_vgf:
            vgf = arm.compile_graph(graph, target="vgf")
            require_same_bits(vgf, benchmark, "vgf", CHECKED_SAMPLES)
        if options.data and not options.quick:
            on_npus = [accuracy_row(each, benchmark, "npu")[-1] for each in builds]
            accuracies.append([*accuracy_row(builds[0], benchmark, "reference"), *on_npus])
    print_figures(figures)
    places = "The VGF, the TOSA reference model" if with_vgf else "The TOSA reference model"
    print(f"\n{places} and each command stream gave the reference's bits.")
    if accuracies:
        header = "Model", "Samples", "Metric", "Float", "Reference", *NPUS
        print_table("Accuracy", header, accuracies)
    if misses := [miss for each in figures for miss in each.misses(**LARGEST_RATIOS)]:
        sys.exit("\n".join(misses))


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.ethos_u",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--data", type=Path, help="a folder with the models' weights and samples")
    add("--baselines", type=Path, help="a folder with the peers' figures in totals.json")
    add("--model", action="append", choices=mlperf_tiny.NAMES, help="only this one; may repeat")
    add("--profile", action="store_true", help="print each layer's cycles too")
    add("--quick", action="store_true", help="skip accuracy")
    add("--keep-channels", action="store_true", help="do not remove constant channels")
    options = parser.parse_args(arguments)
    for folder in filter(None, (options.data, options.baselines)):
        if not folder.is_dir():
            parser.error(f"there is no folder {folder}")
    return options


if __name__ == "__main__":
    main()
