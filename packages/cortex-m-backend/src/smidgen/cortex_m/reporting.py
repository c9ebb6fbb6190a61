"""A schedule as the report: its figures, its layers and its map of the arena."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from smidgen.artifacts import BufferReport, LayerReport, Report
from smidgen.artifacts.options import Options
from smidgen.artifacts.report import TradeOff
from smidgen.cortex_m.arena import Plan
from smidgen.cortex_m.codegen.sources import Listed, listed_steps
from smidgen.cortex_m.cost.cycles import work_of
from smidgen.cortex_m.cost.flash import Footprint, footprints, total_flash
from smidgen.cortex_m.cost.stack import estimate_stack
from smidgen.cortex_m.kernels.kernel import Work
from smidgen.cortex_m.kernels.selection import candidates_of
from smidgen.cortex_m.schedule import Schedule
from smidgen.cortex_m.targets import Target
from smidgen.firmware import Interface
from smidgen.ir import Signature, TypedGraph, types_of


def report_of(
    graph: TypedGraph, interface: Interface, schedule: Schedule, target: Target, options: Options
) -> Report:
    plan = schedule.plan
    listed, flash = listed_steps(plan), footprints(plan.program.steps, target)
    work = _work_of(plan, target)
    return Report.of(
        graph,
        name=interface.name,
        target=interface.target,
        arena_bytes=plan.size,
        constant_bytes=sum(each.constants for each in flash.values()),
        cycles=round(work.cycles),
        clock_mhz=options.clock_mhz and float(options.clock_mhz),
        layers=tuple(_layer_report(each, flash[each.step], target) for each in listed),
        buffers=_buffer_reports(plan, listed, graph.signature),
        estimated_flash_bytes=total_flash(plan.program.steps, target),
        estimated_stack_bytes=estimate_stack(step.kernel for step in flash),
        estimated_instructions=round(work.instructions),
        trade_offs=tuple(
            TradeOff(arena_bytes=ram, cycles=cycles) for ram, cycles in schedule.curve
        ),
        details={"optimize": options.optimize},
    )


def _work_of(plan: Plan, target: Target) -> Work:
    total = Work()
    for step in plan.program.steps:
        total += work_of(step.kernel, target)
        if step.body:
            total += _work_of(step.body, target) * types_of(step.node)[0].shape[0]
    return total


def _layer_report(listed: Listed, flash: Footprint, target: Target) -> LayerReport:
    step, reasons = listed.step, []
    facts: dict[str, object] = {
        "kernel": step.kernel.name,
        "constant_bytes": flash.constants,
        "cycles": round(work_of(step.kernel, target).cycles * listed.runs),
        "macs": 0,  # a loop's are those of its body's layers
    }
    if step.role == "move":
        facts["operator"] = "Move"
        reasons.append("makes room for overlapping outputs")
    elif step.role == "copy":
        facts["operator"] = "Copy"
    elif not step.body:
        facts["macs"] = LayerReport.of(step.node).macs * listed.runs
        if step.kernel.name.startswith("portable"):
            reasons.append(candidates_of(step.node, target).why_portable)
        if listed.runs > 1:
            reasons.append(f"runs {listed.runs} times in a loop")
    return LayerReport.of(step.node, reason="; ".join(filter(None, reasons)), **facts)


def _buffer_reports(
    plan: Plan, listed: Sequence[Listed], signature: Signature
) -> tuple[BufferReport, ...]:
    program = plan.program
    roles = {step.scratch: (step.scratch.name, "scratch") for step in program.steps if step.scratch}
    for kind, ports, views in (
        ("output", signature.outputs, program.outputs),
        ("input", signature.inputs, program.inputs),
    ):
        roles |= {view.buffer: (port.name, kind) for port, view in zip(ports, views, strict=True)}
    times, final = [each.time for each in listed], max(len(listed) - 1, 0)
    reports = []
    for buffer, (first, last) in program.lifetimes.items():
        name, kind = roles.get(buffer, (buffer.name, "tensor"))
        born = min(bisect_left(times, first), final)
        reports.append(
            BufferReport(
                name=name,
                offset=plan.addresses[buffer],
                size=buffer.size,
                first_step=born,
                last_step=max(bisect_right(times, last) - 1, born),
                kind=kind,
            )
        )
    return tuple(reports)
