"""The half of `compile` that every backend shares: from a model to a checked build."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from smidgen.artifacts import Build
from smidgen.artifacts.options import Options
from smidgen.errors import SmidgenError
from smidgen.ir.graph import TypedGraph, type_of
from smidgen.quantizer.frontend import import_model
from smidgen.quantizer.quantizer import Passes, Quantizer, prepare_with

BuildT = TypeVar("BuildT", bound=Build)


@dataclass(frozen=True, kw_only=True)
class BackHalf(Generic[BuildT]):
    """What a backend adds to a compile.

    Attributes:
        prepare: Its passes for the float ATen graph.
        build: Runs its passes on a typed graph, which it may edit, and makes the build. It also
            gets one sample's input buffers. It may be called more than once.
        estimate: The cycles of each layer of a typed graph that no pass has seen, by the layer's
            name. Without it, layers are priced by their arithmetic.
        no_float: Why it cannot mix float layers with integer ones; None if it can.
        custom_ops: `torch.library` ops to keep whole.
        keep_unknown: Whether it takes operators that have no typed form.
    """

    prepare: Passes
    build: Callable[[TypedGraph, Sequence[Tensor]], BuildT]
    estimate: Callable[[TypedGraph], dict[str, float]] | None = None
    no_float: SmidgenError | None = None
    custom_ops: Iterable[Any] = ()
    keep_unknown: bool = False


def compile_model(
    model: Any,
    example_inputs: Any,
    *,
    calibration: Any,
    validation: Any,
    quantizer: Any,
    options: Options,
    back: BackHalf[BuildT],
    quantized: bool = True,
) -> BuildT:
    """Import and quantize a model, have the backend build it, and check the result.

    `quantized` is False for a target that computes in float alone.
    """
    if validation is not None or options.precision != "int8" or options.min_snr_db != 20:
        raise SmidgenError("validation, precision and min_snr_db are not supported yet")
    ours = quantizer if isinstance(quantizer, Quantizer) else Quantizer()
    imported = import_model(
        model,
        example_inputs,
        calibration=calibration,
        quantizer=quantizer,
        prepare=partial(prepare_with, ours, back.prepare),
        quantized=quantized,
        channels_last=options.channels_last,
        input_dtype=options.input_dtype,
        input_range=options.input_range,
        custom_ops=back.custom_ops,
        keep_unknown=back.keep_unknown,
    )
    build = back.build(imported.graph, _sample(imported.graph, imported.samples))
    if options.check:
        build.report = replace(build.report, accuracy=imported.check(build.graph))
    return build


def _sample(graph: TypedGraph, samples: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Input buffers for the self-test: a calibration sample, or else seeded noise."""
    if samples:
        return graph.encode(samples[0])
    generator, buffers = torch.Generator().manual_seed(0), []
    for port, stored in zip(graph.signature.inputs, map(type_of, graph.inputs), strict=True):
        low, high = stored.q.limits if stored.quant else (0, (port.limit or 2) - 1)
        codes = torch.randint(low, high + 1, stored.shape, generator=generator)
        buffers.append(codes.to(stored.dtype))
    return buffers
