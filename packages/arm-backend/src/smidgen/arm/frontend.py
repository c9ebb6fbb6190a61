"""`compile`: from a model to a build."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from typing import Any, Unpack

from smidgen.arm.build import ArmBuild
from smidgen.arm.compiler import Job, build_graph
from smidgen.arm.partitioners import TOSAPartitioner, partitioner_for
from smidgen.arm.pass_manager import ArmPassManager
from smidgen.arm.specs import CompileSpec, profiles_of, spec_for
from smidgen.artifacts.options import CompileOptions, Optimize, Options
from smidgen.errors import SmidgenError
from smidgen.firmware import model_name
from smidgen.ir import TypedGraph
from smidgen.quantizer.driver import BackHalf, BuildSamples, compile_model

_log = logging.getLogger("smidgen")


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    calibration: Iterable[Any] | None = None,
    validation: Iterable[Any] | None = None,
    target: str | CompileSpec | None = None,
    quantizer: Any = None,
    partitioner: TOSAPartitioner | None = None,
    pass_manager: ArmPassManager | None = None,
    allow_cpu: bool = False,
    **options: Unpack[CompileOptions],
) -> ArmBuild:
    """Compile a model for TOSA, an Ethos-U or a VGF. The model is not modified.

    Args:
        model: An `nn.Module` in eval mode, an `ExportedProgram`, or a graph that PT2E converted.
        example_inputs: Arguments for `forward`, which fix the shapes.
        calibration: Samples to quantize by: an iterable of tensors or tuples, or a `DataLoader`.
            `tosa-fp` only checks the result on them, and `vgf` stays in float without them.
        validation: Samples for the self-check that calibration does not see, in the same forms.
            Class labels may follow the inputs.
        target: A name such as `ethos-u55-128`, or a compile spec. By default the partitioner's.
        quantizer: A configured quantizer; by default int8 with per-channel weights.
        partitioner: A partitioner with additional checks or custom ops.
        pass_manager: A manager with passes inserted for it alone.
        allow_cpu: Leave what the target cannot run on the CPU, instead of refusing it. Beside
            an Ethos-U, the CPU also gets the layers that it runs clearly faster.
        **options: See [`CompileOptions`][smidgen.artifacts.CompileOptions].

    Raises:
        SmidgenError: With the layer, the cause and a remedy.
    """
    spec, partitioner = _resolve(target, partitioner)
    checked = Options.of(options)
    job = Job(spec, partitioner, allow_cpu, checked)
    profiles = profiles_of(spec)
    asks_for_integers = quantizer is not None or checked.precision in ("int16", "auto")
    if asks_for_integers and "int" not in profiles:
        raise SmidgenError(
            "the floating-point profile is not quantized, so it takes no quantizer or precision",
            "leave those out, or compile for tosa-int",
        )
    manager = _manager(spec, pass_manager, checked)

    def build(graph: TypedGraph, samples: BuildSamples) -> ArmBuild:
        _log.info("Optimizing")
        sample = samples.self_test or next(iter(samples.real), None)
        return build_graph(job, manager.transform_to_backend_pipeline(graph), sample)

    no_float = SmidgenError(
        f"{spec.target} cannot run float layers among integer ones",
        "give allow_cpu=True to leave them on the CPU",
    )
    back = BackHalf(
        prepare=manager.transform_for_annotation_pipeline,
        build=build,
        no_float=None if allow_cpu or "fp" in profiles else no_float,
        custom_ops=partitioner.custom_ops,
        keep_unknown=allow_cpu,
    )
    calibrated = calibration is not None and checked.precision != "float32"
    quantized = "int" in profiles and (asks_for_integers or calibrated or "fp" not in profiles)
    return compile_model(
        model,
        example_inputs,
        calibration=calibration,
        validation=validation,
        quantizer=quantizer,
        options=checked,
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
        remove_constant_channels=remove_constant_channels,
        dump_passes=dump_passes,
    )
    job = Job(spec, partitioner, allow_cpu, options)
    manager = _manager(spec, pass_manager, options)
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


def _manager(spec: CompileSpec, given: ArmPassManager | None, options: Options) -> ArmPassManager:
    """This compile's own manager, with the passes that are inserted at its start."""
    manager = (given or ArmPassManager(spec)).snapshot()
    manager.remove_constant_channels &= options.remove_constant_channels
    manager.dump_dir = options.dump_passes or manager.dump_dir
    return manager
