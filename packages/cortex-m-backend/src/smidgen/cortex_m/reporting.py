"""A schedule as the report: its figures, its layers and its map of the arena."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from smidgen.artifacts import BufferReport, LayerReport, Report
from smidgen.artifacts.options import Options
from smidgen.artifacts.report import BankReport, TradeOff
from smidgen.cortex_m.arena import Plan, Step
from smidgen.cortex_m.arena.rows.group import GroupStep, RowGroup
from smidgen.cortex_m.codegen.sources import Listed, listed_steps
from smidgen.cortex_m.cost.cycles import work_of
from smidgen.cortex_m.cost.flash import flash_use
from smidgen.cortex_m.cost.memory import Footprint, ram_waits
from smidgen.cortex_m.cost.stack import estimate_stack
from smidgen.cortex_m.schedule import Schedule
from smidgen.cortex_m.schedule.rams import Rams
from smidgen.cortex_m.schedule.totals import footprints, resident_bytes, total_flash, work_of_plan
from smidgen.cortex_m.schedule.waits import Where, flash_waits
from smidgen.cortex_m.schedule.worst_case import depends_on_data, worst_case_excess
from smidgen.cortex_m.selection import candidates_of
from smidgen.cortex_m.targets import Target
from smidgen.errors.text import counted
from smidgen.firmware import Interface
from smidgen.ir import Signature, TypedGraph, ops
from smidgen.ir.ops.scan import turns_of
from smidgen.ir.state import visible

_NEVER_STEADY = (
    "Trees and non-maximum suppression take a time that depends on the data, also with "
    "constant_time."
)


def report_of(
    graph: TypedGraph,
    interface: Interface,
    schedule: Schedule,
    target: Target,
    options: Options,
    rams: Rams | None,
) -> Report:
    plan = schedule.plan
    listed, flash = listed_steps(plan), footprints(plan.program, target)
    work, waits = work_of_plan(plan, target), defaultdict[Where, float](float)
    if rams:
        waits |= _ram_waits(plan, listed, interface, rams, target)
        for where, flash_cycles in flash_waits(plan.program.steps, target).items():
            waits[where] += flash_cycles
    cycles = work.cycles + sum(waits.values())
    worst_cycles = None
    if depends_on_data(plan):
        worst_cycles = round(cycles + worst_case_excess(plan, target))
    branches = any(map(graph.ops, (ops.TreeEnsemble, ops.NonMaxSuppression)))
    clock_mhz = options.clock_mhz or (target.chip and target.chip.clock_mhz)
    details: dict[str, str | int | float] = {"optimize": options.optimize}
    if target.chip:
        details["core"] = target.name
        if interface.arena_memory:
            details["arena priced in"] = interface.arena_memory
        if rams and interface.ram_weight_bytes:
            details["weights in RAM priced in"] = rams.of_weights.name
        if target.chip.source:
            details["the chip's figures"] = target.chip.source
    if groups := [step.group for step in plan.program.steps if isinstance(step, GroupStep)]:
        details["row groups"] = len(groups)
        details["line buffers that slide"] = sum(group.sliding_buffers for group in groups)
    notes = [*rams.notes_on(options.ram_banks)] if rams else []
    if options.constant_time and branches:
        notes.append(_NEVER_STEADY)
    return Report.of(
        graph,
        name=interface.name,
        target=interface.target,
        arena_bytes=plan.size,
        constant_bytes=sum(each.constants for each in flash.values()),
        cycles=round(cycles),
        wait_cycles=round(sum(waits.values())) if rams else None,
        worst_cycles=worst_cycles,
        clock_mhz=float(clock_mhz) if clock_mhz else None,
        layers=tuple(
            replace(layer, cycles=(layer.cycles or 0) + round(waits[each.step, each.stage]))
            for each, layer in zip(listed, _layer_reports(listed, flash, target), strict=True)
        ),
        buffers=_buffer_reports(plan, listed, visible(graph.signature)),
        estimated_flash_bytes=total_flash(plan.program, target),
        estimated_stack_bytes=estimate_stack(step.kernel for step in flash),
        estimated_instructions=round(work.instructions),
        trade_offs=tuple(
            TradeOff(arena_bytes=ram, cycles=cycles) for ram, cycles in schedule.curve
        ),
        flash_shortage=schedule.flash_shortage,
        state_bytes=interface.state_bytes or None,
        banks=tuple(
            BankReport(name=bank.name, offset=bank.offset, size=bank.nbytes, memory=bank.memory)
            for bank in interface.banks
        ),
        ram_weight_bytes=interface.ram_weight_bytes or None,
        details=details,
        notes=notes,
    )


def for_any_processor(report: Report) -> Report:
    """The report without the cycles by which the search compared plain C's kernels."""
    note = (
        "Plain C has no estimate of its cycles. Its flash, its stack and any figures from QEMU "
        "are those of a Cortex-M4 with GCC."
    )
    return replace(
        report,
        cycles=None,
        estimated_instructions=None,
        trade_offs=(),
        layers=tuple(replace(layer, cycles=None) for layer in report.layers),
        notes=(note, *report.notes),
    )


def _ram_waits(
    plan: Plan, listed: Sequence[Listed], interface: Interface, rams: Rams, target: Target
) -> dict[Where, float]:
    """A step goes once over its buffers and its weights in RAM. Its last layer gets the waits.

    Each further turn of a loop goes over its scratch and its weights again.
    """
    waits, last = defaultdict[Where, float](float), {each.time: each for each in listed}
    for time, each in last.items():
        step, where = plan.program.steps[time], (each.step, each.stage)
        further_turns = turns_of(step.node) - 1 if step.body else 0
        for view in (*step.reads, *step.writes):
            bank = interface.bank_at(plan.address(view))
            ram = rams.named(bank.memory or interface.arena_memory or "")
            waits[where] += ram_waits(ram, view.size, bank.nbytes)
            if view.buffer is step.scratch:
                waits[where] += further_turns * ram_waits(ram, view.size, view.size)
        resident = resident_bytes([step], target)
        waits[where] += ram_waits(rams.of_weights, resident, interface.ram_weight_bytes)
        waits[where] += further_turns * ram_waits(rams.of_weights, resident, resident)
    return waits


def _layer_reports(
    listed: Sequence[Listed], flash: Mapping[Step, Footprint], target: Target
) -> Iterator[LayerReport]:
    numbers: dict[RowGroup, int] = {}
    for each in listed:
        if group := each.group:
            yield _member_report(each, group, numbers.setdefault(group, len(numbers) + 1), target)
        else:
            yield _layer_report(each, flash[each.step], target)


def _member_report(listed: Listed, group: RowGroup, number: int, target: Target) -> LayerReport:
    assert listed.stage is not None
    stage, kernel = group.chain.stages[listed.stage], group.summary(listed.stage)
    reason = f"{counted(stage.band, 'row')} at a time"
    if stage.kept_rows > stage.band:
        reason += f", into a line buffer of {stage.kept_rows}"
    if kernel.family == "portable" and not stage.rowwise.accumulates:
        reason += f"; {stage.rowwise.candidates(stage.band).why_portable}"
    pieces = flash_use(kernel.packed(), target).pieces
    return LayerReport.of(
        listed.node,
        kernel=kernel.name,
        reason=reason,
        group=number,
        constant_bytes=sum(piece.size for piece in pieces if piece.constant),
        cycles=round(work_of(kernel, target).cycles),
    )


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
    elif step.role in ("copy", "store"):
        facts["operator"] = "Copy"
    elif step.role == "layer" and not step.body:
        facts["macs"] = LayerReport.of(step.node).macs * listed.runs
        if step.kernel.family == "portable":
            reasons.append(candidates_of(step.node, target).why_portable)
        if listed.runs > 1:
            reasons.append(f"runs {listed.runs} times in a loop")
    return LayerReport.of(step.node, reason="; ".join(filter(None, reasons)), **facts)


def _buffer_reports(
    plan: Plan, listed: Sequence[Listed], signature: Signature
) -> tuple[BufferReport, ...]:
    program = plan.program
    roles = {step.scratch: (step.scratch.name, "scratch") for step in program.steps if step.scratch}
    if program.state:
        roles[program.state] = program.state.name, "state"
    in_arena = signature.inputs[len(signature.inputs) - len(program.inputs) :]
    for kind, ports, views in (
        ("output", signature.outputs, program.outputs),
        ("input", in_arena, program.inputs),
    ):
        roles |= {view.buffer: (port.name, kind) for port, view in zip(ports, views, strict=True)}
    times, final = [each.time for each in listed], max(len(listed) - 1, 0)
    reports = []
    for buffer, (first, last) in program.live_ranges.items():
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
