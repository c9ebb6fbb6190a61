"""`smidgen compile`."""

from __future__ import annotations

import dataclasses
import shutil
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from smidgen.artifacts.backends import backend_for
from smidgen.artifacts.manifest import EDITED
from smidgen.artifacts.options import Optimize, Precision
from smidgen.artifacts.sizes import parse_size
from smidgen.artifacts.summary import format_warning
from smidgen.cli import values
from smidgen.cli.request import Request
from smidgen.cli.terminal import (
    command_line,
    input_range_option,
    json_option,
    progress,
    sample_hop_option,
    verbose_option,
    working,
)
from smidgen.errors import SmidgenError
from smidgen.errors.text import printable
from smidgen.firmware.layouts import PACKAGES

if TYPE_CHECKING:
    from smidgen.artifacts import Build

_PATH = click.Path(path_type=Path)
_QEMU_TOOLS = ("arm-none-eabi-gcc", "qemu-system-arm")
CHANNELS_LAST = "--channels-last"


class CompilingCommand(click.Command):
    """Only `inputs` is a value of `--channels-last`. Click would take the model's path for one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        explicit = [
            f"{word}=all" if word == CHANNELS_LAST and following != "inputs" else word
            for word, following in zip(args, [*args[1:], None], strict=False)
        ]
        return super().parse_args(ctx, explicit)


@click.command(
    "compile",
    cls=CompilingCommand,
    short_help="Compile a .pt2, .tflite or .onnx model for a target.",
)
@click.argument("model", type=_PATH)
@click.option(
    "-t",
    "--target",
    "targets",
    required=True,
    multiple=True,
    help="One of `smidgen targets`, or a chip's .toml file.",
)
@click.option(
    "-c",
    "--calibration",
    type=_PATH,
    help="Samples: .npz, .npy, .csv, images or WAV files.",
)
@click.option("--validation", type=_PATH, help="Other samples, for the self-check.")
@click.option("-o", "--output", type=_PATH, default="out", show_default=True, help="The folder.")
@click.option("--name", help="The prefix of files and C symbols.  [default: the model's file name]")
@click.option(
    CHANNELS_LAST,
    type=values.channels_last,
    metavar="[inputs]",
    help="Make buffers of rank 3 and 4 channels-last, or only the inputs.",
)
@click.option("--camera", metavar="FORMAT:WxH", help="Take frames, such as rgb565:320x240.")
@click.option("--input-dtype", type=click.Choice(["int8", "uint8"]), help="uint8: camera bytes.")
@input_range_option
@sample_hop_option
@click.option("--input-by-rows", is_flag=True, help="Fetch the first input through a callback.")
@click.option(
    "--state",
    type=values.state_pair,
    multiple=True,
    metavar="INPUT=OUTPUT",
    help="That output is that input at the next run. Names or indices.",
)
@click.option("--stream-axis", type=int, help="Take new frames along this axis of the first input.")
@click.option("--stream-step", type=int, help="How many new frames a run takes.  [default: 1]")
@click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    help="auto: the cheapest mix that reaches --min-snr-db.  [default: auto]",
)
@click.option(
    "--min-snr-db", type=float, metavar="DB", help="The accuracy to reach.  [default: 20]"
)
@click.option("--refine/--no-refine", default=None, help="Correct biases and weights' rounding.")
@click.option("--check/--no-check", default=None, help="Check the build against the model.")
@click.option(
    "--optimize",
    type=click.Choice(get_args(Optimize)),
    help="The fewest cycles, the least flash or the least RAM.  [default: speed]",
)
@click.option(
    "--ram-budget",
    type=values.ram_budget,
    multiple=True,
    metavar="[BANK=]SIZE",
    help="Fit this, such as 48K. Repeat it as dtcm=120K for several banks, the fastest first.",
)
@click.option(
    "--weights-in-ram", type=parse_size, metavar="SIZE", help="Keep up to so many weights in RAM."
)
@click.option("--flash-budget", type=parse_size, metavar="SIZE", help="Fit this, such as 1M.")
@click.option("--clock-mhz", type=float, metavar="MHZ", help="Give the time in milliseconds too.")
@click.option(
    "--keep-constant-channels", is_flag=True, help="Don't remove channels that never change."
)
@click.option(
    "--constant-time",
    is_flag=True,
    default=None,
    help="Leave out kernels whose time depends on the data.",
)
@click.option("--self-test", is_flag=True, help="Add <name>_self_test() with a built-in sample.")
@click.option("--monitor", is_flag=True, help="Add <name>_monitor(), for `run --on board`.")
@click.option(
    "--package", type=click.Choice(PACKAGES), help="Lay the build out for a build system."
)
@click.option(
    "--shapes",
    type=values.named_shape,
    multiple=True,
    metavar="INPUT=1,576",
    help="TFLite, ONNX: fix an input's open sizes.",
)
@click.option(
    "--constants",
    type=values.named_constant,
    multiple=True,
    metavar="INPUT=VALUE",
    help="TFLite, ONNX: freeze an input.",
)
@click.option("--outputs", multiple=True, metavar="TENSOR", help="TFLite, ONNX: cut the graph.")
@click.option("--signature", metavar="NAME", help="TFLite: which of the file's signatures.")
@click.option("--keep-state", is_flag=True, help="TFLite: an LSTM goes on from run to run.")
@click.option(
    "--allow-cpu",
    is_flag=True,
    default=None,
    help="Arm: leave on the CPU what the target cannot run, or the CPU runs faster.",
)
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
    targets: tuple[str, ...],
    output: Path,
    package: str | None,
    measure: bool | None,
    as_json: bool,
    verbose: bool,
    **flags: Any,
) -> None:
    """Compile MODEL, and write the build to a folder.

    MODEL is a .pt2 file from torch.export.save(), a .tflite or an .onnx file, or a C file
    that holds a TFLite model as an array.
    """
    with working(verbose):
        request = Request.of(model, flags)
        target, *others = dict.fromkeys(targets)
        if others:
            raise SmidgenError(
                f"a build has one target, and {len(others) + 1} were given",
                "`smidgen compare` takes several, and prints their figures side by side",
            )
        backend = backend_for(target)
        request.require_options_of(backend, target)
        if output.exists() and not output.is_dir():
            raise SmidgenError(f"'{output}' is a file", "give -o a folder")
        build = request.compile(request.load(), backend, target)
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
        for path in paths:
            if path.suffix == EDITED:
                click.echo(printable(f"A generated file had your edits. They are kept in {path}"))
        click.echo(printable(f"Next: {_next_command(build, output, flags)}"))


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


def _next_command(build: Build, output: Path, flags: Mapping[str, Any]) -> str:
    places = build.executors()
    if build.report.instructions is not None:
        place = "qemu"
    else:
        place = next((on for on in ("host", "npu", "tosa", "vgf") if on in places), "reference")
    samples = ["--input", str(flags["calibration"])] if flags["calibration"] else []
    if samples and flags["sample_hop"]:
        samples += ["--sample-hop", str(flags["sample_hop"])]
    return command_line(["smidgen", "run", str(output), *samples, "--on", place])
