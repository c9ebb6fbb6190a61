"""`smidgen compare`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from smidgen.artifacts import Accuracy, Report, figures
from smidgen.artifacts.accuracy import Narrowing
from smidgen.artifacts.backends import backend_for
from smidgen.artifacts.summary import format_table
from smidgen.artifacts.verdict import estimate
from smidgen.cli.compile_command import CompilingCommand, compile_command
from smidgen.cli.request import Request
from smidgen.cli.terminal import Refusal, working
from smidgen.errors import SmidgenError
from smidgen.errors.text import printable

_ONLY_FOR_A_SAVED_BUILD = {
    "output", "package", "measure", "name", "self_test", "monitor", "dump_passes",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class _Row:
    """One target's figures, or the reason why it has no build. The names are the report's."""

    target: str
    fits: bool
    reason: str | None = None
    cycles: int | None = None
    npu_cycles: int | None = None
    clock_mhz: float | None = None
    milliseconds: float | None = None
    arena_bytes: int | None = None
    flash_bytes: int | None = None
    accuracy: Accuracy | None = None
    narrowing: Narrowing | None = None

    @classmethod
    def of(cls, target: str, report: Report) -> _Row:
        return cls(
            target=target,
            fits=True,
            cycles=report.cycles,
            npu_cycles=report.npu_cycles,
            clock_mhz=report.clock_mhz,
            milliseconds=report.milliseconds,
            arena_bytes=report.arena_bytes,
            flash_bytes=report.expected_flash_bytes,
            accuracy=report.accuracy,
            narrowing=report.narrowing,
        )


@click.command(
    "compare",
    short_help="Compile a model for several targets, and print one table.",
    cls=CompilingCommand,
    params=[each for each in compile_command.params if each.name not in _ONLY_FOR_A_SAVED_BUILD],
)
def compare_command(
    model: Path, targets: tuple[str, ...], as_json: bool, verbose: bool, **flags: Any
) -> int:
    """Compile MODEL for each -t, and print time, RAM, flash and accuracy side by side.

    Nothing is saved. The exit status is 2 if the model fits no target.
    """
    with working(verbose):
        request, rows = Request.of(model, flags), []
        backends = {target: backend_for(target) for target in targets}
        loaded = request.load()
        for target, backend in backends.items():
            try:
                rows.append(_Row.of(target, request.compile(loaded, backend, target).report))
            except SmidgenError as error:
                rows.append(_Row(target=target, fits=False, reason=str(error)))
    click.echo(msgspec.json.format(msgspec.json.encode(rows)) if as_json else _as_text(rows))
    return 0 if any(row.fits for row in rows) else Refusal.exit_code


def _as_text(rows: Sequence[_Row]) -> str:
    heading = "Target", "Cycles", "Time", "RAM", "Flash", "Against the model"
    lines = format_table([heading, *map(_cells, rows)], 1)
    lines += ["", "Cycles, time and flash are estimates. RAM is the arena, and sizes are in bytes."]
    for row in rows:
        if row.reason:
            lines += ["", *map(printable, f"{row.target}: {row.reason}".splitlines())]
    return "\n".join(lines)


def _cells(row: _Row) -> tuple[str, ...]:
    if row.accuracy is None:
        return row.target, "refused", "", "", "", ""
    cycles = (row.cycles or 0) + (row.npu_cycles or 0)
    time = row.milliseconds and f"{figures.milliseconds(row.milliseconds)} at {row.clock_mhz:g} MHz"
    agreement = figures.agreement(row.accuracy, figures.standard(row.narrowing))
    return (
        row.target,
        estimate(cycles) if cycles else "",
        time or "",
        f"{row.arena_bytes:,}" if row.arena_bytes else "",
        f"{row.flash_bytes:,}" if row.flash_bytes else "",
        agreement.value + (", poor" if row.accuracy.poor else ""),
    )
