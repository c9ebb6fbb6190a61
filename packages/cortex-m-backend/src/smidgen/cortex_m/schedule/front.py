"""The builds of one program that are best for some balance of cycles, RAM and flash.

The front has two axes. A *level* is the best sequence of steps under a cap on RAM, and each level
has a curve from its fastest kernels to its smallest. Neither depends on a budget, which only says
which points count. So a looser budget is not slower, and the figure in a refusal can be met.

Points are worked out when a goal asks for them. A lower cap only takes options away, so a walk
down the levels ends at the first one that has nothing better to offer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, takewhile
from typing import TypeAlias

from torch.fx import Node

from smidgen.cortex_m.arena import Program
from smidgen.cortex_m.schedule.balance import Balance
from smidgen.cortex_m.schedule.choices import Figures, Placement, Selection
from smidgen.cortex_m.schedule.groups import Groups
from smidgen.cortex_m.schedule.levels import Level, Levels
from smidgen.cortex_m.schedule.segments import Segment, fused_steps, single_steps, staged_loops
from smidgen.cortex_m.schedule.totals import flash_besides_layers
from smidgen.cortex_m.schedule.waits import Site
from smidgen.cortex_m.selection import Families
from smidgen.cortex_m.targets import Target

SPARE_RAM = 8192
"""Without a budget, speed may always spend this much more than the least that whole layers need."""

NEARLY_AS_FAST = 1.01
"""Without a budget, a build that is so much slower than the fastest is taken if it is smaller."""

_LITTLE_FLASH = 8192
"""A percent of a model's flash is worth a percent of its cycles, as if it had at least this."""

Measure: TypeAlias = Callable[[Figures], tuple[float, ...]]


def by_cycles(each: Figures) -> tuple[float, ...]:
    return each.cycles, each.ram, each.flash


def by_ram(each: Figures) -> tuple[float, ...]:
    return each.ram, each.cycles, each.flash


def by_flash(each: Figures) -> tuple[float, ...]:
    return each.flash, each.cycles, each.ram


def _percent_for_percent(each: Figures) -> tuple[float, ...]:
    return (each.cycles * each.ram * each.flash,)


@dataclass(frozen=True)
class Goal:
    """What to minimize, and within which limits."""

    measure: Measure
    ram: float = math.inf
    flash: float = math.inf
    cycles: float = math.inf

    @property
    def saves_ram(self) -> bool:
        return self.ram < math.inf or self.measure is by_ram

    @property
    def saves_flash(self) -> bool:
        return self.flash < math.inf or self.measure is by_flash

    def admits(self, each: Figures) -> bool:
        if each.ram > self.ram or each.cycles > self.cycles:
            return False
        # Equal constants are stored once, which is only seen when they are packed.
        return each.flash <= self.flash or (
            isinstance(each, Placement) and each.packed_flash <= self.flash
        )

    def best_of(self, placements: Iterable[Placement | None]) -> Placement | None:
        return min(filter(self.admits, filter(None, placements)), key=self.measure, default=None)


class Front:
    """The front of one program.

    Args:
        fusions: For an addition's node, a node that also has the convolution before it.
        rams: On a chip, the bytes that each RAM has for the arena, the fastest first.
        lean_order: Makes the program in the order that suits kernels without scratch. It is only
            asked for the least RAM.
    """

    def __init__(
        self,
        program: Program,
        fusions: Mapping[Node, Node],
        target: Target,
        rams: Sequence[int] = (),
        lean_order: Callable[[], Program] | None = None,
    ) -> None:
        self._rams, self._lean_order = rams, lean_order
        self.program, self.target, self._fusions = program, target, fusions
        self._site = Site.in_model(program.steps, target)
        self._groups = Groups(program, self._site)
        self._fixed_flash = flash_besides_layers(program)
        self._segments = cache(self._make_segments)
        self._levels = cache(self._make_levels)
        self._curve = cache(self._make_curve)
        self._fastest = cache(self._make_fastest)

    @cached_property
    def default(self) -> Placement:
        """The fastest build in the RAM that speed may spend, or a smaller one nearly as fast."""
        levels, within_ram = self._speed_levels, Goal(by_cycles, self._speed_ram)
        fastest = self._walk_down(levels, within_ram, None)
        if fastest is None:  # the buffers leave gaps that are larger than the spare RAM
            return self._fastest(levels.bottom).placements[-1]
        return self._smaller_and_nearly_as_fast(fastest)

    def _smaller_and_nearly_as_fast(self, fastest: Placement) -> Placement:
        """A percent of cycles buys a percent of RAM first, and what is left of them buys flash."""
        levels, most_cycles = self._speed_levels, NEARLY_AS_FAST * fastest.cycles
        lower = takewhile(lambda each: each.cost <= most_cycles, levels.descending(fastest.ram))
        level = min(lower, key=lambda each: each.cost * each.ram, default=levels.bottom)
        shrinking = self._shrinking(level.segments, level.cap)
        selections = takewhile(lambda each: each.cycles <= most_cycles, shrinking)
        goal = Goal(_percent_for_percent, self._speed_ram, cycles=most_cycles)
        return self._placed(selections, goal, fastest) or fastest

    def best(self, goal: Goal) -> Placement | None:
        """The best build within the goal's limits, if there is one."""
        best = goal.best_of([self.default])
        if goal.saves_flash:
            for levels in self._levels_for(goal, rows=False):
                if level := levels.under(self._speed_ram):
                    cap = max(level.cap, self._speed_ram)
                    best = self._placed(self._curve(level.segments, cap), goal, best)
        if goal.saves_ram:
            walk = self._walk_up if goal.measure is by_ram else self._walk_down
            for levels in self._levels_for(goal, rows=True):
                best = walk(levels, goal, best)
        if goal.measure is by_ram and self._lean:
            best = goal.best_of([best, self._lean.best(goal)])
        return best

    def in_one_arena(self) -> Front:
        """The front without its program's banks."""
        return Front(
            replace(self.program, banks=()), self._fusions, self.target, (), self._lean_order
        )

    def fastest_under(self, cap: int) -> Placement | None:
        """A build that needs about `cap` bytes of RAM, found without a walk."""
        level = self._levels(Families.WITH_PORTABLE, rows=True).under(cap)
        return self._fastest(level).placements[-1] if level else None

    @cached_property
    def _lean(self) -> Front | None:
        """The front of the lean order, unless that is the same."""
        lean = self._lean_order() if self._lean_order else self.program
        if [step.node for step in lean.steps] == [step.node for step in self.program.steps]:
            return None
        program = replace(lean, banks=self.program.banks)
        return Front(program, self._fusions, self.target, self._rams)

    @property
    def _speed_levels(self) -> Levels:
        """Of whole layers. Only a frame that is fetched by rows is always worth a row group."""
        by_rows = self.program.frame_steps > 0
        return self._levels(Families.BEST, rows=True) if by_rows else self._levels(Families.BEST)

    @cached_property
    def _speed_ram(self) -> int:
        """What an interpreter would need, or a little more than the least, if that is more.

        On a chip it is up to half of the first RAM that is large enough, and never more than all.
        The other half is for the rest of the firmware, whose needs are not known.
        """
        least = self._speed_levels.bottom.ram
        usual = max(self.program.peak_without_overlaps, least + SPARE_RAM)
        home = next((nbytes for nbytes in self._rams if nbytes >= least + SPARE_RAM), None)
        return min(max(usual, home // 2), home) if home else usual

    @cached_property
    def _flash_price(self) -> float:
        """The cycles that a byte is worth, percent for percent."""
        fastest = self._fastest(self._levels(Families.BEST).top)
        return max(fastest.cycles, 1) / max(fastest.flash, _LITTLE_FLASH)

    def _levels_for(self, goal: Goal, *, rows: bool) -> list[Levels]:
        if not goal.saves_flash:
            return [self._levels(Families.WITH_PORTABLE, rows=rows)]
        # Code that layers share hides what a fusion or a group costs, so more than one is tried.
        # The second also goes without fusions, which add code, unless they may be what saves RAM.
        return [
            self._levels(Families.ALL, rows=rows),
            self._levels(Families.ALL, rows=rows, flash_price=self._flash_price, fuse=rows),
        ]

    def _walk_down(self, levels: Levels, goal: Goal, best: Placement | None) -> Placement | None:
        for level in levels.descending(int(goal.ram)):
            selections = self._selections(level, goal)
            if level.ram <= goal.ram and not _promising(selections, goal, best):
                break
            best = self._placed(selections, goal, best)
        return best

    def _walk_up(self, levels: Levels, goal: Goal, best: Placement | None) -> Placement | None:
        def fits_flash(level: Level) -> bool:
            return any(each.flash <= goal.flash for each in self._selections(level, goal))

        lowest = levels.lowest(fits_flash)
        for level in chain([levels.tightened(lowest)], levels.ascending(lowest)):
            if level.ram > (best.ram if best else goal.ram):
                break
            best = self._placed(self._selections(level, goal), goal, best)
        return best

    def _selections(self, level: Level, goal: Goal) -> list[Selection]:
        if goal.saves_flash:
            return self._curve(level.segments, level.cap)
        return [self._fastest(level)]

    def _placed(
        self, selections: Iterable[Selection], goal: Goal, best: Placement | None
    ) -> Placement | None:
        """`best`, or the placement of one of a level's selections that beats it."""
        tried_peaks: set[int] = set()
        for selection in _promising(selections, goal, best):
            if best and goal.measure(selection) >= goal.measure(best):
                break
            if selection.ram in tried_peaks:
                continue
            best = goal.best_of([best, *selection.placements])
            # Those with the same peak have much the same buffers, and would leave the same gaps.
            if selection.placements[-1].ram > goal.ram or goal.best_of(selection.placements):
                tried_peaks.add(selection.ram)
        return best

    def _make_segments(self, families: Families) -> tuple[list[Segment], list[Segment]]:
        singles = single_steps(self.program, self._site, families)
        fused = fused_steps(self.program, self._fusions, self._site, families)
        return singles, [*fused, *staged_loops(self.program, self._site)]

    def _make_levels(
        self, families: Families, *, rows: bool = False, flash_price: float = 0, fuse: bool = True
    ) -> Levels:
        singles, others = self._segments(families)
        floor, others = self.program.port_bytes, others if fuse else []
        return Levels(singles, others, floor, flash_price, self._groups, groups_save_ram=rows)

    def _make_fastest(self, level: Level) -> Selection:
        return self._selection(level.segments, self._balance(level.segments, level.cap))

    def _make_curve(self, segments: tuple[Segment, ...], cap: int) -> list[Selection]:
        return [*self._shrinking(segments, cap)]

    def _shrinking(self, segments: tuple[Segment, ...], cap: int) -> Iterator[Selection]:
        """From the fastest kernels within `cap` to the smallest."""
        balance = self._balance(segments, cap)
        for _ in balance.shrink(self._flash_price):
            yield self._selection(segments, balance)

    def _selection(self, segments: tuple[Segment, ...], balance: Balance) -> Selection:
        return Selection(self.program, self.target, segments, balance.options, balance.flash)

    def _balance(self, segments: Iterable[Segment], cap: int) -> Balance:
        choices = (choice for segment in segments for choice in segment.choices)
        within_cap = [tuple(each for each in choice if each.ram <= cap) for choice in choices]
        return Balance(within_cap, self._fixed_flash)


def _promising(
    selections: Iterable[Selection], goal: Goal, best: Placement | None
) -> list[Selection]:
    """Those that could beat `best`, the most likely first."""
    admitted = sorted(filter(goal.admits, selections), key=goal.measure)
    return [each for each in admitted if not best or goal.measure(each) < goal.measure(best)]
