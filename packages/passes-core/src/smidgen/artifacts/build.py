"""A compiled model: its files, its report, and the ways to run it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from smidgen.artifacts import batches, saving
from smidgen.artifacts.report import Report
from smidgen.errors import SmidgenError
from smidgen.ir import Port, TypedGraph, type_of
from smidgen.ir.state import decode_step, encode_step, run_steps, visible, visible_inputs

Samples: TypeAlias = Sequence[Sequence[Tensor]]
"""For each sample, one buffer per input, as `TypedGraph.encode` makes them."""

Executor: TypeAlias = Callable[[Samples], list[list[Tensor]]]
"""With state, the samples are the steps of one stream, and neither they nor the results hold it."""


@dataclass(kw_only=True, eq=False)
class Build:
    """What `compile` returns and `load` restores.

    A backend subclasses it as a dataclass. The subclass's own fields are saved and restored by
    their annotations, which may hold dataclasses, containers, plain values and typed graphs.

    Attributes:
        name: The prefix of its files and C symbols.
        graph: The typed graph, whose reference defines the result's bits.
        report: Sizes, layers and accuracy. A run on QEMU adds what it measured.
        files: The generated files by name.
    """

    backend: ClassVar[str] = ""
    """The name of the backend's entry point, through which `load` finds the subclass."""

    name: str
    graph: TypedGraph = field(repr=False)
    report: Report = field(repr=False)
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    def executors(self) -> Mapping[str, Executor]:
        """The places where this build can run, by the name that `on` takes."""
        return {"reference": partial(run_steps, self.graph.signature, self.graph.execute)}

    def run(self, *args: Any, on: str = "reference", **kwargs: Any) -> Any:
        """Run on float tensors in PyTorch's axis order, structured as for the model's `forward`.

        Inputs may have any batch size, if the model treats the rows of a batch separately.

        Args:
            on: `reference`, or one of the target's `host`, `qemu`, `npu`, `tosa` and `vgf`.
        """
        signature = visible(self.graph.signature)
        outputs = self.run_flat(signature.flatten_inputs(args, kwargs), on)
        return signature.structure_outputs(outputs)

    def run_stream(self, *args: Any, on: str = "reference", **kwargs: Any) -> Any:
        """Run step after step from the initial state, in one process.

        Inputs and outputs are those of `run` with a leading axis of steps, and without the state.
        """
        signature = visible(self.graph.signature)
        steps = _steps(signature.flatten_inputs(args, kwargs), signature.inputs)
        results = self.execute([encode_step(self.graph, step) for step in steps], on)
        decoded = (decode_step(self.graph, buffers) for buffers in results)
        return signature.structure_outputs([torch.stack(x) for x in zip(*decoded, strict=True)])

    def run_flat(self, inputs: Sequence[Tensor], on: str = "reference") -> list[Tensor]:
        """As `run`, with one tensor for each of the report's inputs and outputs."""
        if self.graph.signature.state:
            raise SmidgenError(
                "the model has state, so its runs depend on each other",
                "use run_stream, with a leading axis of steps",
            )
        batch = batches.split(inputs, self.graph)
        results = self.execute([self.graph.encode(sample) for sample in batch.samples], on)
        return batch.join([self.graph.decode(buffers) for buffers in results])

    def execute(self, samples: Samples, on: str = "reference") -> list[list[Tensor]]:
        """Run on device buffers, many samples in one process, and return the output buffers.

        With state, the samples are the steps of one stream.
        """
        executors = self.executors()
        if on not in executors:
            raise SmidgenError(
                f"a build for {self.report.target} cannot run on '{on}'",
                f"choose one of: {', '.join(executors)}",
            )
        return executors[on](samples)

    def measure(self, samples: Samples | None = None, profile: bool = False) -> Report:
        """Run on QEMU, and add instructions, stack and flash to the report, which it returns.

        Args:
            samples: Device buffers; zeros if there are none.
            profile: Count each layer's instructions too.
        """
        raise SmidgenError(
            f"a build for {self.report.target} has no instructions to count on QEMU",
            "compile for a Cortex-M; for an Ethos-U, the report has Vela's cycles by layer",
        )

    def zero_sample(self) -> list[Tensor]:
        """Input buffers that stand for zeros."""
        return [
            torch.full(kind.shape, kind.quant.zero_point if kind.quant else 0, dtype=kind.dtype)
            for kind in map(type_of, visible_inputs(self.graph.signature, self.graph.inputs))
        ]

    def layout(self, package: str | None) -> dict[str, bytes]:
        """The generated files by their paths in the folder that `save` writes."""
        if package is not None:
            raise SmidgenError(
                f"a build for {self.report.target} has no C to lay out for {package}",
                "leave the package out, or compile for a Cortex-M or an Ethos-U",
            )
        return dict(self.files)

    def save(self, folder: str | os.PathLike[str], package: str | None = None) -> list[Path]:
        """Write the files, `report.json`, `report.html` and what `load` needs; return the paths.

        It replaces only the files of an earlier `save`, and removes those that are stale. If it
        fails, the folder stays as it was.

        Args:
            folder: Made if it is missing.
            package: `zephyr` or `arduino` for that layout instead of a flat folder.
        """
        return saving.save(self, Path(folder), package)


def _steps(inputs: Sequence[Tensor], ports: Sequence[Port]) -> list[tuple[Tensor, ...]]:
    for tensor, port in zip(inputs, ports, strict=True):
        if not tensor.dim() or tensor.shape[1:] != port.shape or not len(tensor):
            wanted = ", ".join(["steps", *map(str, port.shape)])
            cut = port.stream_axis
            raise SmidgenError(
                f"input '{port.name}' has shape {tuple(tensor.shape)}, not ({wanted})",
                "stack the steps along a new first axis"
                + ("" if cut is None else f", as torch.stack(x.split({port.shape[cut]}, {cut}))"),
            )
    if len(counts := {len(tensor) for tensor in inputs}) > 1:
        raise SmidgenError(f"the inputs have {sorted(counts)} steps", "give as many of each")
    return list(zip(*inputs, strict=True))


def load(folder: str | os.PathLike[str]) -> Build:
    """Restore a saved build. Its backend must be installed. Nothing is unpickled."""
    return saving.load(Path(folder), Build)
