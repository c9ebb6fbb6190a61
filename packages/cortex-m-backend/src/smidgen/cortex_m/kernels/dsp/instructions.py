"""The DSP extension's instructions, and the idioms that all of this family's routines use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import Mem, Opcode, Reg, Shifted, Thumb2Assembler, registers
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.loop_nest import in_turns
from smidgen.cortex_m.targets import Target

FREE_REGISTERS = registers("", 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14)
"""What a loop with two pointers has left."""


def widening_order(count: int) -> Tensor:
    """The order in which `widened` gives so many bytes: of each four, the even ones first."""
    return torch.arange(count).view(-1, 2, 2).mT.flatten()


class DspAssembler(Thumb2Assembler):
    """Armv7E-M without an FPU."""

    def __init__(self, name: str, summary: str, target: Target) -> None:
        super().__init__(name, summary, target.pipeline)
        self.dual_issue = target.pipeline.dual_issue

    sxtb16 = Opcode[Reg, Reg | Shifted]()
    sxtab = Opcode[Reg, Reg, Reg | Shifted]()
    sxtah = Opcode[Reg, Reg, Reg | Shifted]()
    sxtab16 = Opcode[Reg, Reg, Reg | Shifted]()
    pkhbt = Opcode[Reg, Reg, Reg | Shifted]()
    pkhtb = Opcode[Reg, Reg, Shifted]()
    smlad = Opcode[Reg, Reg, Reg, Reg]()
    smlald = Opcode[Reg, Reg, Reg, Reg]()
    smlabb = Opcode[Reg, Reg, Reg, Reg]()
    smulbb = Opcode[Reg, Reg, Reg]()
    smultt = Opcode[Reg, Reg, Reg]()
    smulwt = Opcode[Reg, Reg, Reg]()
    smmla = Opcode[Reg, Reg, Reg, Reg]()
    smmlar = Opcode[Reg, Reg, Reg, Reg]()
    sadd16 = Opcode[Reg, Reg, Reg]()
    ssub8 = Opcode[Reg, Reg, Reg]()
    ssub16 = Opcode[Reg, Reg, Reg]()
    sel = Opcode[Reg, Reg, Reg]()

    def widened(self, word: Reg, wanted: int = 2) -> list[Reg]:
        """Two `value`s: bytes 0 and 2 of `word` as halfwords, and if `wanted` bytes 1 and 3."""
        values = [self.value(word.role) for _ in range(min(wanted, 2))]
        for odd, value in enumerate(values):
            self.sxtb16(value, word.ror(8 * odd))
        return values

    def multiply_halves(
        self, total: Reg, a: Reg, b: Reg, start: Reg, halves: tuple[int, int] | None
    ) -> None:
        """`start` plus the product of a half of `a` and a half of `b`; with None, of both pairs."""
        suffix = "d" if halves is None else "".join("bt"[half] for half in halves)
        self.emit(f"smla{suffix}", total, a, b, start)

    def pick_lanes(
        self, best: Reg, a: Reg, b: Reg, spare: Reg, width: int, *, largest: bool
    ) -> None:
        """Put the larger, or the smaller, of each two lanes of `width` bytes in `best`."""
        (self.ssub8 if width == 1 else self.ssub16)(spare, a, b)
        self.sel(best, *((a, b) if largest else (b, a)))

    def load_code(self, code: Reg, address: Mem, width: int) -> None:
        """Only the low halfword of `code` is sure to have the sign."""
        (self.ldrsb if width == 1 else self.ldrh)(code, address)

    def read(self, pointer: Reg, words: Sequence[Reg], *, aligned: bool = True) -> None:
        """Load consecutive words and move `pointer` past them."""
        if aligned and len(words) > 1:
            self.ldm(pointer.updated, words)
        else:
            for word in words:
                self.ldr(word, pointer.post(4))

    def write(self, pointer: Reg, words: Sequence[Reg], *, aligned: bool = True) -> None:
        """Store consecutive words and move `pointer` past them."""
        if aligned and len(words) > 1:
            self.stm(pointer.updated, words)
        else:
            for word in words:
                self.str_(word, pointer.post(4))

    def repeat(self, count: int, unroll: int, counter: Reg, step: Callable[[int], None]) -> None:
        """Emit `step(n)` for `count` items in all: a loop of `unroll` each, then the rest."""
        for items in in_turns(count, unroll, partial(self.loop, counter)):
            step(items)

    @contextmanager
    def covering(
        self, remaining: Reg, total: int, step: int, back_up: Callable[[int], None]
    ) -> Iterator[None]:
        """Run the block for `step` of `total` items at a time, without code for a shorter tail.

        The last turn overlaps the one before: `back_up(items)` emits what moves the pointers back.
        The block may borrow `remaining` if it restores it.
        """
        self.constant(remaining, total - step)
        top = self.place(remaining.role.replace(" ", "_"))
        yield
        if total == step:
            return
        self.subs(remaining, remaining, step)
        self.branch(top, "ge", taken=(total // step - 1) / ceil_div(total, step))
        if total % step:
            self.adds(remaining, remaining, step)
            with self.skip_if("eq", taken=0.5):
                self.constant(remaining, 0)
                back_up(step - total % step)
                self.branch(top)
