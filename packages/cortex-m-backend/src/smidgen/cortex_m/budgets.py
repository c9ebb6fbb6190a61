"""Fails a compile that needs more RAM or flash than it was given, and says where they go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from smidgen.cortex_m.arena import Plan, Step
from smidgen.cortex_m.flash import Footprint
from smidgen.cortex_m.kernels.kernel import CFunction, Optimize
from smidgen.ir import SmidgenError, origin_of

_NAMED = 3
_RUN_FRAME = 64
_C_KERNEL_FRAME = 192
"""Generous sizes for the frames that GCC gives `<name>_run` and a portable kernel at `-O2`."""


def estimate_stack(plan: Plan) -> int:
    """The deepest stack of a run, a little too high rather than too low."""
    steps = (inner for step in plan.program.steps for inner in step.with_body)
    frames = [
        4 * max(len(call.arguments) - 4, 0)
        + (_C_KERNEL_FRAME if isinstance(call.function, CFunction) else call.function.stack)
        for step in steps
        for call in step.kernel.flat_calls
    ]
    return _RUN_FRAME + max(frames, default=0)


def check_ram(plan: Plan, budget: int) -> None:
    """Refuse an arena above `budget`, naming the layers at the peak and what is live there."""
    if plan.size <= budget:
        return
    program = plan.program
    lines = [f"the arena needs {plan.size:,} bytes, but the RAM budget is {budget:,}"]
    times = sorted(range(len(program.steps)), key=lambda time: -program.demand[time])
    over = [time for time in times if program.demand[time] > budget] or times[:1]
    for time in over[:_NAMED]:
        step = program.steps[time]
        live = [each for each, (a, b) in program.lifetimes.items() if a <= time <= b]
        parts = [
            f"{buffer.size:,} "
            + ("of scratch" if buffer is step.scratch else f"from '{buffer.name}'")
            for buffer in sorted(live, key=lambda buffer: -buffer.size)[:_NAMED]
        ]
        overlap = sum(buffer.room for buffer in live) - program.demand[time]
        detail = ", ".join(parts + ["..."] * (len(live) > _NAMED))
        detail += f", less {overlap:,} that overlap" if overlap else ""
        lines.append(f"  {origin_of(step.node)} needs {program.demand[time]:,}: {detail}")
    if len(over) > _NAMED:
        lines.append(f"  and {len(over) - _NAMED} more layers are above the budget")
    raise SmidgenError(
        "\n".join(lines),
        "give those layers a smaller input, fewer channels or an earlier stride; if one is a "
        "permute of an input, use channels_last",
        origin_of(program.steps[over[0]].node) if over else None,
    )


def check_flash(flash: Mapping[Step, Footprint], total: int, budget: int, mode: Optimize) -> None:
    """Refuse an estimated `total` above `budget`, naming the largest layers."""
    if total <= budget:
        return
    constants = sum(each.constants for each in flash.values())
    parts = f"{constants:,} of constants, and an estimated {total - constants:,} of code"
    lines = [
        f"the model needs about {total:,} bytes of flash ({parts}), but the budget is {budget:,}"
    ]
    sizes: Counter[str] = Counter()
    for step, footprint in flash.items():
        sizes[origin_of(step.node).layer] += footprint.total
    lines += [f"  layer '{name}' needs {size:,}" for name, size in sizes.most_common(_NAMED)]
    remedy = "give those layers fewer weights"
    largest = max(flash, key=lambda step: flash[step].total, default=None)
    raise SmidgenError(
        "\n".join(lines),
        f"optimize for size, or {remedy}" if mode == "speed" else remedy,
        origin_of(largest.node) if largest else None,
    )
