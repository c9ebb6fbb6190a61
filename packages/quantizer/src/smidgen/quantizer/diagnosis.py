"""Which layers lose the accuracy, and what to do about them.

The layer where the error first shows is often not the cause: an outlier coarsens the value that
it is in, and the next layer shows the loss. So suspects are rounded one at a time in the float
model, and ranked by what that does to the outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from smidgen.artifacts.accuracy import BEST_SNR_DB, POOR_SNR_DB, OutputAccuracy
from smidgen.aten.analysis import Analysis
from smidgen.aten.grid import SCALES_KEY, grid_of
from smidgen.aten.registry import Role
from smidgen.aten.toolkit import trace_origin
from smidgen.quantizer.comparison import Samples, compare_outputs, float_outputs

_MOST_SUSPECTS = 24
_MOST_CULPRITS = 6
_MINOR_DB = 13.0
"""A layer whose own error is this far below the worst one's is not worth naming."""

Trial = Callable[[Sequence[str]], Sequence[OutputAccuracy]]
"""Quantizes again with these layers in int16, and checks the result."""


def worst_db(outputs: Sequence[OutputAccuracy]) -> float:
    """One figure for all outputs; for indices, a tenth of them wrong counts as `POOR_SNR_DB`."""
    return min(
        output.snr_db if output.snr_db is not None else POOR_SNR_DB * (output.agreement or 0) / 0.9
        for output in outputs
    )


def find_culprits(module: GraphModule, layers: Mapping[Node, float], samples: Samples) -> list[str]:
    """The names of the layers whose rounding harms the outputs most, worst first."""
    analysis, expected = Analysis(module), float_outputs(module, samples)
    names = [""] * len(expected[0])
    harm: dict[str, float] = {}
    for node in _suspects(analysis, layers):
        found = float_outputs(module, samples, _rounding(node, analysis))
        name = trace_origin(_author(node, analysis)).layer
        harm[name] = min(
            worst_db(compare_outputs(names, expected, found)), harm.get(name, BEST_SNR_DB)
        )
    ranked = sorted(harm, key=harm.__getitem__)[:_MOST_CULPRITS]
    return [name for name in ranked if harm[name] <= harm[ranked[0]] + _MINOR_DB]


def advise(culprits: Sequence[str], trial: Trial | None) -> str:
    """The lines of configuration to try, with what they gave."""
    if trial is None:
        return "Quantize the float model again, with int16 activations for those layers."
    for count in range(1, len(culprits) + 1):
        outputs = trial(culprits[:count])
        if not any(output.poor for output in outputs):
            setters = [f"set_module_name({name!r}, {_INT16})" for name in culprits[:count]]
            return _lines("int16 activations for that part", outputs, setters)
    outputs = trial([""])
    if not any(output.poor for output in outputs):
        return _lines("int16 activations throughout", outputs, [f"set_global({_INT16})"])
    return (
        f"int16 activations throughout gave only {worst_db(outputs):.0f} dB, so the loss is in "
        "the int8 weights or in the range of a value. Even out the scales of those layers' "
        "channels, or use quantization-aware training."
    )


_INT16 = "get_symmetric_a16w8_quantization_config()"


def _lines(what: str, outputs: Sequence[OutputAccuracy], setters: Sequence[str]) -> str:
    ratios = [output.snr_db for output in outputs if output.snr_db is not None]
    result = f"{min(ratios):.0f} dB" if ratios else "the right results"
    heading = f"Try {what}, which gave {result} on the same samples:"
    return "\n".join([heading, *(f"quantizer.{setter}" for setter in setters)])


def _suspects(analysis: Analysis, layers: Mapping[Node, float]) -> list[Node]:
    """The values around the steepest falls in the signal-to-noise ratio."""
    falls: dict[Node, float] = {}
    for node, ratio in layers.items():
        sources = _observed_sources(node, analysis, layers)
        before = min((layers[source] for source in sources), default=_CLEAN_DB)
        for suspect in (node, *sources):
            falls[suspect] = max(falls.get(suspect, -BEST_SNR_DB), min(before, _CLEAN_DB) - ratio)
    origins = (_unviewed(node, analysis) for node in sorted(falls, key=lambda n: -falls[n]))
    return list(dict.fromkeys(origins))[:_MOST_SUSPECTS]


_CLEAN_DB = 45.0
"""About what rounding a well-spread value to int8 leaves."""


def _observed_sources(node: Node, analysis: Analysis, layers: Mapping[Node, float]) -> list[Node]:
    found, pending = [], analysis.variables(node)
    while pending:
        source = pending.pop()
        if source in layers:
            found.append(source)
        elif source in analysis.absorbed or not grid_of(source):
            pending += analysis.variables(source)
    return found


def _unviewed(node: Node, analysis: Analysis) -> Node:
    """The value that `node` is a view of, which is where the rounding happens."""
    while analysis.roles.get(node) is Role.SHARED and len(analysis.variables(node)) == 1:
        node = analysis.variables(node)[0]
    return node


def _author(node: Node, analysis: Analysis) -> Node:
    """The layer that computes a value, rather than the activation fused into it."""
    while (sources := analysis.variables(node)) and sources[0] in analysis.absorbed:
        node = sources[0]
    return node


def _rounding(suspect: Node, analysis: Analysis) -> Callable[[Node, Any], Any]:
    """A visitor that rounds one value, and the weights of the layer that computes it."""
    grid, author = grid_of(suspect), _author(suspect, analysis)
    scales: Tensor | None = author.meta.get(SCALES_KEY)

    def visit(node: Node, result: Any) -> Any:
        if scales is not None and node is author.args[1]:
            return (torch.round(result / scales) * scales).to(result.dtype)
        return grid.round(result) if grid and node is suspect else result

    return visit
