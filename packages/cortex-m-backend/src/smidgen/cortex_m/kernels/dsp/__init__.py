"""Kernels for the DSP extension (Cortex-M4, M7 and M33), generated for each layer's shape.

They need no FPU, and rely on unaligned word access. `smlad` multiplies two pairs of int16 in a
cycle, and a load costs as much, so the kernels try to multiply less and to load each operand once:

- **Convolutions** widen the inputs of a block of pixels, and then the weights of four channels at a
  time, into scratch. Those weights overlap in their halfwords, so that four channels take three
  `smlad` (`blocked`, `quads`). 3x3 layers with stride 1 also have `kernels.winograd`.
- **With little scratch,** with groups, or with a residual, a convolution widens only a few windows,
  and reads its weights from flash for each such tile (`tiled`). Two channels share each weight word
  so that one `sxtb16` unpacks both (`pairs`). Its borders are copied into scratch with their
  padding (`staging`), so inner loops have none.
- **Linear** layers on one row overlap their weights as they come from flash (`vector`), or take
  them in pairs without scratch (`linear`). One output by itself is a `dot`.
- **Depthwise** layers go one channel at a time, from a widened plane or straight from the input
  (`depthwise`).
- **Pools** take a word of channels at a time (`pooling`), and the usual small windows have every
  tap written out (`small_pools`).
- **Loops** are written out as far as the chip's cache for code allows. Where its cache for data is
  smaller than a layer's weights, a kernel can take them one slice after the other (`slices`).
- **Tails** overlap the step before them instead of having code of their own.
- **Rescaling** is `smmlar` and `ssat` (`scaling`). Bounds that are narrower than the output's type
  are a pass of their own, a word at a time, which costs less than comparing each code.
- **A residual addition** takes five instructions an element whether fused or not. Fusing it saves
  a tensor after a convolution that expands, and in `x + conv(x)`.

Layers on int16 use the same kernels, and `tiled` sums in 64 bits where 32 may not do. Int8 tables,
softmax, normalization and data movement use the Armv6-M routines.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from smidgen.cortex_m.kernels.dsp import elementwise, lookup, pooling
from smidgen.cortex_m.kernels.dsp.blocked import blocked_convolution
from smidgen.cortex_m.kernels.dsp.depthwise import depthwise
from smidgen.cortex_m.kernels.dsp.dot import dot
from smidgen.cortex_m.kernels.dsp.linear import linear
from smidgen.cortex_m.kernels.dsp.matmul import matmul
from smidgen.cortex_m.kernels.dsp.prelu import prelu
from smidgen.cortex_m.kernels.dsp.tiled import tiled_convolution
from smidgen.cortex_m.kernels.dsp.tiled.residual import Residual
from smidgen.cortex_m.kernels.dsp.vector import vector
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Kernel, Layer, Offer
from smidgen.cortex_m.kernels.rescales import keeps_codes
from smidgen.cortex_m.kernels.weights import Channels, fold_channels, groups_of
from smidgen.cortex_m.residual import ResidualConv
from smidgen.cortex_m.targets import Target
from smidgen.firmware.cores import Isa
from smidgen.ir import Op, Rescaling, ops

__all__ = ["candidates"]

_MAX_DEPTHWISE_MULTIPLIER = 8
"""With more outputs for each input channel, a grouped convolution is as fast."""


def _weighted(layer: Layer, op: ops.Conv2d | ops.Linear) -> Iterator[Offer]:
    geometry, groups = Geometry.of_layer(layer), groups_of(op)
    channels = fold_channels(op, layer.inputs[0])
    if 1 < groups == geometry.depth and geometry.channels <= _MAX_DEPTHWISE_MULTIPLIER * groups:
        return depthwise(geometry, channels, layer.target)
    if groups == 1 and (row := geometry.as_one_row()):
        return _one_row(row, channels, layer.target)
    if layer.target.isa > Isa.DSP:  # beside Helium's kernels, only the compact one can win
        return tiled_convolution(geometry, channels, groups, layer.target, faster_with=0)
    blocked = [*blocked_convolution(geometry, channels, layer.target)] if groups == 1 else []
    least = min((kernel.scratch_bytes for kernel in blocked), default=math.inf)
    tiled = tiled_convolution(geometry, channels, groups, layer.target, faster_with=least)
    return chain(blocked, tiled)


def _one_row(geometry: Geometry, channels: Channels, target: Target) -> Iterator[Offer]:
    """Where scratch is free, it is faster to widen the row once."""
    fast = [*dot(geometry, channels, target), *vector(geometry, channels, target)]
    yield from fast or islice(tiled_convolution(geometry, channels, 1, target), 1)
    yield from linear(geometry, channels, target)


def _residual_convolution(layer: Layer, op: ResidualConv) -> Iterator[Offer]:
    (x, residual), conv = layer.inputs, op.conv
    convolved = conv.infer(x)
    if conv.groups > 1 or conv.limits != conv.q.limits or convolved.dtype != layer.output.dtype:
        return
    if found := elementwise.adding(op.plan(x, residual), convolved.q, residual.q, op.add.q):
        geometry = Geometry.of(conv.window, x, convolved)
        yield from tiled_convolution(
            geometry, fold_channels(conv, x), 1, layer.target, Residual(*found)
        )


_KERNELS: dict[type[Op], Callable[[Layer, Any], Iterator[Offer]]] = {
    ops.Add: elementwise.add,
    ops.AvgPool2d: pooling.average_pool,
    ops.Conv2d: _weighted,
    ops.Extremum: elementwise.extremum,
    ops.Linear: _weighted,
    ops.MatMul: matmul,
    ops.MaxPool2d: pooling.max_pool,
    ops.Mul: elementwise.multiply,
    ops.Prelu: prelu,
    ops.Requantize: elementwise.requantize,
    ops.Table: lookup.table,
    ResidualConv: _residual_convolution,
}


def candidates(layer: Layer) -> Iterator[Offer]:
    """The DSP kernels for a layer, from the fastest to the smallest."""
    op = layer.op
    if type(op) not in _KERNELS or not layer.gives_signed_codes:
        return
    if isinstance(op, ops.Requantize) and keeps_codes(op, layer.inputs[0]):
        yield from elementwise.clamp(layer, op)
        return
    last = op.add if isinstance(op, ResidualConv) else op
    limits = last.limits if isinstance(last, Rescaling) else layer.output.q.limits
    for offer in _KERNELS[type(op)](layer, op):
        yield elementwise.clamped(offer, layer, limits) if isinstance(offer, Kernel) else offer
