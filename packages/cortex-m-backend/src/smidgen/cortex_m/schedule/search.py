"""Finds the fastest build that fits both budgets, or the best by a preset's measure.

The drafts that it looks at, and their layouts, do not depend on the budgets. A budget only says
which of them count. So a looser one is never slower, and the figure in a refusal can be met.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from torch.fx import Node

from smidgen.artifacts.options import Options
from smidgen.cortex_m.arena import Plan, Program
from smidgen.cortex_m.arena.checker import check_plan
from smidgen.cortex_m.cost.flash import FIXED_FLASH
from smidgen.cortex_m.kernels.selection import Reach
from smidgen.cortex_m.schedule import refusals
from smidgen.cortex_m.schedule.balance import Balance
from smidgen.cortex_m.schedule.drafts import Draft, Figures, Layout
from smidgen.cortex_m.schedule.groups import Groups
from smidgen.cortex_m.schedule.levels import Level, Levels
from smidgen.cortex_m.schedule.segments import Choice, Option, Segment, fused_steps, single_steps
from smidgen.cortex_m.targets import Target

RAM_RATE, FLASH_RATE = 1.0, 1.0
"""Without a budget, 1 % more of either must save so many percent of the cycles.

The percentages are of the fastest build's cycles and flash, and of the least RAM that whole layers
can run in. Those count as at least the next two.
"""

_LITTLE_RAM, _LITTLE_FLASH = 1024, 8192

SIZE_SLACK, SIZE_RATE = 0.02, 5
"""`size` may go 2 % above the least flash, where each percent saves 5 % of the cycles."""

_PATIENCE = 400
"""Below a level that fits, so many steps' worth of lower levels are tried for a faster build."""

_FAILURES = 3
"""How many drafts with the same peak may fail to fit the RAM before the rest are passed over."""

_CURVE_POINTS = 8


class Point(NamedTuple):
    """A build that the search could make."""

    ram: int
    cycles: int


class Schedule(NamedTuple):
    """A proven plan with packed kernels, and the curve from the default build down to its RAM."""

    plan: Plan
    curve: tuple[Point, ...] = ()


@dataclass(frozen=True)
class _Goal:
    """What to minimize, and within which budgets."""

    measure: Callable[[Figures], tuple[float, ...]]
    ram: float = math.inf
    flash: float = math.inf

    def admits(self, layout: Layout) -> bool:
        if layout.ram > self.ram:
            return False
        return layout.flash <= self.flash or layout.packed_flash <= self.flash


def _speed(each: Figures) -> tuple[float, ...]:
    return each.cycles, each.ram, each.flash


def _ram(each: Figures) -> tuple[float, ...]:
    return each.ram, each.cycles, each.flash


def _flash(each: Figures) -> tuple[float, ...]:
    return each.flash, each.cycles, each.ram


def _size(each: Figures) -> tuple[float, ...]:
    return (math.log(each.cycles + 1) + SIZE_RATE * math.log(each.flash),)


def find_schedule(
    program: Program, fusions: Mapping[Node, Node], target: Target, options: Options
) -> Schedule:
    """The best way to run `program`, whose kernels only stand in. A budget may refuse it.

    Args:
        fusions: For an addition's node, a node that also has the convolution before it.
    """
    search = _Search(program, fusions, target)
    ram, flash = options.ram_budget or math.inf, options.flash_budget or math.inf
    if options.optimize == "ram":
        layout = search.best(_Goal(_ram, ram, flash))
    elif options.optimize == "size":
        layout = search.small(ram, flash)
    elif options.ram_budget or options.flash_budget:
        layout = search.best(_Goal(_speed, ram, flash))
    else:
        layout = search.default
    if layout is None:
        raise search.refusal(ram, flash)
    check_plan(layout.packed)
    searched_ram = options.optimize == "ram" or options.ram_budget
    return Schedule(layout.packed, search.curve(layout) if searched_ram else ())


class _Search:
    def __init__(self, program: Program, fusions: Mapping[Node, Node], target: Target) -> None:
        self._program, self._fusions, self._target = program, fusions, target
        self._levels = cache(self._make_levels)
        self._priced = cache(self._make_priced)
        self._shrinking = cache(self._make_shrinking)
        self._segments = cache(self._make_segments)
        singles, fused = self._segments(Reach.BEST)
        self._groups = Groups(program, target)
        levels = Levels(singles, fused, program.port_bytes, 0, self._groups)
        fastest = self._draft(levels.top, Balance(levels.top.choices, _cycles))
        self._flash_price = FLASH_RATE * (fastest.cycles + 1) / max(fastest.flash, _LITTLE_FLASH)
        self._ram_price = RAM_RATE * (fastest.cycles + 1) / max(levels.bottom.ram, _LITTLE_RAM)

    @cached_property
    def default(self) -> Layout:
        """The best build at the exchange rates."""
        return self._usual_layout(self._priced(self._usual_level))

    def best(self, goal: _Goal) -> Layout | None:
        """The best build within the goal's budgets, if there is one."""
        limits_flash = goal.flash < math.inf or goal.measure in (_flash, _size)
        limits_ram = goal.ram < math.inf or goal.measure is _ram
        found = [self.default]
        if limits_flash:
            found += [*self._smallest.layouts, self._small]
        best = min(filter(goal.admits, found), key=goal.measure, default=None)
        if limits_flash:
            best = self._improved(best, self._frugal, goal, any_layout=limits_ram)
        if limits_ram:
            best = self._descend(best, goal, limits_flash=limits_flash)
        return best

    def small(self, ram: float, flash: float) -> Layout | None:
        """The smallest build, or one that is slightly larger and much faster."""
        least = self.best(_Goal(_flash, ram, flash))
        if least is None:
            return None
        limit = min(flash, self._size_limit(least))
        return self.best(_Goal(_size, ram, limit)) or least

    def refusal(self, ram: float, flash: float) -> Exception:
        """Names the least RAM or flash that can be met, with the other budget if that can."""
        if flash == math.inf or self.best(_Goal(_flash, flash=flash)):
            least = self.best(_Goal(_ram, flash=flash))
            assert least is not None
            return refusals.too_little_ram(least.plan, int(ram), within_flash=flash < math.inf)
        within_ram = self.best(_Goal(_flash, ram=ram)) if ram < math.inf else None
        least = within_ram or self.best(_Goal(_flash))
        assert least is not None
        return refusals.too_little_flash(least.packed, self._target, int(flash))

    def curve(self, chosen: Layout) -> tuple[Point, ...]:
        """RAM against cycles, from the default build down to the chosen one."""
        most, least = self.default.ram, chosen.ram
        found: list[Figures] = [self.default, chosen]
        for step in range(1, _CURVE_POINTS if least < most else 0):
            cap = round(least * (most / least) ** (step / _CURVE_POINTS))
            if level := self._levels(Reach.PORTABLE_TOO, rows=True).under(cap):
                found.append(self._priced(level))
        points: list[Point] = []
        for each in sorted(found, key=_ram):
            if each.ram >= least and (not points or round(each.cycles) < points[-1].cycles):
                points.append(Point(each.ram, round(each.cycles)))
        return tuple(points)

    def _descend(self, best: Layout | None, goal: _Goal, *, limits_flash: bool) -> Layout | None:
        """Try the levels that fit the RAM, until lower ones bring nothing more."""
        reaches = [Reach.PORTABLE_TOO, Reach.ALL] if limits_flash else [Reach.PORTABLE_TOO]
        for reach in reaches:
            levels = self._levels(reach, rows=True)
            patience = max(_PATIENCE // max(len(self._program.steps), 1), 2)
            for level in self._promising(levels, goal):
                if goal.measure is _ram and best and level.ram > best.ram:
                    break
                drafts = [self._priced(level)]
                if reach is Reach.ALL:
                    drafts += self._shrinking(level)
                before, best = best, self._improved(best, drafts, goal, any_layout=True)
                patience -= best is not None and best is before
                if not patience:
                    break
        return best

    def _promising(self, levels: Levels, goal: _Goal) -> Iterator[Level]:
        """From the top for speed, and from the bottom for the least RAM."""
        if goal.measure is _ram:
            return levels.ascending()
        return levels.descending(int(goal.ram))

    def _improved(
        self, best: Layout | None, drafts: Iterable[Draft], goal: _Goal, *, any_layout: bool
    ) -> Layout | None:
        """Place the drafts that could beat `best`, the most promising first."""
        failures: Counter[int] = Counter()
        fitting = (each for each in drafts if each.ram <= goal.ram and each.flash <= goal.flash)
        for draft in sorted(fitting, key=goal.measure):
            if best and goal.measure(draft) >= goal.measure(best):
                break
            if failures[draft.ram] < _FAILURES:
                layouts = draft.layouts if any_layout else [self._usual_layout(draft)]
                failures[draft.ram] += all(layout.ram > goal.ram for layout in layouts)
                failures[draft.ram] += goal.measure is _ram
                admitted = [*filter(goal.admits, layouts), *filter(None, [best])]
                best = min(reversed(admitted), key=goal.measure, default=None)
        return best

    def _usual_layout(self, draft: Draft) -> Layout:
        def cost(layout: Layout) -> float:
            return layout.cycles + self._ram_price * layout.ram + self._flash_price * layout.flash

        return min(draft.layouts, key=cost)

    @cached_property
    def _usual_level(self) -> Level:
        levels = self._levels(Reach.BEST, rows=False)
        return min(levels.descending(), key=lambda each: each.cost + self._ram_price * each.ram)

    @cached_property
    def _frugal(self) -> list[Draft]:
        """From the fastest build to the smallest, with RAM above the default's at its price."""
        usual = self._usual_level.cap

        def cost(option: Option) -> float:
            return option.cycles + self._ram_price * max(option.ram - usual, 0)

        singles, _ = self._segments(Reach.ALL)
        fused = self._levels(Reach.ALL, rows=False).under(usual)
        unfused = Levels(singles, [], 0, self._flash_price, self._groups).top
        drafts = []
        for level in {each.segments: each for each in (fused or unfused, unfused)}.values():
            balance = Balance(level.choices, cost)
            drafts += [self._draft(level, balance) for _ in balance.shrink(self._flash_price)]
        return drafts

    @cached_property
    def _smallest(self) -> Draft:
        return min(self._frugal, key=_flash)

    @cached_property
    def _small(self) -> Layout:
        """What `size` gives without budgets."""
        least = self._smallest.layouts[0]
        goal = _Goal(_size, flash=self._size_limit(least))
        return self._improved(least, self._frugal, goal, any_layout=False) or least

    def _size_limit(self, least: Layout) -> float:
        return max(min(least.flash * (1 + SIZE_SLACK), self.default.flash), least.flash)

    def _make_segments(self, reach: Reach) -> tuple[list[Segment], list[Segment]]:
        singles = single_steps(self._program, self._target, reach)
        return singles, [*fused_steps(self._program, self._fusions, self._target, reach)]

    def _make_levels(self, reach: Reach, *, rows: bool) -> Levels:
        singles, fused = self._segments(reach)
        floor, price = self._program.port_bytes, self._flash_price
        return Levels(singles, fused, floor, price, self._groups, groups_save_ram=rows)

    def _make_priced(self, level: Level) -> Draft:
        """The level's best kernels at the usual price of flash."""
        balance = Balance(_within_cap(level), _cycles)
        for _ in balance.settle(self._flash_price):
            pass
        return self._draft(level, balance)

    def _make_shrinking(self, level: Level) -> list[Draft]:
        balance = Balance(_within_cap(level), _cycles)
        return [self._draft(level, balance) for _ in balance.shrink(self._flash_price)]

    def _draft(self, level: Level, balance: Balance) -> Draft:
        flash = FIXED_FLASH + balance.flash
        return Draft(self._program, self._target, level.segments, balance.options, flash)


def _cycles(option: Option) -> float:
    return option.cycles


def _within_cap(level: Level) -> list[Choice]:
    cap = level.cap
    return [tuple(each for each in choice if each.ram <= cap) for choice in level.choices]
