"""The quantization that PT2E chose, as notes on a float graph."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.errors import UnsupportedError
from smidgen.ir.types import Pair, Quant, dtype_name

GRID_KEY = "smidgen_grid"
"""In `node.meta`: the `Grid` that the node's result is rounded to."""

SCALES_KEY = "smidgen_scales"
"""In the `meta` of a weight or of its layer: the weight's scales, which broadcast to it."""

PARAMETERS_KEY = "smidgen_parameters"
"""In a weighted layer's `meta`: a (weight, bias) to import instead of its own, shaped alike."""

FLOAT_KEY = "smidgen_float"
"""In `node.meta`: a call is computed in float, an input is stored so, or all outputs are.

Such a value stays float for the float calls that read it. Its `Grid` is for the integer ones.
"""


@dataclass(frozen=True)
class Grid:
    """A quantization, and the lowest and highest code that it may use."""

    quant: Quant
    limits: Pair

    @classmethod
    def of(cls, scale: float, zero_point: int, low: int, high: int, dtype: torch.dtype) -> Grid:
        """From PT2E's parameters. Unsigned codes are shifted to signed ones."""
        if dtype in (torch.uint8, torch.uint16):
            shift = 128 if dtype == torch.uint8 else 32768
            dtype = torch.int8 if dtype == torch.uint8 else torch.int16
            zero_point, low, high = zero_point - shift, low - shift, high - shift
        if dtype not in (torch.int8, torch.int16) or (dtype == torch.int16 and zero_point):
            raise UnsupportedError(
                f"it is quantized to {dtype_name(dtype)} with a zero point of {zero_point}",
                "quantize activations to 8 bits, or symmetrically to int16",
            )
        return cls(Quant(float(scale), int(zero_point), dtype), (int(low), int(high)))

    @property
    def range(self) -> tuple[float, float]:
        low, high = (self.quant.scale * (code - self.quant.zero_point) for code in self.limits)
        return low, high

    def round(self, real: Tensor) -> Tensor:
        """The nearest numbers on the grid."""
        codes = self.quant.quantize(real).clamp(*self.limits)
        return self.quant.dequantize(codes).to(real.dtype)


def grid_of(node: Node) -> Grid | None:
    grid: Grid | None = node.meta.get(GRID_KEY)
    return grid


def is_noted_float(node: Node) -> bool:
    return bool(node.meta.get(FLOAT_KEY))


def covering(*quants: Quant) -> Quant:
    """One quantization with the range of them all."""
    if len(set(quants)) == 1:
        return quants[0]
    lows, highs = zip(*(quant.range for quant in quants), strict=True)
    widest = max((quant.dtype for quant in quants), key=lambda dtype: dtype.itemsize)
    return Quant.covering(min(lows), max(highs), widest)


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """One value per position of `axis`, shaped to broadcast to a tensor of `rank`."""
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank))
