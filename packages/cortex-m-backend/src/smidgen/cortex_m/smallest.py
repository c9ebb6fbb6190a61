"""Chooses the kernels for `optimize="size"`, across all the layers of a model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from smidgen.cortex_m.flash import Tally, bill_of
from smidgen.cortex_m.kernels.choices import Choice
from smidgen.cortex_m.kernels.kernel import Kernel
from smidgen.cortex_m.targets import Target

_SIZE_SLACK = 0.02
"""How far above the least flash `optimize="size"` may go for speed."""

_MUCH_FASTER = 5
"""Each percent of flash that it spends has to save so many percent of the instructions."""

_Change: TypeAlias = Mapping[int, int]
"""Some layers, each with the index of its new choice."""


def small_together(choices: Sequence[Sequence[Choice]], target: Target) -> list[Kernel]:
    """One of each layer's choices: the smallest in all, or slightly larger and much faster.

    Layers share code, so the choice is not one per layer: a general routine is dear for the first
    layer and free for the rest. This is facility location, solved by local search.
    """
    search = _Search(choices, target)
    fastest_size, changes = search.size, search.changes()
    outcomes = []
    for start in ([0] * len(choices), [len(options) - 1 for options in choices]):
        search.apply(dict(enumerate(start)))
        while sum(map(search.apply_if_smaller, changes)):
            pass
        outcomes.append((search.size, dict(enumerate(search.chosen))))
    least, smallest = min(outcomes, key=lambda outcome: outcome[0])
    limit = min(least * (1 + _SIZE_SLACK), fastest_size)

    # Cheap gains can use up the room that a large one needs, so both get a turn to go first.
    speeds = []
    for per_byte in (True, False):
        search.apply(smallest)
        while search.speed_up(changes, limit, per_byte=per_byte):
            pass
        speeds.append((search.instructions, search.kernels))
    return min(speeds, key=lambda outcome: outcome[0])[1]


class _Search:
    """One choice per layer, with the flash and the instructions of all of them."""

    def __init__(self, choices: Sequence[Sequence[Choice]], target: Target) -> None:
        self.choices = choices
        self.bills = [[bill_of(each.kernel, target) for each in options] for options in choices]
        self.chosen = [0] * len(choices)
        self.instructions = sum(options[0].instructions for options in choices)
        self.tally = Tally()
        for bills in self.bills:
            self.tally.add(bills[0])

    @property
    def size(self) -> int:
        return self.tally.size

    @property
    def kernels(self) -> list[Kernel]:
        pairs = zip(self.choices, self.chosen, strict=True)
        return [options[option].kernel for options, option in pairs]

    def changes(self) -> list[_Change]:
        """For one layer, for all that could share a piece of code, and for all of a family."""
        groups: dict[Hashable, dict[int, int]] = defaultdict(dict)
        for layer, options in enumerate(self.choices):
            for option, choice in enumerate(options):
                code = (piece for piece in self.bills[layer][option].pieces if not piece.constant)
                kinds = choice.family, (choice.family, choice.optimize, choice.kernel.name)
                for key in ((layer, option), *kinds, *code):
                    groups[key].setdefault(layer, option)
        distinct = {tuple(group.items()) for group in groups.values()}
        return [*map(dict, sorted(distinct, key=lambda group: (len(group), group)))]

    def apply(self, change: _Change) -> _Change:
        """Returns the change that undoes it."""
        undo = {layer: self.chosen[layer] for layer in change}
        for layer, option in change.items():
            bills, options, old = self.bills[layer], self.choices[layer], self.chosen[layer]
            self.tally.swap(bills[old], bills[option])
            self.instructions += options[option].instructions - options[old].instructions
            self.chosen[layer] = option
        return undo

    def effect(self, change: _Change) -> tuple[int, int]:
        """The bytes that a change would add, and the instructions that it would save."""
        size, instructions = self.size, self.instructions
        undo = self.apply(change)
        effect = self.size - size, instructions - self.instructions
        self.apply(undo)
        return effect

    def apply_if_smaller(self, change: _Change) -> bool:
        size, undo = self.size, self.apply(change)
        if self.size >= size:
            self.apply(undo)
        return self.size < size

    def speed_up(self, changes: Sequence[_Change], limit: float, *, per_byte: bool) -> bool:
        """Apply the changes that pay and stay within `limit` bytes, the best first."""

        def merit(change: _Change) -> float:
            added, saved = self.effect(change)
            pays = saved > 0 and saved * self.size >= _MUCH_FASTER * added * self.instructions
            if not pays or self.size + added > limit:
                return 0
            return saved / max(added, 1) if per_byte else saved

        before = self.instructions
        for change in sorted(filter(merit, changes), key=merit, reverse=True):
            if merit(change):
                self.apply(change)
        return self.instructions < before
