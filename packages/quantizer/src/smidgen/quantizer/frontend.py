"""From a model and its samples to a typed graph that can be checked against the model."""

from __future__ import annotations

import copy
import itertools
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from smidgen.artifacts.accuracy import Accuracy, AccuracyWarning, LayerAccuracy, OutputAccuracy
from smidgen.errors import SmidgenError
from smidgen.ir.graph import TypedGraph, operands, type_of
from smidgen.ir.importing import ImportOptions, working_copy
from smidgen.ir.importing.analysis import Analysis
from smidgen.ir.importing.aten import run_graph, trace_origin
from smidgen.ir.importing.canonical import canonicalize
from smidgen.ir.importing.grid import grid_of
from smidgen.ir.importing.importer import Importer, require_supported
from smidgen.ir.importing.registry import Role
from smidgen.ir.op import Op
from smidgen.quantizer import check, diagnosis
from smidgen.quantizer.calibrate import calibrate
from smidgen.quantizer.camera import ByteInput
from smidgen.quantizer.capture import Captured, capture, without_torch_noise
from smidgen.quantizer.config import get_symmetric_a16w8_quantization_config
from smidgen.quantizer.plan import make_plan
from smidgen.quantizer.quantizer import Quantizer, overloads_of
from smidgen.quantizer.safe_folding import make_torchao_folding_safe
from smidgen.quantizer.samples import samples_of
from smidgen.quantizer.settings import Rule, Settings

_log = logging.getLogger("smidgen")

_MOST_CHECKED = 16
_CHECKED_MACS = 50_000_000
"""The self-check runs as many samples as fit this, and at least two."""


def quantize(
    model: Any, example_inputs: Any = None, *, calibration: Any, quantizer: Any = None
) -> GraphModule:
    """Quantize a model without any backend.

    Args:
        model: An `nn.Module` in eval mode or an `ExportedProgram`. It is not changed.
        example_inputs: The arguments of one call of `forward`.
        calibration: Any iterable of tensors or tuples, of any batch size; labels are ignored.
        quantizer: A configured quantizer; by default, int8 throughout.

    Returns:
        The graph that PT2E's `convert_pt2e` gives. It runs in PyTorch, and every backend's
        `compile` takes it.
    """
    quantizer = quantizer or Quantizer()
    captured = capture(model, example_inputs, _settings_of(quantizer).custom)
    return _through_pt2e(captured, quantizer, samples_of(calibration, captured.ports))


@dataclass
class Imported:
    """A model as a typed graph, with what it takes to check that graph.

    Attributes:
        graph: Right, but not optimized. A backend's passes may edit it.
        samples: A few samples, each with one PyTorch tensor per input.
    """

    graph: TypedGraph
    samples: list[list[Tensor]]
    _float: GraphModule
    _importer: Importer
    _options: ImportOptions
    _settings: Settings | None

    def check(self, graph: TypedGraph) -> Accuracy:
        """Compare `graph`, which the passes made of ours, with the float model.

        When an output is poor, this finds the cause and warns with an `AccuracyWarning`.
        """
        if not self.samples:
            return Accuracy()
        _log.info("Checking against the float model")
        macs = sum(op.macs(*map(type_of, operands(n))) for n, op in self._importer.graph.ops(Op))
        samples = self.samples[: max(2, _CHECKED_MACS // max(macs, 1))]
        outputs = self._compare(graph, samples)
        poor = any(output.poor for output in outputs)
        few = samples[: 4 if poor else max(1, len(samples) // 4)]
        ratios = self._layers(few)
        layers = {trace_origin(node).layer: ratio for node, ratio in ratios.items()}
        for node, ratio in ratios.items():  # a layer shares the figure of its fused activation
            while node.all_input_nodes and (node := node.all_input_nodes[0]) not in ratios:
                layers.setdefault(trace_origin(node).layer, ratio)
        order = dict.fromkeys(trace_origin(node).layer for node in self._importer.values)
        found = tuple(LayerAccuracy(name, layers[name]) for name in order if name in layers)
        accuracy = Accuracy(len(samples), tuple(outputs), found)
        return self._diagnosed(accuracy, ratios, samples) if poor else accuracy

    def _compare(self, graph: TypedGraph, samples: check.Samples) -> list[OutputAccuracy]:
        names = [port.name for port in graph.signature.outputs]
        expected = check.float_outputs(self._float, samples)
        return check.compare_outputs(names, expected, check.integer_outputs(graph, samples))

    def _layers(self, samples: check.Samples) -> dict[Node, float]:
        typed = {node: value for node, value in self._importer.values.items() if grid_of(node)}
        return check.compare_layers(self._float, self._importer.graph, typed, samples)

    def _diagnosed(
        self, accuracy: Accuracy, ratios: dict[Node, float], samples: check.Samples
    ) -> Accuracy:
        _log.info("Finding the layers that lose accuracy")
        unoptimized = self._compare(self._importer.graph, samples)
        if any(output.poor for output in unoptimized):
            culprits = tuple(diagnosis.find_culprits(self._float, ratios, samples[:4]))
            trial = self._settings and (lambda names: self._widened(names, samples))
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
        warnings.warn(message, AccuracyWarning, stacklevel=4)
        return replace(accuracy, culprits=culprits, advice=advice)

    def _widened(self, names: Sequence[str], samples: check.Samples) -> list[OutputAccuracy]:
        assert self._settings is not None
        wide = get_symmetric_a16w8_quantization_config()
        rules = [*self._settings.rules, *(Rule(name, wide) for name in names)]
        settings = replace(self._settings, rules=rules)
        if list(names) == [""]:
            settings = replace(self._settings, default=wide)
        module = working_copy(self._float, shapes_known=True)
        calibrate(module, make_plan(module, settings), self.samples)
        try:
            return self._compare(Importer(module, self._options, quantized=True).graph, samples)
        except SmidgenError:  # int16 has limits of its own
            return self._compare(self._importer.graph, samples)


def import_model(
    model: Any,
    example_inputs: Any = None,
    *,
    calibration: Any = None,
    quantizer: Any = None,
    prepare: Callable[[GraphModule], GraphModule] | None = None,
    quantized: bool = True,
    channels_last: bool = False,
    input_dtype: str = "int8",
    input_range: tuple[float, float] | None = None,
    custom_ops: Iterable[Any] = (),
    keep_unknown: bool = False,
) -> Imported:
    """Export, quantize and import a model. Every backend's `compile` starts with this.

    Args:
        model: An `nn.Module` in eval mode, an `ExportedProgram`, or a graph that PT2E converted.
        example_inputs: The arguments of one call of `forward`.
        calibration: Any iterable of tensors or tuples, of any batch size; labels are ignored.
        quantizer: Any PT2E quantizer; by default, int8 throughout.
        prepare: The passes before annotation, in place of the quantizer's own.
        quantized: False gives a float typed graph, unless the model is converted already.
        channels_last: Store inputs and outputs of rank 3 and 4 with their channels last.
        input_dtype: "uint8" takes the first input as bytes.
        input_range: What the bytes 0 and 255 mean; by default the samples tell.
        custom_ops: `torch.library` ops to keep whole.
        keep_unknown: Keep operators without a typed form as `Custom` instead of refusing them.
    """
    byte_input = _byte_input(input_dtype, input_range)
    settings = _settings_of(quantizer)
    custom = {overload: Role.COMPUTE for op in custom_ops for overload in overloads_of(op)}
    settings = replace(settings, custom={**custom, **settings.custom})
    options = ImportOptions(channels_last, None, settings.custom, keep_unknown)
    captured = capture(model, example_inputs, settings.custom)
    calibrates = quantized and not captured.converted
    kept: list[list[Tensor]] = []
    stream = _stream(captured, calibration, kept, required=calibrates)
    stream = byte_input.watch(stream) if byte_input else stream
    ours = quantizer is None or isinstance(quantizer, Quantizer)
    if captured.converted and quantizer is not None:
        captured.notes.append("The model is quantized already, so the quantizer was not used.")
    if not captured.converted:
        prepare = prepare or (quantizer if quantizer and ours else Quantizer()).prepare_graph
        captured.module = canonicalize(prepare(captured.module), settings.custom)
    module = captured.module
    require_supported(Analysis(module, settings.custom), options)
    if calibrates:
        _log.info("Calibrating")
        if ours:
            settings.require_known_names(module)
            calibrate(module, make_plan(module, settings), stream)
        else:
            converted = _through_pt2e(captured, quantizer, stream)
            module = canonicalize(working_copy(converted), settings.custom)
    else:
        list(stream if byte_input else itertools.islice(stream, _MOST_CHECKED))
    if byte_input and captured.ports[0].dtype.is_floating_point:
        options = replace(options, bytes_quant=byte_input.quant)
    importer = Importer(module, options, quantized=quantized or captured.converted)
    importer.graph.notes.extend([*captured.notes, *_byte_notes(options)])
    adjustable = settings if calibrates and ours else None
    return Imported(importer.graph.copy(), kept, module, importer, options, adjustable)


def _settings_of(quantizer: Any) -> Settings:
    if quantizer is not None and not hasattr(quantizer, "annotate"):
        raise SmidgenError(
            f"the quantizer is a {type(quantizer).__name__}",
            "pass a quantizer, such as Quantizer().set_global(config)",
        )
    return quantizer.settings if isinstance(quantizer, Quantizer) else Settings()


def _byte_input(input_dtype: Any, input_range: tuple[float, float] | None) -> ByteInput | None:
    name = str(input_dtype).removeprefix("torch.")
    if name not in ("int8", "uint8"):
        raise SmidgenError(
            f"the input dtype is {name!r}", "choose int8 or uint8; a quantizer's set_io gives int16"
        )
    if input_range and name != "uint8":
        raise SmidgenError("an input range is only for bytes", "set the input dtype to uint8 too")
    return ByteInput(input_range) if name == "uint8" else None


def _byte_notes(options: ImportOptions) -> list[str]:
    if options.bytes_quant is None:
        return []
    return ["The input's bytes 0 to 255 mean {:.4g} to {:.4g}.".format(*options.bytes_quant.range)]


def _stream(
    captured: Captured, calibration: Any, kept: list[list[Tensor]], *, required: bool
) -> Iterator[list[Tensor]]:
    """The samples, of which the first are also put in `kept`."""
    if calibration is None and required:
        raise SmidgenError(
            "a float model needs calibration samples",
            "give some tens of real inputs as calibration (--calibration)",
        )
    if calibration is None and captured.example is None:
        return
    for sample in samples_of(
        [captured.example] if calibration is None else calibration, captured.ports
    ):
        if len(kept) < _MOST_CHECKED:
            kept.append(sample)
        yield sample


@without_torch_noise()
def _through_pt2e(
    captured: Captured, quantizer: Any, samples: Iterable[Sequence[Tensor]]
) -> GraphModule:
    make_torchao_folding_safe()
    prepared = prepare_pt2e(copy.deepcopy(captured.module), quantizer)
    for sample in samples:
        run_graph(prepared, sample)
    converted: GraphModule = convert_pt2e(prepared)
    return converted
