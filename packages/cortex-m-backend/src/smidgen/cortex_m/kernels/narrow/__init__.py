"""Kernels that keep weights in fewer than eight bits, for any layer whose codes fit such a format.

- **Most layers** unpack their weights into scratch and then run any family's ordinary kernel
  (`unpacking`). That takes up to two cycles a weight, which is little beside the products of a few
  pixels, and no hot loop knows of the format. `runs` is the stored form, and `unpackers` has each
  format's step for each instruction set. A large layer goes one slice of output channels at a time.
- **A linear layer on one row** uses each weight once, so unpacking doubles its time. For four bits
  it has a kernel in each family that multiplies the codes as they come from flash.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Kernel, Layer
from smidgen.cortex_m.kernels.narrow.armv6m_linear import armv6m_linear
from smidgen.cortex_m.kernels.narrow.dsp_linear import dsp_linear
from smidgen.cortex_m.kernels.narrow.helium_linear import helium_linear
from smidgen.cortex_m.kernels.narrow.tiles import TILE
from smidgen.cortex_m.kernels.narrow.unpackers import UNPACKERS
from smidgen.cortex_m.kernels.narrow.unpacking import Unpacking
from smidgen.cortex_m.kernels.weights import fold_channels
from smidgen.cortex_m.residual import ResidualConv
from smidgen.firmware.cores import Isa
from smidgen.ir import Op, ops
from smidgen.ir.weight_formats import FEWEST_NARROW_WEIGHTS, INT4, WeightFormat

__all__ = ["Unpacking", "direct_kernels", "has_narrow_weights", "stored_format"]

_DIRECT = {
    (INT4, Isa.HELIUM): helium_linear,
    (INT4, Isa.DSP): dsp_linear,
    (INT4, Isa.ARMV6M): armv6m_linear,
}


def stored_format(op: Op) -> WeightFormat | None:
    """The narrowest that holds a layer's codes and can be unpacked, if they pay for that code."""
    op = op.conv if isinstance(op, ResidualConv) else op
    if not isinstance(op, ops.Conv2d | ops.Linear):
        return None
    if op.weights.values.numel() < FEWEST_NARROW_WEIGHTS:
        return None
    holding = (each for each in UNPACKERS if each.bits >= op.weights.format.bits)
    return min(holding, key=lambda each: each.bits, default=None)


def has_narrow_weights(op: Op) -> bool:
    """Whether a layer has a `stored_format`, or a loop has such a layer."""
    if isinstance(op, ops.Scan):
        return any(has_narrow_weights(inner) for _, inner in op.body.ops(Op))
    return stored_format(op) is not None


def direct_kernels(layer: Layer, stored: WeightFormat, family: Isa) -> Iterator[Kernel]:
    """Those that need no unpacking, for a layer whose one window is its whole int8 input."""
    op, x = layer.op, layer.inputs[0]
    if (stored, family) not in _DIRECT or not isinstance(op, ops.Conv2d | ops.Linear):
        return
    geometry = Geometry.of_layer(layer)
    is_one_row = geometry.as_one_row() and op.weights.values[0].numel() == x.numel
    in_codes = x.dtype == torch.int8 and layer.gives_signed_codes
    if is_one_row and in_codes and geometry.channels >= TILE:
        yield from _DIRECT[stored, family](layer, fold_channels(op, x))
