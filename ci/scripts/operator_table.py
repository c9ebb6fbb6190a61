"""Compares the tables of docs/operators.md with the code, or with --write renews them.

Each test case is imported in both widths, and each target's real lowering is asked about it.
"""

from __future__ import annotations

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from smidgen import arm, cortex_m
from smidgen.aten.registry import DECOMPOSITIONS, SPELLINGS, UNARY
from smidgen.aten.toolkit import names_of
from smidgen.ir import Op, TypedGraph, UnsupportedError, origin_of
from smidgen.quantizer import Quantizer, get_symmetric_a16w8_quantization_config, import_model
from smidgen_testing.operators import FAMILIES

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


def survey() -> tuple[set[str], dict[tuple[str, str], set[int]]]:
    """The operators in the cases, and for each and each target the widths that were refused."""
    tried: set[str] = set()
    refused: dict[tuple[str, str], set[int]] = defaultdict(set)
    for case in (case for family in FAMILIES.values() for case in family.values()):
        model, samples = case.build(samples=1)
        program = torch.export.export(model, samples[0])
        tried |= {name.rstrip("_") for node in program.graph.nodes for name in names_of(node)[1:]}
        for bits, quantizer in QUANTIZERS.items():
            graph = import_model(program, calibration=samples, quantizer=quantizer).graph
            for target, ask in TARGETS.items():
                for operator in ask(graph.copy()):
                    refused[operator, target].add(bits)
    return tried, refused


def tables() -> str:
    known = {name.partition(".")[0] for name in (*SPELLINGS, *UNARY, *DECOMPOSITIONS)}
    known = {name for name in known if "::" not in name}
    tried, refused = survey()
    rows: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for operator in sorted(tried & known | {operator for operator, _ in refused}):
        widths = (
            [bits for bits in QUANTIZERS if bits not in refused[operator, t]] for t in TARGETS
        )
        rows[tuple(", ".join(map(str, bits)) or "some forms" for bits in widths)].append(operator)
    lines = [f"| Operators | {' | '.join(TARGETS)} |", "| --- " * (len(TARGETS) + 1) + "|"]
    for cells, operators in sorted(rows.items(), key=lambda row: (-len(row[1]), row[1])):
        lines.append(f"| {listed(operators)} | {' | '.join(cells)} |")
    others = sorted(name for name in known - tried if not name.startswith("_"))
    return "\n".join(
        ["", *lines, "", "These are written with the same ops:", "", listed(others), ""]
    )


def listed(operators: list[str]) -> str:
    return ", ".join(f"`{operator}`" for operator in operators)


def main() -> str | None:
    warnings.simplefilter("ignore")
    text = PAGE.read_text(encoding="utf-8")
    current = text.partition(MARK)[0] + MARK + tables()
    if "--write" in sys.argv:
        PAGE.write_text(current, encoding="utf-8")
    elif current != text:
        return "docs/operators.md is out of date: run ci/nox -s operators -- --write"
    return None


if __name__ == "__main__":
    sys.exit(main())
