"""The Cortex-M7's pipeline, one instruction at a time, for pricing code and for ordering it.

Two instructions issue in a cycle, in order, if they need different units. Arm publishes no timings
for this core, so every rule is from LLVM's scheduling model, ARMScheduleM7.td.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

from smidgen.cortex_m.assembler.operands import Register
from smidgen.cortex_m.cost.decoding import LISTS, MULTIPLIES, PAIRS, STORES, Decoded, Kind

_ALONE = PAIRS | LISTS | {Kind.DIVIDE, Kind.FLOAT_DIVIDE}
_SHIFTER = re.compile(r"ls[lr]|asr|ror|[su]sat|[su]bfx|bfi|pkh|[su]xta")
_LATE_RESULT = re.compile(r"ldrs?[bh]|[su]sat|u?q")
_FLOATS = frozenset({Kind.FLOAT, Kind.FLOAT_MULTIPLY_ADD})
_FLOAT_DELAY = 2


class Demands(NamedTuple):
    """What an instruction asks of the pipeline.

    Attributes:
        reads: Each register, with how many cycles before the usual stage it is read.
        units: Those that it takes, of the ones that exist once.
        delay: The cycles after its issue in which its results are not yet there.
        cycles: How long it takes to issue.
    """

    reads: tuple[tuple[Register, int], ...]
    results: tuple[Register, ...]
    units: frozenset[str]
    can_lead: bool
    can_follow: bool
    delay: int
    cycles: int

    @classmethod
    def of(cls, instruction: Decoded, cycles: int = 1) -> Demands:
        kind, name = instruction.kind, instruction.name
        # An address and what is saturated are read a stage early, a stored value and the sum
        # of a multiply-add a stage late.
        early = 1 if "sat" in name else -1 if kind in STORES else 0
        reads = [(register, 1) for register in instruction.address]
        reads += [(register, early) for register in instruction.sources]
        if kind is Kind.MULTIPLY_ADD:
            reads[-1] = reads[-1][0], -1
        uses = {
            "store": kind in STORES,
            "multiplier": kind in MULTIPLIES,
            "lanes": kind is Kind.PACKED,
            "shifter": instruction.shifts or bool(_SHIFTER.match(name)),
            "float": kind in _FLOATS,
        }
        late = kind in MULTIPLIES or bool(_LATE_RESULT.match(name))
        return cls(
            tuple(reads),
            instruction.results,
            frozenset(unit for unit, used in uses.items() if used),
            can_lead=kind not in _ALONE,
            can_follow=kind not in _ALONE and kind is not Kind.PACKED,
            delay=_FLOAT_DELAY if kind in _FLOATS else int(late),
            cycles=cycles,
        )


class M7Pipeline:
    """The state after some instructions have issued."""

    def __init__(self) -> None:
        self._clock = 0
        self._ready: dict[Register, int] = defaultdict(int)
        self._leader: Demands | None = None  # an instruction that still has room beside it

    def cycles_for(self, demands: Demands) -> int:
        """What an instruction would add if it came next: 0 if it joins the one before."""
        ready, leader = self._ready, self._leader
        earliest = max([ready[register] + early for register, early in demands.reads], default=0)
        has_room = leader is not None and not demands.units & leader.units
        if has_room and demands.can_follow and earliest < self._clock:
            return 0
        return max(earliest - self._clock, 0) + demands.cycles

    def issue(self, demands: Demands) -> int:
        """Let an instruction come next, and return its cycles."""
        cycles = self.cycles_for(demands)
        self._clock += cycles
        self._leader = demands if cycles and demands.can_lead else None
        for register in demands.results:
            self._ready[register] = self._clock + demands.delay
        return cycles
