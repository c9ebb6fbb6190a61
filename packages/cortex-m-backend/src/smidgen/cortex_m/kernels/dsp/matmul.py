"""The product of two int8 matrices, three rows by two columns at a time.

Three rows of the left matrix are centred and widened into scratch. The right one is read where it
lies: a halfword from each of two rows gives two columns' operands for `smlad`.

    r0  scratch         r2-r6  words of both; at the end the output, a counter and the rescale
    r1  right matrix
    r7  the negated zero point of the matrix being read, in both halfwords        r8-lr  sums
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, R3, Reg, Routine, registers
from smidgen.cortex_m.kernels.access import MovingPointer, add_to
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.pairs import PairRegisters
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.kernel import (
    OVERFLOW,
    Call,
    Declined,
    Input,
    Kernel,
    Layer,
    Loop,
    Offer,
    Output,
    Scratch,
    Work,
)
from smidgen.cortex_m.kernels.packing import in_each_lane, parameter_words
from smidgen.cortex_m.kernels.timing import unaligned
from smidgen.cortex_m.targets import Target
from smidgen.ir.ops import MatMul

_WIDENED, _SOURCE, _CENTERING = Reg(0, "widened"), Reg(1, "source"), Reg(7, "centering")
_LEFT = registers("left", 2, 3, 4)
_POOL = registers("", 2, 3, 4, 5, 6)
_SUMS = [
    PairRegisters(Reg(low, "sum"), Reg(high, "sum")) for low, high in ((8, 9), (10, 11), (12, 14))
]
_OUTPUT, _COUNTER = Reg(2, "output"), Reg(3, "items left")
_MULTIPLIER, _ADDEND = Reg(4, "multiplier"), Reg(5, "addend")
_UNROLL = 8


@dataclass(frozen=True)
class _Product:
    """`[rows, depth]` times `[depth, columns]`, with `unroll` words of depth in a turn."""

    rows: int
    depth: int
    columns: int
    scaling: Scaling
    unroll: int

    @property
    def tile(self) -> int:
        return min(len(_LEFT), self.rows)

    @property
    def scratch_bytes(self) -> int:
        """The elements after a row's last whole word take a word each."""
        return 4 * self.tile * (self.depth // 4 * 2 + self.depth % 4)


def matmul(layer: Layer, op: MatMul) -> Iterator[Offer]:
    a, b = layer.inputs
    rescale = op.rescale(a, b)
    scaling = Scaling.of([rescale], op.accumulator_bound(a, b), layer.output.dtype.itemsize)
    if scaling is None or a.dtype != torch.int8:
        yield OVERFLOW if scaling is None else Declined("it multiplies two int16 tensors")
        return
    batch, rows, depth = a.shape
    words = [in_each_lane(-x.q.zero_point, 2) for x in (a, b)]
    words += [scaling.multiplier(rescale), scaling.addend(op.q.zero_point)]
    arguments = (
        Input(0, stride=a.nbytes // batch),
        Input(1, stride=b.nbytes // batch),
        Output(stride=layer.output.nbytes // batch),
        Scratch(),
        parameter_words(words),
    )
    for unroll in _UNROLL, 1:
        plan = _Product(rows, depth, b.shape[2], scaling, unroll)
        halfwords = ceil_div(rows, plan.tile) * ceil_div(plan.columns, 2) * depth
        odd = Work(cycles=halfwords / 2 if plan.columns % 2 else 0)  # as `unaligned` for words
        work = odd + unaligned(rows * depth / 4, depth, layer.target)
        loop = Loop(batch, (Call(_routine(plan, layer.target), arguments, work=work),))
        name = kernel_name("matmul", compact=unroll == 1)
        yield Kernel(name, (loop,), plan.scratch_bytes, overread=int(plan.columns == 1))


@lru_cache(maxsize=256)
def _routine(plan: _Product, target: Target) -> Routine:
    """`(left, right, output, scratch, parameters)`."""
    return _Writer(plan, target).routine()


class _Writer:
    def __init__(self, plan: _Product, target: Target) -> None:
        summary = f"{plan.rows}x{plan.depth} times {plan.depth}x{plan.columns}"
        self._plan, self._asm = plan, DspAssembler("matmul", summary, target)
        local = self._asm.local
        self._left, self._right, self._output, self._scratch = (local() for _ in range(4))
        self._centerings, self._rescaling = local(8), local(8)
        self._row_bytes = plan.columns * plan.scaling.width

    def routine(self) -> Routine:
        asm, plan = self._asm, self._plan
        asm.strd(R0, R1, self._left)
        asm.strd(R2, R3, self._output)
        asm.ldr(R0, asm.argument(4))
        asm.ldm(R0, [R0, R1, R2, R3])
        asm.strd(R0, R1, self._centerings)
        asm.strd(R2, R3, self._rescaling)
        rows_left = asm.local()

        def advance(rows: int) -> None:
            add_to(asm, self._left, rows * plan.depth, R0)
            add_to(asm, self._output, rows * self._row_bytes, R0)

        with asm.covering(_COUNTER, plan.rows, plan.tile, lambda rows: advance(-rows)):
            asm.str_(_COUNTER, rows_left)
            self._widen_rows()
            self._columns()
            advance(plan.tile)
            asm.ldr(_COUNTER, rows_left)
        return asm.finish()

    def _widen_rows(self) -> None:
        asm, plan = self._asm, self._plan
        evens, odds = _LEFT[: plan.tile], registers("left", 8, 9, 10)[: plan.tile]

        def widen(*, whole_word: bool) -> None:
            source, step = MovingPointer(asm, _SOURCE), 4 if whole_word else 1
            for row, word in reversed(list(enumerate(evens))):
                address = source.at(row * plan.depth, then=None if row else step)
                (asm.ldr if whole_word else asm.ldrb)(word, address)
            for word, odd in zip(evens, odds, strict=True):
                if whole_word:
                    asm.sxtab16(odd, _CENTERING, word.ror(8))
                asm.sxtab16(word, _CENTERING, word)
            asm.write(_WIDENED, evens + odds if whole_word else evens)

        asm.comment("centre and widen the rows")
        asm.ldr(_SOURCE, self._left)
        asm.ldr(_WIDENED, self._scratch)
        asm.ldr(_CENTERING, self._centerings)
        asm.repeat(plan.depth // 4, 1, Reg(5, "words left"), lambda _: widen(whole_word=True))
        for _ in range(plan.depth % 4):
            widen(whole_word=False)

    def _columns(self) -> None:
        asm, plan = self._asm, self._plan
        state, width = asm.local(8), plan.scaling.width
        step = min(2, plan.columns)

        def back_up(columns: int) -> None:
            asm.add_constant(_SOURCE, _SOURCE, -columns)
            asm.add_constant(_OUTPUT, _OUTPUT, -columns * width)

        asm.ldrd(_SOURCE, _OUTPUT, self._right)
        asm.ldr(_CENTERING, self._centerings + 4)
        with asm.covering(_COUNTER, plan.columns, step, back_up):
            asm.strd(_OUTPUT, _COUNTER, state)
            self._accumulate()
            asm.add_constant(_SOURCE, _SOURCE, step - plan.depth * plan.columns)
            asm.comment("rescale and store")
            asm.ldrd(_OUTPUT, _COUNTER, state)
            asm.ldrd(_MULTIPLIER, _ADDEND, self._rescaling)
            output = MovingPointer(asm, _OUTPUT)
            for row, sums in enumerate(_SUMS[: plan.tile]):
                for column, total in enumerate(sums.words[:step]):
                    plan.scaling.apply(asm, total, _MULTIPLIER, _ADDEND)
                    plan.scaling.store(
                        asm, total, output.at(row * self._row_bytes + column * width)
                    )
            output.move_to(step * width)

    def _accumulate(self) -> None:
        asm, plan = self._asm, self._plan
        asm.comment("multiply them by two columns")
        asm.ldr(_WIDENED, self._scratch)
        for sums in _SUMS[: plan.tile]:
            asm.constant(sums.low, 0)
            asm.constant(sums.high, 0)
        turns, words = divmod(plan.depth // 4, plan.unroll)
        if turns:
            with asm.loop(asm.local(), turns, spare=_LEFT[0]):
                self._multiply(plan.unroll, 0)
        self._multiply(words, plan.depth % 4)

    def _multiply(self, words: int, singles: int) -> None:
        """Multiply whole words of depth, then single elements, and move `_SOURCE` past them."""
        asm, plan, source = self._asm, self._plan, MovingPointer(self._asm, _SOURCE)
        steps = [(4 * word + odd, 4 * word + odd + 2) for word in range(words) for odd in (0, 1)]
        steps_and_singles = [*steps, *((4 * words + single,) for single in range(singles))]
        with asm.scheduled(_POOL):
            for step, depths in enumerate(steps_and_singles):
                rows = [asm.value("right") for _ in depths]
                for row, depth in zip(rows, depths, strict=True):
                    asm.ldrh(row, source.at(depth * plan.columns))
                if len(rows) > 1:
                    asm.pkhbt(rows[0], rows[0], rows[1].lsl(16))
                right = PairRegisters(rows[0], asm.value("right"))
                asm.sxtab16(right.high, _CENTERING, right.low.ror(8))
                asm.sxtab16(right.low, _CENTERING, right.low)
                multiply = asm.smlad if len(depths) > 1 else asm.smlabb
                for index, sums in enumerate(_SUMS[: plan.tile], step * plan.tile):
                    left = asm.fetch(_WIDENED[4 * index], "left")
                    multiply(sums.high, left, right.high, sums.high)
                    multiply(sums.low, left, right.low, sums.low)
            source.move_to((4 * words + singles) * plan.columns)
            asm.add_constant(_WIDENED, _WIDENED, 4 * plan.tile * len(steps_and_singles))
