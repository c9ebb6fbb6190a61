"""A report as plain text that fits one screen."""

from __future__ import annotations

from collections.abc import Sequence

from smidgen.artifacts import figures, verdict
from smidgen.artifacts.accuracy import Accuracy
from smidgen.artifacts.report import PortReport, Report

_WIDTH = 100
_MOST_PORTS = 2
_MOST_LAYERS = 5
_MOST_NOTES = 3


def format_summary(report: Report) -> str:
    """The ports, the headline figures, the costliest layers, notes, and any warning last."""
    facts = [*_ports("Input", report.inputs), *_ports("Output", report.outputs)]
    for label, value, remark in figures.headline_figures(report):
        facts.append((label, f"{value} ({remark})" if remark else value))
    head = [f"{report.name} for {report.target}", *(f"  {a:<14} {b}" for a, b in facts)]
    notes = [f"Note: {figures.printable(note)}" for note in report.notes[:_MOST_NOTES]]
    if more := len(report.notes[_MOST_NOTES:]):
        notes.append(f"The report has {figures.counted(more, 'more note')}.")
    warning = format_warning(report.accuracy)
    blocks = [
        [_shortened(line, _WIDTH) for line in head],
        _costliest_layers(report, 3 if warning else _MOST_LAYERS) + notes,
        [*map(figures.printable, verdict.describe_widening(report.accuracy))],
        warning.splitlines(),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def format_warning(accuracy: Accuracy) -> str:
    """What to say when the self-check is poor; empty when it is not."""
    lines = verdict.warning_lines(accuracy)
    return "WARNING: " + "\n".join(map(figures.printable, lines)) if lines else ""


def format_table(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """Aligned lines, with the first `text_columns` to the left and the numbers to the right."""
    cells = [[_shortened(cell, 34) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


def _ports(label: str, ports: Sequence[PortReport]) -> list[tuple[str, str]]:
    if len(ports) > _MOST_PORTS:
        return [(f"{label}s", f"{len(ports)}: {', '.join(port.name for port in ports)}")]
    return [(label, f"{port.name}: {figures.describe_port(port)}") for port in ports]


def _costliest_layers(report: Report, count: int) -> list[str]:
    unit, costs = figures.layer_costs(report.layers)
    ranked = sorted(zip(costs, report.layers, strict=True), key=lambda pair: -pair[0])
    rows = [
        (
            f"  {layer.layer}",
            layer.kernel or layer.operator,
            f"{cost:,}",
            f"{cost / sum(costs):.0%}",
        )
        for cost, layer in ranked[:count]
        if cost
    ]
    return format_table([("Costliest layers", "", unit, "Share"), *rows], 2) if rows else []


def _shortened(text: str, width: int) -> str:
    """Cut in the middle, since nested module names differ at their ends."""
    text = figures.printable(text)
    if len(text) <= width:
        return text
    head = (width - 3) // 2
    return f"{text[:head]}...{text[head + 3 - width :]}"
