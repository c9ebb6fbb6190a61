"""A report's figures in words, for the terminal and the page alike."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from smidgen.artifacts.accuracy import Accuracy, Narrowing
from smidgen.artifacts.verdict import (
    describe_accuracy,
    describe_metric,
    describe_samples,
    estimate,
    worst_output,
)
from smidgen.errors.text import counted

if TYPE_CHECKING:
    from smidgen.artifacts.report import LayerReport, PortReport, Report


class Figure(NamedTuple):
    """A headline figure, with what it is made of or how it was found."""

    label: str
    value: str
    remark: str = ""

    @property
    def line(self) -> str:
        """As the terminal shows it."""
        text = f"  {self.label:<14} {self.value}"
        return f"{text} ({self.remark})" if self.remark else text


def _about_cycles(report: Report) -> str:
    if report.wait_cycles is None:
        return "estimate without wait states"
    share = report.wait_cycles / max(report.cycles or 0, 1)
    return f"estimate, {share:.0%} of it waiting for memory; a board may differ by 30%"


def headline_figures(report: Report) -> list[Figure]:
    """Those of RAM, flash, speed and agreement with float that the report has."""
    return [*cost_figures(report), agreement(report.accuracy, standard(report.narrowing))]


def cost_figures(report: Report) -> list[Figure]:
    """The headline figures that do not come from the self-check."""
    return [*_memory_figures(report), *_speed_figures(report), *_placement_figures(report)]


def _memory_figures(report: Report) -> list[Figure]:
    figures = []
    arena, stack = report.arena_bytes, report.stack_bytes
    if arena is not None and stack is not None:
        parts = f"arena {arena:,} + stack {stack:,}"
        figures.append(Figure("RAM", f"{arena + stack:,} bytes", parts))
    elif arena:
        guess = report.estimated_stack_bytes
        rest = f"the stack adds about {guess:,}" if guess else "without the stack"
        figures.append(Figure("RAM", f"{arena:,} bytes", f"arena; {rest}"))
    if report.banks:
        sizes = ", ".join(f"{bank.name} {bank.size:,}" for bank in report.banks)
        figures.append(Figure("Banks", f"{sizes} bytes", "of the arena"))
    if report.ram_weight_bytes:
        weights = f"{report.ram_weight_bytes:,} bytes"
        figures.append(Figure("Weights in RAM", weights, "initialized data, beside the arena"))
    if report.state_bytes:
        figures.append(Figure("State", f"{report.state_bytes:,} bytes", "of the arena"))
    if report.flash_bytes is not None:
        figures.append(Figure("Flash", f"{report.flash_bytes:,} bytes"))
    elif report.estimated_flash_bytes is not None:
        figures.append(Figure("Flash", f"about {report.estimated_flash_bytes:,} bytes", "estimate"))
    elif report.constant_bytes is not None:
        figures.append(Figure("Flash", f"{report.constant_bytes:,} bytes", "constants, no code"))
    return figures


def _speed_figures(report: Report) -> list[Figure]:
    figures = []
    if report.macs:
        figures.append(Figure("MACs", f"{report.macs:,}"))
    if report.cycles is not None:
        figures.append(Figure("Cycles", f"about {estimate(report.cycles)}", _about_cycles(report)))
    if report.worst_cycles is not None:
        remark = "for any input; the cycles above are for typical ones"
        figures.append(Figure("At most", f"about {estimate(report.worst_cycles)} cycles", remark))
    if measured := _on_the_board(report):
        figures.append(measured)
    if report.instructions is not None:
        figures.append(Figure("Instructions", f"{report.instructions:,}", "on QEMU; not cycles"))
    if report.npu_cycles is not None:
        figures.append(
            Figure("NPU cycles", f"about {estimate(report.npu_cycles)}", "Vela's estimate")
        )
    if (time := report.milliseconds) is not None:
        figures.append(
            Figure("Time", f"about {milliseconds(time)}", f"estimate at {report.clock_mhz:g} MHz")
        )
    return figures


def _placement_figures(report: Report) -> list[Figure]:
    figures = []
    if grouped := [layer.group for layer in report.layers if layer.group]:
        groups = f"in {counted(len(set(grouped)), 'group')}"
        figures.append(Figure("Row by row", counted(len(grouped), "layer"), groups))
    if report.cpu_operators:
        names = ", ".join(dict.fromkeys(operator.layer for operator in report.cpu_operators))
        figures.append(Figure("On the CPU", counted(len(report.cpu_operators), "operator"), names))
    return figures


def _on_the_board(report: Report) -> Figure | None:
    cycles, stack = report.measured_cycles, report.measured_stack_bytes
    parts = [] if cycles is None else [f"{cycles:,} cycles"]
    parts += [] if stack is None else [f"{stack:,} bytes of stack"]
    expected = report.total_cycles
    remark = f"; {cycles / expected:.2f} times the estimate" if cycles and expected else ""
    return Figure("On the board", ", ".join(parts), f"measured{remark}") if parts else None


def milliseconds(time: float) -> str:
    """Such as `0.482 ms` or `1,230 ms`."""
    return f"{estimate(round(time))} ms" if time >= 100 else f"{time:.3g} ms"


def standard(narrowing: Narrowing | None) -> str:
    """What the self-check compared the build with."""
    return "int8" if narrowing and narrowing.against_own_build else "float"


def agreement(accuracy: Accuracy, against: str = "float") -> Figure:
    """How the worst output compares with the float model's."""
    if not accuracy.outputs:
        return Figure("Against float", "not checked")
    worst, remark = worst_output(accuracy), describe_samples(accuracy)
    if len(accuracy.outputs) > 1:
        remark += f"; {worst.name} is the worst output"
    found = describe_metric(accuracy) or describe_accuracy(worst, against)
    return Figure(f"Against {against}", found, remark)


def describe_port(port: PortReport) -> str:
    """Such as `int8[1x32x32x3] channels-last, scale 0.0078, zero point -1`."""
    text = f"{port.dtype}[{dimensions(port.shape)}]" + (" channels-last" if port.order else "")
    if port.camera:
        return f"{text}, a frame in {port.camera}"
    if port.delay:
        text += f", {counted(port.delay, 'frame')} late"
    if port.scale is None:
        return text
    return f"{text}, scale {port.scale:.6g}, zero point {port.zero_point}"


def layer_costs(layers: Iterable[LayerReport]) -> tuple[str, list[int]]:
    """The best measure of cost that the layers have, and each layer's."""
    rows = [(layer.cycles or 0, layer.instructions or 0, layer.macs) for layer in layers]
    for index, unit in enumerate(("Cycles", "Instructions")):
        if any(row[index] for row in rows):
            return unit, [row[index] for row in rows]
    return "MACs", [row[-1] for row in rows]


def dimensions(shape: Iterable[int]) -> str:
    """Such as `1x3x32x32`."""
    return "x".join(map(str, shape))
