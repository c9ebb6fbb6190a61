"""The Cortex-M7: two instructions a cycle, in order. Arm publishes no timings for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import ClassVar

from smidgen.cortex_m.assembler.effects import Effects
from smidgen.cortex_m.assembler.opcodes import LISTS, LOADS, MULTIPLIES, PAIRS, STORES, Kind
from smidgen.cortex_m.assembler.pipelines.pipeline import Pipeline, factors_of, wide_bus_length

_ALONE = PAIRS | LISTS | {Kind.DIVIDE, Kind.FLOAT_DIVIDE}
_FIRST_ONLY = frozenset({
    Kind.EXTEND, Kind.EXTEND_ADD, Kind.PACK, Kind.SATURATE, Kind.SATURATING_ADD,
    Kind.PARALLEL_ADD, Kind.SELECT, Kind.BIT_FIELD, Kind.REVERSE,
})  # fmt: skip
"""[LLVM] These can only be the first of a pair."""

_NEVER_SECOND = _ALONE | _FIRST_ONLY
_SHARE_A_PORT = MULTIPLIES | STORES
"""[board] A pair has one multiply or one store."""

_FLOAT_UNIT = frozenset({Kind.FLOAT, Kind.FLOAT_MULTIPLY_ADD})
_LATENCIES = {
    **dict.fromkeys(MULTIPLIES | {Kind.SATURATE, Kind.SATURATING_ADD}, 2),
    **dict.fromkeys(_FLOAT_UNIT, 3),
}


def _shifted(op: Effects) -> tuple[int, ...]:
    """[board] The sources that pass the early shifter, of which there is one."""
    if op.kind in (Kind.SATURATE, Kind.BIT_FIELD, Kind.REVERSE) or op.name == "pkhtb":
        return op.sources
    if op.kind in (Kind.BIT_INSERT, Kind.PACK, Kind.EXTEND_ADD):
        return op.sources[-1:]
    return op.sources[-1:] if op.shifts and op.kind is not Kind.EXTEND else ()


class M7(Pipeline):
    core = "cortex-m7"
    typical_chip = "stm32h743"
    dual_issue = True
    least_wait = -1
    follows_critical_path = False
    misprediction = 6  # [LLVM], and [guess] how often
    unaligned_load = 3, 3  # [board]
    unaligned_stores_wait = False  # [board]
    ranks: ClassVar[Mapping[Kind, int]] = {
        **dict.fromkeys(MULTIPLIES, 1),  # the scarce slot
        **dict.fromkeys(_FIRST_ONLY, 2),
    }

    def __init__(self) -> None:
        self._clock = 0
        self._ready: dict[int, int] = defaultdict(int)
        self._loaded: set[int] = set()  # the registers that hold a word just as it was loaded
        self._first: Effects | None = None  # an instruction that still has room beside it

    def length(self, op: Effects) -> int:
        return wide_bus_length(op)

    def latency(self, op: Effects) -> int:
        """[LLVM] A byte or a halfword takes a cycle to extend."""
        return 2 if op.kind is Kind.LOAD and op.loaded_bytes < 4 else _LATENCIES.get(op.kind, 1)

    def _operands_ready(self, op: Effects) -> int:
        """The first cycle in which it can issue.

        [LLVM] An address is read a stage early, and a stored value or an accumulator a stage late.
        [board] So is a shifted operand read early, and a loaded word reaches a multiply, or an
        instruction that shifts, a cycle later than it reaches others.
        """
        ready, cycle = self._ready, 0
        for key in op.address:
            cycle = max(cycle, ready[key] + 1)
        if op.sources:
            shifted = _shifted(op)
            slow_to_load = self._loaded if shifted or op.kind in MULTIPLIES else ()
            on_time = () if op.kind in STORES else factors_of(op)
            for key in op.sources:
                read_early = 1 if key in shifted or key in slow_to_load else 0
                read_late = 0 if key in on_time else 1
                cycle = max(cycle, ready[key] + read_early - read_late)
        return cycle

    def _pairs(self, op: Effects) -> bool:
        first, kind = self._first, op.kind
        if first is None or kind in _NEVER_SECOND:
            return False
        if any(kind in unit and first.kind in unit for unit in (_SHARE_A_PORT, _FLOAT_UNIT)):
            return False
        return not (_shifted(op) and self._shifter_taken())

    def _shifter_taken(self) -> bool:
        """[board] A plain shift takes the early shifter too, if it comes first."""
        first = self._first
        return first is not None and (first.kind is Kind.SHIFT or bool(_shifted(first)))

    def wait(self, op: Effects) -> int:
        return self._wait_until(op, self._operands_ready(op))

    def _wait_until(self, op: Effects, ready: int) -> int:
        if ready < self._clock:
            return -1 if self._pairs(op) else 0
        return ready - self._clock

    def issue(self, op: Effects) -> int:
        ready, kind = self._operands_ready(op), op.kind
        cycles = self.length(op) + self._wait_until(op, ready)
        self._clock += cycles
        # [board] A plain shift, and an addition that comes first, is done a cycle early if its
        # operands are there.
        if cycles:
            can_be_early = kind is Kind.SHIFT or (kind is Kind.ADD and not op.shifts)
        else:
            can_be_early = kind is Kind.SHIFT and not self._shifter_taken()
        latency = self.latency(op)
        last_cycle = self._clock - 1
        done = last_cycle + latency
        if can_be_early and ready < last_cycle:
            done -= 1
        earlier_words = (op.words - 1) // 2 * 2  # of a list, which arrive before its last cycle
        for index, key in enumerate(op.results):
            self._ready[key] = done - 1 if index < earlier_words else done
        if kind in LOADS and latency == 1:
            self._loaded.update(op.results)
        else:
            self._loaded.difference_update(op.results)
        self._first = op if cycles and kind not in _ALONE else None
        return cycles

    def jump(self, branch: Effects, *, straddles: bool) -> int:
        self._first = None
        return 0
