"""Portable kernels: C99 for every primitive op, in int8 and int16. They run on any target.

The C is in `c/`, and the modules here fill in its parameter blocks. It uses no floating point, no
division and no recursion, and nothing from libc but `memcpy`, `memmove` and `memset`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from smidgen.cortex_m.kernels.kernel import Kernel, Layer
from smidgen.cortex_m.kernels.portable import elementwise, movement, rows, windows
from smidgen.cortex_m.kernels.portable.movement import copy
from smidgen.ir import Op, ops

__all__ = ["copy", "select"]

_ARITHMETIC: dict[type[Op], Callable[[Layer, Any], Kernel]] = {
    ops.Add: elementwise.add,
    ops.ArgMax: windows.arg_max,
    ops.AvgPool2d: windows.pool,
    ops.Conv2d: windows.convolution,
    ops.Extremum: elementwise.extremum,
    ops.Linear: windows.convolution,
    ops.LogSoftmax: rows.log_softmax,
    ops.MatMul: windows.matmul,
    ops.MaxPool2d: windows.pool,
    ops.Mul: elementwise.multiply,
    ops.Normalize: rows.normalize,
    ops.Requantize: elementwise.requantize,
    ops.ResizeBilinear: windows.resize,
    ops.Softmax: rows.softmax,
    ops.Table: elementwise.table,
}

_MOVEMENT: dict[type[Op], Callable[[Layer, Any], Kernel]] = {
    ops.Concat: movement.rearrange,
    ops.Embedding: movement.embedding,
    ops.Pad: movement.pad,
    ops.Permute: movement.rearrange,
    ops.Slice: movement.rearrange,
    ops.Take: movement.rearrange,
}


def select(layer: Layer) -> Kernel | None:
    """The kernel for any primitive op on quantized values, and for moving indices."""
    kind = type(layer.op)
    if kind in _MOVEMENT and not layer.output.dtype.is_floating_point:
        return _MOVEMENT[kind](layer, layer.op)
    readable = {torch.int8, torch.int16, *([torch.uint8] if kind is ops.Requantize else [])}
    if kind in _ARITHMETIC and all(x.quant and x.dtype in readable for x in layer.inputs):
        return _ARITHMETIC[kind](layer, layer.op)
    return None
