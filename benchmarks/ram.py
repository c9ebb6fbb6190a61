"""What a RAM budget costs: arenas, estimated cycles and flash of models that run row by row.

    python -m benchmarks.ram --data DIR --models DIR

`--data` has the MLPerf Tiny weights, and `--models` the published models: `torch/`, `tflite/` and
`onnx/`. Each build with a budget runs on QEMU, where it must give the reference's bits.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks import mcunet, mlperf_tiny
from benchmarks.tables import print_table
from smidgen import cortex_m, importers
from smidgen.artifacts import Report
from smidgen.ir import TypedGraph, type_of

CORES = ("cortex-m0plus", "cortex-m4", "cortex-m55")


class Case(NamedTuple):
    """A model's budgets: with its input in the arena, and with that fetched by rows."""

    budget: int | None = None
    by_rows: int | None = None
    cores: Sequence[str] = CORES[1:]


CASES = {
    "ds_cnn": Case(7_500, None, CORES),
    "resnet8": Case(20_000, None, CORES),
    "mobilenet_v1_025": Case(32_000, 26_000, CORES),
    "mcunet_320kb": Case(120_000, 80_000),
    "mobilenet_v2": Case(230_000, 160_000),
    "ultraface": Case(),
    "blazeface": Case(),
}


def graph_of(name: str, data: Path | None, models: Path) -> TypedGraph:
    """A model, quantized and optimized, with its channels last."""
    model: nn.Module
    if name in mlperf_tiny.NAMES:
        benchmark = mlperf_tiny.load(name, data)
        model, samples = benchmark.model, benchmark.calibration
    elif name == "mobilenet_v2":
        model = importers.load(models / "tflite/mobilenet_v2_100_224_int8.tflite")
        return cortex_m.compile(model, check=False).graph
    elif name == "mcunet_320kb":
        model, samples = mcunet.load(models / "torch"), photographs(mcunet.SIDE, mcunet.SIDE)
    elif name == "ultraface":
        model, samples = (
            importers.load(models / "onnx/ultraface_rfb_320.onnx"),
            photographs(240, 320),
        )
    else:
        model = importers.load(models / "tflite/blazeface_fp16.tflite")
        samples = photographs(128, 128).permute(0, 2, 3, 1)
    options: dict[str, Any] = {
        "precision": "int8",
        "check": False,
        "refine": False,
        "channels_last": name != "blazeface",
    }
    return cortex_m.compile(model, (samples[:1],), calibration=samples.split(1), **options).graph


def photographs(height: int, width: int) -> torch.Tensor:
    return mcunet.crops(mcunet.photographs(), 4, (height, width))


def built(
    graph: TypedGraph, core: str, *, run: bool = False, **options: Any
) -> tuple[Report, float]:
    """The report, and the CPU seconds of the compile's second half."""
    started = time.process_time()
    build = cortex_m.compile_graph(graph, target=core, **options)
    seconds = time.process_time() - started
    if run:
        stored, random = type_of(graph.inputs[0]), torch.Generator().manual_seed(0)
        low, high = stored.q.limits
        samples = [[torch.randint(low, high + 1, stored.shape, generator=random).to(stored.dtype)]]
        (found,), (wanted,) = build.execute(samples, "qemu"), build.execute(samples)
        if not all(map(torch.equal, found, wanted)):
            sys.exit(f"a build for {core} with {options} differs on QEMU")
    return build.report, seconds


def rows_for(graph: TypedGraph, core: str, case: Case, *, run: bool) -> Iterator[list[object]]:
    asked: dict[str, dict[str, Any]] = {"default": {}}
    if case.budget:
        asked[f"{case.budget:,}"] = {"ram_budget": case.budget, "run": run}
    if case.by_rows:
        by_rows = {"ram_budget": case.by_rows, "input_by_rows": True, "run": run}
        asked[f"{case.by_rows:,}, input by rows"] = by_rows
    asked["least"] = {"optimize": "ram", "run": run and not case.budget}
    default = None
    for label, options in asked.items():
        report, seconds = built(graph, core, **options)
        default = default or report
        assert report.cycles and default.cycles
        assert report.estimated_flash_bytes and default.estimated_flash_bytes
        slower = report.cycles / default.cycles
        larger = report.estimated_flash_bytes / default.estimated_flash_bytes
        groups = report.details.get("row groups", 0)
        yield [core, label, report.arena_bytes, report.cycles, slower, larger, groups, seconds]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.ram",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--data", type=Path, help="a folder with the MLPerf Tiny weights; else they are random")
    add("--models", type=Path, help="a folder with the published models; else they are left out")
    add("--model", action="append", choices=CASES, help="only this one; may repeat")
    add("--core", action="append", help="only this one; may repeat")
    add("--no-run", action="store_true", help="only compile")
    options = parser.parse_args(arguments)
    header = (
        "Core",
        "Budget",
        "Arena",
        "Estimated cycles",
        "Times",
        "Flash, times",
        "Groups",
        "CPU s",
    )
    for name in options.model or CASES:
        if name not in mlperf_tiny.NAMES and not options.models:
            print(f"\n{name} needs --models.")
            continue
        graph, case = graph_of(name, options.data, options.models), CASES[name]
        cores = options.core or case.cores
        rows = (
            row for core in cores for row in rows_for(graph, core, case, run=not options.no_run)
        )
        print_table(name, header, rows)


if __name__ == "__main__":
    main()
