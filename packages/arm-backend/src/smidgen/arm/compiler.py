"""From a model to a build: frontend, passes, partitioner, TOSA, then Vela or the VGF converter."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from smidgen.arm import reporting, vgf
from smidgen.arm.build import ArmBuild, Stage
from smidgen.arm.delegates import Delegate
from smidgen.arm.ethos_u.compilation import compile_partitions
from smidgen.arm.ethos_u.configuration import read_configuration
from smidgen.arm.firmware import generate_firmware
from smidgen.arm.partitioners import Partitioning, TOSAPartitioner, partitioner_for
from smidgen.arm.pass_manager import ArmPassManager
from smidgen.arm.specs import CompileSpec, EthosUCompileSpec, VgfCompileSpec, profiles_of, spec_for
from smidgen.artifacts import Report
from smidgen.errors import SmidgenError
from smidgen.firmware import model_name
from smidgen.firmware.cores import find_core
from smidgen.ir import Op, TypedGraph, remove_unused
from smidgen.quantizer import import_model

_log = logging.getLogger("smidgen")


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    calibration: Iterable[Any] | None = None,
    target: str | CompileSpec | None = None,
    name: str = "model",
    quantizer: Any = None,
    partitioner: TOSAPartitioner | None = None,
    pass_manager: ArmPassManager | None = None,
    allow_cpu: bool = False,
    channels_last: bool = False,
    input_dtype: str = "int8",
    input_range: tuple[float, float] | None = None,
    self_test: bool = False,
    ram_budget: int | None = None,
    flash_budget: int | None = None,
    remove_constant_channels: bool = True,
    dump_passes: str | os.PathLike[str] | None = None,
) -> ArmBuild:
    """Compile a model for TOSA, an Ethos-U or a VGF. The model is not modified.

    Args:
        model: An `nn.Module` in eval mode, an `ExportedProgram`, or a graph that PT2E converted.
        example_inputs: Arguments for `forward`, which fix the shapes.
        calibration: Samples to quantize by: an iterable of tensors or tuples, or a `DataLoader`.
            `tosa-fp` only checks the result on them, and `vgf` stays in float without them.
        target: A name such as `ethos-u55-128`, or a compile spec. By default the partitioner's.
        name: The prefix of the files and C symbols.
        quantizer: A configured quantizer; by default int8 with per-channel weights.
        partitioner: A partitioner with additional checks or custom ops.
        pass_manager: A manager with passes inserted for it alone.
        allow_cpu: Leave what the target cannot run on the CPU, instead of refusing it.
        channels_last: Store inputs and outputs of rank 3 and 4 with their channels last.
        input_dtype: `uint8` takes camera bytes as they are.
        input_range: The real numbers that the bytes 0 and 255 stand for.
        self_test: Add `<name>_self_test` and a built-in sample to an Ethos-U's C.
        ram_budget: The most bytes that an Ethos-U's arena may take.
        flash_budget: The most bytes that an Ethos-U's weights and commands may take.
        remove_constant_channels: Remove channels that are constant for every input.
        dump_passes: A folder that gets the graph's text after each pass that changed it.

    Raises:
        SmidgenError: With the layer, the cause and a remedy.
    """
    spec, partitioner = _resolve(target, partitioner)
    job = _Job(spec, model_name(name), partitioner, allow_cpu, self_test, ram_budget, flash_budget)
    profiles = profiles_of(spec)
    if quantizer is not None and "int" not in profiles:
        raise SmidgenError(
            "the floating-point profile is not quantized, so it takes no quantizer",
            "leave the quantizer out, or compile for tosa-int",
        )
    manager = _manager(spec, pass_manager, remove_constant_channels, dump_passes)
    wants_integers = calibration is not None or quantizer is not None or "fp" not in profiles
    imported = import_model(
        model,
        example_inputs,
        calibration=calibration,
        quantizer=quantizer,
        prepare=manager.transform_for_annotation_pipeline,
        quantized="int" in profiles and wants_integers,
        channels_last=channels_last,
        input_dtype=input_dtype,
        input_range=input_range,
        custom_ops=partitioner.custom_ops,
        keep_unknown=allow_cpu,
    )
    _log.info("Optimizing")
    graph = manager.transform_to_backend_pipeline(imported.graph)
    build = _build(job, graph, graph.encode(imported.samples[0]) if imported.samples else None)
    build.report = replace(build.report, accuracy=imported.check(graph))
    return build


def compile_graph(
    graph: TypedGraph,
    *,
    target: str | CompileSpec | None = None,
    name: str = "model",
    partitioner: TOSAPartitioner | None = None,
    pass_manager: ArmPassManager | None = None,
    allow_cpu: bool = False,
    self_test: bool = False,
    ram_budget: int | None = None,
    flash_budget: int | None = None,
    remove_constant_channels: bool = True,
    dump_passes: str | os.PathLike[str] | None = None,
) -> ArmBuild:
    """Compile a typed graph, which is not modified. The arguments are those of `compile`."""
    spec, partitioner = _resolve(target, partitioner)
    job = _Job(spec, model_name(name), partitioner, allow_cpu, self_test, ram_budget, flash_budget)
    manager = _manager(spec, pass_manager, remove_constant_channels, dump_passes)
    return _build(job, manager.transform_to_backend_pipeline(graph.copy()), None)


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


@dataclass(frozen=True)
class _Job:
    """The options that outlast the frontend. Those that cannot be met are refused at once."""

    spec: CompileSpec
    name: str
    partitioner: TOSAPartitioner
    allow_cpu: bool
    self_test: bool
    ram_budget: int | None
    flash_budget: int | None

    def __post_init__(self) -> None:
        if isinstance(self.spec, VgfCompileSpec):
            vgf.require_converter()
        if isinstance(self.spec, EthosUCompileSpec):
            read_configuration(self.spec)
            find_core(self.spec.cpu)
        elif self.self_test or self.ram_budget is not None or self.flash_budget is not None:
            raise SmidgenError(
                f"a build for {self.spec.target} has no C, so no self-test and no budgets",
                "leave those options out, or compile for an Ethos-U",
            )


def _build(job: _Job, graph: TypedGraph, sample: Sequence[Tensor] | None) -> ArmBuild:
    spec, name, ram_budget, flash_budget = job.spec, job.name, job.ram_budget, job.flash_budget
    remove_unused(graph)  # an inserted pass may have left what it replaced
    partitioning = job.partitioner.partition(graph)
    if not job.allow_cpu:
        partitioning.require_delegated(spec.target)
    if isinstance(spec, EthosUCompileSpec):
        _log.info("Running Vela")
        partitioning, delegates = compile_partitions(partitioning, spec, ram_budget, job.allow_cpu)
    else:
        _log.info("Lowering to TOSA")
        delegates = [Delegate.of(p, spec.limits) for p in partitioning.partitions if p.delegated]
    stages = _stages(partitioning, name)
    stems = [stage.stem for stage in stages if stage.stem is not None]
    files = {f"{stem}.tosa": one.tosa for stem, one in zip(stems, delegates, strict=True)}
    if isinstance(spec, VgfCompileSpec):
        files |= {f"{stem}.vgf": vgf.convert(files[f"{stem}.tosa"], spec) for stem in stems}
    report = Report.of(graph, name=name, **reporting.describe(partitioning, delegates, spec))
    interface = None
    if isinstance(spec, EthosUCompileSpec):
        _log.info("Writing C")
        firmware = generate_firmware(
            partitioning,
            delegates,
            spec,
            report,
            self_test=job.self_test,
            sample=sample,
            ram_budget=ram_budget,
            flash_budget=flash_budget,
        )
        files, interface, report = files | firmware.files, firmware.interface, firmware.report
    reporting.check_budgets(report, delegates, ram_budget, flash_budget)
    return ArmBuild(
        name=name, graph=graph, report=report, files=files, stages=stages, interface=interface
    )


def _stages(partitioning: Partitioning, name: str) -> tuple[Stage, ...]:
    """A lone partition's files are `<name>.*`, and otherwise `<name>_<index>.*`."""
    positions = {node: at for at, (node, _) in enumerate(partitioning.graph.ops(Op))}
    stages, count = [], 0
    for partition in partitioning.partitions:
        stem = f"{name}_{count}" if len(partitioning.partitions) > 1 else name
        members = tuple(positions[node] for node in partition.nodes)
        stages.append(Stage(members, stem if partition.delegated else None))
        count += partition.delegated
    return tuple(stages)
