"""From a typed graph to a build: kernels, the arena, the sources and the report."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from smidgen.artifacts import Report
from smidgen.cortex_m import budgets, reporting
from smidgen.cortex_m.arena import Plan, Step, plan_graph, plan_like
from smidgen.cortex_m.build import CortexMBuild
from smidgen.cortex_m.codegen.sources import listed_steps, write_sources
from smidgen.cortex_m.flash import Footprint, footprints
from smidgen.cortex_m.kernels.kernel import CFunction, Kernel, Optimize
from smidgen.cortex_m.kernels.selection import layer_of, portable_kernel
from smidgen.cortex_m.passes import ConvertToCortexMPass, FuseResidualAddPass
from smidgen.cortex_m.residual import ResidualConv
from smidgen.cortex_m.targets import Target, find_target
from smidgen.firmware import Interface
from smidgen.ir import SmidgenError, TypedGraph, expand_composites, ops
from smidgen.passes import PassManager
from smidgen.passes.base import rewrite_typed

_LOG = logging.getLogger("smidgen")
_FIXED_FLASH = 16
"""The entry and the exit of `<name>_run`."""

_BAD_INDEX = (
    "/* A run returns -1 if an index is outside its embedding, and never reads beyond one. */"
)


@dataclass(frozen=True)
class Settings:
    """The arguments of `compile_graph` that come after the passes."""

    target: Target
    name: str = "model"
    optimize: Optimize = "speed"
    ram_budget: int | None = None
    flash_budget: int | None = None
    label: str | None = None
    notes: str = ""

    def __post_init__(self) -> None:
        for kind, budget in (("RAM", self.ram_budget), ("flash", self.flash_budget)):
            if budget is not None and not (isinstance(budget, int) and budget > 0):
                raise SmidgenError(
                    f"the {kind} budget is {budget!r}", "give a whole, positive number of bytes"
                )


def compile_graph(
    graph: TypedGraph,
    *,
    target: str | Target,
    name: str = "model",
    optimize: Optimize = "speed",
    self_test: Sequence[Tensor] | None = None,
    ram_budget: int | None = None,
    flash_budget: int | None = None,
    label: str | None = None,
    notes: str = "",
) -> CortexMBuild:
    """Compile a quantized typed graph as it is, without the shared passes. It is not modified.

    Args:
        graph: Its ops may also be `SelfCompiling`.
        target: The core, such as `cortex-m4`.
        name: The prefix of the files and the C symbols.
        optimize: `speed` or `size`.
        self_test: One sample's input buffers, for `<name>_self_test`.
        ram_budget: The most bytes that the arena may have.
        flash_budget: The most bytes that code and constants may have.
        label: What the report and the sources call the target, if not by the core's name.
        notes: C text for the header.
    """
    core = find_target(target)
    settings = Settings(core, name, optimize, ram_budget, flash_budget, label, notes)
    return build_converted(_converted(graph, core, optimize), settings, self_test)


def build_converted(
    graph: TypedGraph, settings: Settings, self_test: Sequence[Tensor] | None
) -> CortexMBuild:
    """The build for a graph whose layers have their kernels."""
    _LOG.info("Planning the arena")
    graph, plan, flash, estimate = _best_layout(graph, settings)
    if settings.ram_budget is not None:
        budgets.check_ram(plan, settings.ram_budget)
    if settings.flash_budget is not None:
        budgets.check_flash(flash, estimate, settings.flash_budget, settings.optimize)

    _LOG.info("Writing C")
    listed = listed_steps(plan)
    calls = [call for step in flash for call in step.kernel.flat_calls]
    interface = Interface.describe(
        graph,
        name=settings.name,
        target=settings.label or settings.target.name,
        arena_bytes=plan.size,
        arena_alignment=plan.alignment,
        inputs=[*map(plan.address, plan.program.inputs)],
        outputs=[*map(plan.address, plan.program.outputs)],
        layers=[(each.step.node, each.address) for each in listed],
        self_test=self_test,
        core=settings.target.name,
        fallible=any(call.checked for call in calls),
    )
    all_c = all(isinstance(call.function, CFunction) for call in calls)
    desktop = None if all_c else _portable_plan(plan, settings.target)
    looks_up = any(isinstance(step.node.target, ops.Embedding) for step in flash)
    notes = "\n".join(filter(None, (settings.notes, _BAD_INDEX if looks_up else "")))
    files = write_sources(interface, plan, desktop, notes)

    report = Report.of(
        graph,
        name=interface.name,
        target=interface.target,
        arena_bytes=plan.size,
        constant_bytes=sum(each.constants for each in flash.values()),
        layers=reporting.layer_reports(listed, flash),
        buffers=reporting.buffer_reports(plan, listed, graph.signature),
        estimated_flash_bytes=estimate,
        estimated_stack_bytes=budgets.estimate_stack(plan),
        details={"optimize": settings.optimize},
    )
    reference = graph.copy()  # a saved build holds only the shared ops
    rewrite_typed(reference, lambda each: expand_composites(each, ResidualConv))
    return CortexMBuild(
        name=interface.name, graph=reference, report=report, files=files, interface=interface
    )


class _Layout(NamedTuple):
    graph: TypedGraph
    plan: Plan
    flash: dict[Step, Footprint]
    flash_bytes: int


def _converted(graph: TypedGraph, core: Target, optimize: Optimize) -> TypedGraph:
    fusion = [FuseResidualAddPass(core)] if optimize == "speed" else []
    manager = PassManager([*fusion, ConvertToCortexMPass(core, optimize)])
    converted: TypedGraph = manager(graph.copy()).graph_module
    return converted


def _best_layout(graph: TypedGraph, settings: Settings) -> _Layout:
    """Fused layers and fewer moves can make the fastest build the smallest, so `size` tries it."""
    graphs, budget = [graph], settings.ram_budget
    if settings.optimize == "size":
        graphs.insert(0, _converted(graph, settings.target, "speed"))
    layouts = []
    for each in graphs:
        plan = plan_graph(each, budget)
        flash = footprints(plan.program.steps, settings.target)
        total = _FIXED_FLASH + sum(footprint.total for footprint in flash.values())
        layouts.append(_Layout(each, plan, flash, total))
    return min(
        layouts, key=lambda each: (max(each.plan.size, budget) if budget else 0, each.flash_bytes)
    )


def _portable_plan(plan: Plan, target: Target) -> Plan:
    def kernel_of(node: Node) -> Kernel:
        return portable_kernel(layer_of(node, target, "speed"))

    return plan_like(plan, kernel_of)
