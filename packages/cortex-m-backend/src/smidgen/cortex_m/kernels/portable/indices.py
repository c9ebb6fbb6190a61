"""Layers that find indices, and that pick elements by them."""

from __future__ import annotations

import math

from smidgen.cortex_m.kernels.kernel import Input, Kernel, Layer, Output, Scratch, Struct
from smidgen.cortex_m.kernels.portable.movement import piece_fields
from smidgen.cortex_m.kernels.portable.records import call, walk_plan, walk_scratch
from smidgen.cortex_m.kernels.strides import Stride, broadcast_axes, dense_steps, merged
from smidgen.ir import ops
from smidgen.ir.types import dtype_name


def top_k(layer: Layer, op: ops.TopK | ops.ArgMax) -> Kernel:
    (x,) = layer.inputs
    smallest = isinstance(op, ops.TopK) and not op.largest
    params = Struct(
        "top_k_params",
        {
            "outer": math.prod(x.shape[: op.axis]),
            "extent": x.shape[op.axis],
            "inner": math.prod(x.shape[op.axis + 1 :]),
            "count": layer.output.shape[op.axis],
            "inversion": -1 if smallest else 0,
        },
    )
    function = f"top_k_{'float' if x.is_float else dtype_name(x.dtype)}"
    name = "top-k" if isinstance(op, ops.TopK) else "argmax"
    return Kernel(f"portable {name}", (call("top_k", function, params, Input(), Output()),))


def gather(layer: Layer, op: ops.Gather) -> Kernel:
    x, indices = layer.inputs
    piece = x.dtype.itemsize
    axes = [
        Stride(size, (0 if axis == op.axis else x_step * piece, index_step))
        for axis, (size, (x_step, index_step)) in enumerate(
            broadcast_axes(layer.output.shape, x.shape, indices.shape)
        )
    ]
    axes = merged(axes)
    if axes and axes[-1].steps == (piece, 0):  # one index picks a whole run
        piece *= axes.pop().size
    stride = dense_steps(x.shape, x.dtype.itemsize)[op.axis]
    axes = axes or [Stride(1, (0, 0))]
    params = Struct(
        "pick_params",
        {
            "walk": walk_plan(axes),
            "extent": x.shape[op.axis],
            "stride": stride,
            **piece_fields(piece, stride, *(axis.steps[0] for axis in axes)),
        },
    )
    pick = call("movement", "pick_by_indices", params, Input(0), Input(1), Output(), Scratch())
    return Kernel("portable gather by index", (pick,), walk_scratch(axes))
