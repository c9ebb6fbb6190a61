"""What must hold for any model."""

import random
import warnings

import torch

from smidgen import arm, cortex_m
from smidgen.aten.analysis import Analysis
from smidgen.aten.grid import grid_of
from smidgen.aten.toolkit import is_float, run_graph, trace_origin
from smidgen.ir import UnsupportedError, type_of
from smidgen.quantizer import Quantizer, get_symmetric_a16w8_quantization_config, import_model
from smidgen_testing.fuzz.programs import Program
from smidgen_testing.models import eager

CORES = ("cortex-m0plus", "cortex-m4", "cortex-m55") * 3 + ("cortex-m3", "cortex-m33")
ARM_TARGETS = ("tosa-int",) * 3 + ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")

DOCUMENTED_LIMITS = ("accumulator could overflow", "padding crops all")
"""The refusals that the manual lists."""


def check(recipe):
    """Raise if the model breaks a rule. Gives the cause of a documented refusal, or None."""
    with warnings.catch_warnings(action="ignore"):
        try:
            _check(Program(recipe).eval(), random.Random(f"options {recipe.seed}"))
        except UnsupportedError as error:
            if not any(limit in error.cause for limit in DOCUMENTED_LIMITS):
                raise
            return error.cause
    return None


def _check(model, r):
    samples, quantizer = model.samples, Quantizer()
    if (widths := r.random()) < 0.3:
        name = f"layers.{r.randrange(len(model.layers))}" if widths < 0.15 and model.layers else ""
        if name:
            quantizer.settings.require_known_names = lambda _: None  # a layer may export to nothing
            quantizer.set_module_name(name, get_symmetric_a16w8_quantization_config())
        else:
            quantizer.set_global(get_symmetric_a16w8_quantization_config())
    imported = import_model(
        model, samples[0], calibration=samples, quantizer=quantizer, channels_last=r.random() < 0.5
    )
    _check_against_float(model, imported, samples[0])
    graph = imported.graph
    buffers = [graph.encode(sample) for sample in samples[:2]]
    if type_of(graph.inputs[0]).quant:  # every code, also those that calibration never saw
        like = buffers[0][0]
        buffers.append([torch.randint_like(like, *type_of(graph.inputs[0]).q.limits)])
    expected = [graph.execute(sample) for sample in buffers]
    optimize = "size" if r.random() < 0.2 else "speed"
    core = r.choice(CORES)
    optimized = cortex_m.CortexMPassManager(core, optimize=optimize).transform(graph.copy())
    firmware = cortex_m.compile_graph(optimized, target=core, optimize=optimize)
    runs = [(firmware, "reference"), (firmware, "host"), (firmware, "qemu")]
    _check_bits(runs, buffers, expected)
    npu = arm.compile_graph(graph.copy(), target=r.choice(ARM_TARGETS), allow_cpu=True)
    _check_bits([(npu, "tosa")], buffers, expected)


def _check_bits(runs, buffers, expected):
    for build, on in runs:
        for wanted, found in zip(expected, build.execute(buffers, on), strict=True):
            same = all(map(torch.equal, wanted, found))
            assert same, f"{build.report.target} on {on} differs from the reference"


def _check_against_float(model, imported, sample):
    """Each layer is given the integer graph's own inputs, so its error must be its own rounding.

    Whole random models can lose any amount of accuracy without a fault, so no bound suits them.
    """
    module, typed, values = imported.float_graph, imported.typed_nodes, {}
    for wanted, found in zip(eager(model, sample), run_graph(module, sample), strict=True):
        if wanted.is_floating_point():
            torch.testing.assert_close(
                found, wanted, rtol=1e-2, atol=1e-3 * float(1 + wanted.abs().max())
            )
    graph = imported.unoptimized
    graph.execute(graph.encode(sample), values.__setitem__)
    analysis = Analysis(module)

    def compare(node, result):
        if not (is_float(node) and grid_of(node)) or typed.get(node) not in values:
            return result
        value = values[typed[node]]
        found = value.real.reshape(result.shape)
        error = (found - result.clamp(*value.quant.range)).square().mean().sqrt()
        allowed = value.quant.scale + 0.02 * _magnitude(node, analysis)
        assert error <= allowed, f"{trace_origin(node)} is off by {error:.3g}, not {allowed:.3g}"
        return found.to(result.dtype)

    run_graph(module, sample, compare)


def _magnitude(node, analysis):
    """The range of a value or of what it is computed from: int8 weights err in proportion."""
    ranges, pending = [max(map(abs, grid_of(node).range))], analysis.variables(node)
    while pending:
        source = pending.pop()
        if grid := grid_of(source):
            ranges.append(max(map(abs, grid.range)) / 4)
        else:
            pending += analysis.variables(source)
    return max(ranges)
