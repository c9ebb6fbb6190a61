"""What a whole plan costs."""

from __future__ import annotations

from collections.abc import Iterable

from smidgen.cortex_m.arena import Plan, Program, Step, all_steps
from smidgen.cortex_m.cost.cycles import work_of
from smidgen.cortex_m.cost.flash import FlashUse, flash_use, interface_flash
from smidgen.cortex_m.cost.memory import Footprint
from smidgen.cortex_m.kernels.kernel import Work
from smidgen.cortex_m.targets import Target
from smidgen.ir.ops.scan import turns_of


def work_of_plan(plan: Plan, target: Target) -> Work:
    """One run of a model."""
    total = Work()
    for step in plan.program.steps:
        total += work_of(step.kernel, target)
        if step.body:
            total += work_of_plan(step.body, target) * turns_of(step.node)
    return total


def footprints(program: Program, target: Target) -> dict[Step, Footprint]:
    """What each step, in loops too, adds to the flash of the interface and the steps before it."""
    seen = set(flash_besides_layers(program).pieces)
    found = {}
    for step in all_steps(program.steps):
        flash = flash_use(step.kernel, target, step.inputs)
        new = flash.pieces - seen
        seen |= new
        code = sum(piece.size for piece in new if not piece.constant) + flash.calling
        found[step] = Footprint(code, sum(piece.size for piece in new if piece.constant))
    return found


def flash_besides_layers(program: Program) -> FlashUse:
    return interface_flash(program.state.blocks if program.state else ())


def total_flash(program: Program, target: Target) -> int:
    """All of a model's code and constants."""
    layers = footprints(program, target).values()
    return flash_besides_layers(program).total + sum(each.total for each in layers)


def resident_bytes(steps: Iterable[Step], target: Target) -> int:
    """The constants that lie in initialized RAM."""
    pieces = {piece for step in all_steps(steps) for piece in flash_use(step.kernel, target).pieces}
    return sum(piece.size for piece in pieces if piece.in_ram)
