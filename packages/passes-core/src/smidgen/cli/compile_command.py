"""`smidgen compile`."""

from __future__ import annotations

import dataclasses
import re
import shlex
import shutil
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from smidgen.artifacts.backends import Backend, backend_for
from smidgen.artifacts.figures import printable
from smidgen.artifacts.summary import format_warning
from smidgen.cli.terminal import json_option, progress, verbose_option, working
from smidgen.errors import SmidgenError

if TYPE_CHECKING:
    from smidgen.artifacts import Build

_PATH = click.Path(path_type=Path)
_BACKEND_OPTIONS = {"optimize", "allow_cpu", "cpu", "system_config", "memory_mode", "vela_config"}
_QEMU_TOOLS = ("arm-none-eabi-gcc", "qemu-system-arm")


def _size(text: str) -> int:
    """Bytes, as a linker script writes them: `49152`, `0xC000`, `48K` or `1.5M`."""
    match = re.fullmatch(r"(0x[\da-f]+|\d+(?:\.\d+(?=\s*[km]))?)\s*(?:([km])i?)?b?", text.lower())
    if not match:
        raise ValueError(f"'{text}' is no size; write it as 49152, 48K or 1M")
    number = int(match[1], 16) if match[1].startswith("0x") else float(match[1])
    return int(number * {None: 1, "k": 1 << 10, "m": 1 << 20}[match[2]])


@click.command("compile", short_help="Compile a .pt2 model for a target.")
@click.argument("model", type=_PATH)
@click.option("-t", "--target", required=True, help="One of `smidgen targets`.")
@click.option("-c", "--calibration", type=_PATH, help="Samples: .npz, .npy or a folder of .npy.")
@click.option("-o", "--output", type=_PATH, default="out", show_default=True, help="The folder.")
@click.option("--name", help="The prefix of files and C symbols.  [default: the model's file name]")
@click.option("--channels-last", is_flag=True, help="Make buffers of rank 3 and 4 channels-last.")
@click.option("--input-dtype", type=click.Choice(["int8", "uint8"]), help="uint8: camera bytes.")
@click.option(
    "--input-range",
    type=(float, float),
    metavar="LOW HIGH",
    help="With uint8, the model's input values for the bytes 0 and 255.",
)
@click.option("--ram-budget", type=_size, metavar="SIZE", help="Fail above this, such as 48K.")
@click.option("--flash-budget", type=_size, metavar="SIZE", help="Fail above this, such as 1M.")
@click.option(
    "--keep-constant-channels", is_flag=True, help="Don't remove channels that never change."
)
@click.option("--self-test", is_flag=True, help="Add <name>_self_test() with a built-in sample.")
@click.option(
    "--package", type=click.Choice(["zephyr", "arduino"]), help="Lay out a module or a library."
)
@click.option(
    "--optimize", type=click.Choice(["speed", "size"]), help="Cortex-M.  [default: speed]"
)
@click.option("--allow-cpu", is_flag=True, help="Arm: leave what the target cannot run on the CPU.")
@click.option("--cpu", metavar="CORE", help="Ethos-U: the Cortex-M beside the NPU.")
@click.option("--system-config", metavar="NAME", help="Ethos-U: Vela's system configuration.")
@click.option("--memory-mode", metavar="NAME", help="Ethos-U: Vela's memory mode.")
@click.option("--vela-config", type=_PATH, help="Ethos-U: your own vela.ini.")
@click.option(
    "--measure/--no-measure",
    default=None,
    help="Count instructions, stack and flash on QEMU.  [default: for Cortex-M, if installed]",
)
@click.option("--dump-passes", type=_PATH, metavar="DIR", help="Write the graph after each pass.")
@json_option
@verbose_option
def compile_command(
    model: Path,
    target: str,
    calibration: Path | None,
    output: Path,
    package: str | None,
    keep_constant_channels: bool,
    measure: bool | None,
    as_json: bool,
    verbose: bool,
    **options: Any,
) -> None:
    """Compile MODEL, a .pt2 file from torch.export.save(), and write the build to a folder.

    A .pt2 file can run code when it is loaded: compile only files that you trust.
    """
    given = {"name": model.stem} | {
        name: value for name, value in options.items() if value is not None and value is not False
    }
    if keep_constant_channels:
        given["remove_constant_channels"] = False
    with working(verbose):
        backend = backend_for(target)
        _check_options(backend, target, given)
        if output.exists() and not output.is_dir():
            raise SmidgenError(f"'{output}' is a file", "give -o a folder")
        build = _compile(backend, model, calibration, {"target": target, **given})
        if measure:
            _measure(build)
        elif measure is None:
            _measure_if_possible(build)
        progress.info("Writing the files")
        paths = build.save(output, package)
    if as_json:
        click.echo(build.report.to_json(), nl=False)
        if warning := format_warning(build.report.accuracy):
            click.echo(warning, err=True)
    else:
        names = ", ".join(path.relative_to(output).as_posix() for path in paths)
        click.echo(f"{build.report}\n")
        click.echo(textwrap.fill(printable(f"Wrote to {output}: {names}"), 100))
        click.echo(printable(f"Next: {_next_command(build, output, calibration)}"))


def _check_options(backend: Backend, target: str, given: dict[str, Any]) -> None:
    if foreign := sorted(given.keys() & _BACKEND_OPTIONS - backend.options):
        flag = "--" + foreign[0].replace("_", "-")
        raise SmidgenError(f"{flag} does not apply to {target}", "leave it out")


def _compile(
    backend: Backend, model: Path, calibration: Path | None, options: dict[str, Any]
) -> Build:
    from smidgen.cli import array_files, model_file  # noqa: PLC0415 (NumPy is slow to import)

    # Whatever can be refused from the files' headers is refused before torch is imported.
    model_file.check_model(model)
    arrays = array_files.find_arrays(calibration) if calibration else None
    progress.info("Loading the model")
    program = model_file.load_model(model)
    if arrays:
        from smidgen.cli.samples import read_samples  # noqa: PLC0415 (it imports torch)

        progress.info("Reading the samples")
        options["calibration"] = read_samples(arrays, model_file.input_ports(program))
    progress.info("Compiling")
    return backend.compile(program, **options)


def _measure(build: Build) -> None:
    progress.info("Measuring on QEMU")
    build.report = build.measure(profile=True)


def _measure_if_possible(build: Build) -> None:
    """The build is of use without the figures, so here a failure is only a note."""
    if "qemu" not in build.executors() or build.report.npu_cycles is not None:
        return
    if missing := [tool for tool in _QEMU_TOOLS if not shutil.which(tool)]:
        note = f"Install {' and '.join(missing)} to measure instructions, stack and flash."
    else:
        try:
            _measure(build)
            return
        except SmidgenError as error:
            note = f"Not measured on QEMU: {error.cause.splitlines()[0]} (--measure tells more)"
    build.report = dataclasses.replace(build.report, notes=(note, *build.report.notes))


def _next_command(build: Build, output: Path, calibration: Path | None) -> str:
    places = build.executors()
    if build.report.instructions is not None:
        place = "qemu"
    else:
        place = next((on for on in ("host", "tosa", "vgf") if on in places), "reference")
    samples = ["--input", str(calibration)] if calibration else []
    return shlex.join(["smidgen", "run", str(output), *samples, "--on", place])
