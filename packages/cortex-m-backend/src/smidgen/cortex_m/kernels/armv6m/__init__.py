"""Tuned kernels in Armv6-M, which every Cortex-M runs. They make no unaligned access.

This core has eight registers that can multiply, no multiply-accumulate, no long product and no
saturation. The kernels make up for that as follows:

- `paired`: convolutions put two pixels in one word, so one multiply serves both. `spans` proves
  from the weights how many products fit 16 bits before the sums must be set aside.
- `matvec`: linear layers multiply four channels' weights straight from the word that holds them.
  It is also the convolution for int16 inputs, for few pixels, and for `optimize="size"`.
- `depthwise`: one channel at a time, widened in scratch, so that one `ldm` feeds six outputs. It
  runs in place. `compact_depthwise` is its small and general stand-in.
- `thresholds`: saturating before the rescale makes it a single multiply. `rescaling` is the
  general form, with two, which needs less data.
- `cursor` takes a convolution's shape as data, so all of a model's convolutions share their code.

A residual add is left as a layer of its own: fused, it would save 3 instructions an element.
"""

from __future__ import annotations

import torch

from smidgen.cortex_m.kernels.armv6m import elementwise, lookup
from smidgen.cortex_m.kernels.armv6m.compact_depthwise import compact_depthwise
from smidgen.cortex_m.kernels.armv6m.convolution import convolution
from smidgen.cortex_m.kernels.armv6m.copies import rearrange
from smidgen.cortex_m.kernels.armv6m.depthwise import depthwise
from smidgen.cortex_m.kernels.armv6m.matmul import matmul
from smidgen.cortex_m.kernels.armv6m.normalize import normalize
from smidgen.cortex_m.kernels.armv6m.pools import pool
from smidgen.cortex_m.kernels.armv6m.softmax import softmax
from smidgen.cortex_m.kernels.kernel import Kernel, Layer
from smidgen.cortex_m.kernels.strided_copies import REARRANGING
from smidgen.ir import ops

__all__ = ["select"]

_TABLE_FROM = 128
"""From so many codes on, a table of 256 bytes is worth its flash over arithmetic."""


def select(layer: Layer) -> Kernel | None:
    """The layer's kernel, or None where the portable one has to serve."""
    if isinstance(layer.op, REARRANGING) and not layer.output.dtype.is_floating_point:
        return rearrange(layer)
    if not all(x.quant for x in (*layer.inputs, layer.output)):
        return None
    kernel = None
    match layer.op:
        case ops.Conv2d(depthwise=True) as op:
            fast = depthwise(layer, op) if layer.optimize == "speed" else None
            kernel = fast or compact_depthwise(layer, op)
        case ops.MatMul() as op:
            kernel = matmul(layer, op)
        case ops.Conv2d() | ops.Linear() as op:
            kernel = convolution(layer, op)
        case ops.Add() as op:
            kernel = elementwise.add(layer, op)
        case ops.Table() | ops.Requantize() if _by_table(layer):
            kernel = lookup.look_up(layer)
        case ops.Table() as op:
            kernel = lookup.interpolate(layer, op)
        case ops.Mul() | ops.Requantize() as op:
            kernel = elementwise.multiply(layer, op)
        case ops.Extremum() as op:
            kernel = elementwise.extremum(layer, op)
        case ops.MaxPool2d() | ops.AvgPool2d() as op:
            kernel = pool(layer, op)
        case ops.Softmax() as op:
            kernel = softmax(layer, op)
        case ops.Normalize() as op:
            kernel = normalize(layer, op)
    return kernel


def _by_table(layer: Layer) -> bool:
    (x,) = layer.inputs
    if torch.int16 in (x.dtype, layer.output.dtype):
        return False
    worthwhile = layer.optimize == "speed" and x.numel >= _TABLE_FROM
    return worthwhile or isinstance(layer.op, ops.Table) or x.dtype == torch.uint8
