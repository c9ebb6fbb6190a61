"""The cycles of the portable kernels, whose code only the user's compiler knows.

Each has a formula that is linear in a few counts of its layer. `benchmarks.portable_costs` fits
the factors to runs of GCC's code at `-O2`, and writes them to `portable.json`.
"""

from __future__ import annotations

import json
import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from smidgen.cortex_m.cost.timing import TIMINGS
from smidgen.cortex_m.kernels.kernel import Call, Kernel, Layer, Work
from smidgen.ir import ops
from smidgen.ir.types import dtype_name

FORMULAS = Path(__file__).with_suffix(".json")

_UNMEASURED = (60.0, 20.0, 0.0, 8.0, 0.0, 0.0, 0.0)
"""For a kernel that has no formula: what a plain loop over its products and outputs takes."""


def formula_name(layer: Layer, kernel: Kernel) -> str:
    """Kernels share a formula if they call the same functions on the same type."""
    functions = dict.fromkeys(call.function.name for call in kernel.flat_calls)
    return f"{' and '.join(sorted(functions))} of {dtype_name(layer.inputs[0].dtype)}"


def counts_of(layer: Layer, kernel: Kernel) -> tuple[int, ...]:
    """What the time is linear in."""
    x, output = layer.inputs[0], layer.output
    window = getattr(layer.op, "window", None)
    taps = math.prod(window.kernel) if isinstance(window, ops.Window) else 0
    return (
        len(kernel.flat_calls),
        output.numel,
        x.numel,
        layer.op.macs(*layer.inputs),
        output.numel * taps,
        output.numel // output.shape[-1] if output.shape else 1,
        _pieces(layer, kernel),
    )


def _pieces(layer: Layer, kernel: Kernel) -> int:
    """About how many runs of neighbouring bytes a kernel that only moves data copies."""
    fields = [
        dict(inner.fields)
        for call in kernel.flat_calls
        for outer in call.arguments
        for inner in (outer, *(value for _, value in getattr(outer, "fields", ())))
        if hasattr(inner, "fields")
    ]
    sizes = [each["piece"] for each in fields if "piece" in each]
    return layer.output.nbytes * len(sizes) // sum(sizes) if sizes else 0


def priced(layer: Layer, kernel: Kernel) -> Kernel:
    """A portable kernel with the work that its formula gives, spread over its calls."""
    if not kernel.flat_calls:
        return kernel
    core = TIMINGS[layer.target.cpu].core
    known = _formulas().get(core, {}).get(formula_name(layer, kernel), {})
    counts = counts_of(layer, kernel)
    cycles, instructions = (
        float(np.dot(known.get(unit, _UNMEASURED), counts)) for unit in ("cycles", "instructions")
    )
    runs = sum(
        1 if isinstance(item, Call) else item.count * len(item.calls) for item in kernel.calls
    )
    work = Work(cycles / runs, instructions / runs)
    return kernel.with_calls(lambda call: replace(call, work=work))


@cache
def _formulas() -> dict[str, dict[str, dict[str, list[float]]]]:
    formulas: dict[str, dict[str, dict[str, list[float]]]] = json.loads(FORMULAS.read_bytes())
    return formulas
