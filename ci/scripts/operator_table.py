"""Compares the tables of docs/operators.md with the code, or with --write renews them.

Each test case is imported in both widths, and each target's real lowering is asked about it.
An operator of a file format runs where all the ATen operators that its cases become do.
"""

from __future__ import annotations

import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.fx import GraphModule

from smidgen import arm, cortex_m
from smidgen.aten.registry import DECOMPOSITIONS, SPELLINGS, UNARY
from smidgen.aten.toolkit import names_of, trace_origin
from smidgen.importers.onnx.operators import TABLE as ONNX
from smidgen.importers.onnx.reader import CALL
from smidgen.importers.tflite.operators import TABLE as TFLITE
from smidgen.ir import Op, TypedGraph, UnsupportedError, origin_of
from smidgen.quantizer import Quantizer, get_symmetric_a16w8_quantization_config, import_model
from smidgen_testing.model_files import loaded
from smidgen_testing.onnx_cases import cases_by_operator, load_case
from smidgen_testing.operators import FAMILIES
from smidgen_testing.tflite_cases import CASES, STATEFUL_CASES
from smidgen_testing.tflite_files import written

PAGE = Path(__file__).parents[2] / "docs/operators.md"
MARK = "<!-- From here on the page is written by `ci/nox -s operators -- --write`. -->\n"


def refused_by_cortex_m(graph: TypedGraph) -> set[str]:
    try:
        cortex_m.CortexMPassManager("cortex-m0plus").transform(graph)
    except UnsupportedError:
        return {origin_of(node).operator for node, _ in graph.ops(Op)}
    return set()


def refused_by_arm(target: str, graph: TypedGraph) -> set[str]:
    partitioner = arm.TOSAPartitioner(target)
    graph = arm.ArmPassManager(partitioner.compile_spec).transform_to_backend_pipeline(graph)
    return {origin_of(node).operator for node in partitioner.partition(graph).refusals}


TARGETS: dict[str, Callable[[TypedGraph], set[str]]] = {
    "Cortex-M": refused_by_cortex_m,
    "TOSA, VGF": partial(refused_by_arm, "tosa-int"),
    "Ethos-U55": partial(refused_by_arm, "ethos-u55-128"),
    "Ethos-U65": partial(refused_by_arm, "ethos-u65-256"),
    "Ethos-U85": partial(refused_by_arm, "ethos-u85-256"),
}
QUANTIZERS = {8: Quantizer(), 16: Quantizer().set_global(get_symmetric_a16w8_quantization_config())}
FOURIER = {"stft", "istft", "fft_rfft", "fft_irfft", "fft_fft"}
"""They have no integer form and no TOSA lowering, so no case of the survey has them."""

FOR_CORTEX_M = {
    "PyTorch": {"smidgen.detection.non_max_suppression"},
    "TFLite": {name for name in TFLITE if name.endswith("TFLite_Detection_PostProcess")},
    "ONNX": {name for name in ONNX if name == "NonMaxSuppression" or "TreeEnsemble" in name},
}
"""They branch on their data, which TOSA and the NPUs cannot. Trees compare floats."""


def survey() -> tuple[set[str], dict[tuple[str, str], set[int]]]:
    """The operators in the cases, and for each and each target the widths that were refused."""
    tried: set[str] = set()
    refused: dict[tuple[str, str], set[int]] = defaultdict(set)
    for case in (case for family in FAMILIES.values() for case in family.values()):
        model, samples = case.build(samples=1)
        program = torch.export.export(model, samples[0])
        tried |= {name.rstrip("_") for node in program.graph.nodes for name in names_of(node)[1:]}
        for bits, quantizer in QUANTIZERS.items():
            options = {"quantizer": quantizer, "refine": False, "check": False}
            graph = import_model(program, calibration=samples, **options).graph
            for target, ask in TARGETS.items():
                for operator in ask(graph.copy()):
                    refused[operator, target].add(bits)
    return tried, refused


def made_of(modules: Iterable[GraphModule], table: Container[str]) -> dict[str, set[str]]:
    """For each operator of these files, the ATen operators that it became."""
    found: dict[str, set[str]] = defaultdict(set)
    for module in modules:
        for node in module.graph.nodes:
            if (names := names_of(node)) and trace_origin(node).operator in table:
                found[trace_origin(node).operator].add(names[1])
    return found


def tflite_modules() -> Iterator[GraphModule]:
    return (loaded(written(build)) for build in (CASES | STATEFUL_CASES).values())


def onnx_modules() -> Iterator[GraphModule]:
    cases = cases_by_operator()
    for case in (case for operator in ONNX for case in cases[operator]):
        with suppress(UnsupportedError):  # the importer's tests say which forms may be refused
            yield load_case(case, variables=2)[0]


def tables() -> str:
    known = {name.partition(".")[0] for name in (*SPELLINGS, *UNARY, *DECOMPOSITIONS)}
    known = {name for name in known if "::" not in name}
    tried, refused = survey()
    listed_here = tried & known | {operator for operator, _ in refused}
    formats = {
        "PyTorch": {operator: {operator} for operator in listed_here | FOURIER},
        "TFLite": made_of(tflite_modules(), TFLITE),
        "ONNX": made_of(onnx_modules(), ONNX),
    }

    def widths(parts: set[str], target: str) -> str:
        if parts & FOURIER:
            return "float" if target == "Cortex-M" else "no"
        runs = (bits for bits in QUANTIZERS if all(bits not in refused[x, target] for x in parts))
        return ", ".join(map(str, runs)) or "some forms"

    rows: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for column, operators in formats.items():
        for operator in operators.keys() - FOR_CORTEX_M[column]:
            cells = tuple(widths(operators[operator], target) for target in TARGETS)
            rows[cells][column].append(operator)
    header = [*formats, *TARGETS]
    lines = ["", f"| {' | '.join(header)} |", "| --- " * len(header) + "|"]
    for cells, row in sorted(rows.items(), key=lambda row: (-len(row[1]["PyTorch"]), row[0])):
        lines.append(f"| {' | '.join([*(listed(row[column]) for column in formats), *cells])} |")
    branching = [*map(listed, FOR_CORTEX_M.values()), "yes", *["no"] * (len(TARGETS) - 1)]
    lines.append(f"| {' | '.join(branching)} |")
    others = [
        listed(name for name in known - tried - FOURIER if not name.startswith("_")),
        listed(TFLITE.keys() - formats["TFLite"].keys() - FOR_CORTEX_M["TFLite"]),
        listed(ONNX.keys() - formats["ONNX"].keys() - FOR_CORTEX_M["ONNX"] - {CALL}),
    ]
    lines += ["", "These are written with the same ops, or are folded into constants:", ""]
    lines += [f"| {' | '.join(formats)} |", "| --- " * len(formats) + "|"]
    return "\n".join([*lines, f"| {' | '.join(others)} |", ""])


def listed(operators: Iterable[str]) -> str:
    return ", ".join(f"`{operator}`" for operator in sorted(operators))


def main() -> str | None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    text = PAGE.read_text(encoding="utf-8")
    current = text.partition(MARK)[0] + MARK + tables()
    if "--write" in sys.argv:
        PAGE.write_text(current, encoding="utf-8")
    elif current != text:
        return "docs/operators.md is out of date: run ci/nox -s operators -- --write"
    return None


if __name__ == "__main__":
    sys.exit(main())
