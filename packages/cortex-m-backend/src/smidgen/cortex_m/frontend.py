"""`compile`: from a PyTorch model to a build."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from smidgen.artifacts.options import InputRange, Optimize, Options, Precision
from smidgen.cortex_m.build import CortexMBuild
from smidgen.cortex_m.compiler import build_converted, cycles_by_layer
from smidgen.cortex_m.pass_manager import CortexMPassManager
from smidgen.cortex_m.targets import DEFAULT_TARGET, find_target
from smidgen.firmware import model_name
from smidgen.ir import TypedGraph
from smidgen.quantizer import Quantizer
from smidgen.quantizer.front_half import BackHalf, compile_model

_LOG = logging.getLogger("smidgen")


def compile(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Any = None,
    *,
    calibration: Iterable[Any] | None = None,
    validation: Iterable[Any] | None = None,
    check: bool = True,
    precision: Precision = "int8",
    min_snr_db: float = 20,
    refine: bool = True,
    target: str = DEFAULT_TARGET,
    name: str = "model",
    quantizer: Quantizer | None = None,
    channels_last: bool = False,
    input_dtype: str = "int8",
    input_range: InputRange | None = None,
    input_by_rows: bool = False,
    state: Mapping[int | str, int | str] | None = None,
    stream_axis: int | None = None,
    stream_step: int = 1,
    optimize: Optimize = "speed",
    self_test: bool = False,
    ram_budget: int | None = None,
    flash_budget: int | None = None,
    clock_mhz: float | None = None,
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
        validation: Samples for the self-check that calibration does not see, in the same forms.
            Class labels may follow the inputs.
        check: False skips the import check, the self-check and its advice.
        precision: `int8`, `int16`, `float32`, or `auto` for the cheapest mix that passes the
            self-check. A quantizer's settings for named layers win.
        min_snr_db: Below this the self-check warns, and `auto` spends until it is reached.
        refine: False gives plain min-max ranges and nearest rounding, as PT2E does.
        target: The core, such as `cortex-m4`.
        name: The prefix of the files and the C symbols.
        quantizer: A configured quantizer; by default `CortexMQuantizer()`.
        channels_last: Store inputs and outputs of rank 3 and 4 with their channels last, which
            saves transposing them.
        input_dtype: `uint8` takes bytes as a camera gives them.
        input_range: With `uint8`, the real values of the bytes 0 and 255: two numbers, or two
            lists with one for each channel.
        input_by_rows: Fetch the first input row by row through a callback.
        state: `{input: output}`, by index or name: that output is that input at the next run,
            starting from zeros. Both leave the interface, and the samples are a stream's steps.
        stream_axis: The first input's axis of time. Each run then takes only new frames.
        stream_step: How many frames each run takes.
        optimize: `speed`, `size` for the least flash, or `ram` for the least RAM.
        self_test: Add `<name>_self_test`, with a built-in sample.
        ram_budget: The most bytes that the arena may have. The fastest build that fits is chosen.
        flash_budget: Likewise for the estimated bytes of code and constants.
        clock_mhz: The core's clock, to give times in the report.
        remove_constant_channels: Remove channels that no input can change. This changes no bit.
        dump_passes: A folder that gets the graph's text after each pass that changed it.
    """
    options = Options(
        name=model_name(name),
        channels_last=channels_last,
        input_dtype=input_dtype,
        input_range=input_range,
        input_by_rows=input_by_rows,
        state=state,
        stream_axis=stream_axis,
        stream_step=stream_step,
        check=check,
        precision=precision,
        min_snr_db=min_snr_db,
        refine=refine,
        optimize=optimize,
        ram_budget=ram_budget,
        flash_budget=flash_budget,
        clock_mhz=clock_mhz,
        self_test=self_test,
        remove_constant_channels=remove_constant_channels,
        dump_passes=dump_passes,
    )
    back = _back_half(target, options)
    return compile_model(
        model,
        example_inputs,
        calibration=calibration,
        validation=validation,
        quantizer=quantizer,
        options=options,
        back=back,
    )


def _back_half(target: str, options: Options) -> BackHalf[CortexMBuild]:
    core = find_target(target)
    manager = CortexMPassManager(
        core,
        optimize=options.optimize,
        remove_constant_channels=options.remove_constant_channels,
        dump_dir=options.dump_passes,
    )

    def build(graph: TypedGraph, sample: Sequence[Tensor]) -> CortexMBuild:
        _LOG.info("Optimizing and selecting kernels")
        converted = manager.transform(graph)
        return build_converted(converted, core, options, sample if options.self_test else None)

    def estimate(graph: TypedGraph) -> dict[str, float]:
        quiet = CortexMPassManager(core, remove_constant_channels=options.remove_constant_channels)
        return dict(cycles_by_layer(quiet.transform(graph), core))

    return BackHalf(prepare=manager.transform_for_annotation, build=build, estimate=estimate)
