"""Running a model's C on this computer."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence

from smidgen.firmware.interface import Interface
from smidgen.firmware.runners.records import Run, outputs_in, traces_in
from smidgen.firmware.runners.tools import find_tool, run_tool
from smidgen.firmware.runners.workspace import BUILD_REMEDY, WARNINGS, Files, Samples, workspace

_SANITIZERS = (
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-g1",
    "-DHARNESS_SANITIZE",
)


def run_on_host(
    files: Files,
    interface: Interface,
    samples: Samples,
    *,
    sanitize: bool = False,
    compiler: str | None = None,
    flags: Sequence[str] = (),
    trace: bool = False,
    support: Files | None = None,
    timeout: float = 120,
) -> Run:
    """Build portable C with the local compiler, and run it on each sample's input buffers.

    Args:
        files: The model's sources by name.
        interface: Their interface.
        samples: For each sample, one tensor of codes per input.
        sanitize: Build with AddressSanitizer and UBSan.
        compiler: The compiler's command; by default the environment's `CC`, or `cc`.
        flags: More flags for the compiler.
        trace: Also return each layer's result.
        support: Sources that stand in for what the firmware would supply, such as a driver.
        timeout: The seconds after which a sample counts as hung.
    """
    program, *options = shlex.split(compiler or os.environ.get("CC", "")) or ["cc"]
    command = [find_tool(program), *options, "-std=c99", "-O1" if sanitize else "-O2", *WARNINGS]
    with workspace(files, interface, samples, ["host.c"], support or {}) as space:
        command += [*(_SANITIZERS if sanitize else ()), *space.trace_flags(trace, trace), *flags]
        sources = [*space.sources("model"), *space.sources("harness")]
        run_tool([*command, "-Iharness", *sources, "-o", "program"], space.root, BUILD_REMEDY)
        records = space.execute([str(space.root / "program")], "on the host", timeout)
    return Run(outputs_in(records, interface), traces=traces_in(records) if trace else [])
