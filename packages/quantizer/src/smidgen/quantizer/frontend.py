"""From a model and its samples to a typed graph that can be checked against the model."""

from __future__ import annotations

import copy
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from smidgen.artifacts.options import InputRange
from smidgen.aten import ImportOptions, working_copy
from smidgen.aten.analysis import Analysis
from smidgen.aten.canonical import canonicalize
from smidgen.aten.importer import Importer, require_supported
from smidgen.aten.registry import Role
from smidgen.aten.toolkit import run_graph
from smidgen.errors import SmidgenError
from smidgen.quantizer.calibrate import calibrate
from smidgen.quantizer.camera import ByteInput
from smidgen.quantizer.capture import Captured, capture, using_torch_tracers
from smidgen.quantizer.imported import KEPT_SAMPLES, Imported
from smidgen.quantizer.plan import make_plan
from smidgen.quantizer.quantizer import Quantizer, overloads_of
from smidgen.quantizer.safe_folding import make_torchao_folding_safe
from smidgen.quantizer.samples import samples_of
from smidgen.quantizer.settings import Settings
from smidgen.samples import find_samples, read_samples

_log = logging.getLogger("smidgen")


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
    input_range: InputRange | None = None,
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
    from_files = isinstance(calibration, str | os.PathLike)
    for_images = from_files and input_dtype == "int8"
    byte_input = _byte_input(input_dtype, None if for_images else input_range)
    settings = _settings_of(quantizer)
    custom: dict[object, Role] = {
        overload: Role.COMPUTE for op in custom_ops for overload in overloads_of(op)
    }
    settings = replace(settings, custom={**custom, **settings.custom})
    options = ImportOptions(channels_last, None, settings.custom, keep_unknown)
    captured = capture(model, example_inputs, settings.custom)
    if from_files:
        stored = read_samples(find_samples(calibration), captured.ports, input_range)
        calibration = stored.samples
        captured.notes += stored.notes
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
        list(stream if byte_input else itertools.islice(stream, KEPT_SAMPLES))
    if byte_input and captured.ports[0].dtype.is_floating_point:
        options = replace(options, bytes_quant=byte_input.quant)
    importer = Importer(module, options, quantized=quantized or captured.converted)
    importer.graph.notes.extend([*captured.notes, *_byte_notes(options)])
    adjustable = settings if calibrates and ours else None
    graph = importer.graph
    return Imported(graph.copy(), kept, module, graph, importer.values, options, adjustable)


def _settings_of(quantizer: Any) -> Settings:
    if isinstance(quantizer, type):
        raise SmidgenError("the quantizer is a class", f"pass an instance: {quantizer.__name__}()")
    if quantizer is not None and not hasattr(quantizer, "annotate"):
        raise SmidgenError(
            f"the quantizer is a {type(quantizer).__name__}",
            "pass a quantizer, such as Quantizer().set_global(config)",
        )
    return quantizer.settings if isinstance(quantizer, Quantizer) else Settings()


def _byte_input(input_dtype: Any, input_range: InputRange | None) -> ByteInput | None:
    name = str(input_dtype).removeprefix("torch.")
    if name not in ("int8", "uint8"):
        raise SmidgenError(
            f"the input dtype is {name!r}", "choose int8 or uint8; a quantizer's set_io gives int16"
        )
    if input_range is not None and name != "uint8":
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
        if len(kept) < KEPT_SAMPLES:
            kept.append(sample)
        yield sample


@using_torch_tracers()
def _through_pt2e(
    captured: Captured, quantizer: Any, samples: Iterable[Sequence[Tensor]]
) -> GraphModule:
    make_torchao_folding_safe()
    prepared = prepare_pt2e(copy.deepcopy(captured.module), quantizer)
    for sample in samples:
        run_graph(prepared, sample)
    converted: GraphModule = convert_pt2e(prepared)
    return converted
