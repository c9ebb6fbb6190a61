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
- **Rescaling** is `smmlar` and `ssat` (`scaling`). The rare bounds that are narrower than int8 are
  a pass of their own over the output, four codes at a time, which costs less than comparing each.

A residual addition is not fused: alone it costs five instructions an element and runs in place,
and a tile has no register left for it. Tables and softmax gain nothing from these instructions and
use the Armv6-M routines.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from smidgen.cortex_m.kernels.dsp import elementwise, pooling
from smidgen.cortex_m.kernels.dsp.convolution import convolution
from smidgen.cortex_m.kernels.dsp.depthwise import depthwise
from smidgen.cortex_m.kernels.dsp.linear import linear
from smidgen.cortex_m.kernels.dsp.matmul import matmul
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Kernel, Layer
from smidgen.cortex_m.kernels.weights import fold_channels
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
}


def select(layer: Layer) -> Kernel | None:
    """The DSP kernel for a layer, or None if it has none."""
    op, output = layer.op, layer.output
    if type(op) not in _KERNELS or output.quant is None:
        return None
    if isinstance(op, ops.Requantize) and (kernel := elementwise.clamp(layer, op)):
        return kernel
    kernel = _KERNELS[type(op)](layer, op)
    if kernel is None or not isinstance(op, Rescaling) or op.limits == output.q.limits:
        return kernel
    calls = *kernel.calls, elementwise.clamp_output(layer, op.limits)
    return replace(kernel, calls=calls, overread=max(kernel.overread, -output.nbytes % 4))
