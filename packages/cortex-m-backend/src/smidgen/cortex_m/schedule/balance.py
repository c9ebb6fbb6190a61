"""Trades cycles for flash among the kernels of one sequence of segments.

Layers share code, so the choice is not one for each layer: a general routine is dear for the first
layer and free for the rest. This is facility location, solved by local search. At a given price of
flash, a change is made if it lowers `cycles + price * bytes`. As the price rises, the changes lead
from the fastest build to the smallest, and pass through the best ones in between.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

from smidgen.cortex_m.cost.flash import FlashUse, Piece
from smidgen.cortex_m.schedule.segments import Choice, Option

_Change: TypeAlias = Mapping[int, int]
"""Some layers, each with the index of its new option."""

_PRICES = (*(2.0**power for power in range(-6, 9)), 1e9)
"""Multiples of the usual price. At the last, only flash counts."""

_NOTICEABLE = 1e-6


class _Entry(NamedTuple):
    """An option, with the flash that no other layer could share, and its other pieces by number."""

    cycles: float
    own_flash: int
    pieces: frozenset[int]


class _Swap(NamedTuple):
    """Another option for one layer, by its index, with the cycles and the flash that it adds."""

    option: int
    cycles: float
    flash: int


def _entry(option: Option, shared: Mapping[Piece, int]) -> _Entry:
    pieces = option.flash.pieces
    own_flash = option.flash.calling + sum(piece.size for piece in pieces if piece not in shared)
    return _Entry(option.cycles, own_flash, frozenset(shared[x] for x in pieces if x in shared))


def _fastest(choice: Choice) -> int:
    return min(range(len(choice)), key=lambda at: (choice[at].cycles, choice[at].flash.calling))


class Balance:
    """An option for each choice. It starts with the fastest. `fixed` is in flash regardless."""

    def __init__(self, choices: Sequence[Choice], fixed: FlashUse) -> None:
        self._choices = choices
        takers = Counter(fixed.pieces)
        for choice in choices:
            takers.update({piece for option in choice for piece in option.flash.pieces})
        shared = (piece for piece, count in takers.items() if count > 1)
        numbers = {piece: number for number, piece in enumerate(shared)}
        self._entries = [[_entry(option, numbers) for option in choice] for choice in choices]
        self._sizes = [piece.size for piece in numbers]
        self._users = [int(piece in fixed.pieces) for piece in numbers]
        self._chosen = [_fastest(choice) for choice in choices]
        self._cycles, self.flash = 0.0, fixed.total
        for entries, index in zip(self._entries, self._chosen, strict=True):
            self._count(entries[index], 1)
        self._open = [layer for layer, choice in enumerate(choices) if len(choice) > 1]

    @property
    def options(self) -> tuple[Option, ...]:
        return tuple(map(tuple.__getitem__, self._choices, self._chosen))

    def _settle(self, price: float) -> Iterator[None]:
        """Make the changes that pay at this price, and pause after each."""
        changed = True
        while changed:
            changed = False
            # The best bargains go first, since a budget may be met before the rest are needed.
            for layer in sorted(self._open, key=lambda layer: self._bargain(layer, price)):
                if self._improve([layer], price):
                    changed = True
                    yield
            for change in self._joint_changes:
                if self._try(change, price):
                    changed = True
                    yield

    def shrink(self, usual_price: float) -> Iterator[None]:
        """Go to the smallest build, and pause at each on the way."""
        yield
        for factor in _PRICES:
            yield from self._settle(usual_price * factor)

    @cached_property
    def _joint_changes(self) -> list[_Change]:
        """For all the layers that could share a piece, a kind of kernel or a family."""
        groups: dict[Hashable, dict[int, int]] = defaultdict(dict)
        for layer in self._open:
            by_size = sorted(enumerate(self._choices[layer]), key=lambda each: each[1].flash.total)
            for index, option in by_size:
                kernel = option.kernel
                for key in (kernel.name, kernel.family, *self._entries[layer][index].pieces):
                    groups[key].setdefault(layer, index)
        distinct = {tuple(group.items()) for group in groups.values() if len(group) > 1}
        return [*map(dict, sorted(distinct, key=lambda group: (len(group), group)))]

    def _try(self, change: _Change, price: float) -> bool:
        """Make a joint change, let each of its layers reconsider, and keep that if it pays."""
        undo = {layer: self._chosen[layer] for layer in change}
        if undo == change:
            return False
        cycles, flash = self._cycles, self.flash
        self._apply(change)
        self._improve(change, price)
        if self._cycles - cycles + price * (self.flash - flash) < -_NOTICEABLE * (cycles + price):
            return True
        self._apply(undo)
        return False

    def _improve(self, layers: Iterable[int], price: float) -> bool:
        """Give each of these layers its best option, with the others as they are."""
        changed = False
        for layer in layers:
            index, cycles, flash = self._best(layer, price)
            if cycles + price * flash < -_NOTICEABLE:
                self._apply({layer: index})
                changed = True
        return changed

    def _bargain(self, layer: int, price: float) -> float:
        """The cycles that its best change costs for each byte that it saves."""
        _, cycles, flash = self._best(layer, price)
        return cycles / max(-flash, 1)

    def _best(self, layer: int, price: float) -> _Swap:
        """The change to a layer's best option, which may be the one that it has."""
        sizes, users, old = self._sizes, self._users, self._entries[layer][self._chosen[layer]]
        best = _Swap(self._chosen[layer], 0.0, 0)
        alone = {piece for piece in old.pieces if users[piece] == 1}
        freed = old.own_flash + sum(sizes[piece] for piece in alone)
        for index, new in enumerate(self._entries[layer]):
            cycles, flash = new.cycles - old.cycles, new.own_flash - freed
            for piece in new.pieces:
                if not users[piece] or piece in alone:
                    flash += sizes[piece]
            if cycles + price * flash < best.cycles + price * best.flash:
                best = _Swap(index, cycles, flash)
        return best

    def _apply(self, change: _Change) -> None:
        for layer, index in change.items():
            if index != self._chosen[layer]:
                self._count(self._entries[layer][self._chosen[layer]], -1)
                self._count(self._entries[layer][index], 1)
                self._chosen[layer] = index

    def _count(self, entry: _Entry, users: int) -> None:
        self._cycles += users * entry.cycles
        self.flash += users * entry.own_flash
        for piece in entry.pieces:
            was_used = self._users[piece] > 0
            self._users[piece] += users
            self.flash += ((self._users[piece] > 0) - was_used) * self._sizes[piece]
