"""Rescaling and saturating one value at a time, for any shift.

The multiplier has 15 bits, so the two halves of a word times it give bits 16 to 47 of the long
product. The bits below cannot change the result of a shift of 17 or more.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import Assembler, Reg, Thumb2Assembler
from smidgen.cortex_m.kernels.access import set_constant
from smidgen.cortex_m.kernels.kernel import Data, Declined
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.rescales import rounding_addend
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.ir import Rescale, TensorType
from smidgen.ir.types import Pair

LEAST_SHIFT = 17
"""A smaller one needs the low bits of the product too."""

_SMALL_SHIFT_BIT = 15

LAST_BIT = 13
"""In the settings of a layer's last channel."""

TOO_FINE = Declined("its output's steps are too fine for a rescale in 32 bits")
"""For a layer whose `Requantizer` is not possible."""

BELOW_LIMIT, ABOVE_LIMIT = 0.25, 0.02
"""Typical shares of the outputs that saturate, for pricing. Half of a ReLU's meet its low limit."""


def centered_limits(x: TensorType, count: int = 1) -> Pair:
    """The least and the greatest sum of `count` codes, each less the zero point."""
    low, high = x.q.limits
    return count * (low - x.q.zero_point), count * (high - x.q.zero_point)


def settings_word(rescale: Rescale) -> int:
    """The multiplier and the shift for `rescale_by_settings`. Bits 8 to 14 are free for flags."""
    if rescale.shift < LEAST_SHIFT:
        return rescale.multiplier << 16 | 1 << _SMALL_SHIFT_BIT | rescale.shift
    return rescale.multiplier << 16 | (rescale.shift - 16)


def settings_words(channels: Channels) -> Tensor:
    return torch.tensor([*map(settings_word, channels.rescales)])


def channel_record(taps: int) -> Record:
    """The packed weights of a channel that is summed by itself."""
    return Record(bias=Words(1), settings=Words(1), taps=Codes(taps))


def channel_records(channels: Channels) -> Data:
    def contents() -> dict[str, Tensor]:
        return {
            "bias": channels.bias,
            "settings": settings_words(channels),
            "taps": channels.values,
        }

    return channel_record(channels.weights_per_channel).data(len(channels), contents)


def rescale_counts(rescales: Sequence[Rescale]) -> dict[str, float]:
    """The counts that `rescale_by_settings` names."""
    return {
        "small shifts": sum(each.shift < LEAST_SHIFT for each in rescales) / max(len(rescales), 1)
    }


def rescale_by_settings(
    asm: Assembler, value: Reg, settings: Reg, zero_point: Reg, spares: tuple[Reg, Reg]
) -> None:
    """`value = rescale(value) + zero_point`, or anything that saturates int16 the same way."""
    multiplier, lower = spares
    small, done = asm.label("small_shift"), asm.label("rescaled")
    asm.uxth(lower, value)
    asm.asrs(value, value, 16)
    asm.lsrs(multiplier, settings, 16)
    asm.muls(lower, lower, multiplier)  # keeps the carry
    asm.branch(small, "hs", taken="small shifts")
    asm.muls(value, value, multiplier)
    asm.lsrs(lower, lower, 16)
    asm.adds(value, value, lower)
    asm.asrs(value, value, settings)
    asm.adcs(value, value, zero_point)  # the last bit shifted out rounds
    asm.place(done)
    with asm.subroutine(small, returns=False):
        asm.comment("The scale is at least 1/4, so an upper half past -3 or 2 saturates anyway.")
        asm.adds(value, value, 3)
        with asm.skip_if("pl", typically=1):
            asm.movs(value, 0)
        asm.cmp(value, 5)
        with asm.skip_if("le", typically=1):
            asm.movs(value, 5)
        asm.subs(value, value, 3)
        asm.muls(value, value, multiplier)
        asm.movs(multiplier, 16)
        asm.subs(multiplier, multiplier, settings)
        asm.lsls(value, value, multiplier)
        asm.lsrs(lower, lower, settings)
        asm.adcs(value, value, lower)
        asm.adds(value, value, zero_point)
        asm.branch(done)


def clamp(asm: Assembler, value: Reg, low: Reg, high: Reg) -> None:
    asm.cmp(value, low)
    with asm.skip_if("ge", typically=1 - BELOW_LIMIT):
        asm.mov(value, low)
    asm.cmp(value, high)
    with asm.skip_if("le", typically=1 - ABOVE_LIMIT):
        asm.mov(value, high)


@dataclass(frozen=True)
class Saturation:
    """Clamps values to limits that are known when the code is written.

    Attributes:
        clips: Whether a value can pass the low limit, and the high one.
    """

    limits: Pair
    clips: tuple[bool, bool] = (True, True)

    LIMITS = Reg(11, "lowest code"), Reg(12, "highest code")

    def _bits(self, asm: Assembler) -> int | None:
        """Those for `ssat`, if that can do it."""
        whole_types = {(-(2**7), 2**7 - 1): 8, (-(2**15), 2**15 - 1): 16}
        return whole_types.get(self.limits) if asm.wide else None

    def registers(self, asm: Assembler) -> dict[Reg, int]:
        """The registers that must hold a limit, each with its limit."""
        limits = zip(self.LIMITS, self.limits, self.clips, strict=True)
        return {} if self._bits(asm) else {r: limit for r, limit, clips in limits if clips}

    def prepare(self, asm: Assembler, spare: Reg) -> None:
        for register, limit in self.registers(asm).items():
            set_constant(asm, register, limit, spare)

    def apply(self, asm: Assembler, value: Reg, shift: int = 0) -> None:
        """Shift right, and clamp."""
        if isinstance(asm, Thumb2Assembler) and (bits := self._bits(asm)):
            asm.ssat(value, bits, value.asr(shift))
            return
        if shift:
            (asm.asr if isinstance(asm, Thumb2Assembler) else asm.asrs)(value, value, shift)
        low, high = self.LIMITS
        for limit in self.registers(asm):
            asm.cmp(value, limit)
            if isinstance(asm, Thumb2Assembler):
                asm.when("lt" if limit == low else "gt", "mov", value, limit)
            elif limit == low:  # a ReLU meets it half the time, so it is in line
                with asm.skip_if("ge", typically=1 - BELOW_LIMIT):
                    asm.mov(value, low)
            else:
                detour, back = asm.label("too_high"), asm.label("saturated")
                asm.branch(detour, "gt", typically=ABOVE_LIMIT)
                asm.place(back)
                with asm.subroutine(detour, returns=False):
                    asm.mov(value, high)
                    asm.branch(back)


@dataclass(frozen=True)
class Requantizer:
    """Turns a value into an output code, with constants that are known when the code is written.

    `code = clamp(round((value * multiplier + offset) / 2**shift) + zero_point)`. It leaves out
    every step that the value's range makes needless, and keeps its constants in r10 to r12.

    Attributes:
        values: The value's least and greatest.
        offset: Only for a multiplier of 1.
    """

    values: Pair
    rescale: Rescale
    zero_point: int
    limits: Pair
    offset: int = 0

    ADDEND = Reg(10, "addend")

    @property
    def _products(self) -> list[int]:
        return [value * self.rescale.multiplier + self.offset for value in self.values]

    @property
    def _is_long(self) -> bool:
        return max(map(abs, self._products)) >= 2**31

    @property
    def possible(self) -> bool:
        """False for a product past 32 bits with a shift of at most 16."""
        return self.rescale.shift >= LEAST_SHIFT or not self._is_long

    @property
    def _whole_addend(self) -> int | None:
        """Offset, rounding and zero point as one addend before the shift, if it cannot overflow."""
        dropped_bits = 16 if self._is_long else 0
        shift = self.rescale.shift - dropped_bits
        rounding = rounding_addend(self.zero_point, shift)
        sums = [(product >> dropped_bits) + rounding for product in self._products]
        return self.offset + rounding if shift < 32 and max(map(abs, sums)) < 2**31 else None

    @property
    def _saturation(self) -> Saturation:
        shift = self.rescale.shift
        half = 1 << (shift - 1)
        least, most = (((product + half) >> shift) + self.zero_point for product in self._products)
        return Saturation(self.limits, (least < self.limits[0], most > self.limits[1]))

    def unused_registers(self, asm: Assembler) -> list[Reg]:
        """Those of r10 to r12 that hold no constant."""
        return [each for each in Saturation.LIMITS if each not in self._saturation.registers(asm)]

    def prepare(self, asm: Assembler, multiplier: Reg | None, spare: Reg) -> None:
        """Load the constants. A multiplier of 1 needs no register."""
        if multiplier:
            self.load_multiplier(asm, multiplier)
        addend = self._whole_addend
        set_constant(asm, self.ADDEND, self.offset if addend is None else addend, spare)
        self._saturation.prepare(asm, spare)

    def load_multiplier(self, asm: Assembler, multiplier: Reg) -> None:
        """For a long multiply it is in the upper half, so that the high word has bits 16 to 47."""
        asm.constant(
            multiplier, self.rescale.multiplier << (16 if asm.wide and self._is_long else 0)
        )

    def finish(self, asm: Assembler, value: Reg, multiplier: Reg | None, spare: Reg) -> None:
        shift, whole = self.rescale.shift, self._whole_addend is not None
        adds = whole or self.offset != 0
        if multiplier and self._is_long:
            _multiply_long(asm, value, multiplier, spare)
            shift -= 16
        elif multiplier and adds and isinstance(asm, Thumb2Assembler):
            asm.mla(value, value, multiplier, self.ADDEND)
            adds = False
        elif multiplier:
            asm.muls(value, value, multiplier)
        if adds:
            asm.add(value, value, self.ADDEND)
        if not whole:
            if shift > 1:
                asm.asrs(value, value, min(shift - 1, 31))
            asm.add_constant(value, value, 2 * self.zero_point + 1)
        self._saturation.apply(asm, value, shift if whole else 1)


def _multiply_long(asm: Assembler, value: Reg, multiplier: Reg, spare: Reg) -> None:
    """Leave bits 16 to 47 of the product in `value`."""
    if asm.wide:
        asm.emit("smull", spare, value, value, multiplier)
        return
    asm.uxth(spare, value)
    asm.asrs(value, value, 16)
    asm.muls(spare, spare, multiplier)
    asm.muls(value, value, multiplier)
    asm.lsrs(spare, spare, 16)
    asm.adds(value, value, spare)
