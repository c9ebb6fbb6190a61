"""`compile`: from a model to a build."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from smidgen.arm.build import ArmBuild
from smidgen.arm.compiler import Job, build_graph
from smidgen.arm.partitioners import TOSAPartitioner, partitioner_for
from smidgen.arm.pass_manager import ArmPassManager
from smidgen.arm.specs import CompileSpec, profiles_of, spec_for
from smidgen.artifacts.options import InputRange, Optimize, Options, Precision
from smidgen.errors import SmidgenError
from smidgen.firmware import model_name
from smidgen.ir import TypedGraph
from smidgen.quantizer.front_half import BackHalf, compile_model

_log = logging.getLogger("smidgen")


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    calibration: Iterable[Any] | None = None,
    validation: Iterable[Any] | None = None,
    check: bool = True,
    precision: Precision = "int8",
    min_snr_db: float = 20,
    refine: bool = True,
    target: str | CompileSpec | None = None,
    name: str = "model",
    quantizer: Any = None,
    partitioner: TOSAPartitioner | None = None,
    pass_manager: ArmPassManager | None = None,
    allow_cpu: bool = False,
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
) -> ArmBuild:
    """Compile a model for TOSA, an Ethos-U or a VGF. The model is not modified.

    Args:
        model: An `nn.Module` in eval mode, an `ExportedProgram`, or a graph that PT2E converted.
        example_inputs: Arguments for `forward`, which fix the shapes.
        calibration: Samples to quantize by: an iterable of tensors or tuples, or a `DataLoader`.
            `tosa-fp` only checks the result on them, and `vgf` stays in float without them.
        validation: Samples for the self-check that calibration does not see, in the same forms.
            Class labels may follow the inputs.
        check: False skips the import check, the self-check and the run of the command stream.
        precision: `int8`, `int16`, `float32`, or `auto` for the cheapest mix that passes the
            self-check. A quantizer's settings for named layers win.
        min_snr_db: Below this the self-check warns, and `auto` spends until it is reached.
        refine: False gives plain min-max ranges and nearest rounding, as PT2E does.
        target: A name such as `ethos-u55-128`, or a compile spec. By default the partitioner's.
        name: The prefix of the files and C symbols.
        quantizer: A configured quantizer; by default int8 with per-channel weights.
        partitioner: A partitioner with additional checks or custom ops.
        pass_manager: A manager with passes inserted for it alone.
        allow_cpu: Leave what the target cannot run on the CPU, instead of refusing it.
        channels_last: Store inputs and outputs of rank 3 and 4 with their channels last.
        input_dtype: `uint8` takes camera bytes as they are.
        input_range: The real numbers that the bytes 0 and 255 stand for: two numbers, or two lists
            with one for each channel.
        input_by_rows: Refused: only a Cortex-M can fetch its input row by row.
        state: `{input: output}`, by index or name: that output is that input at the next run,
            starting from zeros. Both leave the interface, and the samples are a stream's steps.
        stream_axis: The first input's axis of time. Each run then takes only new frames.
        stream_step: How many frames each run takes.
        optimize: `speed`, or `ram` for an Ethos-U's least RAM. Vela has no `size`.
        self_test: Add `<name>_self_test` and a built-in sample to an Ethos-U's C.
        ram_budget: The most bytes that an Ethos-U's arena may take.
        flash_budget: The most bytes that an Ethos-U's weights and commands may take.
        clock_mhz: An Ethos-U's clock, to give times in the report.
        remove_constant_channels: Remove channels that are constant for every input.
        dump_passes: A folder that gets the graph's text after each pass that changed it.

    Raises:
        SmidgenError: With the layer, the cause and a remedy.
    """
    spec, partitioner = _resolve(target, partitioner)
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
    job = Job(spec, partitioner, allow_cpu, options)
    profiles = profiles_of(spec)
    asks_for_integers = quantizer is not None or precision in ("int16", "auto")
    if asks_for_integers and "int" not in profiles:
        raise SmidgenError(
            "the floating-point profile is not quantized, so it takes no quantizer or precision",
            "leave those out, or compile for tosa-int",
        )
    manager = _manager(spec, pass_manager, remove_constant_channels, dump_passes)

    def build(graph: TypedGraph, sample: Sequence[Tensor]) -> ArmBuild:
        _log.info("Optimizing")
        return build_graph(job, manager.transform_to_backend_pipeline(graph), sample)

    no_float = SmidgenError(
        f"{spec.target} cannot run float layers among integer ones",
        "give allow_cpu=True to leave them on the CPU, or use int16",
    )
    back = BackHalf(
        prepare=manager.transform_for_annotation_pipeline,
        build=build,
        no_float=None if allow_cpu or "fp" in profiles else no_float,
        custom_ops=partitioner.custom_ops,
        keep_unknown=allow_cpu,
    )
    calibrated = calibration is not None and precision != "float32"
    quantized = "int" in profiles and (asks_for_integers or calibrated or "fp" not in profiles)
    return compile_model(
        model,
        example_inputs,
        calibration=calibration,
        validation=validation,
        quantizer=quantizer,
        options=options,
        back=back,
        quantized=quantized,
    )


def compile_graph(
    graph: TypedGraph,
    *,
    target: str | CompileSpec | None = None,
    name: str = "model",
    partitioner: TOSAPartitioner | None = None,
    pass_manager: ArmPassManager | None = None,
    allow_cpu: bool = False,
    check: bool = True,
    optimize: Optimize = "speed",
    self_test: bool = False,
    ram_budget: int | None = None,
    flash_budget: int | None = None,
    remove_constant_channels: bool = True,
    dump_passes: str | os.PathLike[str] | None = None,
) -> ArmBuild:
    """Compile a typed graph, which is not modified. The arguments are those of `compile`."""
    spec, partitioner = _resolve(target, partitioner)
    options = Options(
        name=model_name(name),
        check=check,
        optimize=optimize,
        self_test=self_test,
        ram_budget=ram_budget,
        flash_budget=flash_budget,
    )
    job = Job(spec, partitioner, allow_cpu, options)
    manager = _manager(spec, pass_manager, remove_constant_channels, dump_passes)
    return build_graph(job, manager.transform_to_backend_pipeline(graph.copy()), None)


def _resolve(
    target: str | CompileSpec | None, partitioner: TOSAPartitioner | None
) -> tuple[CompileSpec, TOSAPartitioner]:
    """The spec and the partitioner, of which one may be left out. A name adds no settings."""
    if partitioner is None:
        if target is None:
            raise SmidgenError("no target is given", 'pass one, such as target="ethos-u55-128"')
        spec = spec_for(target)
        return spec, partitioner_for(spec)
    if not isinstance(partitioner, TOSAPartitioner):
        raise SmidgenError(
            f"{partitioner!r} is no partitioner", "pass one such as EthosUPartitioner(compile_spec)"
        )
    own = partitioner.compile_spec
    spec = own if target is None else spec_for(target)
    if spec.target != own.target:
        raise SmidgenError(
            f"the partitioner is for {own.target}, but the target is {spec.target}",
            "give both the same compile spec",
        )
    return (own if isinstance(target, str) else spec), partitioner


def _manager(
    spec: CompileSpec,
    given: ArmPassManager | None,
    remove_constant_channels: bool,
    dump_passes: str | os.PathLike[str] | None,
) -> ArmPassManager:
    """This compile's own manager, with the passes that are inserted at its start."""
    manager = (given or ArmPassManager(spec)).snapshot()
    manager.remove_constant_channels &= remove_constant_channels
    manager.dump_dir = dump_passes or manager.dump_dir
    return manager
