"""Cycles per MAC over random layer shapes, to find the shapes that kernels handle badly.

    PYTHONPATH=testing python -m benchmarks.sweep [--core cortex-m4] [--family depthwise]

Each layer is compiled as a model of its own, and its cycles are `report.cycles`, an estimate. With
--cycles DIR an outside tool prices each too, and the two are compared.

Every layer must give the reference's bits. An outlier has at least 16 channels in and out, and
takes over twice its family's median. For pools and elementwise ops, a MAC is one element read.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch

from benchmarks.cortex_m import CORES
from benchmarks.cycle_tool import CycleTool, tool_folder
from benchmarks.tables import print_table
from smidgen.cortex_m import compile_graph
from smidgen.ir import Builder
from smidgen_testing.layers import Case, LayerFactory

MANY_CHANNELS, OUTLIER_RATIO = 16, 2
MOST_ERROR = 10
MOST_MACS, MOST_BYTES = 1_500_000, 40_000


def _channels(make: LayerFactory, most: int = 160) -> int:
    """Half are the usual multiples of 8, and half are anything."""
    count = round(2 ** make.random.uniform(2.5, math.log2(most)))
    return make.random.choice((count, -(-count // 8) * 8))


def _image(make: LayerFactory, depth: int, *, signal: bool = False) -> tuple[int, int, int, int]:
    pick = make.random
    batch = pick.choice((1, 1, 1, 2, 3))
    if signal:
        return batch, 1, pick.randint(32, 200), depth
    return batch, pick.randint(5, 28), pick.randint(5, 28), depth


def _window(make: LayerFactory, *, signal: bool = False) -> dict[str, Any]:
    pick = make.random
    if signal:
        kernel: Any = 1, pick.choice((3, 5, 7, 9, 15))
    else:
        kernel = pick.choice((3, 3, 3, 5, 5, 7, (1, 7), (7, 1), (3, 5)))
    stride, dilation = pick.choice(((1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (1, 2), (1, 4)))
    return {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": "same"}


def _convolution(make: LayerFactory, depth: int, *, signal: bool = False, groups: int = 1) -> Case:
    shape, window = _image(make, groups * depth, signal=signal), _window(make, signal=signal)
    return make.conv(shape, groups * _channels(make, 96 // groups), groups=groups, **window)


def _depthwise(make: LayerFactory, *, signal: bool) -> Case:
    shape, window = _image(make, _channels(make), signal=signal), _window(make, signal=signal)
    return make.depthwise(shape, multiplier=make.random.choice((1, 1, 1, 1, 2)), **window)


def _binary(make: LayerFactory, op: Callable[..., Case]) -> Case:
    shape = _image(make, _channels(make))
    return op(shape, make.random.choice((shape, shape, (1, 1, 1, shape[3]), (*shape[:3], 1))))


def _pool(make: LayerFactory, op: Callable[..., Case]) -> Case:
    window = make.random.choice(((2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 5, 0), ((1, 4), (1, 4), 0)))
    return op(_image(make, _channels(make)), *window)


FAMILIES: dict[str, Callable[[LayerFactory], Case]] = {
    "convolution": lambda make: _convolution(make, _channels(make, 96)),
    "convolution-1d": lambda make: _convolution(make, _channels(make, 96), signal=True),
    "first-layer": lambda make: _convolution(make, make.random.choice((1, 3))),
    "grouped": lambda make: _convolution(make, _channels(make, 32), groups=2),
    "pointwise": lambda make: make.conv(_image(make, _channels(make)), _channels(make)),
    "depthwise": lambda make: _depthwise(make, signal=False),
    "depthwise-1d": lambda make: _depthwise(make, signal=True),
    "linear": lambda make: make.linear(
        (make.random.choice((1, 1, 1, 2, 7)), _channels(make, 1024)), _channels(make, 256)
    ),
    "matmul": lambda make: make.matmul(2, *(_channels(make, 64) for _ in range(3))),
    "add": lambda make: _binary(make, make.add),
    "mul": lambda make: _binary(make, make.mul),
    "max-pool": lambda make: _pool(make, make.max_pool),
    "average-pool": lambda make: _pool(make, make.avg_pool),
}


def work_of(case: Case) -> int:
    """A layer's MACs, or else the elements that it reads from its first input."""
    window = getattr(case.op, "window", None)
    return case.op.macs(*case.inputs) or case.output.numel * math.prod(
        window.kernel if window else ()
    )


def draw(family: str, count: int, seed: int) -> list[Case]:
    make, cases = LayerFactory(seed), []
    while len(cases) < count:
        case = FAMILIES[family](make)
        largest = max(tensor.nbytes for tensor in (*case.inputs, case.output))
        if work_of(case) <= MOST_MACS and largest <= MOST_BYTES:
            cases.append(case)
    return cases


def describe(case: Case) -> str:
    def joined(sizes: Sequence[int]) -> str:
        return "x".join(map(str, sizes))

    text = f"{' and '.join(joined(x.shape) for x in case.inputs)} to {case.output.shape[-1]}"
    if window := getattr(case.op, "window", None):
        text += f", {joined(window.kernel)}"
        for name in ("stride", "dilation"):
            text += f" {name} {most}" if (most := max(getattr(window, name))) > 1 else ""
    return text


class Sample(NamedTuple):
    """One layer on one core.

    Attributes:
        rate: Estimated cycles for each MAC.
        error: By how many percent the estimate exceeds the cycle tool's figure.
    """

    case: Case
    kernel: str
    rate: float
    error: float | None


def measure(case: Case, core: str, tool: CycleTool | None) -> Sample:
    builder = Builder()
    inputs = [builder.input(f"x{index}", x) for index, x in enumerate(case.inputs)]
    build = compile_graph(builder.finish(builder.add(case.op, *inputs)), target=core)
    buffers, cycles = case.sample(0), build.report.cycles
    assert cycles is not None
    ((output,),) = build.execute([buffers], "qemu")
    if not torch.equal(output, case.reference(buffers)):
        sys.exit(f"{case} differs on {core}")
    error = None
    if tool and tool.knows(core):
        error = 100 * (cycles / tool.estimate(build.files, build.interface, buffers).cycles - 1)
    kernels = ", ".join(dict.fromkeys(layer.kernel for layer in build.report.layers))
    return Sample(case, kernels, cycles / work_of(case), error)


def is_outlier(sample: Sample, median: float) -> bool:
    channels = min(sample.case.inputs[0].shape[-1], sample.case.output.shape[-1])
    return channels >= MANY_CHANNELS and sample.rate > OUTLIER_RATIO * median


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("--core", action="append", help="only this one; may repeat")
    add("--family", action="append", choices=FAMILIES, help="only this one; may repeat")
    add("--count", type=int, default=12, help="layers of each family")
    add("--seed", type=int, default=0)
    add("--cycles", type=tool_folder, help="a folder with the tool cycles.py, to price each layer")
    add("--brief", action="store_true", help="print only the summary and the outliers")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    tool = CycleTool(options.cycles) if options.cycles else None
    if tool is None:
        print("No --cycles was given: cycles are Smidgen's own estimate, and are not compared.")
    header = "Core", "Family", "Layer", "Kernel", "Per MAC", "Off by, %"
    summary: list[Sequence[object]] = []
    outliers: list[Sequence[object]] = []
    misjudged: list[Sequence[object]] = []
    cores = options.core or CORES
    for core, family in product(cores, options.family or FAMILIES):
        samples = [measure(case, core, tool) for case in draw(family, options.count, options.seed)]
        samples.sort(key=lambda each: each.rate)
        median, rows = statistics.median(each.rate for each in samples), []
        for each in samples:
            rows.append((core, family, describe(each.case), each.kernel, each.rate, each.error))
            if is_outlier(each, median):
                outliers.append((*rows[-1], each.rate / median))
            if abs(each.error or 0) > MOST_ERROR:
                misjudged.append(rows[-1])
        worst = max(
            (each.error for each in samples if each.error is not None), key=abs, default=None
        )
        summary.append((core, family, samples[0].rate, median, samples[-1].rate, worst))
        if not options.brief:
            print_table(f"{family} on {core}", header[2:], (row[2:] for row in rows))

    columns = "Core", "Family", "Least", "Median", "Most", "Off by at most, %"
    print_table("Estimated cycles per MAC", columns, summary)
    if outliers:
        print_table("Outliers", (*header, "Times the median"), outliers)
    else:
        print("\nThere are no outliers.")
    if misjudged:
        print_table(f"Estimates more than {MOST_ERROR} % from the tool's", header, misjudged)
    elif tool:
        print(f"\nEvery estimate is within {MOST_ERROR} % of the tool's.")


if __name__ == "__main__":
    main()
