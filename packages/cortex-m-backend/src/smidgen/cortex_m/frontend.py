"""`compile`: from a PyTorch model to a build."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from smidgen.cortex_m.build import CortexMBuild
from smidgen.cortex_m.compiler import Settings, build_converted
from smidgen.cortex_m.kernels.kernel import Optimize
from smidgen.cortex_m.pass_manager import CortexMPassManager
from smidgen.cortex_m.quantizer import CortexMQuantizer
from smidgen.cortex_m.targets import DEFAULT_TARGET, find_target
from smidgen.ir import TypedGraph, type_of
from smidgen.quantizer import Quantizer, import_model

_LOG = logging.getLogger("smidgen")


def compile(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Any = None,
    *,
    calibration: Iterable[Any] | None = None,
    target: str = DEFAULT_TARGET,
    name: str = "model",
    quantizer: Quantizer | None = None,
    channels_last: bool = False,
    input_dtype: str = "int8",
    input_range: tuple[float, float] | None = None,
    optimize: Optimize = "speed",
    self_test: bool = False,
    ram_budget: int | None = None,
    flash_budget: int | None = None,
    remove_constant_channels: bool = True,
    dump_passes: str | os.PathLike[str] | None = None,
) -> CortexMBuild:
    """Quantize a model, compile it to C, and check it against the float model.

    It needs no C compiler. Whatever it cannot compile raises a `SmidgenError` that names the layer.

    Args:
        model: A module, an exported program, or a graph that PT2E has converted. It is not
            modified.
        example_inputs: The arguments of one call, which fix the shapes. An exported program has
            its own.
        calibration: Samples of real input, as tensors or tuples of any batch size. A converted
            graph needs none.
        target: The core, such as `cortex-m4`.
        name: The prefix of the files and the C symbols.
        quantizer: A configured quantizer; by default `CortexMQuantizer()`.
        channels_last: Store inputs and outputs of rank 3 and 4 with their channels last, which
            saves transposing them.
        input_dtype: `uint8` takes bytes as a camera gives them.
        input_range: With `uint8`, the real values of the bytes 0 and 255.
        optimize: `speed`, or `size` for about the least flash.
        self_test: Add `<name>_self_test`, with a built-in sample.
        ram_budget: Fail if the arena needs more bytes.
        flash_budget: Fail if code and constants are estimated to need more bytes.
        remove_constant_channels: Remove channels that no input can change. This changes no bit.
        dump_passes: A folder that gets the graph's text after each pass that changed it.
    """
    settings = Settings(find_target(target), name, optimize, ram_budget, flash_budget)
    manager = CortexMPassManager(
        settings.target,
        optimize=optimize,
        remove_constant_channels=remove_constant_channels,
        dump_dir=dump_passes,
    )
    quantizer = CortexMQuantizer() if quantizer is None else quantizer
    own_passes = getattr(type(quantizer), "prepare_graph", None)  # a foreign quantizer has none
    stock = own_passes in (None, Quantizer.prepare_graph, CortexMQuantizer.prepare_graph)
    imported = import_model(
        model,
        example_inputs,
        calibration=calibration,
        quantizer=quantizer,
        prepare=manager.transform_for_annotation if stock else None,
        channels_last=channels_last,
        input_dtype=input_dtype,
        input_range=input_range,
    )
    _LOG.info("Optimizing and selecting kernels")
    graph = manager.transform(imported.graph.copy())
    sample = _sample(graph, imported.samples) if self_test else None
    build = build_converted(graph, settings, sample)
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
