"""Reorders straight-line code so that Helium's three pipes work at the same time.

A vector instruction keeps its pipe (memory, multiply or integer) for two cycles, and the next
instruction can start after one if it needs another pipe. Generators write their stages one after
the other, and this module weaves them together:

    vmov  vmov  vadd  vqrdmlash  vldr  vmladav  vmladav  vldr ...     as written
    vmov  vldr  vmladav  vmov  vmladav  vadd  vldr  vqrdmlash ...     as run

Loads may pass stores, so the code must not read what it writes. Accesses through a *pointer* may
also pass each other. Their offsets may have any size, and the pointer's steps are worked out anew
once the order is known.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from smidgen.cortex_m.assembler import Mem, Reg
from smidgen.cortex_m.assembler.operands import Register
from smidgen.cortex_m.assembler.program import Branch, Instruction, Line
from smidgen.cortex_m.cost.decoding import LOADS, STORES, Decoded, decode
from smidgen.cortex_m.cost.timing import m55_latency, m55_pipe

Advance = Callable[[Reg, int], Sequence[Instruction]]
"""The instructions that add a number to a register."""

_MOVABLE = re.compile(r"v(?!ctp|cmp|pt|pnot|psel|msr|mrs)|(add|sub|mov)[sw]?$|movt$|mvn$|ldrd?$")
"""What neither reads the flags nor has to do with the predicate."""

_CONTIGUOUS = re.compile(r"v(?:ld|st)r([bhw])")
_ELEMENT_BYTES = {"b": 1, "h": 2, "w": 4}
_STEPS = {"add": 1, "adds": 1, "addw": 1, "sub": -1, "subs": -1, "subw": -1}
_PIPE_CYCLES = 2


@dataclass(eq=False)
class _Node:
    """An instruction, and those that must wait for it, each for so many cycles.

    Attributes:
        pointer: If it accesses memory through one, at `offset` from where that stood at the start.
        height: The cycles of the longest chain of instructions that starts with it.
    """

    instruction: Instruction
    decoded: Decoded
    predicated: bool
    pointer: Reg | None = None
    offset: int = 0
    followers: list[tuple[_Node, int]] = field(default_factory=list)
    waits_for: int = 0
    earliest: int = 0
    height: int = 0

    def precedes(self, other: _Node, cycles: int) -> None:
        self.followers.append((other, cycles))
        other.waits_for += 1

    def reaches(self, offset: int) -> bool:
        letter = _CONTIGUOUS.match(self.instruction.mnemonic)
        assert letter
        size = _ELEMENT_BYTES[letter[1]]
        return offset % size == 0 and abs(offset) < 128 * size


def overlap(lines: Sequence[Line], pointers: Collection[Reg], advance: Advance) -> Iterator[Line]:
    """The same code in a faster order. Nothing moves past a label, a branch or a comment."""
    block, predicated = _Block(pointers, advance), 0
    for line, following in zip(lines, [*lines[1:], None], strict=True):
        if isinstance(line, Instruction) and line.mnemonic.startswith("vpst"):
            predicated = line.mnemonic.count("t")
            continue
        sets_condition = isinstance(following, Branch) and following.condition is not None
        if sets_condition or not block.take(line, predicated=predicated > 0):
            yield from block.finish()
            yield from [Instruction("vpst"), line] if predicated else [line]
            block = _Block(pointers, advance)
        predicated = max(predicated - 1, 0)
    yield from block.finish()


class _Block:
    """Instructions that may be reordered among themselves."""

    def __init__(self, pointers: Collection[Reg], advance: Advance) -> None:
        self._advance = advance
        self._nodes: list[_Node] = []
        self._moved = dict.fromkeys(pointers, 0)
        self._writer: dict[Register, _Node] = {}
        self._readers: dict[Register, list[_Node]] = defaultdict(list)
        self._accesses: list[_Node] = []  # the last store, and the loads since
        self._dot_product: _Node | None = None

    def take(self, line: Line, *, predicated: bool) -> bool:
        """Add a line, unless it has to stay where it is."""
        if not isinstance(line, Instruction) or not _MOVABLE.match(line.mnemonic):
            return False
        match line.operands:
            case Reg() as pointer, source, int(step) if (
                pointer == source and pointer in self._moved
            ):
                self._moved[pointer] += _STEPS[line.mnemonic] * step
                return True
        decoded = decode(line)
        node = _Node(line, decoded, predicated)
        reads, writes = [*decoded.sources, *decoded.address], [*decoded.results]
        match line.operands:
            case _, Mem(Reg() as base, int(offset), mode) if (
                base in self._moved and _CONTIGUOUS.match(line.mnemonic)
            ):
                node.pointer, reads = base, [*decoded.sources]
                node.offset = self._moved[base] + (0 if mode == "post" else offset)
                self._moved[base] += 0 if mode == "offset" else offset
            case *_, Mem(base, _, "pre" | "post"):
                writes.append(base)
        if any(register in self._moved for register in (*reads, *writes)):
            return False
        self._connect(node, reads, writes)
        return True

    def _connect(self, node: _Node, reads: list[Register], writes: list[Register]) -> None:
        for register in reads:
            if writer := self._writer.get(register):
                read_late = node.decoded.kind in STORES or (
                    isinstance(register, Reg) and register in writes and node.decoded.lanes > 0
                )
                writer.precedes(node, max(m55_latency(writer.decoded) - read_late, 1))
        for register in writes:
            for earlier in filter(None, [self._writer.get(register), *self._readers[register]]):
                earlier.precedes(node, 1)
        for register in reads:
            self._readers[register].append(node)
        for register in writes:
            self._writer[register], self._readers[register] = node, []
        if node.decoded.kind in STORES:
            for earlier in self._accesses:
                earlier.precedes(node, 1)
            self._accesses = [node]
        elif node.decoded.kind in LOADS:
            self._accesses.append(node)
        if node.decoded.name.startswith("vmladav"):  # they set the pace, and the rest fits in
            if self._dot_product:
                self._dot_product.precedes(node, _PIPE_CYCLES)
            self._dot_product = node
        self._nodes.append(node)

    def finish(self) -> Iterator[Instruction]:
        order = self._order()
        accesses = {
            pointer: [node for node in order if node.pointer == pointer] for pointer in self._moved
        }
        addresses: dict[_Node, tuple[int, Mem]] = {}
        left_over = {
            pointer: _address(pointer, accesses[pointer], end, addresses)
            for pointer, end in self._moved.items()
        }
        for node in order:
            instruction = node.instruction
            if node.pointer:
                step, address = addresses[node]
                yield from self._advance(node.pointer, step)
                instruction = replace(instruction, operands=(instruction.operands[0], address))
            if node.predicated:
                yield Instruction("vpst")
            yield instruction
        for pointer, step in left_over.items():
            yield from self._advance(pointer, step)

    def _order(self) -> list[_Node]:
        """Of the instructions that can start soonest, always the one that most work waits for."""
        for node in reversed(self._nodes):
            node.height = max((each.height + wait for each, wait in node.followers), default=0)
        ready = [node for node in self._nodes if not node.waits_for]
        free: dict[str, int] = defaultdict(int)
        order, clock = [], 0

        def start_of(node: _Node) -> int:
            pipe = m55_pipe(node.decoded, free)
            return max(clock, node.earliest, free[pipe] if pipe else 0)

        while ready:
            node = min(ready, key=lambda each: (start_of(each), -each.height))
            start, pipe = start_of(node), m55_pipe(node.decoded, free)
            if pipe and node.decoded.lanes:
                free[pipe] = start + _PIPE_CYCLES
            clock = start + 1
            ready.remove(node)
            order.append(node)
            for follower, wait in node.followers:
                follower.earliest = max(follower.earliest, start + wait)
                follower.waits_for -= 1
                if not follower.waits_for:
                    ready.append(follower)
        return order


def _address(
    pointer: Reg, accesses: Sequence[_Node], end: int, addresses: dict[_Node, tuple[int, Mem]]
) -> int:
    """Give each access an address, and the step that the pointer must take before it.

    Returns the step that then leaves the pointer at `end`.
    """
    stays = end == 0 and all(node.reaches(node.offset) for node in accesses)
    position = 0
    for node, onward in zip(accesses, [*(each.offset for each in accesses[1:]), end], strict=False):
        step = 0 if node.reaches(node.offset - position) else node.offset - position
        position += step
        if position == node.offset and node.reaches(onward - position) and not stays:
            addresses[node] = step, pointer.post(onward - position)
            position = onward
        else:
            addresses[node] = step, pointer[node.offset - position]
    return end - position
