"""Says that a budget cannot be met, what can, and where the bytes go."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from smidgen.artifacts.options import Options
from smidgen.cortex_m.arena import Plan, Program
from smidgen.cortex_m.chips import Chip
from smidgen.cortex_m.schedule.totals import footprints, total_flash
from smidgen.cortex_m.targets import Target
from smidgen.errors import BudgetError, UnsupportedError
from smidgen.ir import origin_of

_NAMED = 3
_NOTABLY_SLOWER = 1.1


class Limits(NamedTuple):
    """The budgets in force, each of which is the user's or else the chip's."""

    options: Options
    chip: Chip | None
    ram: float
    flash: float


def _raise_to(budget: int, slowdown: float) -> str:
    """The remedy, with what it costs against a build that has no budget."""
    cost = f" (that build is {slowdown:.1f} times slower than one without a budget)"
    return f"raise the budget to {budget:,}{cost if slowdown >= _NOTABLY_SLOWER else ''}"


def too_little_ram(least: Plan, limits: Limits, slowdown: float) -> BudgetError:
    """Names the layers at the peak of the plan with the least RAM, and what is live there."""
    program, banks = least.program, limits.options.ram_banks
    budget = max(banks.values(), default=int(limits.ram))
    condition = " within the flash budget" if limits.options.flash_budget else ""
    need = f"the arena needs at least {least.size:,} bytes{condition}"
    lines = [f"{need}, but the RAM budget is {budget:,}"]
    remedy = _raise_to(least.size, slowdown)
    if len(banks) > 1:
        sizes = " + ".join(f"{nbytes:,}" for nbytes in banks.values())
        lines = [f"{need} in one piece, and no way was found to spread it over banks of {sizes}"]
        remedy = f"raise a bank towards {least.size:,}"
    elif limits.chip and not limits.options.ram_budget:
        lines = [f"{need}, but the largest RAM of the {limits.chip.name} has {budget:,} for it"]
        remedy = "give ram_budget if the board has more, or a bank for each of several RAMs"
    times = sorted(range(len(program.steps)), key=lambda time: -program.demand[time])
    over = [time for time in times if program.demand[time] > budget] or times[:1]
    for time in over[:_NAMED]:
        step = program.steps[time]
        live = [each for each, (a, b) in program.live_ranges.items() if a <= time <= b]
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
    return BudgetError(
        "\n".join(lines),
        f"{remedy}, or give those layers a smaller input, fewer channels "
        "or an earlier stride; if one is a permute of an input, use channels_last",
        origin_of(program.steps[over[0]].node) if over else None,
    )


def input_not_by_rows(program: Program) -> UnsupportedError:
    """Names the layers that read the first input, if no group can hold them all."""
    (fetch,) = (step for step in program.steps if step.role == "fetch")
    source = fetch.outputs[0].buffer
    readers = [step for step in program.steps if source in step.buffers and step is not fetch]
    names = ", ".join(f"'{origin_of(step.node).layer}'" for step in readers[:_NAMED])
    return UnsupportedError(
        "the first input cannot be fetched by rows: "
        + (f"its readers ({names}) need it whole" if readers else "no layer reads it"),
        "store an image or a signal with channels_last=True, and let a convolution, a pool or an "
        "elementwise layer read it; or leave out input_by_rows",
        origin_of(readers[0].node) if readers else None,
    )


def too_little_flash(least: Plan, target: Target, limits: Limits, slowdown: float) -> BudgetError:
    """Names the largest layers of the plan with the least flash."""
    flash = footprints(least.program, target)
    total = total_flash(least.program, target)
    constants = sum(each.constants for each in flash.values())
    parts = f"{constants:,} of constants, and an estimated {total - constants:,} of code"
    limit, remedy = "the budget is", _raise_to(total, slowdown)
    if limits.chip and not limits.options.flash_budget:
        limit, remedy = f"the {limits.chip.name} has", "give flash_budget if the board has more"
    need = f"the model needs at least {total:,} bytes of flash ({parts})"
    lines = [f"{need}, but {limit} {int(limits.flash):,}"]
    sizes: Counter[str] = Counter()
    for step, footprint in flash.items():
        sizes[origin_of(step.node).layer] += footprint.total
    lines += [f"  layer '{name}' needs {size:,}" for name, size in sizes.most_common(_NAMED)]
    largest = max(flash, key=lambda step: flash[step].total, default=None)
    return BudgetError(
        "\n".join(lines),
        f"{remedy}, or give those layers fewer weights",
        origin_of(largest.node) if largest else None,
    )
