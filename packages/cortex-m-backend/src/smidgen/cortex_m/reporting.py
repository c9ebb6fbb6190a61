"""A plan as the report's layers and its map of the arena."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence

from smidgen.artifacts import BufferReport, LayerReport
from smidgen.cortex_m.arena import Plan, Step
from smidgen.cortex_m.codegen.sources import Listed
from smidgen.cortex_m.flash import Footprint
from smidgen.ir import Signature


def layer_reports(
    listed: Sequence[Listed], flash: Mapping[Step, Footprint]
) -> tuple[LayerReport, ...]:
    return tuple(_layer_report(each, flash[each.step]) for each in listed)


def _layer_report(listed: Listed, flash: Footprint) -> LayerReport:
    step = listed.step
    facts: dict[str, object] = {"kernel": step.kernel.name, "constant_bytes": flash.constants}
    if step.role == "move":
        facts |= {"operator": "Move", "macs": 0, "reason": "makes room for overlapping outputs"}
    elif step.role == "copy":
        facts |= {"operator": "Copy", "macs": 0}
    elif step.body:
        facts |= {"macs": 0}  # its body's layers have them
    elif listed.runs > 1:
        macs = LayerReport.of(step.node).macs * listed.runs
        facts |= {"macs": macs, "reason": f"runs {listed.runs} times in a loop"}
    return LayerReport.of(step.node, **facts)


def buffer_reports(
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
