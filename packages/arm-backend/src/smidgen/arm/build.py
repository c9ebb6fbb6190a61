"""What `smidgen.arm.compile` returns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar, TypeAlias

from torch import Tensor
from torch.fx import Node

from smidgen.arm.ethos_u.interpreter import CommandStream, stream_runner
from smidgen.arm.ethos_u.repair import has_gather
from smidgen.arm.firmware.stored_streams import streams_in
from smidgen.arm.partitions import Partition
from smidgen.arm.tosa.reference_model import tosa_runner
from smidgen.arm.vgf.runner import vgf_runner
from smidgen.artifacts.build import Build, Executor, Samples
from smidgen.errors import SmidgenError, StaleBuildWarning
from smidgen.firmware import Interface, lay_out
from smidgen.ir import Op, TensorType, type_of
from smidgen.ir.state import run_steps
from smidgen.ir.together import execute_each

_Runner: TypeAlias = AbstractContextManager[Executor]
_CALLER_OF_LOAD = 5
"""How many frames lie between `__post_init__` and the line that loaded the build."""


@dataclass(frozen=True)
class Stage:
    """A partition as a saved build holds it.

    Attributes:
        positions: Those of its nodes among the graph's ops.
        stem: The name of its files without `.tosa` or `.vgf`; None if it runs on the CPU.
        stream: Its command stream, if it runs on an Ethos-U.
    """

    positions: tuple[int, ...]
    stem: str | None
    stream: CommandStream | None = None


@dataclass(kw_only=True, eq=False)
class ArmBuild(Build):
    """A model compiled for TOSA, an Ethos-U or a VGF.

    It runs on `reference` and on `tosa`, which is Arm's reference model. An Ethos-U's command
    stream runs on `npu`, which interprets it, and a VGF on `vgf`. What `allow_cpu` left on the CPU
    runs on the reference in between.

    Attributes:
        stages: The partitions, in the order in which they run.
        interface: Where an Ethos-U's C keeps its inputs and outputs; None if there is no C.
    """

    backend: ClassVar[str] = "arm"

    stages: tuple[Stage, ...] = field(repr=False)
    interface: Interface | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if fault := self._fault_of_earlier_release():
            note = f"This build may give wrong results: {fault}. Compile the model again."
            if note not in self.report.notes:
                self.report = replace(self.report, notes=(*self.report.notes, note))
            warnings.warn(note, StaleBuildWarning, stacklevel=_CALLER_OF_LOAD)

    def _fault_of_earlier_release(self) -> str | None:
        streams = [stage.stream for stage in self.stages if stage.stem]
        if self.report.target.startswith(("ethos-u55", "ethos-u65")) and None in streams:
            return "version 0.1 made it, whose U55 and U65 builds get residual additions wrong"
        if self.report.target.startswith("ethos-u85"):
            with suppress(SmidgenError):  # if its C no longer holds the streams, `run` says so
                if any(
                    has_gather(each) for each in self._streams.values() if not each.has_all_waits
                ):
                    return "its command stream lacks waits around a gather or an embedding"
        return None

    @property
    def partitions(self) -> list[Partition]:
        """The parts of `graph`, in the order in which they run."""
        nodes = [node for node, _ in self.graph.ops(Op)]
        return [
            Partition.of(self.graph, (nodes[at] for at in stage.positions), stage.stem is not None)
            for stage in self.stages
        ]

    @property
    def c_interface(self) -> Interface | None:
        return self.interface

    def executors(self) -> Mapping[str, Executor]:
        """The places where this build can run, by the name that `on` takes."""
        places = dict(super().executors())
        places["tosa"] = partial(self._run_stages, self._on_tosa)
        if self.report.target == "vgf":
            places["vgf"] = partial(self._run_stages, self._on_vgf)
        if self.report.target.startswith("ethos-u"):
            places["npu"] = partial(self._run_stages, self._on_npu)
        return places

    def layout(self, package: str | None) -> dict[str, bytes]:
        """The generated files by their paths in the folder that `save` writes."""
        if self.interface is None:
            return super().layout(package)
        npu = self.report.target if any(stage.stem for stage in self.stages) else None
        return lay_out(self.files, self.interface, package, npu=npu)

    def _on_tosa(self, stem: str, outputs: Sequence[TensorType]) -> _Runner:
        return tosa_runner(self.files[f"{stem}.tosa"], outputs)

    def _on_vgf(self, stem: str, outputs: Sequence[TensorType]) -> _Runner:
        return vgf_runner(self.files[f"{stem}.vgf"], outputs)

    def _on_npu(self, stem: str, outputs: Sequence[TensorType]) -> _Runner:
        return stream_runner(self._streams[stem], outputs)

    @cached_property
    def _streams(self) -> dict[str, CommandStream]:
        stems = [stage.stem for stage in self.stages if stage.stem]
        streams = [stage.stream for stage in self.stages if stage.stream]
        if not streams:
            if self.interface is None:
                raise SmidgenError(
                    "this build was saved without its command streams", "compile the model again"
                )
            source = self.files[f"{self.name}.c"].decode(errors="replace")
            streams = streams_in(source, self.interface, self.partitions)
        return dict(zip(stems, streams, strict=True))

    def _run_stages(
        self, start: Callable[[str, Sequence[TensorType]], _Runner], samples: Samples
    ) -> list[list[Tensor]]:
        """Each partition's tool starts once, also for the steps of a stream."""
        with ExitStack() as tools:
            stages: list[tuple[Partition, Executor]] = []
            for stage, partition in zip(self.stages, self.partitions, strict=True):
                run: Executor = partial(execute_each, partition.graph)
                if stage.stem is not None:
                    run = tools.enter_context(start(stage.stem, [*map(type_of, partition.outputs)]))
                stages.append((partition, run))
            if not self.graph.signature.state:
                return self._in_turn(stages, samples)
            return run_steps(self.graph.signature, lambda x: self._in_turn(stages, [x])[0], samples)

    def _in_turn(
        self, stages: Sequence[tuple[Partition, Executor]], samples: Samples
    ) -> list[list[Tensor]]:
        values: list[dict[Node, Tensor]] = [
            dict(zip(self.graph.inputs, sample, strict=True)) for sample in samples
        ]
        for partition, run in stages:
            outputs = run([[known[node] for node in partition.inputs] for known in values])
            if partition.graph is self.graph:
                return outputs
            for known, buffers in zip(values, outputs, strict=True):
                known.update(zip(partition.outputs, buffers, strict=True))
        return [[known[node] for node in self.graph.outputs] for known in values]
