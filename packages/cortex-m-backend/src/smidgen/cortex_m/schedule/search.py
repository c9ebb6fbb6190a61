"""Finds the fastest build that fits both budgets, or the best by a preset's measure.

The drafts that it looks at, and their layouts, do not depend on the budgets. A budget only says
which of them count. So a looser one is never slower, and the figure in a refusal can be met.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch.fx import Node

from smidgen.artifacts.options import Options
from smidgen.cortex_m.arena import Plan, Program
from smidgen.cortex_m.arena.checker import check_plan
from smidgen.cortex_m.kernels.selection import Reach
from smidgen.cortex_m.schedule import refusals
from smidgen.cortex_m.schedule.drafts import Draft, Figures, Layout
from smidgen.cortex_m.schedule.pool import Pool
from smidgen.cortex_m.targets import Target
from smidgen.errors import BudgetError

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
    pool = Pool(program, fusions, target)
    search = _Search(pool)
    ram, flash = options.ram_budget or math.inf, options.flash_budget or math.inf
    if options.optimize == "ram":
        layout = search.best(_Goal(_ram, ram, flash))
    elif options.optimize == "size":
        layout = search.small(ram, flash)
    elif options.ram_budget or options.flash_budget:
        layout = search.best(_Goal(_speed, ram, flash))
    else:
        layout = pool.default
    if layout is None:
        raise search.refusal(ram, flash)
    check_plan(layout.packed)
    searched_ram = options.optimize == "ram" or options.ram_budget
    return Schedule(layout.packed, search.curve(layout) if searched_ram else ())


class _Search:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def best(self, goal: _Goal) -> Layout | None:
        """The best build within the goal's budgets, if there is one."""
        limits_flash = goal.flash < math.inf or goal.measure in (_flash, _size)
        limits_ram = goal.ram < math.inf or goal.measure is _ram
        found = [self._pool.default]
        if limits_flash:
            found += [*self._smallest.layouts, self._small]
        best = min(filter(goal.admits, found), key=goal.measure, default=None)
        if limits_flash:
            best = self._improved(best, self._pool.frugal, goal, any_layout=limits_ram)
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

    def refusal(self, ram: float, flash: float) -> BudgetError:
        """Names the least RAM or flash that can be met, with the other budget if that can."""
        if flash == math.inf or self.best(_Goal(_flash, flash=flash)):
            least = self.best(_Goal(_ram, flash=flash))
            assert least is not None
            return refusals.too_little_ram(least.plan, int(ram), within_flash=flash < math.inf)
        within_ram = self.best(_Goal(_flash, ram=ram)) if ram < math.inf else None
        least = within_ram or self.best(_Goal(_flash))
        assert least is not None
        return refusals.too_little_flash(least.packed, self._pool.target, int(flash))

    def curve(self, chosen: Layout) -> tuple[Point, ...]:
        """RAM against cycles, from the default build down to the chosen one."""
        most, least = self._pool.default.ram, chosen.ram
        found = [self._pool.default, chosen]
        for step in range(1, _CURVE_POINTS if least < most else 0):
            cap = round(least * (most / least) ** (step / _CURVE_POINTS))
            if level := self._pool.levels(Reach.PORTABLE_TOO, rows=True).under(cap):
                found.append(self._pool.priced(level).layouts[-1])
        points: list[Point] = []
        for each in sorted(found, key=_ram):
            if each.ram >= least and (not points or round(each.cycles) < points[-1].cycles):
                points.append(Point(each.ram, round(each.cycles)))
        return tuple(points)

    def _descend(self, best: Layout | None, goal: _Goal, *, limits_flash: bool) -> Layout | None:
        """Try the levels that fit the RAM, until lower ones bring nothing more."""
        reaches = [Reach.PORTABLE_TOO, Reach.ALL] if limits_flash else [Reach.PORTABLE_TOO]
        for reach in reaches:
            levels = self._pool.levels(reach, rows=True)
            patience = max(_PATIENCE // max(len(self._pool.program.steps), 1), 2)
            least_ram = goal.measure is _ram
            for level in levels.ascending() if least_ram else levels.descending(int(goal.ram)):
                if least_ram and best and level.ram > best.ram:
                    break
                drafts = [self._pool.priced(level)]
                if reach is Reach.ALL:
                    drafts += self._pool.shrinking(level)
                before, best = best, self._improved(best, drafts, goal, any_layout=True)
                if best and best is before:
                    patience -= 1
                if not patience:
                    break
        return best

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
                layouts = draft.layouts if any_layout else [self._pool.usual_layout(draft)]
                # No layout quite reaches its draft's RAM, so for that goal every try counts.
                if goal.measure is _ram or all(layout.ram > goal.ram for layout in layouts):
                    failures[draft.ram] += 1
                rivals = [*filter(None, [best]), *filter(goal.admits, layouts)]
                best = min(rivals, key=goal.measure, default=None)
        return best

    @cached_property
    def _smallest(self) -> Draft:
        return min(self._pool.frugal, key=_flash)

    @cached_property
    def _small(self) -> Layout:
        """What `size` gives without budgets."""
        least = self._smallest.layouts[0]
        goal = _Goal(_size, flash=self._size_limit(least))
        return self._improved(least, self._pool.frugal, goal, any_layout=False) or least

    def _size_limit(self, least: Layout) -> float:
        return max(min(least.flash * (1 + SIZE_SLACK), self._pool.default.flash), least.flash)
