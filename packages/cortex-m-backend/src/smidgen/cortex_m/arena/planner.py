"""From a converted graph to a proven plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from torch.fx import Node

from smidgen.cortex_m.arena.checker import check_plan
from smidgen.cortex_m.arena.loops import body_inputs, loop_kernel
from smidgen.cortex_m.arena.lowering import Sharing, lower, with_kernel
from smidgen.cortex_m.arena.moves import plan_with_moves
from smidgen.cortex_m.arena.ordering import reorder
from smidgen.cortex_m.arena.placement import Packing
from smidgen.cortex_m.arena.program import Plan, Program, Step
from smidgen.cortex_m.kernels import portable
from smidgen.cortex_m.kernels.kernel import Input, Kernel, Output
from smidgen.ir import TypedGraph, UnsupportedError, ops, origin_of

ARENA_LIMIT = 256 << 20
"""Far above any Cortex-M's memory; it keeps every offset and size well inside 32 bits."""

_WORTH_MOVING = 1.3
"""Moves cost time, so an arena gets them only if it is this much above the peak demand..."""

_ROOM_TO_SINK = 1.125
"""...and then keeps this much, so that it needs few."""


def plan_graph(graph: TypedGraph, budget: int | None = None) -> Plan:
    """The plan for a graph that `ConvertToCortexMPass` has converted.

    Args:
        budget: The arena's size, if it is worth some speed to get below that.
    """
    return _plan(graph, budget, None)


def plan_like(plan: Plan, kernel_of: Callable[[Node], Kernel]) -> Plan:
    """The same steps in the same order with other kernels, in an arena of their own."""

    def swapped(step: Step) -> Step:
        if step.body:
            body = plan_like(step.body, kernel_of)
            return with_kernel(step, loop_kernel(step.node, body), body)
        if step.role == "layer":
            return with_kernel(step, kernel_of(step.node), None)
        return with_kernel(step, portable.copy(step.outputs[0].size), None)

    program = replace(plan.program, steps=tuple(map(swapped, plan.program.steps)))
    return _proven(Plan(program, Packing(program).quick()))


def spare_scratch(graph: TypedGraph) -> dict[Node, int]:
    """For layers outside loops, how much scratch each could have without raising the peak."""
    program = _best_program(graph, None)
    peak = program.peak
    return {
        step.node: peak - demand + step.kernel.scratch_bytes
        for step, demand in zip(program.steps, program.demand, strict=True)
        if step.role == "layer" and not step.body
    }


def _best_program(graph: TypedGraph, outer: Sequence[Input | Output] | None) -> Program:
    loops = {}
    for node, scan in graph.ops(ops.Scan):
        body = _plan(scan.body, None, body_inputs(node))
        loops[node] = loop_kernel(node, body), body
    slices, concats = (
        [True, False] if graph.ops(kind) else [True] for kind in (ops.Slice, ops.Concat)
    )
    programs = (lower(graph, loops, Sharing(*each), outer) for each in product(slices, concats))
    return min(map(reorder, programs), key=lambda each: each.peak)


def _plan(graph: TypedGraph, budget: int | None, outer: Sequence[Input | Output] | None) -> Plan:
    program = _best_program(graph, outer)
    _check_size(program)
    plan = Plan(program, Packing(program).smallest())
    roomy = round(program.peak * _ROOM_TO_SINK)
    if budget is not None and program.peak <= budget < plan.size:
        slack = max((step.kernel.overread for step in program.steps), default=0)
        capacities = [min(roomy, budget), min(roomy, budget - slack)]
    else:
        capacities = [roomy] if plan.size > program.peak * _WORTH_MOVING else []
    for capacity in capacities:
        moving = plan_with_moves(program, capacity)
        if moving and moving.size < plan.size and moving.size <= (budget or moving.size):
            return _proven(moving)
    return _proven(plan)


def _proven(plan: Plan) -> Plan:
    check_plan(plan)
    return plan


def _check_size(program: Program) -> None:
    if program.peak > ARENA_LIMIT:
        steps = zip(program.demand, program.steps, strict=True)
        worst = max(steps, key=lambda pair: pair[0], default=None)
        raise UnsupportedError(
            f"the model needs {program.peak:,} bytes of RAM at once, and an arena can have "
            f"{ARENA_LIMIT:,}",
            "use a smaller input or batch",
            origin_of(worst[1].node) if worst else None,
        )
