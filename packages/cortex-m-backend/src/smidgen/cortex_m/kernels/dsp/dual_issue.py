"""Reorders straight-line code so that the Cortex-M7 issues two instructions in a cycle.

It always takes, of the next few instructions that depend on nothing still to come, the one that
the pipeline would issue soonest. Multiplies are the scarce slot, so they win a tie, except that an
instruction which can only lead a pair takes the lead.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from smidgen.cortex_m.assembler import Mem
from smidgen.cortex_m.assembler.operands import Register, Updated
from smidgen.cortex_m.assembler.program import Instruction
from smidgen.cortex_m.cost.decoding import LOADS, MULTIPLIES, STORES, decode
from smidgen.cortex_m.cost.m7_pipeline import Demands, M7Pipeline

_WINDOW = 12
_FLAGS, _MEMORY = 1 << 16, 1 << 17
_SETS_FLAGS = re.compile(r"cm[pn]|tst|(add|sub|mov|lsl|lsr|asr)s|s(add|sub)(8|16)")


class _Waiting(NamedTuple):
    """An instruction that has not issued. `reads` and `writes` have a bit for each register."""

    position: int
    demands: Demands
    rank: int
    reads: int
    writes: int
    loads: bool


def paired_order(code: Sequence[Instruction]) -> list[int]:
    """The order in which the code should run. No load of it may read what it has stored."""
    waiting = [_waiting(position, instruction) for position, instruction in enumerate(code)]
    pipeline, order = M7Pipeline(), []
    while waiting:
        ready = _independent(waiting[:_WINDOW])
        best = min(ready, key=lambda each: (pipeline.cycles_for(each.demands), each.rank))
        pipeline.issue(best.demands)
        waiting.remove(best)
        order.append(best.position)
    return order


def _independent(window: Sequence[_Waiting]) -> Iterator[_Waiting]:
    """Those that may pass all before them. A load may pass a store, but not the reverse."""
    read = written = 0
    for each in window:
        if not (each.reads & written or each.writes & (read | written)):
            yield each
        read |= each.reads | (_MEMORY if each.loads else 0)
        written |= each.writes


def _waiting(position: int, instruction: Instruction) -> _Waiting:
    decoded = decode(instruction)
    reads, writes = _bits((*decoded.sources, *decoded.address)), _bits(decoded.results)
    if any(_steps_base(operand) for operand in instruction.operands):
        writes |= _bits(decoded.address)
    if decoded.kind in STORES:
        writes |= _MEMORY
    if _SETS_FLAGS.fullmatch(decoded.name):
        writes |= _FLAGS
    if decoded.name == "sel":
        reads |= _FLAGS
    demands = Demands.of(decoded)
    rank = 0 if not demands.can_follow else 1 if decoded.kind in MULTIPLIES else 2
    return _Waiting(position, demands, rank, reads, writes, decoded.kind in LOADS)


def _steps_base(operand: object) -> bool:
    if isinstance(operand, Mem):
        return operand.mode in ("pre", "post")
    return isinstance(operand, Updated)


def _bits(registers: Sequence[Register]) -> int:
    return sum({1 << register.number for register in registers})
