"""An imported model, and the check that every compile runs on it."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor
from torch.fx import GraphModule, Node

from smidgen.artifacts.accuracy import Accuracy, AccuracyWarning, LayerAccuracy, OutputAccuracy
from smidgen.aten import ImportOptions, working_copy
from smidgen.aten.grid import grid_of
from smidgen.aten.importer import Importer
from smidgen.aten.toolkit import trace_origin
from smidgen.errors import SmidgenError
from smidgen.ir.graph import TypedGraph, operands, type_of
from smidgen.ir.op import Op
from smidgen.quantizer import comparison, diagnosis
from smidgen.quantizer.calibrate import calibrate
from smidgen.quantizer.comparison import Samples
from smidgen.quantizer.config import get_symmetric_a16w8_quantization_config
from smidgen.quantizer.plan import make_plan
from smidgen.quantizer.settings import Rule, Settings

_log = logging.getLogger("smidgen")

KEPT_SAMPLES = 16
_CHECKED_MACS = 50_000_000
"""The self-check runs as many samples as fit this, and at least two."""


@dataclass
class Imported:
    """A model as a typed graph, with what it takes to check that graph.

    Attributes:
        graph: Right, but not optimized. A backend's passes may edit it.
        samples: A few samples, each with one PyTorch tensor per input.
        float_graph: The ATen graph that it was imported from.
        unoptimized: `graph` as it was imported.
        typed_nodes: For each node of `float_graph`, its node in `unoptimized`.
    """

    graph: TypedGraph
    samples: list[list[Tensor]]
    float_graph: GraphModule
    unoptimized: TypedGraph
    typed_nodes: dict[Node, Node]
    _options: ImportOptions
    _settings: Settings | None

    def check(self, graph: TypedGraph) -> Accuracy:
        """Compare `graph`, which the passes made of ours, with the float model.

        When an output is poor, this finds the cause and warns with an `AccuracyWarning`.
        """
        if not self.samples:
            return Accuracy()
        _log.info("Checking against the float model")
        macs = sum(op.macs(*map(type_of, operands(n))) for n, op in self.unoptimized.ops(Op))
        samples = self.samples[: max(2, _CHECKED_MACS // max(macs, 1))]
        outputs = self._compare(graph, samples)
        poor = any(output.poor for output in outputs)
        few = samples[: 4 if poor else max(1, len(samples) // 4)]
        ratios = self._layers(few)
        layers = {trace_origin(node).layer: ratio for node, ratio in ratios.items()}
        for node, ratio in ratios.items():  # a layer shares the figure of its fused activation
            while node.all_input_nodes and (node := node.all_input_nodes[0]) not in ratios:
                layers.setdefault(trace_origin(node).layer, ratio)
        order = dict.fromkeys(trace_origin(node).layer for node in self.typed_nodes)
        found = tuple(LayerAccuracy(name, layers[name]) for name in order if name in layers)
        accuracy = Accuracy(len(samples), tuple(outputs), found)
        return self._diagnosed(accuracy, ratios, samples) if poor else accuracy

    def _compare(self, graph: TypedGraph, samples: Samples) -> list[OutputAccuracy]:
        names = [port.name for port in graph.signature.outputs]
        expected = comparison.float_outputs(self.float_graph, samples)
        return comparison.compare_outputs(
            names, expected, comparison.integer_outputs(graph, samples)
        )

    def _layers(self, samples: Samples) -> dict[Node, float]:
        typed = {node: value for node, value in self.typed_nodes.items() if grid_of(node)}
        return comparison.compare_layers(self.float_graph, self.unoptimized, typed, samples)

    def _diagnosed(
        self, accuracy: Accuracy, ratios: dict[Node, float], samples: Samples
    ) -> Accuracy:
        _log.info("Finding the layers that lose accuracy")
        unoptimized = self._compare(self.unoptimized, samples)
        if any(output.poor for output in unoptimized):
            culprits = tuple(diagnosis.find_culprits(self.float_graph, ratios, samples[:4]))
            trial = partial(self._widened, samples=samples) if self._settings else None
            advice = diagnosis.advise(culprits, trial)
        else:
            culprits, advice = (), "A pass changed the results. Look at any that you inserted."
        poor = ", ".join(
            f"'{output.name}' has {output.agreement:.0%} right"
            if output.snr_db is None
            else f"'{output.name}' has a signal-to-noise ratio of {output.snr_db:.1f} dB"
            for output in accuracy.outputs
            if output.poor
        )
        cause = f" Most is lost in {', '.join(map(repr, culprits))}." if culprits else ""
        message = f"The compiled model is far from the float one: {poor}.{cause}\n{advice}"
        warnings.warn(message, AccuracyWarning, stacklevel=5)
        return replace(accuracy, culprits=culprits, advice=advice)

    def _widened(self, names: Sequence[str], samples: Samples) -> list[OutputAccuracy]:
        assert self._settings is not None
        wide = get_symmetric_a16w8_quantization_config()
        rules = [*self._settings.rules, *(Rule(name, wide) for name in names)]
        settings = replace(self._settings, rules=rules)
        if list(names) == [""]:
            settings = replace(self._settings, default=wide)
        module = working_copy(self.float_graph, shapes_known=True)
        calibrate(module, make_plan(module, settings), self.samples)
        try:
            return self._compare(Importer(module, self._options, quantized=True).graph, samples)
        except SmidgenError:  # int16 has limits of its own
            return self._compare(self.unoptimized, samples)
