"""Packs the int8 weights, and transforms those of two output channels into scratch.

A turn of the loop takes the nine taps of one output channel: of two input channels in the halves of
a word, or without the DSP extension of one. Nine taps of two bytes would leave every other turn
off a word boundary, so the ninth taps have a list of their own.

    r0  taps 0 to 7    r1  transformed weights    r2  tap 8
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R3, Reg, registers
from smidgen.cortex_m.kernels.access import MovingPointer
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler, widening_order
from smidgen.cortex_m.kernels.kernel import Data
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.kernels.winograd import outputs
from smidgen.cortex_m.kernels.winograd.plan import PAIR, TAPS, WINDOW, Frame, WinogradPlan

_FIRST_TAPS, _TARGET, _LAST_TAPS = Reg(0, "taps"), Reg(1, "transformed"), Reg(2, "last taps")
_POOL = registers("", 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14)
_LAST = TAPS * TAPS - 1


def packed(plan: WinogradPlan, channels: Channels) -> Data:
    pairs, depth = Tiling(len(channels), PAIR), 2 * plan.words
    record = Record(
        first_taps=Codes(PAIR * depth * _LAST),
        last_taps=Codes(PAIR * depth),
        rescales=Words(PAIR * outputs.RECORD_BYTES // 4),
    )

    def contents() -> dict[str, Tensor]:
        values = torch.nn.functional.pad(channels.values, (0, depth - plan.geometry.depth))
        # The even channels of four share a word, and so do the odd ones.
        values = values[..., widening_order(depth)]
        picks = pairs.members()
        taps = values.flatten(1, 2).unflatten(2, (-1, _lanes(plan)))[picks]
        taps = taps.permute(0, 3, 1, 2, 4)  # pair, input, output channel, tap, lane
        return {
            "first_taps": taps[..., :_LAST, :].unflatten(3, (-1, 2)).mT,  # as `sxtb16` takes them
            "last_taps": taps[..., _LAST, :],
            "rescales": outputs.records(plan, channels, values[..., ::2].sum(3))[picks],
        }

    return record.data(pairs.tiles, contents, outputs.header(plan, channels))


def _lanes(plan: WinogradPlan) -> int:
    return 2 if plan.dsp else 1


def transform_pair(asm: DspAssembler, plan: WinogradPlan, frame: Frame) -> None:
    """Leaves the frame's `weights` at the two channels' records."""
    lanes, end = _lanes(plan), asm.local()
    turns = plan.weight_bytes // (2 * lanes)
    asm.comment("transform the weights of two output channels")
    asm.ldr(_FIRST_TAPS, frame.weights)
    asm.ldr(_TARGET, frame.scratch)
    asm.add_constant(_LAST_TAPS, _FIRST_TAPS, turns * lanes * _LAST)
    asm.str_(_LAST_TAPS, end)
    top = asm.place("weights")
    with asm.scheduled(_POOL, constants=[_FIRST_TAPS, _LAST_TAPS]):
        _Turn(asm, plan).emit()
    asm.ldr(R3, end)
    asm.cmp(_FIRST_TAPS, R3)
    asm.branch(top, "ne", turns=turns)
    asm.str_(_LAST_TAPS, frame.weights)


class _Turn:
    """Nine taps to 36 values. They take all but two registers, so the rows change in place."""

    def __init__(self, asm: DspAssembler, plan: WinogradPlan) -> None:
        self._asm, self._plan, self._target = asm, plan, MovingPointer(asm, _TARGET)

    def emit(self) -> None:
        taps = self._taps()
        left, middle, right = (taps[column::TAPS] for column in range(TAPS))
        self._column(0, left)
        # From each column of the result to the next, so many of the middle and the right taps.
        changes = {1: (1, 1), 2: (-2, 0), 3: (3, 3), 4: (-4, 0)}
        for column, factors in changes.items():
            for row in range(TAPS):
                self._add_multiples(left[row], (middle[row], right[row]), factors)
            self._column(column, left)
        self._column(WINDOW - 1, right)
        self._target.move_to(2 * _lanes(self._plan))

    def _taps(self) -> list[Reg]:
        """In the order of the window's rows."""
        asm, taps = self._asm, []
        last = asm.value("weights")
        if self._plan.dsp:
            words = [asm.fetch(_FIRST_TAPS[4 * index], "weights") for index in range(_LAST // 2)]
            asm.ldrh(last, _LAST_TAPS.post(2))
            for word in words:
                taps += asm.widened(word)
            asm.eor(last, last, last.lsl(8))  # puts the second byte into the high half
            asm.sxtb16(last, last)
        else:
            for index in range(_LAST):
                taps.append(asm.value("weights"))
                asm.ldrsb(taps[-1], _FIRST_TAPS[index])
            asm.ldrsb(last, _LAST_TAPS.post(1))
        asm.add_constant(_FIRST_TAPS, _FIRST_TAPS, _LAST * _lanes(self._plan))
        return [*taps, last]

    def _add(self, total: Reg, left: Reg, right: Reg, factor: int = 1) -> Reg:
        """`left + factor * right`, for a factor that one instruction has."""
        asm = self._asm
        if self._plan.dsp:
            (asm.sadd16 if factor > 0 else asm.ssub16)(total, left, right)
        else:
            (asm.add if factor > 0 else asm.sub)(total, left, right.lsl(abs(factor) // 2))
        return total

    def _add_multiples(self, total: Reg, terms: Sequence[Reg], factors: tuple[int, int]) -> None:
        """The factors are equal, or the second is zero."""
        factor, term = factors[0], terms[0]
        if factors[1]:
            term = self._add(self._asm.value("weights"), terms[0], terms[1])
        if factor == 3:
            self._add(total, total, term)
            factor = 2
        if self._plan.dsp and abs(factor) > 1:  # halfwords cannot be shifted
            for _ in range(abs(factor) // 2):
                term = self._add(self._asm.value("weights"), term, term)
        self._add(total, total, term, factor)

    def _column(self, column: int, taps: Sequence[Reg]) -> None:
        """Transform three values down a column, and store the six."""
        asm, plan, (g0, g1, g2) = self._asm, self._plan, taps

        def store(row: int, value: Reg) -> None:
            address = self._target.at((WINDOW * column + row) * plan.position_bytes)
            (asm.str_ if plan.dsp else asm.strh)(value, address)

        ends = self._add(asm.value("weights"), g0, g2)
        store(0, g0)
        plus = self._add(asm.value("weights"), ends, g1)
        minus = self._add(asm.value("weights"), ends, g1, -1)
        store(1, plus)
        store(2, minus)
        if plan.dsp:  # g0 + 2 g1 + 4 g2 is 2 (g0 + g1 + g2 + g2) - g0
            for value in plus, minus:
                self._add(value, value, g2)
            for value in plus, minus:
                self._add(value, value, value)
            for value in plus, minus:
                self._add(value, value, g0, -1)
        else:
            self._add(minus, g0, g2, 4)
            self._add(plus, minus, g1, 2)
            self._add(minus, minus, g1, -2)
        for row, value in enumerate((plus, minus, g2), start=3):
            store(row, value)
