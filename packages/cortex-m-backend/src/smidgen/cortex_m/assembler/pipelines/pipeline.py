"""What every core's model answers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from smidgen.cortex_m.assembler.effects import Effects
from smidgen.cortex_m.assembler.opcodes import Kind

DIVIDE_CYCLES = 7
"""[M4] 2 to 12, by the operands. [guess] The later cores take as long."""

FLOAT_DIVIDE_CYCLES = 14  # [M4]

_DIVISIONS = {Kind.DIVIDE: DIVIDE_CYCLES, Kind.FLOAT_DIVIDE: FLOAT_DIVIDE_CYCLES}


class Pipeline:
    """The class describes a core. An instance is its state after some instructions have issued."""

    core: ClassVar[str]

    typical_chip: ClassVar[str]
    """For a bare core, kernels suit this chip's caches where that costs next to nothing."""

    cycles: ClassVar[Mapping[Kind, int]] = {}
    """How long each class of instruction takes to issue, where that is not one cycle."""

    dual_issue: ClassVar[bool] = False
    """Whether most instructions can issue two at a time."""

    look_ahead: ClassVar[int] = 24
    """How far past the first waiting instruction the scheduler looks. More gains nothing."""

    least_wait: ClassVar[int] = 0
    """The scheduler looks no further once it has an instruction with this `wait`."""

    misprediction: ClassVar[int] = 0
    """What a branch adds whenever it goes its less usual way."""

    unaligned_load: ClassVar[tuple[int, int]] = 0, 0
    """What the load of a word adds if its address is off by two bytes, and if it is odd."""

    unaligned_stores_wait: ClassVar[bool] = True
    """Whether a store adds as much, or else nothing."""

    ranks: ClassVar[Mapping[Kind, int]] = {}
    """Of instructions that would wait equally long, the scheduler takes the highest rank first."""

    follows_critical_path: ClassVar[bool] = True
    """Whether the next tie goes to what most work waits for, or else to what was written first."""

    pacing: ClassVar[frozenset[Kind]] = frozenset()
    """These set the pace, so the scheduler keeps their order and fits the rest in between."""

    def length(self, op: Effects) -> int:
        """The cycles in which an instruction issues if nothing holds it up."""
        return self.cycles.get(op.kind, 1) + op.words

    def latency(self, op: Effects) -> int:
        """About how many cycles after its start another instruction can use its result."""
        return 1

    def wait(self, op: Effects) -> int:
        """What it would add to its `length` if it came next: -1 if it shares the last cycle."""
        return 0

    def issue(self, op: Effects) -> int:
        """Let an instruction come next, and return its cycles."""
        return self.length(op) + self.wait(op)

    def jump(self, branch: Effects, *, straddles: bool) -> int:
        """Take the branch that has just issued, and return what that adds.

        Args:
            straddles: Whether it leads to a 32-bit instruction that lies across two words.
        """
        raise NotImplementedError


def factors_of(op: Effects) -> tuple[int, ...]:
    """Its sources, less those that a scalar multiply only adds to. Cores read those late."""
    if op.kind is Kind.MULTIPLY_ADD:
        return op.sources[:2]
    return op.sources[2:] if op.kind is Kind.LONG_MULTIPLY_ADD else op.sources


def wide_bus_length(op: Effects) -> int:
    """[LLVM] `Pipeline.length` for the cores that move two words at a time."""
    if op.words:
        return (op.words + 1) // 2
    return _DIVISIONS.get(op.kind, 1)
