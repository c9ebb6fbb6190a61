"""The hot loop of the kernels whose operands both wait in scratch, for the M3 and the DSP cores.

A step holds two operands, streams up to four others past them, and adds each product to a sum of
its own. That takes nearly all registers, so they are pinned and the order is written by hand:

    one instruction a cycle: loads in bursts      Cortex-M7: a load beside each multiply
    ldr h0, h1, s0, s1                            smlad s2 h0    ldr h0     for the next step
    smlad s0 h0, s0 h1, s1 h0, s1 h1              smlad s2 h1    ldr h1
    ldr s2, s3                                    smlad s0 h0    ldr s2
    smlad s2 h0, s2 h1, s3 h0, s3 h1              smlad s0 h1    ldr s0

With the DSP extension an operand is a word of two int16. Without it, it is one int16.

    r0, r1  the two pointers    from r2 up  operands    from r12 down, and lr if need be  sums
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from smidgen.cortex_m.assembler import LR, Mem, Reg, Thumb2Assembler
from smidgen.cortex_m.kernels.access import MAX_OFFSET, MAX_STEP, MovingPointer
from smidgen.cortex_m.targets import Target
from smidgen.firmware.cores import Isa

HELD = 2
"""The operands that a step holds."""

LEAD_IN = 4
"""How far ahead of its first operand a pointer should stand. A step's last load can then move it
to the same place for the next step, at no cost."""

_SHORT_OFFSET = 124
"""The largest offset of a 16-bit load."""


class OperandAddresses(NamedTuple):
    """The addresses of a step's operands, from where the pointers stood before the first step."""

    held: Sequence[Mem]
    streamed: Sequence[Mem]


class _Load(NamedTuple):
    register: Reg
    address: Mem


class _Multiply(NamedTuple):
    step: int
    streamed: int
    held: int
    factors: tuple[Reg, Reg]


class OuterProducts:
    """Emits steps that stream `width` operands.

    Attributes:
        sums: For each streamed operand, its sum with each held one.
        spare: The registers that hold nothing between two calls of `emit`.
        counter: lr, unless it holds a sum.
    """

    def __init__(self, asm: Thumb2Assembler, target: Target, width: int) -> None:
        self._asm = asm
        self._dual_issue, self._dsp = target.pipeline.dual_issue, target.isa >= Isa.DSP
        self.counter = LR if width < 4 else None
        numbers = [*range(2, 13), *([] if self.counter else [LR.number])]
        sums = [Reg(number, "sum") for number in numbers[-HELD * width :]]
        self.sums = [sums[first : first + HELD] for first in range(0, len(sums), HELD)]
        self.spare = [Reg(number) for number in numbers[: -HELD * width]]
        operands = [register.named("operand") for register in self.spare]
        self._held, self._streamed = operands[:HELD], operands[HELD : HELD + width]

    def emit(
        self,
        steps: Sequence[OperandAddresses],
        moves: Mapping[Reg, int],
        start: Literal["zero", "last sums"] | None = None,
    ) -> None:
        """Add the steps' products to the sums, and move each pointer by its `moves`.

        Args:
            start: What the sums start from, if they hold nothing yet. With `last sums`, the caller
                has put a start for each streamed operand into the last of its sums.
        """
        order = list(self._paired(steps) if self._dual_issue else self._in_bursts(steps))
        loads = [each.address for each in order if isinstance(each, _Load)]
        pointers = {
            base: _LoadingPointer(self._asm, base, [at for at in loads if at.base == base], move)
            for base, move in moves.items()
        }
        for each in order:
            if isinstance(each, _Multiply):
                self._multiply(each, start if each.step == 0 else None)
                continue
            assert isinstance(each.address.base, Reg)
            address = pointers[each.address.base].next_address()
            (self._asm.ldr if self._dsp else self._asm.ldrsh)(each.register, address)
        for base, move in moves.items():
            pointers[base].move_to(move)

    def _multiply(self, product: _Multiply, start: str | None) -> None:
        sums = self.sums[product.streamed]
        total = sums[product.held]
        if start == "zero":
            self._asm.emit("smuad" if self._dsp else "mul", total, *product.factors)
        else:
            addend = sums[-1] if start else total
            self._asm.emit("smlad" if self._dsp else "mla", total, *product.factors, addend)

    def _in_bursts(self, steps: Sequence[OperandAddresses]) -> Iterator[_Load | _Multiply]:
        """On a Cortex-M4 a load takes two cycles, but only one right after another load.

        A held operand that the step before held too is not loaded again.
        """
        holding: dict[Mem, Reg] = {}
        for index, step in enumerate(steps):
            holding = {address: holding[address] for address in step.held if address in holding}
            free = [register for register in self._held if register not in holding.values()]
            for address in step.held:
                if address not in holding:
                    holding[address] = free.pop(0)
                    yield _Load(holding[address], address)
            for first in range(0, len(step.streamed), len(self._streamed)):
                burst = list(map(_Load, self._streamed, step.streamed[first:]))
                yield from burst
                for streamed, load in enumerate(burst, first):
                    for held, address in enumerate(step.held):
                        yield _Multiply(index, streamed, held, (load.register, holding[address]))

    def _paired(self, steps: Sequence[OperandAddresses]) -> Iterator[_Load | _Multiply]:
        """Each register is loaded again beside its last use, two cycles before its next."""
        stream = deque(address for step in steps for address in step.streamed)
        ring = deque(self._streamed)
        first_loads = [_Load(register, stream.popleft()) for register in ring]
        yield _Load(self._held[0], steps[0].held[0])
        yield first_loads[0]
        yield _Load(self._held[1], steps[0].held[1])
        yield from first_loads[1:]
        waiting: deque[_Load] = deque()
        for index, step in enumerate(steps):
            for streamed in range(len(step.streamed)):
                for held, register in enumerate(self._held):
                    yield _Multiply(index, streamed, held, (ring[0], register))
                    if streamed == len(step.streamed) - 1 and index + 1 < len(steps):
                        waiting.append(_Load(register, steps[index + 1].held[held]))
                    if held == HELD - 1 and stream:
                        waiting.append(_Load(ring[0], stream.popleft()))
                    if waiting:
                        yield waiting.popleft()
                while waiting and len(ring) == 1:  # the next multiply needs it
                    yield waiting.popleft()
                ring.rotate(-1)


class _LoadingPointer(MovingPointer):
    """Spells a known sequence of loads. Some take the pointer along, to keep the others short."""

    def __init__(self, asm: Thumb2Assembler, base: Reg, loads: Sequence[Mem], end: int) -> None:
        super().__init__(asm, base)
        self._offsets = deque(each.offset for each in loads if isinstance(each.offset, int))
        self._end = end

    def next_address(self) -> Mem:
        offset = self._offsets.popleft()
        lowest_later = min(self._offsets, default=None)
        if not self.reaches(offset):
            self.move_to(max(min(offset, lowest_later or offset), offset - MAX_OFFSET))
        distance = offset - self.position
        if lowest_later is None:
            worth_moving = offset == self._end
        else:
            worth_moving = distance > _SHORT_OFFSET and lowest_later > offset
        if worth_moving and 0 < distance <= MAX_STEP:
            self.position = offset
            return Mem(self.register, distance, "pre")
        return self.register[distance]


def split_steps(steps: int, most: int) -> tuple[int, int, int]:
    """With at most so many written out: the steps before a loop, those of a turn, and the turns.

    At least one step comes before the loop, to start the sums.
    """
    if steps <= most:
        return steps, 0, 0
    splits = []
    for size in range(1, most):
        turns = (steps - 1) // size
        if (head := steps - size * turns) + size <= most:
            splits.append((head, size, turns))
    return min(splits, key=lambda split: (split[2], split[0] + split[1]))
