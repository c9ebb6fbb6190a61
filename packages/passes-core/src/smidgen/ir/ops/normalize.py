"""The statistics of LayerNorm, GroupNorm and RMSNorm; their affine part is a `Conv2d`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from smidgen.errors import UnsupportedError
from smidgen.ir.fixed_point import Rescale, interpolate, leading_zeros, round_shift, sample_table
from smidgen.ir.op import Rescaling
from smidgen.ir.ops.pool import check_sum_fits
from smidgen.ir.types import TensorType, Value

MAX_ROW = 2**20
"""Longer rows would leave too few bits for each square."""

SPREAD_BITS = 7
"""`NormalizePlan.spread` is this shift up for int8, and a rounding halving for int16."""

RSQRT = sample_table(lambda code: 2**14 * torch.rsqrt((code.clamp(min=-16384) + 32768) / 65536))
"""`2**14 / sqrt(v)` for `v` from 1/4 to 1, indexed by `v * 65536 - 32768`."""


class NormalizePlan(NamedTuple):
    """The constants of `Normalize.compute`, which is the definition."""

    spread: Rescale
    mean: Rescale
    square_shift: int
    epsilon: int
    output: Rescale


@dataclass(frozen=True, eq=False)
class Normalize(Rescaling):
    """`(x - mean) / sqrt(variance + eps)` over the last axis; without `center` the mean is 0.

    Every step fits 32 bits and is an operation that TOSA has.
    """

    rowwise: ClassVar[bool] = True
    eps: float
    center: bool = True

    def infer(self, x: TensorType) -> TensorType:
        output = self._output(x.shape, x)
        if self.quant:
            self.plan(x)
        return output

    def plan(self, x: TensorType) -> NormalizePlan:
        count = x.shape[-1]
        check_sum_fits(x, count)
        # Deviations are spread over 16 bits, so that their squares fit 31.
        spread = 2.0**SPREAD_BITS if x.dtype == torch.int8 else 0.5
        epsilon = self.eps * count * (spread / x.q.scale) ** 2
        # A variance is at most a quarter of the squared range; a mean square is all of it.
        largest = count * (2.0**28 if self.center else (x.q.span * spread) ** 2) + epsilon
        shift = max(0, math.ceil(math.log2(largest / (2**31 - 2**24))))
        if count > MAX_ROW or shift > 31:
            raise UnsupportedError(
                f"it normalizes more than {MAX_ROW:,} values, or values far smaller than its eps",
                "normalize smaller groups, and calibrate with samples that exercise this layer",
            )
        return NormalizePlan(
            Rescale.of(spread),
            Rescale.of(spread / count),
            shift,
            max(1, round(epsilon / 2**shift)),
            self._rescale(math.sqrt(count / 2**shift) / 2**14.5),
        )

    def compute(self, x: Value) -> Tensor:
        if self.quant is None:
            deviation = x.real - x.real.mean(-1, keepdim=True) if self.center else x.real
            variance = deviation.square().mean(-1, keepdim=True)
            return (deviation * torch.rsqrt(variance + self.eps)).float()
        plan = self.plan(x.type)
        deviation = plan.spread(x.centered)
        if self.center:
            deviation = deviation - plan.mean(x.centered.sum(-1, keepdim=True))
        squares = round_shift(deviation * deviation, plan.square_shift)
        energy = squares.sum(-1, keepdim=True) + plan.epsilon
        half_shift = (leading_zeros(energy) - 1) >> 1
        inverse = interpolate(RSQRT, ((energy << (2 * half_shift)) >> 15) - 32768)
        return self._saturate(plan.output(round_shift(deviation * inverse, 15 - half_shift)))
