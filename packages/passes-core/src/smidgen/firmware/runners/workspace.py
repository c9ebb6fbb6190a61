"""A temporary folder with a model, the harness and samples, and the program that runs in it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files as package_files
from pathlib import Path
from typing import TypeAlias

from torch import Tensor

from smidgen.firmware.interface import Interface
from smidgen.firmware.rendering import render
from smidgen.firmware.runners.records import Kind, Record, parse_records
from smidgen.firmware.runners.tools import RunError, describe_failure, run_watched

Files: TypeAlias = Mapping[str, bytes | str]
Samples: TypeAlias = Sequence[Sequence[Tensor]]

WARNINGS = ("-Wall", "-Wextra", "-Werror")
BUILD_REMEDY = "check that the compiler works and that the generated files are unchanged"
_RUN_REMEDY = "if the generated files are unchanged, this is a fault in Smidgen: please report it"


@dataclass(frozen=True)
class Workspace:
    """The folders `model` and `harness` under `root`. Tools run in `root`, on relative paths."""

    root: Path
    interface: Interface

    def write(self, folder: str, files: Files) -> None:
        (self.root / folder).mkdir(exist_ok=True)
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            (self.root / folder / Path(name).name).write_bytes(data)

    def sources(self, folder: str) -> list[str]:
        paths = sorted((self.root / folder).iterdir())
        return [f"{folder}/{path.name}" for path in paths if path.suffix in (".c", ".S")]

    def trace_flags(self, layers: bool, data: bool) -> list[str]:
        """The definitions for a record of each layer, with or without the layer's result."""
        wanted = [f"-D{self.interface.macro('TRACE')}", f"-DHARNESS_LAYER_DATA={int(data)}"]
        return wanted if layers else []

    def execute(
        self,
        command: Sequence[str],
        where: str,
        timeout: float,
        explain_fault: Callable[[Record], str] = str,
    ) -> list[Record]:
        """The records of a run that reached its end. Any other run is an error."""
        path = self.root / "records.bin"
        path.write_bytes(b"")
        status, printed = run_watched(command, path, timeout)
        records = list(parse_records(path.read_bytes()))
        last = records[-1] if records else None
        if last and last.kind is Kind.END and status == 0:
            return records
        if last and last.kind is Kind.MESSAGE:
            cause = last.data.decode(errors="replace")
        elif last and last.kind is Kind.FAULT:
            cause = explain_fault(last)
        elif last and last.kind is Kind.STATUS:
            signed = (last.words[0] ^ 1 << 31) - (1 << 31)
            cause = f"{self.interface.name}_run returned {signed}"
        else:
            raise RunError(
                f"the run {where} did not finish: {describe_failure(command[0], status, printed)}",
                f"check that {Path(command[0]).name} works and that {tempfile.gettempdir()} has "
                f"room; otherwise, {_RUN_REMEDY}",
            )
        sample = sum(record.kind is Kind.SAMPLE for record in records)
        raise RunError(f"the model failed {where} in sample {sample}: {cause}", _RUN_REMEDY)


@contextmanager
def workspace(
    files: Files, interface: Interface, samples: Samples, platform: Sequence[str], support: Files
) -> Iterator[Workspace]:
    """A workspace whose harness has the files `platform` of this package and `support`."""
    ours = package_files("smidgen.firmware.runners") / "harness"
    harness = {name: (ours / name).read_bytes() for name in ("harness.h", "harness.c", *platform)}
    harness["harness_model.h"] = render(
        "harness_model.h", interface.name, model=interface, samples=len(samples)
    )
    try:
        with tempfile.TemporaryDirectory(prefix="smidgen-") as folder:
            space = Workspace(Path(folder), interface)
            space.write("model", {n: c for n, c in files.items() if n.endswith((".c", ".h", ".S"))})
            space.write("harness", {**harness, **support})
            with (space.root / "inputs.bin").open("wb") as inputs:
                for sample in samples:
                    inputs.writelines(interface.pack(sample))
            yield space
    except OSError as error:
        raise RunError(
            f"the temporary files of the run could not be written: {error.strerror}",
            "make room, or name another folder in the environment variable TMPDIR",
        ) from error
