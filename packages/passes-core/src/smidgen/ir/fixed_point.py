"""The integer arithmetic that every target shares, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.errors import UnsupportedError
from smidgen.ir.types import Pair, Quant

MULTIPLIER_BITS = 15
MIN_SHIFT, MAX_SHIFT = 2, 46
"""TOSA takes shifts of 2 to 62, and its 32-bit multiplier is ours shifted left by 16."""

TABLE_FRACTION_BITS = 7
"""An int16 table has 513 entries, `2**7` codes apart, and interpolates between them."""


class Rescale(NamedTuple):
    """Multiplication by `multiplier / 2**shift`, rounded once, with halves going up.

    This is TOSA's single rounding. The multiplier has 15 bits: TOSA allows no more for int16
    convolutions, a Cortex-M0 needs two multiplies instead of four, and the scale is still right
    to 1/128 of an int8 code. It is at least `2**14` unless `shift` is `MAX_SHIFT`.
    """

    multiplier: int
    shift: int

    @classmethod
    @lru_cache(maxsize=4096)  # the reference asks again at each step of a loop
    def of(cls, scale: float, output: torch.dtype = torch.int16) -> Rescale:
        """The nearest rescale to `scale`, for results that saturate to `output`."""
        if output.itemsize == 1:
            scale = min(scale, 256.0)  # from here on, whatever is not zero saturates alike
        shift = min(MULTIPLIER_BITS - math.frexp(scale)[1], MAX_SHIFT)
        multiplier = round(math.ldexp(scale, shift))
        if multiplier == 1 << MULTIPLIER_BITS:
            multiplier, shift = multiplier // 2, shift - 1
        if shift < MIN_SHIFT:
            raise UnsupportedError(
                f"its output's quantization step is {scale:.3g} times finer than its arithmetic",
                "calibrate with samples that exercise this layer, or leave it in int8",
            )
        return cls(multiplier, shift)

    def __call__(self, values: Tensor) -> Tensor:
        return round_shift(values.long() * self.multiplier, self.shift)


def rescale_channels(values: Tensor, rescales: Sequence[Rescale]) -> Tensor:
    """Apply one rescale per position of the last axis."""
    multipliers, shifts = torch.tensor(rescales).unbind(1)
    return round_shift(values.long() * multipliers, shifts)


def round_shift(values: Tensor, shift: Tensor | int) -> Tensor:
    """`values / 2**shift` with halves going up; `shift` may be 0."""
    return (values + ((1 << shift) >> 1)) >> shift


def saturate(centered: Tensor, quant: Quant, bounds: Pair | None = None) -> Tensor:
    """Add the zero point and clamp to `bounds`, or to the dtype."""
    codes = centered + quant.zero_point if quant.zero_point else centered
    return codes.clamp(*(bounds or quant.limits)).to(quant.dtype)


def leading_zeros(values: Tensor) -> Tensor:
    """The count of leading zero bits in non-negative 32-bit numbers."""
    return 32 - torch.frexp(values.double()).exponent.long()


def sample_table(function: Callable[[Tensor], Tensor]) -> Tensor:
    """The 513 int16 entries for a function from int16 codes to codes, both given as float64."""
    knots = torch.arange(-32768, 32769, 1 << TABLE_FRACTION_BITS, dtype=torch.float64)
    entries = function(knots).round().clamp(-32768, 32767).long().tolist()
    for i in range(1, len(entries)):  # TOSA requires each step to fit in an int16
        entries[i] = min(max(entries[i], entries[i - 1] - 32768), entries[i - 1] + 32767)
    return torch.tensor(entries, dtype=torch.int16)


def interpolate(table: Tensor, codes: Tensor) -> Tensor:
    """TOSA's int16 TABLE, rounded back to whole codes."""
    table, places = table.long(), codes.long() + 32768
    index, fraction = places >> TABLE_FRACTION_BITS, places & ((1 << TABLE_FRACTION_BITS) - 1)
    base, following = table[index], table[index + 1]
    return base + round_shift((following - base) * fraction, TABLE_FRACTION_BITS)
