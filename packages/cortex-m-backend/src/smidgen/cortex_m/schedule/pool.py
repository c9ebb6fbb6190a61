"""The drafts of one program that the search can choose from. None depends on a budget."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, cached_property

from torch.fx import Node

from smidgen.cortex_m.arena import Program
from smidgen.cortex_m.cost.flash import FIXED_FLASH
from smidgen.cortex_m.kernels.selection import Reach
from smidgen.cortex_m.schedule.balance import Balance
from smidgen.cortex_m.schedule.drafts import Draft, Layout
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


class Pool:
    """Works each draft out when it is first asked for.

    Args:
        fusions: For an addition's node, a node that also has the convolution before it.
    """

    def __init__(self, program: Program, fusions: Mapping[Node, Node], target: Target) -> None:
        self.program, self.target, self._fusions = program, target, fusions
        self._groups = Groups(program, target)
        self._segments = cache(self._make_segments)
        self.levels = cache(self._make_levels)
        self.priced = cache(self._make_priced)
        self.shrinking = cache(self._make_shrinking)
        free = Levels(*self._segments(Reach.BEST), program.port_bytes, 0, self._groups)
        fastest = self._draft(free.top, Balance(free.top.choices, _cycles))
        cycles = max(fastest.cycles, 1)
        self._flash_price = FLASH_RATE * cycles / max(fastest.flash, _LITTLE_FLASH)
        self._ram_price = RAM_RATE * cycles / max(free.bottom.ram, _LITTLE_RAM)

    @cached_property
    def default(self) -> Layout:
        """The best build at the exchange rates."""
        return self.usual_layout(self.priced(self._usual_level))

    def usual_layout(self, draft: Draft) -> Layout:
        """That with as many moves as pay at the exchange rates."""

        def cost(layout: Layout) -> float:
            return layout.cycles + self._ram_price * layout.ram + self._flash_price * layout.flash

        return min(draft.layouts, key=cost)

    @cached_property
    def frugal(self) -> list[Draft]:
        """From the fastest build to the smallest, with RAM above the default's at its price."""
        usual = self._usual_level.cap

        def cost(option: Option) -> float:
            return option.cycles + self._ram_price * max(option.ram - usual, 0)

        singles, _ = self._segments(Reach.ALL)
        unfused = Levels(singles, [], 0, self._flash_price, self._groups).top
        fused = self.levels(Reach.ALL, rows=False).under(usual) or unfused
        drafts = []
        for level in [unfused] if fused.segments == unfused.segments else [fused, unfused]:
            balance = Balance(level.choices, cost)
            drafts += [self._draft(level, balance) for _ in balance.shrink(self._flash_price)]
        return drafts

    @cached_property
    def _usual_level(self) -> Level:
        levels = self.levels(Reach.BEST, rows=False)
        return min(levels.descending(), key=lambda each: each.cost + self._ram_price * each.ram)

    def _make_segments(self, reach: Reach) -> tuple[list[Segment], list[Segment]]:
        singles = single_steps(self.program, self.target, reach)
        return singles, [*fused_steps(self.program, self._fusions, self.target, reach)]

    def _make_levels(self, reach: Reach, *, rows: bool) -> Levels:
        """The levels with kernels from so far, and with row groups or without."""
        floor, price = self.program.port_bytes, self._flash_price
        return Levels(*self._segments(reach), floor, price, self._groups, groups_save_ram=rows)

    def _make_priced(self, level: Level) -> Draft:
        """A level's best kernels at the exchange rate for flash."""
        balance = Balance(_within_cap(level), _cycles)
        for _ in balance.settle(self._flash_price):
            pass
        return self._draft(level, balance)

    def _make_shrinking(self, level: Level) -> list[Draft]:
        """A level's drafts, from the fastest to the smallest."""
        balance = Balance(_within_cap(level), _cycles)
        return [self._draft(level, balance) for _ in balance.shrink(self._flash_price)]

    def _draft(self, level: Level, balance: Balance) -> Draft:
        flash = FIXED_FLASH + balance.flash
        return Draft(self.program, self.target, level.segments, balance.options, flash)


def _cycles(option: Option) -> float:
    return option.cycles


def _within_cap(level: Level) -> list[Choice]:
    cap = level.cap
    return [tuple(each for each in choice if each.ram <= cap) for choice in level.choices]
