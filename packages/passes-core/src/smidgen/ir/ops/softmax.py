"""Softmax and log-softmax over the last axis.

Every step is a 32-bit integer operation that TOSA has, so all targets agree bit for bit:

    drop  = x - max(x)                        codes, never positive
    power = 32767 * exp(drop * scale)         a table
    total = sum(power), shifted left by its leading zeros to `1.f * 2**30`
    softmax     = power * table(1 / 1.f), shifted back
    log-softmax = drop * scale - table(log(1.f)) - the shift * log(2)
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from smidgen.errors import UnsupportedError
from smidgen.ir.fixed_point import Rescale, interpolate, leading_zeros, round_shift, sample_table
from smidgen.ir.op import Rescaling, require
from smidgen.ir.ops.arithmetic import broadcast_shape
from smidgen.ir.types import TensorType, Value

MAX_ROW = 65536
"""So many powers still sum within 32 bits."""

PROBABILITY_BITS = 20
PRODUCT_SHIFT = 46 - PROBABILITY_BITS
"""What a power times the reciprocal is shifted by, less the sum's leading zeros."""

LOG_BITS = 15
LOG_TWO = round(math.log(2) * 2**LOG_BITS)
_NEGLIGIBLE_DROP = 12.0  # 32767 * exp(-12) rounds to 0

RECIPROCAL = sample_table(lambda code: 32767 / (1.5 + code / 65536))
"""`32767 / 1.f`, indexed by the 16 bits of `f` less 32768."""

LOGARITHM = sample_table(lambda code: torch.log(1.5 + code / 65536) * 2**LOG_BITS)
"""`log(1.f)`, indexed like `RECIPROCAL`."""


class Exponential(NamedTuple):
    """`power = interpolate(table, max(index(drop), -32768))`.

    For int8, `index` multiplies by 128, so `power` is simply `table[256 + drop]`. `table[0]` is 0.
    """

    index: Rescale  # type: ignore[assignment]
    table: Tensor


@dataclass(frozen=True, eq=False)
class _RowExponentials(Rescaling):
    rowwise: ClassVar[bool] = True

    def infer(self, x: TensorType) -> TensorType:
        if x.quant and x.shape[-1] > MAX_ROW:
            raise UnsupportedError(
                f"a softmax over {x.shape[-1]:,} values exceeds the limit of {MAX_ROW:,}",
                "return the logits instead",
            )
        return self._output(x.shape, x)

    @staticmethod
    @lru_cache(maxsize=256)
    def exponential(x: TensorType) -> Exponential:
        # An int16 input spends the table on the drops that matter.
        stretch = 128.0 if x.dtype == torch.int8 else x.q.scale * 32768 / _NEGLIGIBLE_DROP
        index = Rescale.of(min(stretch, 4096.0))
        step = x.q.scale * 2**index.shift / index.multiplier
        table = sample_table(lambda code: 32767 * torch.exp(code.clamp(max=0) * step))
        table[0] = 0
        return Exponential(index, table)

    def _powers(self, drop: Tensor, x: TensorType) -> Tensor:
        index, table = self.exponential(x)
        return interpolate(table, index(drop).clamp(min=-32768))


FRACTION_OFFSET = 2**16 + 2**15
"""Takes the leading one off `1.f * 2**16`, and centres the fraction on the table's middle."""


def _normalized(total: Tensor) -> tuple[Tensor, Tensor]:
    """The table index of `total`'s fraction, and its leading zeros (1 to 17)."""
    zeros = leading_zeros(total)
    return ((total << (zeros - 1)) >> 14) - FRACTION_OFFSET, zeros


@dataclass(frozen=True, eq=False)
class Softmax(_RowExponentials):
    """Softmax over the last axis.

    An optional second input of `BOOLEAN` codes, which broadcasts, says which elements take part.
    The others give 0, as does a whole row without any.
    """

    def infer(self, x: TensorType, keep: TensorType | None = None) -> TensorType:
        if keep is not None:
            require(broadcast_shape(x, keep) == x.shape, "its mask is larger than its input")
            require(keep.dtype == (torch.int8 if x.quant else torch.float32), "invalid mask")
        return super().infer(x)

    def rescale(self) -> Rescale:
        """From a probability with `PROBABILITY_BITS` fraction bits to the output."""
        return self._rescale(2.0**-PROBABILITY_BITS * 32768 / 32767)

    def compute(self, x: Value, keep: Value | None = None) -> Tensor:
        kept = torch.tensor(True) if keep is None else keep.data != 0
        if x.quant is None:
            return x.real.where(kept, -math.inf).softmax(-1).where(kept, 0.0).float()
        codes = x.data.long().where(kept, x.quant.limits[0])
        powers = self._powers(codes - codes.amax(-1, keepdim=True), x.type) * kept
        fraction, zeros = _normalized(powers.sum(-1, keepdim=True).clamp(min=32767))
        products = powers * interpolate(RECIPROCAL, fraction)
        return self._saturate(self.rescale()(round_shift(products, PRODUCT_SHIFT - zeros)))


_GUARD_BITS = 4
"""A log-softmax subtracts its two terms with so many bits below the output's step."""


@dataclass(frozen=True, eq=False)
class LogSoftmax(_RowExponentials):
    """Log-softmax over the last axis."""

    def infer(self, x: TensorType) -> TensorType:
        output = super().infer(x)
        if self.quant:
            self.rescales(x)
        return output

    @staticmethod
    def coarsest_step(input_step: float) -> float:
        """Of the two terms that `rescales` takes to the output's step, with their guard bits."""
        return max(input_step, 2.0**-LOG_BITS) * (1 << _GUARD_BITS)

    def rescales(self, x: TensorType) -> tuple[Rescale, Rescale, int]:
        """`(of_drop, of_log, shift)`: `out = round_shift(of_drop(drop) - of_log(log), shift)`."""
        unit = self.q.scale / 2**_GUARD_BITS
        return Rescale.of(x.q.scale / unit), Rescale.of(2.0**-LOG_BITS / unit), _GUARD_BITS

    def compute(self, x: Value) -> Tensor:
        if x.quant is None:
            return x.real.log_softmax(-1).float()
        drop = x.data.long() - x.data.amax(-1, keepdim=True)
        fraction, zeros = _normalized(self._powers(drop, x.type).sum(-1, keepdim=True))
        log = interpolate(LOGARITHM, fraction) + (16 - zeros) * LOG_TWO
        of_drop, of_log, shift = self.rescales(x.type)
        return self._saturate(round_shift(of_drop(drop) - of_log(log), shift))
