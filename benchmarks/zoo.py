"""Four timm models on the Ethos-U55 and U85, and the two MobileNets on an emulated Cortex-M55.

    python -m benchmarks.zoo [--baselines DIR] [--executorch PYTHON]

With --executorch it also times both compilers on the transformer, which takes minutes.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks import compile_time, timm_models
from benchmarks.checks import require_same_bits
from benchmarks.mlperf_tiny import Benchmark
from benchmarks.npu_figures import Figures, print_figures, read_baselines
from benchmarks.tables import print_table
from smidgen import arm, cortex_m
from smidgen.ir import TypedGraph
from smidgen.quantizer import import_model

NPUS = ("ethos-u55-128", "ethos-u85-256")
EXECUTORCH_RAM = {"mobilenetv2_100": 1_509_744, "mobilenetv3_small_100": 627_200}
"""What ExecuTorch 1.6.0 plans for a Cortex-M, in bytes."""

LARGEST_RAM_SHARE = 0.85
LARGEST_TIME_SHARE = 0.1
TRANSFORMER = timm_models.NAMES[3]


def on_cortex_m55(graph: TypedGraph, benchmark: Benchmark) -> tuple[int, int]:
    """Arena plus stack, and instructions."""
    optimized = cortex_m.CortexMPassManager("cortex-m55").transform(graph.copy())
    build = cortex_m.compile_graph(optimized, target="cortex-m55")
    require_same_bits(build, benchmark, "qemu", 1)
    report = build.report
    assert report.arena_bytes and report.stack_bytes and report.instructions
    return report.arena_bytes + report.stack_bytes, report.instructions


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.zoo",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--baselines", type=Path, help="a folder with ExecuTorch's figures in totals.json")
    add("--executorch", type=Path, metavar="PYTHON", help="of an environment with ExecuTorch")
    add("--model", action="append", choices=timm_models.NAMES, help="only this one; may repeat")
    options = parser.parse_args()
    baselines, names = read_baselines(options.baselines), options.model or timm_models.NAMES
    figures, on_cpu, misses = [], [], []
    for name in names:
        benchmark = timm_models.load(name)
        graph = import_model(
            benchmark.model,
            benchmark.example_inputs,
            calibration=benchmark.calibration.split(1),
            channels_last=True,
        ).graph
        for target in NPUS:
            build = arm.compile_graph(graph, target=target)
            figures.append(Figures(name, build.report, "executorch", baselines))
            misses += figures[-1].misses(cycles=1, sram_bytes=1)
        require_same_bits(build, benchmark, "tosa", 1)
        if theirs := EXECUTORCH_RAM.get(name):
            ram, instructions = on_cortex_m55(graph, benchmark)
            on_cpu.append([name, instructions, ram, theirs, ram / theirs])
            if ram > LARGEST_RAM_SHARE * theirs:
                misses.append(f"{name}: over {LARGEST_RAM_SHARE:.0%} of ExecuTorch's RAM")
    print_figures(figures)
    if on_cpu:
        header = "Model", "Instructions", "Arena and stack", "ExecuTorch's arena", "Ratio"
        print_table("Bit-exact on QEMU's Cortex-M55", header, on_cpu)
    timed = options.executorch and TRANSFORMER in names
    if timed and compile_time.compare([TRANSFORMER], options.executorch) > LARGEST_TIME_SHARE:
        misses.append(f"{TRANSFORMER}: over {LARGEST_TIME_SHARE:.0%} of ExecuTorch's CPU time")
    if misses:
        sys.exit("\n".join(misses))


if __name__ == "__main__":
    main()
