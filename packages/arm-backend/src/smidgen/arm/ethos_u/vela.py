"""One run of Vela's command, in a child process, and what it wrote as a typed record."""

from __future__ import annotations

import csv
import logging
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from smidgen.arm.ethos_u.attribution import costs_by_node
from smidgen.arm.ethos_u.configuration import read_configuration
from smidgen.arm.ethos_u.equal_weights import tell_weights_apart
from smidgen.arm.ethos_u.interpreter import CommandStream
from smidgen.arm.specs import EthosUCompileSpec
from smidgen.arm.tosa.program import Program
from smidgen.arm.tosa.serialization import serialize
from smidgen.errors import SmidgenError

_SCRATCH_REGION = 1


class VelaError(SmidgenError):
    """Vela failed, or wrote something that the driver could not be given."""


@dataclass(frozen=True)
class VelaResult:
    """One partition's command stream, and Vela's estimates.

    Attributes:
        cycles: The estimate for one run.
        sram_bytes: The most SRAM in use at a time.
        node_cycles: The cycles of each op, by its position in the partition's graph.
        node_sram: The most SRAM in use during each op, likewise.
    """

    stream: CommandStream
    cycles: int
    sram_bytes: int
    node_cycles: Mapping[int, int]
    node_sram: Mapping[int, int]


def run_vela(program: Program, spec: EthosUCompileSpec, flags: Sequence[str] = ()) -> VelaResult:
    """Compile a program. The spec's own flags override `flags`."""
    configuration = read_configuration(spec)
    with tempfile.TemporaryDirectory(prefix="smidgen-vela-") as name:
        folder = Path(name)
        (folder / "model.tosa").write_bytes(serialize(tell_weights_apart(program), strict=False))
        (folder / "vela.ini").write_text(configuration.plain_text(), encoding="utf-8")
        command = [
            *(sys.executable, "-P", "-m", "ethosu.vela", str(folder / "model.tosa")),
            f"--config={folder / 'vela.ini'}",
            f"--accelerator-config={spec.target}",
            f"--system-config={spec.system_config}",
            f"--memory-mode={spec.memory_mode}",
            *flags,
            *spec.extra_flags,
            *("--output-format=raw", f"--output-dir={folder}", "--verbose-performance"),
        ]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        logging.getLogger("smidgen").debug("%s%s", done.stdout, done.stderr)
        if done.returncode or not (folder / "model_vela.npz").exists():
            raise VelaError(
                f"Vela failed with status {done.returncode}: {_complaint(done)}",
                "check the compile spec's settings and flags; --verbose shows all that Vela said",
            )
        return _read_result(folder, program)


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    """The last line of the traceback or usage message, which is the one that says what is wrong."""
    lines = done.stderr.strip().splitlines() or done.stdout.strip().splitlines()
    return lines[-1].strip() if lines else "it said nothing"


def _read_result(folder: Path, program: Program) -> VelaResult:
    read = {variable for step in program.live() for variable in step.inputs}
    used = [variable for variable in program.inputs if variable in read]
    with np.load(folder / "model_vela.npz") as raw:
        if any(at != _SCRATCH_REGION for at in (*raw["input_region"], *raw["output_region"])):
            raise VelaError(
                "Vela put an input or output outside its scratch region",
                "leave --separate-io-regions out of the compile spec's flags",
            )
        commands = raw["cmd_data"].tobytes()
        if not commands.startswith(b"COP1"):
            raise VelaError(
                "the Ethos-U driver takes command streams only in the format COP1",
                "leave --cop-format out of the compile spec's flags",
            )
        inputs, outputs = raw["input_offset"].tolist(), raw["output_offset"].tolist()
        if (len(inputs), len(outputs)) != (len(used), len(program.outputs)):
            raise VelaError("Vela dropped an input or an output that is in use")
        offsets = dict(zip(used, inputs, strict=True))
        (summary,) = _rows(next(folder.glob("model_summary_*.csv")))
        node_cycles, node_sram = costs_by_node(program, _rows(folder / "model_per-layer.csv"))
        own = len(outputs) - len(program.index_errors)
        error_bytes = (
            errors.numel * errors.dtype.numpy.itemsize for errors in program.index_errors
        )
        stream = CommandStream(
            commands=commands,
            weights=raw["weight_data"].tobytes(),
            scratch_bytes=int(raw["scratch_size"]),
            fast_scratch_bytes=int(raw["scratch_fast_size"]),
            input_offsets=tuple(offsets.get(variable) for variable in program.inputs),
            output_offsets=tuple(outputs[:own]),
            index_errors=tuple(zip(outputs[own:], error_bytes, strict=True)),
        )
        return VelaResult(
            stream=stream,
            cycles=round(float(summary["cycles_total"])),
            sram_bytes=round(float(summary["sram_memory_used"]) * 1024),
            node_cycles=node_cycles,
            node_sram=node_sram,
        )


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
