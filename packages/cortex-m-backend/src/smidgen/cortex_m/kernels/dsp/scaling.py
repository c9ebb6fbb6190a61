"""From a 32-bit accumulator to a saturated output, usually in two instructions.

A rescale's multiplier has 15 bits, so in a 32-bit word it has 16 bits of play. That absorbs the
differences between the channels' shifts, and leaves one shift for the layer, which `ssat` does:

    smmla  sum, sum, multiplier, addend     the addend holds the zero point and the rounding
    ssat   sum, #8, sum, asr #shift

Layers whose shifts lie further apart keep each channel's shift in the multiplier's low byte.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import Mem, Reg
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.rescales import rounding_addend
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.ir import Rescale

_LEAST_OWN_SHIFT = 17
"""`smulwt` drops 16 bits, and one more is kept for the rounding."""

SHORT_MULTIPLIER_BYTES = 3


@dataclass(frozen=True)
class Scaling:
    """How a layer's accumulators are rescaled. It says nothing of the layer's numbers.

    Attributes:
        shift: What all channels shift by after the multiply; None if each has a shift of its own.
        boost: What accumulators are shifted left by first, so that no shift is too small.
        width: The bytes of an output.
    """

    shift: int | None
    boost: int = 0
    width: int = 1

    @classmethod
    def of(cls, rescales: Sequence[Rescale], peak: int, width: int = 1) -> Scaling | None:
        """The cheapest exact form for accumulators up to `peak` in magnitude, if there is one."""
        least, most = min(r.shift for r in rescales), max(r.shift for r in rescales)
        shift = max(0, most - 32)
        boost = 0 if least >= 16 + shift else max(0, _LEAST_OWN_SHIFT - least)
        if peak << boost >= 2**31:
            return None
        return cls(shift if least >= 16 + shift else None, boost, width)

    @classmethod
    def of_channels(cls, channels: Channels, width: int) -> Scaling | None:
        return cls.of(channels.rescales, int(channels.peaks.max()), width)

    @classmethod
    def of_wide(cls, channels: Channels, width: int) -> Scaling | None:
        """The form for `apply_wide`, if one shift suits all channels and leaves them 31 bits."""
        scaling = cls(max(1, int(channels.shifts.max()) - 32), width=width)
        assert scaling.shift is not None
        if int(channels.shifts.min()) < 16 + scaling.shift:
            return None
        largest = (channels.peaks.double() * scaling.multipliers(channels)).max() / 2**32
        return scaling if largest + abs(scaling.addend(channels.zero_point)) < 2**30 else None

    def multiplier(self, rescale: Rescale) -> int:
        """The word that `apply` needs for one channel."""
        if self.shift is None:
            return rescale.multiplier << 16 | self._channel_shift(rescale)
        return rescale.multiplier << self._channel_shift(rescale)

    def _channel_shift(self, rescale: Rescale) -> int:
        """Of the product to the right if it has its own; else of the multiplier to the left."""
        if self.shift is None:
            return rescale.shift + self.boost - _LEAST_OWN_SHIFT
        return 32 + self.shift - rescale.shift

    def multipliers(self, channels: Channels) -> Tensor:
        return torch.tensor([self.multiplier(rescale) for rescale in channels.rescales])

    def short_multipliers(self, channels: Channels) -> Tensor:
        """`multipliers` in three bytes each, for `lengthen_multiplier`."""
        shifts = torch.tensor([self._channel_shift(rescale) for rescale in channels.rescales])
        return channels.multipliers | shifts << 16

    def lengthen_multiplier(self, asm: DspAssembler, word: Reg, spare: Reg) -> None:
        """From the low three bytes of `word`. A shift by a register reads only its low byte."""
        if self.shift is None:
            asm.ror(word, word, 16)
            return
        asm.lsrs(spare, word, 16)
        asm.uxth(word, word)
        asm.lsls(word, word, spare)

    def signed(self, multipliers: Tensor, signs: Tensor) -> Tensor:
        """The multipliers that give the same outputs from accumulators with these signs."""
        own_shifts = multipliers & 0xFF if self.shift is None else 0
        return (multipliers - own_shifts) * signs + own_shifts

    def addend(self, zero_point: int, extra_bits: int = 0) -> int:
        """The word that `apply` needs for all channels."""
        shift = 1 if self.shift is None else self.shift + extra_bits
        return rounding_addend(zero_point, shift)

    def apply(
        self, asm: DspAssembler, total: Reg, multiplier: Reg, addend: Reg, extra_bits: int = 0
    ) -> None:
        """Turn `total`, which holds an accumulator times `2**extra_bits`, into an output code."""
        if self.shift is None:
            if self.boost != extra_bits:
                distance = self.boost - extra_bits
                (asm.lsl if distance > 0 else asm.asr)(total, total, abs(distance))
            asm.smulwt(total, total, multiplier)
            asm.asr(total, total, multiplier)
            asm.add(total, total, addend)
            shift = 1
        else:
            shift = self.shift + extra_bits
            (asm.smmla if shift else asm.smmlar)(total, total, multiplier, addend)
        asm.ssat(total, 8 * self.width, total.asr(shift))

    def apply_wide(
        self, asm: DspAssembler, total: Reg, upper: Reg, multiplier: Reg, addend: Reg
    ) -> None:
        """Like `apply` for a 64-bit accumulator, in `scheduled` code."""
        assert self.shift is not None
        asm.umull(asm.value("low word"), total, total, multiplier)
        asm.mla(total, upper, multiplier, total)
        asm.add(total, total, addend)
        asm.ssat(total, 8 * self.width, total.asr(self.shift))

    def store(self, asm: DspAssembler, code: Reg, address: Mem) -> None:
        store_code(asm, code, address, self.width)
