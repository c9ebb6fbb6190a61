"""Turns a routine's lines into text: literal pools within reach, and branches that arrive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby

from smidgen.cortex_m.assembler.errors import AssemblerError
from smidgen.cortex_m.assembler.operands import OPPOSITE, Label, Pooled
from smidgen.cortex_m.assembler.program import Branch, Comment, Instruction, Line, LiteralPool

_POOL_REACH = 1000
"""A 16-bit load reaches 1,020 bytes forward; the rest is for the branch over the pool."""

_CONDITIONAL_REACH, _BRANCH_REACH = 250, 2040
_LONGEST_BRANCH = 6
_PREDICATED_BLOCK = 4
_FIXED_REACH = {"cbz": 128, "cbnz": 128, "le": 4090, "letp": 4090}


def place_guards(lines: Sequence[Line]) -> list[Line]:
    """Put an `it` or a `vpst` before the instructions that have a guard."""
    placed: list[Line] = []
    for guard, group in groupby(lines, lambda x: x.guard if isinstance(x, Instruction) else ""):
        members = list(group)
        if not guard:
            placed += members
        elif guard != "t":
            for member in members:
                placed += [Instruction("it", (guard,)), member]
        else:
            for start in range(0, len(members), _PREDICATED_BLOCK):
                block = members[start : start + _PREDICATED_BLOCK]
                opening = Instruction("vps" + "t" * len(block))
                last = placed[-1] if placed else None
                if isinstance(last, Instruction) and last.effects.name == "vcmp" and not last.guard:
                    placed.pop()  # one instruction can compare and open the block
                    mnemonic = last.mnemonic.replace("vcmp", "vp" + "t" * len(block))
                    opening = Instruction(mnemonic, last.operands)
                placed += [opening, *block]
    return placed


def place_literals(lines: Sequence[Line], label: Callable[[str], Label]) -> list[Line]:
    """Replace each `Pooled` word, and add its pool at the end or, if that is too far, earlier."""
    placed: list[Line] = []
    pending: dict[int, Label] = {}
    distance = 0

    def pool() -> LiteralPool:
        return LiteralPool(tuple((place, value) for value, place in pending.items()))

    for line in lines:
        if distance + 4 * len(pending) > _POOL_REACH:
            resume = label("resume")
            placed += [Branch(resume), pool(), resume]
            pending, distance = {}, 0
        word = line.operands[-1] if isinstance(line, Instruction) and line.operands else None
        if isinstance(line, Instruction) and isinstance(word, Pooled):
            if word.value not in pending:
                pending[word.value] = label("literal")
            placed.append(Instruction("ldr", (line.operands[0], pending[word.value])))
        else:
            placed.append(line)
        if pending:
            distance += _size(placed[-1], _LONGEST_BRANCH)
    return [*placed, pool()] if pending else placed


def _size(line: Line, branch_size: int) -> int:
    match line:
        case Instruction():
            return line.size
        case Branch():
            return branch_size
        case LiteralPool():
            return 2 + 4 * len(line.entries)
    return 0


class CodeLayout:
    """Sizes for every line. Branches start short and grow until each reaches its target."""

    def __init__(self, lines: Sequence[Line], *, wide: bool) -> None:
        self._lines, self._wide = lines, wide
        self._sizes = [_size(line, 2) for line in lines]
        while self._grow():
            pass

    @property
    def size(self) -> int:
        return sum(self._sizes)

    @property
    def clobbers_link(self) -> bool:
        """Whether a branch is so long that Armv6-M needs `bl` for it."""
        return any(
            isinstance(line, Branch) and self._is_call(line, size)
            for line, size in zip(self._lines, self._sizes, strict=True)
        )

    def _is_call(self, branch: Branch, size: int) -> bool:
        return not self._wide and size == (6 if branch.condition else 4)

    def _grow(self) -> bool:
        starts = [0, *accumulate(self._sizes)]
        places = {line: starts[i] for i, line in enumerate(self._lines) if isinstance(line, Label)}
        before = self.size
        for i, line in enumerate(self._lines):
            match line:
                case Instruction("ldr", _):
                    pass
                case Branch(target) | Instruction(_, (*_, Label() as target)):
                    if target not in places:
                        raise AssemblerError(f"the label {target.name} is never placed")
                    distance = abs(places[target] - starts[i])
                    if isinstance(line, Branch):
                        self._sizes[i] = max(self._sizes[i], self._branch_size(line, distance))
                    elif distance > _FIXED_REACH.get(line.mnemonic, distance):
                        raise AssemblerError(f"{line} cannot reach {distance} bytes")
        return self.size != before

    def _branch_size(self, branch: Branch, distance: int) -> int:
        if distance <= (_CONDITIONAL_REACH if branch.condition else _BRANCH_REACH):
            return 2
        return 6 if branch.condition and not self._wide and distance > _BRANCH_REACH else 4

    def executed(self) -> list[tuple[int, Instruction | Label]]:
        """The labels and the instructions, with their addresses. A long branch counts as one."""
        found: list[tuple[int, Instruction | Label]] = []
        for address, line in zip(accumulate(self._sizes, initial=0), self._lines, strict=False):
            match line:
                case Branch(target, condition, odds):
                    mnemonic = "b" + (condition or "")
                    found.append((address, Instruction(mnemonic, (target,), ((target, odds),))))
                case Instruction() | Label():
                    found.append((address, line))
        return found

    def text(self) -> Iterator[str]:
        for i, (line, size) in enumerate(zip(self._lines, self._sizes, strict=True)):
            match line:
                case Label():
                    yield f"{line}:"
                case Comment(text):
                    yield f"    /* {text} */"
                case LiteralPool(entries):
                    yield "    .p2align 2"
                    yield from (f"{place}: .word {value:#x}" for place, value in entries)
                case Branch(target, condition) if self._wide or size == 2:
                    yield f"    {Instruction('b' + (condition or ''), (target,))}"
                case Branch(target, condition):
                    jump = Instruction("bl" if self._is_call(line, size) else "b", (target,))
                    if condition is None:
                        yield f"    {jump}"
                    else:
                        stay = Label(f"stay{i}")
                        yield f"    {Instruction('b' + OPPOSITE[condition], (stay,))}"
                        yield from (f"    {jump}", f"{stay}:")
                case _:
                    yield f"    {line}"
