"""Gives registers to the values of straight-line code, and moves their loads up.

A generator loads each operand just before its first use. Where the load belongs depends on the
core, and on how many registers are free:

    as written      Cortex-M4: in bursts      Cortex-M7: ahead of use
    ldr   a         ldr   a                   ldr   a
    smlad a         ldr   b                   ldr   b
    ldr   b         smlad a                   smlad a
    smlad b         smlad b                   ldr   c       as soon as a's register is free
    ldr   c         ldr   c                   smlad b
    smlad c         smlad c                   smlad c

On the M4 a load takes two cycles, but only one right after another load.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from smidgen.cortex_m.assembler import AssemblerError, Mem, Operand, Reg, Shifted
from smidgen.cortex_m.assembler.operands import registers_in
from smidgen.cortex_m.assembler.program import Instruction

FIRST_VALUE = 16
"""Registers from this number on stand for values that have no register yet."""

_LOADS = frozenset({"ldr", "ldrh", "ldrb", "ldrsh", "ldrsb"})
_AHEAD = 8
"""The most instructions by which a load runs ahead on a core that needs no bursts."""


def is_load(instruction: Instruction) -> bool:
    return instruction.mnemonic in _LOADS


def _numbers(instruction: Instruction) -> list[int]:
    return [r.number for operand in instruction.operands for r in registers_in(operand)]


def hoisted_order(code: Sequence[Instruction], registers: int, *, bursts: bool) -> list[int]:
    """The order in which the code should run. Loads keep their order, and so does the rest."""
    named = [_numbers(instruction) for instruction in code]
    first_uses, held = _lifetimes(named)

    def earliest(load: int, limit: int) -> int:
        """How far up a load can go, with a register to spare and its address the same."""
        place, address = load, named[load][1:]
        while place > limit and held[place] < registers and held[place - 1] < registers:
            if _changes(code[place - 1], named[place - 1], address):
                break
            place -= 1
        return place

    places = list(range(len(code)))  # the instruction that each one goes before
    previous = None  # the place of the load before
    for load in (index for index, instruction in enumerate(code) if is_load(instruction)):
        if load in first_uses:
            place = earliest(load, max(previous or 0, 0 if bursts else load - _AHEAD))
            if place == previous or not bursts:
                places[load] = place
                for passed in range(place, load + 1):
                    held[passed] += 1
        previous = places[load]
    return sorted(range(len(code)), key=lambda index: (places[index], not is_load(code[index])))


def _lifetimes(named: Sequence[Sequence[int]]) -> tuple[set[int], list[int]]:
    """The instructions that start a value, and how many values are held just before each."""
    spans: dict[int, tuple[int, int]] = {}
    for index, numbers in enumerate(named):
        for value in (number for number in numbers if number >= FIRST_VALUE):
            first, _ = spans.get(value, (index, index))
            spans[value] = first, index
    held = [0] * len(named)
    for first, last in spans.values():
        for index in range(first + 1, last + 1):
            held[index] += 1
    return {first for first, _ in spans.values()}, held


def _changes(instruction: Instruction, named: Sequence[int], address: Sequence[int]) -> bool:
    """Whether it may change a register of an address. Loads that step a pointer stay in order."""
    return named[0] in address or (not is_load(instruction) and not set(named).isdisjoint(address))


def with_registers(
    code: Sequence[Instruction], pool: Sequence[Reg], *, rotate: bool
) -> list[Instruction]:
    """The code with registers of `pool` for its values.

    Args:
        rotate: Take the register that has been free longest, which leaves the most freedom to
            reorder. Otherwise take the lowest, which has the shortest encodings.
    """
    values = [[n for n in _numbers(instruction) if n >= FIRST_VALUE] for instruction in code]
    last_use = {value: index for index, named in enumerate(values) for value in named}
    free = deque(register.number for register in pool)
    given: dict[int, int] = {}
    result = []
    for index, (instruction, named) in enumerate(zip(code, values, strict=True)):
        free.extend(given[v] for v in dict.fromkeys(named) if v in given and last_use[v] == index)
        if named and named[0] not in given:
            if not free:
                raise AssemblerError(f"no register is free for `{instruction}`")
            given[named[0]] = free[0] if rotate else min(free)
            free.remove(given[named[0]])
        operands = tuple(_renamed(operand, given) for operand in instruction.operands)
        result.append(Instruction(instruction.mnemonic, operands) if named else instruction)
    return result


def _renamed(operand: Operand, given: dict[int, int]) -> Operand:
    match operand:
        case Reg(number, role) if number in given:
            return Reg(given[number], role)
        case Shifted(Reg() as register):
            return replace(operand, register=_renamed_register(register, given))
        case Mem(Reg() as base, int(offset), mode):
            return Mem(_renamed_register(base, given), offset, mode)
        case Mem(base, Shifted(Reg() as index) as offset):
            return Mem(base, replace(offset, register=_renamed_register(index, given)))
    return operand


def _renamed_register(register: Reg, given: dict[int, int]) -> Reg:
    return Reg(given[register.number], register.role) if register.number in given else register
