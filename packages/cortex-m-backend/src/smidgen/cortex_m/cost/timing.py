"""The timing of each core, for memory without wait states and aligned accesses.

Each rule names its source:

    [M0]     Cortex-M0 and M0+ Technical Reference Manuals, "Instruction set summary"
    [M4]     Cortex-M3 and M4 Technical Reference Manuals, the same table, "Load/store timings"
             and "FPU instruction set"
    [M7]     LLVM's scheduling model, ARMScheduleM7.td; Arm publishes no timings for this core
    [M55]    LLVM's scheduling model, ARMScheduleM55.td
    [guess]  nothing published

Cores without a table of their own take that of the nearest: the M23 the M0+'s, the M33 the M4's
and the M85 the M55's. The M85 in particular is faster than that.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from smidgen.cortex_m.assembler.operands import QReg, Register
from smidgen.cortex_m.cost.decoding import (
    LISTS,
    LOADS,
    MULTIPLIES,
    STORES,
    Decoded,
    Kind,
    is_core_register,
)
from smidgen.cortex_m.cost.m7_pipeline import Demands, M7Pipeline

_DIVIDE = 7
"""[M4] 2 to 12 cycles, by the operands. [guess] The M7 and the M55 take as long."""

_FLOAT_DIVIDE = 14  # [M4]


@dataclass(frozen=True, eq=False)
class Timing:
    """One core's pipeline.

    Attributes:
        core: The core that it describes.
        issue: The cycles of each instruction of a sequence, if no branch in it is taken.
        refill: What a taken branch adds.
        refill_from_register: What it adds instead if a register holds the target.
        refill_from_memory: What it adds instead if it pops the target.
        refill_straddling: And more if the target is a 32-bit instruction across two words.
        misprediction: What a branch adds whenever it goes its less usual way.
    """

    core: str
    issue: Callable[[Sequence[Decoded]], Iterator[int]]
    refill: int
    refill_from_register: int
    refill_from_memory: int
    refill_straddling: int = 0
    misprediction: int = 0


_M0_CYCLES = {Kind.LOAD: 2, Kind.STORE: 2, Kind.CALL: 2}
"""[M0] All else takes one cycle, on a part with the fast multiplier, and a list one a word more."""


def _issue_m0(code: Sequence[Decoded]) -> Iterator[int]:
    return (_M0_CYCLES.get(each.kind, 1) + each.words for each in code)


_M4_CYCLES = {
    Kind.LOAD_PAIR: 3,
    Kind.STORE_PAIR: 3,
    Kind.DIVIDE: _DIVIDE,
    Kind.PAIR_MOVE: 2,
    Kind.FLOAT_MULTIPLY_ADD: 3,
    Kind.FLOAT_DIVIDE: _FLOAT_DIVIDE,
}
"""[M4] All else takes one cycle, and a list one a word more."""

_FLOAT_ARITHMETIC = {Kind.FLOAT, Kind.FLOAT_MULTIPLY_ADD, Kind.FLOAT_DIVIDE}

_M3_CYCLES = {**_M4_CYCLES, Kind.MULTIPLY_ADD: 2, Kind.LONG_MULTIPLY: 4}
"""[M4] The M3's long multiplies take 3 to 5 cycles, by the operands, and 4 to 7 with a sum."""


def _issue_m4(code: Sequence[Decoded], table: Mapping[Kind, int]) -> Iterator[int]:
    before: Decoded | None = None
    for each in code:
        cycles = table.get(each.kind, 1) + each.words
        if table is _M3_CYCLES and each.name.endswith("mlal"):
            cycles += 1
        waits = before is not None and any(r in each.address for r in before.results)
        # [M4] A load takes two cycles, and so does a store with an index register, but either
        # overlaps a load just before it that its address does not depend on.
        overlaps = before is not None and before.kind is Kind.LOAD and not waits
        if each.kind is Kind.LOAD or (each.kind is Kind.STORE and len(each.address) > 1):
            cycles += not overlaps
        # [M4] An address is formed a stage early, so one that was just computed is late.
        if before and waits and before.kind not in LOADS:
            cycles += 1
        # [M4] A result of the FPU takes a cycle more if the next instruction uses it.
        if before and before.kind in _FLOAT_ARITHMETIC and set(before.results) & set(each.sources):
            cycles += 1
        # [M4] An `it` folds into a 16-bit instruction before it.
        if each.kind is Kind.IF_THEN and before and before.narrow:
            cycles = 0
        yield cycles
        before = each


def _wide_bus_cycles(instruction: Decoded) -> int:
    """[M7] [M55] The cycles in which it issues. These cores move two words at a time."""
    if instruction.kind in LISTS:
        return (instruction.words + 1) // 2
    return {Kind.DIVIDE: _DIVIDE, Kind.FLOAT_DIVIDE: _FLOAT_DIVIDE}.get(instruction.kind, 1)


def _issue_m7(code: Sequence[Decoded]) -> Iterator[int]:
    """[M7] Its rules are in `m7_pipeline`, since the DSP kernels also order their code by them."""
    pipeline = M7Pipeline()
    return (pipeline.issue(Demands.of(each, _wide_bus_cycles(each))) for each in code)


_M55_LATENCIES = (
    (re.compile(r"vq?movu?n|vq?r?shru?n"), 3),
    (re.compile(r"vq?rsh|vqshl|vm(ax|in)a?v"), 2),
    (re.compile(r"[su](sat|bfx|xta)|q"), 2),
)
_M55_SLOW_SCALARS = {Kind.LOAD, Kind.LOAD_PAIR, Kind.LOAD_LIST, Kind.STORE_LIST} | MULTIPLIES
_M55_SLOW_SCALARS |= {Kind.FLOAT, Kind.FLOAT_MULTIPLY_ADD}
_M55_SIMPLE = re.compile(r"movs?$|[su]xt[bh]$|nop")
_M55_VECTOR_ADDRESS = 4
"""[guess] A gather's offsets must all be there before it starts."""

_M55_LOOP_START = 2
"""[guess] The first turn of a hardware loop ends in an ordinary branch."""


def m55_latency(instruction: Decoded) -> int:
    """[M55] The cycles from its start until its result can be used."""
    if instruction.kind is Kind.VECTOR_MULTIPLY:  # a sum of all lanes needs the last beat
        return 2 if any(isinstance(r, QReg) for r in instruction.results) else 3
    if instruction.kind is Kind.GATHER:
        return instruction.lanes // 2
    for pattern, latency in _M55_LATENCIES:
        if pattern.match(instruction.name):
            return latency
    slow = instruction.kind in _M55_SLOW_SCALARS
    return 2 if slow or (instruction.shifts and not instruction.lanes) else 1


def m55_pipe(instruction: Decoded, free: Mapping[str, int]) -> str | None:
    """[M55] The pipe that it needs. Vector instructions in different pipes overlap."""
    if instruction.kind in LOADS or instruction.kind in STORES:
        return "memory"
    if instruction.kind is Kind.LANE_MOVE:
        return min("integer", "multiply", key=lambda pipe: free[pipe])
    if instruction.kind is Kind.VECTOR_MULTIPLY:
        return "multiply"
    return "integer" if instruction.lanes else None


def _m55_dual_issue(first: Decoded, second: Decoded) -> bool:
    """[M55] Two independent 16-bit instructions share a cycle if either is a simple one."""

    def simple(each: Decoded) -> bool:
        counts = each.immediate and each.name in ("add", "adds", "sub", "subs")
        control = each.kind in (Kind.BRANCH, Kind.IF_THEN)
        return counts or control or bool(_M55_SIMPLE.match(each.name))

    touched = (*second.sources, *second.address, *second.results)
    independent = not any(register in touched for register in first.results)
    return first.narrow and second.narrow and independent and (simple(first) or simple(second))


def _issue_m55(code: Sequence[Decoded]) -> Iterator[int]:
    """[M55] One instruction starts in a cycle, and a vector one keeps its pipe for two."""
    clock = 0
    ready: dict[Register, int] = defaultdict(int)
    free: dict[str, int] = defaultdict(int)
    single: Decoded | None = None  # an instruction that still has room beside it
    for each in code:
        if each.kind is Kind.LOOP_END:
            yield 0
            continue
        needed = [
            ready[register] + (0 if is_core_register(register) else _M55_VECTOR_ADDRESS)
            for register in each.address
        ]
        for register in each.sources:  # a stored vector and a running sum are read late
            summed = bool(each.lanes) and is_core_register(register) and register in each.results
            needed.append(ready[register] - (summed or each.kind is Kind.VECTOR_STORE))
        pipe = m55_pipe(each, free)
        earliest = max([*needed, free[pipe] if pipe else 0])
        if single and earliest < clock and _m55_dual_issue(single, each):
            start, end, single = clock - 1, clock, None
        else:
            start, single = max(clock, earliest), each
            end = start + _wide_bus_cycles(each)
        if each.kind in (Kind.GATHER, Kind.SCATTER):  # two lanes a cycle
            end += max(each.lanes // 2 - 2, 0)
        if pipe and each.lanes:
            free[pipe] = end + 1
        for register in each.results:
            ready[register] = start + m55_latency(each)
        if each.kind is Kind.LOOP_START:
            end, single = end + _M55_LOOP_START, None
        yield end - clock
        clock = end


_M0 = Timing("cortex-m0", _issue_m0, 2, 2, 3)  # [M0]
_M0PLUS = Timing("cortex-m0plus", _issue_m0, 1, 1, 2)  # [M0]
_M3 = Timing("cortex-m3", partial(_issue_m4, table=_M3_CYCLES), 1, 2, 2, 1)  # [M4]
_M4 = Timing("cortex-m4", partial(_issue_m4, table=_M4_CYCLES), 1, 2, 2, 1)  # [M4]
_M7 = Timing("cortex-m7", _issue_m7, 0, 0, 0, misprediction=6)  # [M7], and [guess] how often
_M55 = Timing("cortex-m55", _issue_m55, 2, 2, 2)  # [guess] for the branches

TIMINGS = {timing.core: timing for timing in (_M0, _M0PLUS, _M3, _M4, _M7, _M55)}
TIMINGS |= {"cortex-m23": _M0PLUS, "cortex-m33": _M4, "cortex-m85": _M55}
