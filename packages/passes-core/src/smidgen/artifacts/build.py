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

from smidgen.artifacts import batches, on_board, saving
from smidgen.artifacts.report import Report
from smidgen.errors import SmidgenError
from smidgen.firmware import Interface
from smidgen.firmware.board.link import Connection
from smidgen.ir import Port, TypedGraph, type_of
from smidgen.ir.state import decode_step, encode_step, run_steps, visible, visible_inputs
from smidgen.ir.together import execute_each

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

    @property
    def c_interface(self) -> Interface | None:
        """What firmware sees of the build; None if it has no C."""
        return None

    def executors(self) -> Mapping[str, Executor]:
        """The places where this build can run, by the name that `on` takes."""
        if self.graph.signature.state:
            return {"reference": partial(run_steps, self.graph.signature, self.graph.execute)}
        return {"reference": partial(execute_each, self.graph)}

    def run(self, *args: Any, on: str = "reference", **kwargs: Any) -> Any:
        """Run on float tensors in PyTorch's axis order, structured as for the model's `forward`.

        Inputs may have any batch size, if the model treats the rows of a batch separately.

        Args:
            on: `reference`, or one of the target's `host`, `qemu`, `npu`, `tosa` and `vgf`. Or
                `board`, with the keywords `port` and, unless it is 115,200, `baud`. That checks
                the results against the reference, and adds the measured cycles to the report.
        """
        place = _place(on, kwargs)
        signature = visible(self.graph.signature)
        outputs = self.run_flat(signature.flatten_inputs(args, kwargs), place)
        return signature.structure_outputs(outputs)

    def run_stream(self, *args: Any, on: str = "reference", **kwargs: Any) -> Any:
        """Run step after step from the initial state, in one process.

        Inputs and outputs are those of `run` with a leading axis of steps, and without the state.
        """
        place = _place(on, kwargs)
        signature = visible(self.graph.signature)
        steps = _steps(signature.flatten_inputs(args, kwargs), signature.inputs)
        results = self._trusted_results([encode_step(self.graph, step) for step in steps], place)
        decoded = (decode_step(self.graph, buffers) for buffers in results)
        return signature.structure_outputs([torch.stack(x) for x in zip(*decoded, strict=True)])

    def run_flat(
        self, inputs: Sequence[Tensor], on: str | Connection = "reference"
    ) -> list[Tensor]:
        """As `run`, with one tensor for each of the report's inputs and outputs."""
        if self.graph.signature.state:
            raise SmidgenError(
                "the model has state, so its runs depend on each other",
                "use run_stream, with a leading axis of steps",
            )
        batch = batches.split(inputs, self.graph)
        results = self._trusted_results([*map(self.graph.encode, batch.samples)], on)
        return batch.join([self.graph.decode(buffers) for buffers in results])

    def execute(self, samples: Samples, on: str | Connection = "reference") -> list[list[Tensor]]:
        """Run on device buffers, many samples in one process, and return the output buffers.

        With state, the samples are the steps of one stream.
        """
        on = _place(on, {}) if isinstance(on, str) else on
        if isinstance(on, Connection):
            outputs, self.report = on_board.execute(
                self.files, self.c_interface, self.report, samples, on
            )
            return outputs
        executors = self.executors()
        if on not in executors:
            raise SmidgenError(
                f"a build for {self.report.target} cannot run on '{on}'",
                f"choose one of: {', '.join(executors)}",
            )
        return executors[on](samples)

    def _trusted_results(self, samples: Samples, on: str | Connection) -> list[list[Tensor]]:
        """A board is the one place whose set-up Smidgen does not control."""
        results = self.execute(samples, on)
        if isinstance(on, Connection):
            on_board.require_reference(self.graph, samples, results)
        return results

    def measure(
        self,
        samples: Samples | None = None,
        profile: bool = False,
        *,
        on: str = "qemu",
        **connection: Any,
    ) -> Report:
        """Run the build, and add what was measured to the report, which it returns.

        Args:
            samples: Device buffers; zeros if there are none.
            profile: On QEMU, count each layer's instructions too.
            on: `qemu` counts instructions, stack and flash. `board` counts the cycles of the run
                and of each layer, and the stack.
            **connection: For a board, `port` and `baud`.
        """
        place, samples = _place(on, connection), samples or [self.zero_sample()]
        if connection or on not in ("qemu", "board"):
            given = f" with {', '.join(connection)}" if connection else ""
            raise SmidgenError(
                f"nothing is measured on '{on}'{given}", "choose qemu, or board with a port"
            )
        if isinstance(place, Connection):
            self._trusted_results(samples, place)
        else:
            self._measure_on_qemu(samples, profile)
        return self.report

    def _measure_on_qemu(self, samples: Samples, profile: bool) -> None:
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

        It replaces only the files of an earlier `save`, and removes those that are stale. A file
        that you edited is kept beside the new one, as `<file>.edited`. If it fails, the folder
        stays as it was.

        Args:
            folder: Made if it is missing.
            package: `zephyr`, `arduino`, `platformio` or `cmsis-pack` for that layout instead of
                a flat folder, or `library` for a static archive and the header.
        """
        return saving.save(self, Path(folder), package)


def _place(on: str, keywords: dict[str, Any]) -> str | Connection:
    """For a board, takes its keywords out. Elsewhere they may be the model's own arguments."""
    if on != "board":
        return on
    return Connection.to(keywords.pop("port", None), keywords.pop("baud", None))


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
