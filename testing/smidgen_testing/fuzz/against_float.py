"""The user's end: a model as it was imported against eager PyTorch."""

import torch

from smidgen import passes
from smidgen.aten import ImportOptions
from smidgen.aten.analysis import Analysis
from smidgen.aten.grid import grid_of
from smidgen.aten.importer import Importer
from smidgen.aten.toolkit import dtype_of, is_float, run_call, run_graph, trace_origin
from smidgen.ir.types import Value
from smidgen_testing.models import eager

_NUDGE = 1e-5


def check_whole_model(model, imported, sample):
    """In float, where no rounding hides a fault, the model is eager PyTorch's from end to end."""
    graph = Importer(imported.float_graph, ImportOptions(), quantized=False).graph
    shared = [passes.FoldConstantsPass(), *passes.layout_passes(), passes.FoldPadIntoConvPass()]
    graph = passes.PassManager(shared)(graph).graph_module
    require_near_eager(model, sample, graph.decode(graph.execute(graph.encode(sample))))


def require_near_eager(model, sample, results):
    """Where a nudge of the input moves PyTorch's own result, as at a tie, ours may move too."""
    nudged = [
        eager(model, [x * (1 + sign * _NUDGE * torch.randn(x.shape)) for x in sample])
        for sign in (1, -1) * 2 * sample[0].is_floating_point()
    ]
    for index, (wanted, found) in enumerate(zip(eager(model, sample), results, strict=True)):
        assert wanted.shape == found.shape, f"output {index} has the shape {found.shape}"
        if wanted.is_floating_point():
            moves = [float((other[index] - wanted).abs().max()) for other in nudged]
            allowed = 1e-3 * float(1 + wanted.abs().max()) + 10 * max(moves, default=0)
            error = float((found - wanted).abs().max())
            assert error <= allowed, f"output {index} is {error:.3g} from PyTorch's"


def check_each_layer(imported, sample):
    """Each layer is given the integer graph's own inputs, so its error must be its own rounding.

    Whole random models can lose any amount of accuracy without a fault, so no bound suits them.
    """
    unoptimized = imported._prepared.base
    module, graph, typed, values = imported.float_graph, unoptimized.graph, unoptimized.values, {}
    graph.execute(graph.encode(sample), values.__setitem__)
    analysis, results = Analysis(module), {}

    def as_integer_layers_read(source):
        """A float value is rounded for them, which can turn a comparison."""
        grid, value = grid_of(source), values.get(typed.get(source))
        if grid and value and not value.quant:
            return Value.from_real(results[source], grid.quant).real.float()
        return results[source]

    def visit(node, result):
        is_rounding = node in analysis.roles and node not in unoptimized.float_nodes
        if is_rounding and dtype_of(node) == torch.bool:
            result = run_call(node, as_integer_layers_read)
        results[node] = compare(node, result)
        return results[node]

    def compare(node, result):
        if not is_float(node) or typed.get(node) not in values:
            return result
        value = values[typed[node]]
        if not (grid_of(node) and value.quant):
            return result
        found = value.real.reshape(result.shape)
        error = (found - result.clamp(*value.quant.range)).square().mean().sqrt()
        allowed = value.quant.scale + 0.02 * _magnitude(node, analysis)
        assert error <= allowed, f"{trace_origin(node)} is off by {error:.3g}, not {allowed:.3g}"
        # With other strides on an axis of one, PyTorch's depthwise convolution can crash.
        return torch.empty_like(result).copy_(found)

    run_graph(module, sample, visit)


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
