"""Kernels for the DSP extension (Cortex-M4, M7 and M33), generated for each layer's shape.

They need no FPU, and rely on unaligned word access. The techniques:

- **Convolutions** widen three windows to int16 once (`patch`) and multiply them by two output
  channels at a time with `smlad` (`tile`). Biases, weights and multipliers are one stream in the
  order of use. Two channels share each weight word so that one `sxtb16` unpacks both (`pairs`).
- **Linear** layers on one row stream their weights the same way, without scratch.
- **Depthwise** windows slide along a line with one channel's weights in registers (`block`); a
  cost model picks the block of pixels (`blocking`).
- **Borders** are copied into scratch with their padding (`staging`), so inner loops have none.
- **Tails** overlap the step before them instead of having code of their own.
- **Rescaling** is `smmlar` and `ssat` (`scaling`). Bounds that are narrower than the output's type
  are a pass of their own, a word at a time, which costs less than comparing each code.
- **A residual addition** takes five instructions an element whether fused or not, so it is fused
  only where that saves a tensor: after a convolution that expands, or in `x + conv(x)`.

Layers on int16 are taken where their sums provably fit 32 bits. Int8 tables, softmax,
normalization and data movement use the Armv6-M routines.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from smidgen.cortex_m.kernels.dsp import elementwise, lookup, pooling
from smidgen.cortex_m.kernels.dsp.convolution import convolution
from smidgen.cortex_m.kernels.dsp.depthwise import depthwise
from smidgen.cortex_m.kernels.dsp.linear import linear
from smidgen.cortex_m.kernels.dsp.matmul import matmul
from smidgen.cortex_m.kernels.dsp.residual import Residual
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Kernel, Layer
from smidgen.cortex_m.kernels.weights import fold_channels
from smidgen.cortex_m.residual import ResidualConv
from smidgen.ir import Op, Rescaling, ops

__all__ = ["select"]

_MAX_DEPTHWISE_MULTIPLIER = 8
"""With more outputs for each input channel, a grouped convolution is as fast."""


def _weighted(layer: Layer, op: ops.Conv2d | ops.Linear) -> Kernel | None:
    x = layer.inputs[0]
    window, groups = (op.window, op.groups) if isinstance(op, ops.Conv2d) else (None, 1)
    shape, channels = Geometry.of(window, x, layer.output), fold_channels(op, x)
    if 1 < groups == shape.depth and shape.channels <= _MAX_DEPTHWISE_MULTIPLIER * groups:
        return depthwise(shape, channels, layer.optimize)
    if shape.pointwise and shape.pixels == groups == 1:
        return linear(shape, channels, layer.optimize)
    return convolution(shape, channels, groups, layer.optimize)


def _residual_convolution(layer: Layer, op: ResidualConv) -> Kernel | None:
    """Only where it saves a tensor: elsewhere the convolution can overwrite its own input."""
    (x, residual), conv = layer.inputs, op.conv
    convolved = conv.infer(x)
    pays = convolved.nbytes > x.nbytes or x == residual
    if not pays or conv.groups > 1 or conv.limits != conv.q.limits:
        return None
    found = elementwise.adding(op.plan(x, residual), convolved.q, residual.q, op.add.q)
    if found is None or convolved.dtype != layer.output.dtype:
        return None
    shape = Geometry.of(conv.window, x, convolved)
    return convolution(shape, fold_channels(conv, x), 1, layer.optimize, Residual(*found))


_KERNELS: dict[type[Op], Callable[[Layer, Any], Kernel | None]] = {
    ops.Add: elementwise.add,
    ops.AvgPool2d: pooling.average_pool,
    ops.Conv2d: _weighted,
    ops.Extremum: elementwise.extremum,
    ops.Linear: _weighted,
    ops.MatMul: matmul,
    ops.MaxPool2d: pooling.max_pool,
    ops.Mul: elementwise.multiply,
    ops.Requantize: elementwise.requantize,
    ops.Table: lookup.table,
    ResidualConv: _residual_convolution,
}


def select(layer: Layer) -> Kernel | None:
    """The DSP kernel for a layer, or None if it has none."""
    op, output = layer.op, layer.output
    if type(op) not in _KERNELS or output.quant is None:
        return None
    if isinstance(op, ops.Requantize) and (kernel := elementwise.clamp(layer, op)):
        return kernel
    kernel = _KERNELS[type(op)](layer, op)
    last = op.add if isinstance(op, ResidualConv) else op
    if kernel is None or not isinstance(last, Rescaling) or last.limits == output.q.limits:
        return kernel
    calls = *kernel.calls, elementwise.clamp_output(layer, last.limits)
    return replace(kernel, calls=calls, overread=max(kernel.overread, -output.nbytes % 4))
