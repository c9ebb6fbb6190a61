"""Chooses the kernels that together take the least flash.

Layers share code, so the choice is not one per layer: a general routine is dear for the first layer
and free for the rest. This is facility location, solved by local search.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from smidgen.cortex_m.flash import Piece, calling_bytes, pieces_of
from smidgen.cortex_m.kernels.kernel import Kernel, Layer
from smidgen.cortex_m.kernels.selection import portable_kernel, tuned_kernels
from smidgen.cortex_m.targets import Target


def kernel_choices(layer: Layer) -> list[Kernel]:
    """Every kernel that could run the layer, with the one that `speed` takes first."""
    modes = replace(layer, optimize="speed"), replace(layer, optimize="size")
    return [*(kernel for mode in modes for kernel in tuned_kernels(mode)), portable_kernel(layer)]


def smallest_together(choices: Sequence[Sequence[Kernel]], target: Target) -> list[Kernel]:
    """One of each layer's choices, never larger in all than the first of each."""
    if all(len(kernels) == 1 for kernels in choices):
        return [kernels[0] for kernels in choices]
    search = _Search(choices, target)
    # A change is for one layer, or for all the layers that could share a piece of code.
    sharers: dict[Piece, dict[int, int]] = defaultdict(dict)
    changes = []
    for layer, options in enumerate(search.pieces):
        for option, pieces in enumerate(options):
            changes.append({layer: option})
            for piece in pieces:
                if not piece.constant:
                    sharers[piece].setdefault(layer, option)
    changes += map(dict, sorted({tuple(group.items()) for group in sharers.values()}))
    outcomes = []
    for start in ([0] * len(choices), [len(kernels) - 1 for kernels in choices]):
        search.apply(dict(enumerate(start)))
        while sum(map(search.apply_if_smaller, changes)):
            pass
        outcomes.append((search.size, list(search.chosen)))
    return [kernels[option] for kernels, option in zip(choices, min(outcomes)[1], strict=True)]


class _Search:
    def __init__(self, choices: Sequence[Sequence[Kernel]], target: Target) -> None:
        self.pieces = [[pieces_of(kernel, target) for kernel in kernels] for kernels in choices]
        self.calling = [[*map(calling_bytes, kernels)] for kernels in choices]
        self.chosen = [0] * len(choices)
        self.users: Counter[Piece] = Counter()
        self.size = 0
        for layer in range(len(choices)):
            self._count(layer, +1)

    def apply(self, change: Mapping[int, int]) -> None:
        for layer, option in change.items():
            self._count(layer, -1)
            self.chosen[layer] = option
            self._count(layer, +1)

    def apply_if_smaller(self, change: Mapping[int, int]) -> bool:
        size, undo = self.size, {layer: self.chosen[layer] for layer in change}
        self.apply(change)
        if self.size >= size:
            self.apply(undo)
        return self.size < size

    def _count(self, layer: int, users: int) -> None:
        option = self.chosen[layer]
        self.size += users * self.calling[layer][option]
        for piece in self.pieces[layer][option]:
            was_used = self.users[piece] > 0
            self.users[piece] += users
            self.size += ((self.users[piece] > 0) - was_used) * piece.size
