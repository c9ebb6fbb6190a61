"""From a typed graph to a build: the search, the sources and the report."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from torch import Tensor
from torch.fx import Node

from smidgen.artifacts.options import CompileOptions, Optimize, Options
from smidgen.cortex_m import reporting
from smidgen.cortex_m.arena import Plan, Program, all_steps, ordered_program, plan_like
from smidgen.cortex_m.arena.planner import fetching_input
from smidgen.cortex_m.arena.rows.rowwise import Rows, rows_of
from smidgen.cortex_m.build import CortexMBuild
from smidgen.cortex_m.codegen.sources import listed_steps, write_sources
from smidgen.cortex_m.kernels.kernel import CFunction, Kernel
from smidgen.cortex_m.kernels.narrow import has_narrow_weights
from smidgen.cortex_m.kernels.zeros import note_zero_shares
from smidgen.cortex_m.passes import ConvertToCortexMPass, FuseResidualAddPass
from smidgen.cortex_m.passes.convert import take_preset
from smidgen.cortex_m.passes.residual import take_fusions
from smidgen.cortex_m.schedule import Schedule, find_schedule
from smidgen.cortex_m.schedule.rams import Rams
from smidgen.cortex_m.schedule.resident_weights import keep_weights_in_ram
from smidgen.cortex_m.schedule.totals import resident_bytes
from smidgen.cortex_m.selection import candidates_of, forget_kernels
from smidgen.cortex_m.targets import Target, find_target
from smidgen.errors import BudgetError
from smidgen.firmware import Interface
from smidgen.firmware.cores import Isa
from smidgen.firmware.interface import Bank, StateBlock
from smidgen.ir import Op, TypedGraph, UnsupportedError, ops, origin_of, remove_unused, type_of
from smidgen.ir.ops.scan import turns_of
from smidgen.passes import FindDelayLinesPass, PassManager
from smidgen.passes.base import rewrite_typed

_LOG = logging.getLogger("smidgen")

_BAD_INDEX = (
    "/* A run returns -1 if an index is outside its embedding, and never reads beyond one. */"
)


def compile_graph(
    graph: TypedGraph,
    *,
    target: str | os.PathLike[str] | Target,
    name: str = "model",
    optimize: Optimize | None = None,
    self_test: Sequence[Tensor] | None = None,
    samples: Sequence[Sequence[Tensor]] = (),
    ram_budget: int | Mapping[str, int] | None = None,
    weights_in_ram: int = 0,
    flash_budget: int | None = None,
    clock_mhz: float | None = None,
    input_by_rows: bool = False,
    monitor: bool = False,
    label: str | None = None,
    notes: str = "",
    fallible: bool = False,
) -> CortexMBuild:
    """Compile a quantized typed graph as it is, without the shared passes. It is not modified.

    A graph that a `CortexMPassManager` has converted keeps that one's choices: what to optimize
    for, and whether additions may be fused.

    Args:
        graph: Its ops may also be `SelfCompiling`.
        target: A core such as `cortex-m4`, a chip such as `stm32h743`, or a chip file's path.
        name: The prefix of the files and the C symbols.
        optimize: `speed`, `size` or `ram`; by default the pass manager's, or else `speed`.
        self_test: One sample's input buffers, for `<name>_self_test`.
        samples: Real samples' input buffers. With them, an M0+ or an M3 may skip zero inputs.
        ram_budget: The most bytes that the arena may have, or those of each bank by its name.
        weights_in_ram: The most bytes of constants that may lie in initialized RAM.
        flash_budget: The most bytes that code and constants may have.
        clock_mhz: The core's clock, for milliseconds in the report.
        input_by_rows: Fetch the first input row by row, through a callback.
        monitor: Add `<name>_monitor`, through which a board runs the build.
        label: What the report and the sources call the target, if not by the core's name.
        notes: C text for the header.
        fallible: Let `<name>_run` return a status even if no layer can fail.
    """
    core, graph = find_target(target), graph.copy()
    preset = take_preset(graph)
    options = Options.of(
        CompileOptions(
            name=name,
            optimize=optimize or preset or "speed",
            ram_budget=ram_budget,
            weights_in_ram=weights_in_ram,
            flash_budget=flash_budget,
            clock_mhz=clock_mhz,
            input_by_rows=input_by_rows,
            monitor=monitor,
        )
    )
    markers = [] if preset else [FindDelayLinesPass(), FuseResidualAddPass(core)]
    converted = PassManager([*markers, ConvertToCortexMPass(core)])(graph).graph_module
    return build_converted(
        converted, core, options, self_test, samples, label=label, notes=notes, fallible=fallible
    )


def build_converted(
    graph: TypedGraph,
    target: Target,
    options: Options,
    self_test: Sequence[Tensor] | None,
    samples: Sequence[Sequence[Tensor]],
    *,
    label: str | None = None,
    notes: str = "",
    fallible: bool = False,
) -> CortexMBuild:
    """The build for a graph that `ConvertToCortexMPass` has converted. It takes the graph."""
    _LOG.info("Choosing kernels and planning the arena")
    fusions = take_fusions(graph)
    if target.isa is Isa.ARMV6M:  # the other families have no kernel that skips zeros
        note_zero_shares(graph, samples)
    rams = _share_out_ram(graph, fusions, target, options)
    fetched = _fetched_rows(graph) if options.input_by_rows else None
    schedule, target = _scheduled(graph, fusions, target, options, rams)
    plan = schedule.plan

    _LOG.info("Writing C")
    listed = listed_steps(plan)
    steps = [*all_steps(plan.program.steps)]
    calls = [call for step in steps for call in step.kernel.flat_calls]
    inputs = [*map(plan.address, plan.program.inputs)]
    interface = Interface.describe(
        graph,
        name=options.name,
        target=label or (target.chip or target).name,
        arena_bytes=plan.size,
        arena_alignment=plan.alignment,
        inputs=[0, *inputs] if fetched else inputs,
        outputs=[*map(plan.address, plan.program.outputs)],
        layers=[(each.node, each.address) for each in listed],
        self_test=self_test,
        state=_state_blocks(plan),
        core=None if target.plain_c else target.name,
        fallible=fallible or any(call.checked for call in calls),
        banded={each.node for each in listed if each.group},
        input_rows=fetched.number if fetched else None,
    )
    # A ring does not hold its frames in the reference's order.
    traced = zip(listed, interface.layers, strict=True)
    points = (replace(x, checksum=None) if each.step.role == "advance" else x for each, x in traced)
    interface = replace(
        interface, layers=tuple(points), monitor=options.monitor, plain_c=target.plain_c
    )
    interface = _with_memories(interface, plan, target, options, rams)
    all_c = all(isinstance(call.function, CFunction) for call in calls)
    pc_plan = None if all_c else _portable_plan(plan, target)
    looks_up = any(isinstance(step.node.target, ops.Embedding) for step in steps)
    notes = "\n".join(filter(None, (notes, _BAD_INDEX if looks_up else "")))
    files = write_sources(interface, plan, pc_plan, notes)

    report = reporting.report_of(graph, interface, schedule, target, options, rams)
    if target.plain_c:
        report = reporting.for_any_processor(report)
    _forget_backend(graph)
    return CortexMBuild(
        name=interface.name,
        graph=graph,
        report=report,
        files=files,
        interface=interface,
    )


def _scheduled(
    graph: TypedGraph,
    fusions: Mapping[Node, Node],
    target: Target,
    options: Options,
    rams: Rams | None,
) -> tuple[Schedule, Target]:
    """Narrow weights go into bytes only if the RAM leaves no room to unpack them."""

    def program(target: Target, with_scratch: bool) -> Program:
        ordered = ordered_program(graph, target, with_scratch=with_scratch)
        return fetching_input(ordered, graph.inputs[0]) if options.input_by_rows else ordered

    def schedule_for(target: Target) -> tuple[Schedule, Target]:
        usual, lean_order = program(target, True), partial(program, target, False)
        return find_schedule(usual, fusions, target, options, rams, lean_order), target

    if not any(has_narrow_weights(op) for _, op in graph.ops(Op)):
        return schedule_for(target)
    if options.optimize != "ram":
        try:
            return schedule_for(target)
        except BudgetError as error:
            if error.shortage:  # it is the flash that is short
                raise
    return schedule_for(replace(target, wide_weights=True))


def _share_out_ram(
    graph: TypedGraph, fusions: Mapping[Node, Node], target: Target, options: Options
) -> Rams | None:
    """Choose the weights that lie in RAM, and say what a chip's RAMs then have left."""
    budget = options.weights_in_ram
    if budget and target.plain_c:
        raise UnsupportedError(
            "plain C cannot say which memory its weights lie in",
            "leave weights_in_ram out, and place the constants with your linker",
        )
    if target.chip:
        rams = Rams(target.chip, options.ram_banks)
        rams.check(options.ram_banks)
        budget = min(budget, max(rams.for_weights.values()))
    resident = keep_weights_in_ram(graph, fusions, target, budget) if budget else 0
    return Rams(target.chip, options.ram_banks, resident) if target.chip else None


def _state_blocks(plan: Plan) -> list[StateBlock]:
    state = plan.program.state
    if state is None:
        return []
    return [replace(each, offset=plan.addresses[state] + each.offset) for each in state.blocks]


def _with_memories(
    interface: Interface, plan: Plan, target: Target, options: Options, rams: Rams | None
) -> Interface:
    """The interface with its banks, and with the RAM that each arena is priced in."""
    interface = replace(interface, ram_weight_bytes=resident_bytes(plan.program.steps, target))
    memories = {name: rams.named(name).name if rams else None for name in options.ram_banks}
    if plan.bank_sizes:
        starts = accumulate(plan.bank_sizes, initial=0)
        banks = map(Bank, memories, starts, plan.bank_sizes, memories.values())
        return replace(interface, banks=tuple(banks))
    memory = next(iter(memories.values()), rams.holding(plan.size).name if rams else None)
    return replace(interface, arena_memory=memory)


def cycles_by_layer(graph: TypedGraph, target: Target, runs: int = 1) -> Counter[str]:
    """The cycles of a converted graph's layers with their fastest kernels, without any search."""
    cycles: Counter[str] = Counter()
    for node, op in graph.ops(Op):
        if isinstance(op, ops.Scan):
            cycles += cycles_by_layer(op.body, target, runs * turns_of(node))
        elif not isinstance(op, ops.FREE_OPS):
            fastest = candidates_of(node, target).fastest
            cycles[origin_of(node).layer] += round(runs * fastest.cycles)
    return cycles


def _fetched_rows(graph: TypedGraph) -> Rows:
    """The rows in which the first input arrives."""
    if graph.signature.state:
        raise UnsupportedError(
            "a model with state cannot fetch its input by rows", "leave out input_by_rows"
        )
    rows = rows_of(type_of(graph.inputs[0])) if graph.inputs else None
    if rows is None:
        raise UnsupportedError(
            "the first input cannot be fetched by rows, since it has only one",
            "store an image or a signal with channels_last=True, or leave out input_by_rows",
        )
    return rows


def _forget_backend(graph: TypedGraph) -> None:
    """A build's graph is the reference, and knows nothing of this backend."""
    take_preset(graph)
    remove_unused(graph)
    rewrite_typed(graph, forget_kernels)


def _portable_plan(plan: Plan, target: Target) -> Plan:
    def kernel_of(node: Node) -> Kernel:
        return candidates_of(node, target).portable_kernel.packed()

    return plan_like(plan, kernel_of)
