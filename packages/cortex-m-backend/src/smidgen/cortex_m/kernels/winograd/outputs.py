"""Transforms a tile's 36 sums into its 16 outputs: first down the columns, then along the rows.

The two passes leave each accumulator times 9 and a power of two. One `mla` by the inverse of 9
modulo 2**32, suitably shifted, makes that 64 times the accumulator and adds the bias. The rescale
absorbs the 64.

    r0  sums    r1  output    r2  the channel's record    r12  six
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import LR, R3, R4, R11, SP, Mem, Reg, registers
from smidgen.cortex_m.kernels.access import MovingPointer, set_constant, store_code
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.rescales import rounding_addend
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.kernels.winograd.plan import (
    LIFT,
    PAIR,
    POSITIONS,
    TAPS,
    TILE,
    WINDOW,
    Frame,
    OutputRescaling,
    WinogradPlan,
)

_SUMS, _OUTPUT, _RECORD = Reg(0, "sums"), Reg(1, "output"), Reg(2, "channel")
_HALFWAY, _SIX, _COUNTER = Reg(11, "halfway"), Reg(12, "six"), LR.named("columns left")
_POOL = registers("", 3, 4, 5, 6, 7, 8, 9, 10)

_EXTRA_BITS = 6
"""An output is rescaled from its accumulator times 2 to this power."""

_TWOS = 3, 2, 1, 1
"""Along one axis, the outputs come out times 24, 12, 6 and 6: three times 2 to these powers."""

_INVERSE_OF_NINE = pow(9, -1, 2**32)

_MULTIPLIER_PLAY = 16
"""The bits by which a 15-bit multiplier can move up in a word."""

_LIFTED = list(product((2, 3), repeat=2))
"""The outputs whose windows have inputs with `LIFT`."""

_COLUMNS_IN_A_TURN = 2

HEADER_BYTES, RECORD_BYTES = 12, 4 * (2 + len(_LIFTED))


def rescaling_of(channels: Channels, width: int) -> OutputRescaling | None:
    """None if the sums may not fit, or if no one shift suits all channels."""
    least, most = int(channels.shifts.min()), int(channels.shifts.max())
    shift = max(1, most + _EXTRA_BITS - 32)
    fits = int(channels.peaks.max()) << _EXTRA_BITS < 2**31
    # The zero point, shifted, is added to the high word of the product.
    addend_fits = shift + 8 * width < 31
    if not (fits and addend_fits and 32 + shift - _EXTRA_BITS - least <= _MULTIPLIER_PLAY):
        return None
    whole_range = 1 << 8 * width - 1
    return OutputRescaling(shift, clamped=channels.limits != (-whole_range, whole_range - 1))


def header(plan: WinogradPlan, channels: Channels) -> list[int]:
    """The zero point with the rounding, and the two bounds."""
    addend = rounding_addend(channels.zero_point, plan.rescaling.shift)
    return [addend, *channels.limits]


def records(plan: WinogradPlan, channels: Channels, lifted_weights: Tensor) -> Tensor:
    """For each channel its multiplier, its bias, and the biases of the `_LIFTED` outputs.

    Args:
        lifted_weights: For each channel and tap, the sum over the inputs in the low halves.
    """
    places = 32 + plan.rescaling.shift - _EXTRA_BITS - channels.shifts
    bias = channels.bias_for(128)
    biases = [bias]
    for row, column in _LIFTED:
        taps = lifted_weights[:, TILE - row : TAPS, TILE - column : TAPS]
        biases.append(bias - LIFT * taps.sum((1, 2)))
    scaled = [each << _EXTRA_BITS for each in biases]
    return torch.stack([channels.multipliers << places, *scaled], 1)


class Finisher:
    """Emits what turns sums into outputs."""

    def __init__(self, asm: DspAssembler, plan: WinogradPlan, frame: Frame) -> None:
        self._asm, self._plan, self._frame = asm, plan, frame
        self._header = asm.local(HEADER_BYTES)
        self._divisors = {twos: asm.local() for twos in sorted(set(_TWOS))}
        self._halfway = asm.local(4 * WINDOW * TILE)

    def read_header(self, weights: Reg) -> None:
        """Move the header into the frame. Uses r4."""
        asm = self._asm
        for offset in range(0, HEADER_BYTES, 4):
            asm.ldr(R4, weights.post(4))
            asm.str_(R4, self._header + offset)
        for twos, local in self._divisors.items():  # for the first output of a row
            set_constant(asm, local, _INVERSE_OF_NINE << (_EXTRA_BITS - _TWOS[0] - twos), R4)

    def finish_group(self) -> None:
        """Both channels of each tile of the frame's group."""
        asm, plan, frame, slot = self._asm, self._plan, self._frame, self._asm.local()
        asm.comment("transform the sums into outputs")
        asm.ldr(_SUMS, frame.scratch)
        asm.ldr(R3, frame.group)
        asm.add_constant(_SUMS, _SUMS, plan.weight_bytes)
        asm.str_(R3, slot)
        asm.constant(_SIX, 6)
        with asm.loop(asm.local(), plan.group, spare=R3):
            asm.ldr(R3, slot)
            asm.ldr(R4, frame.channel)
            asm.ldr(_RECORD, frame.weights)
            asm.ldr(_OUTPUT, R3.post(4))
            asm.str_(R3, slot)
            asm.add(_OUTPUT, _OUTPUT, R4)
            with asm.loop(asm.local(), PAIR, spare=R3):
                self._down_columns()
                self._along_rows()

    def _down_columns(self) -> None:
        asm, step = self._asm, self._plan.position_bytes
        assert isinstance(self._halfway.offset, int)
        asm.add(_HALFWAY, SP, self._halfway.offset)
        with asm.loop(_COUNTER, WINDOW // _COLUMNS_IN_A_TURN), asm.scheduled(_POOL):
            source = MovingPointer(asm, _SUMS)
            for column in range(_COLUMNS_IN_A_TURN):
                results = self._transform(
                    source.at((WINDOW * column + row) * step) for row in range(WINDOW)
                )
                for row, value in enumerate(results):
                    asm.str_(value, _HALFWAY[4 * (WINDOW * row + column)])
            source.move_to(_COLUMNS_IN_A_TURN * WINDOW * step)
            asm.add_constant(_HALFWAY, _HALFWAY, 4 * _COLUMNS_IN_A_TURN)

    def _along_rows(self) -> None:
        """Stores one channel of a tile, and moves all pointers on to the next channel."""
        asm, plan, geometry = self._asm, self._plan, self._plan.geometry
        with asm.scheduled([*_POOL, R11, LR], constants=[_RECORD]):
            output = MovingPointer(asm, _OUTPUT)
            multiplier, bias = asm.fetch(_RECORD[0], "multiplier"), asm.fetch(_RECORD[4], "bias")
            addend = asm.fetch(self._header, "addend")
            for row in range(min(TILE, geometry.rows.size)):
                results = self._transform(
                    self._halfway + 4 * (WINDOW * row + column) for column in range(WINDOW)
                )
                divisor = asm.fetch(self._divisors[_TWOS[row]], "inverse")
                for column, value in enumerate(results[: geometry.columns.size]):
                    if column and _TWOS[column] < _TWOS[column - 1]:
                        asm.add(doubled := asm.value("inverse"), divisor, divisor)
                        divisor = doubled
                    own_bias = bias
                    if (row, column) in _LIFTED:
                        own_bias = asm.fetch(_RECORD[8 + 4 * _LIFTED.index((row, column))], "bias")
                    asm.mla(value, value, divisor, own_bias)
                    self._rescale(value, multiplier, addend)
                    offset = row * geometry.output_row_bytes + column * geometry.output_pixel_bytes
                    store_code(asm, value, output.at(offset), geometry.output_width)
            output.move_to(geometry.output_width)
            asm.add_constant(_RECORD, _RECORD, RECORD_BYTES)
            asm.add_constant(_SUMS, _SUMS, 4 - POSITIONS * plan.position_bytes)

    def _rescale(self, value: Reg, multiplier: Reg, addend: Reg) -> None:
        asm, plan = self._asm, self._plan
        if plan.dsp:
            asm.smmla(value, value, multiplier, addend)
        else:
            asm.emit("smull", asm.value("low word"), value, value, multiplier)
            asm.add(value, value, addend)
        asm.ssat(value, 8 * plan.geometry.output_width, value.asr(plan.rescaling.shift))
        if plan.rescaling.clamped:  # without a branch, so that the code stays straight
            for offset, keep in (4, asm.bic), (8, asm.and_):
                bound = asm.fetch(self._header + offset, "bound")
                asm.sub(value, value, bound)
                keep(value, value, value.asr(31))
                asm.add(value, value, bound)

    def _transform(self, places: Iterable[Mem]) -> list[Reg]:
        """Six sums to four, in `scheduled` code."""
        asm = self._asm
        m0, m1, m2, m3, m4, m5 = (asm.fetch(place, "sums") for place in places)
        s, d, t, u = m1, m2, m3, m4
        for total, difference in (s, d), (t, u):
            asm.add(total, total, difference)
        for total, difference in (s, d), (t, u):
            asm.sub(difference, total, difference.lsl(1))
        asm.mla(m0, m0, _SIX, t)
        asm.sub(t, t, s)
        asm.sub(m0, m0, s.lsl(2))
        asm.emit("rsb", third := asm.value("sums"), d, u.lsl(1))
        asm.sub(u, u, d.lsl(1))
        asm.mla(m5, m5, _SIX, third)
        return [m0, u, t, m5]
