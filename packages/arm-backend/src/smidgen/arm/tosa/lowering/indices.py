"""Ops that give or take indices. An Ethos-U55 has neither natively, so it gets arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smidgen.arm.tosa import views
from smidgen.arm.tosa.arithmetic import (
    PROPAGATE,
    UNIT,
    binary,
    clamp,
    multiply,
    reduce,
    rescale,
    unary,
    widen,
)
from smidgen.arm.tosa.lowering.convolution import Filter, accumulate, pointwise
from smidgen.arm.tosa.lowering.dispatch import Operand, lowers
from smidgen.arm.tosa.program import DType, Program, Variable, constant
from smidgen.errors import UnsupportedError
from smidgen.ir import ops

MAX_SEARCHED = 32768
"""The positions that an argmax made of arithmetic can tell apart."""

MAX_ONE_HOT = 65536
"""The most rows of an embedding that is looked up by a convolution."""


@lowers(ops.ArgMax)
def _argmax(p: Program, op: ops.ArgMax, x: Operand) -> Variable:
    _, before, extent, after = views.around(x.type.shape, op.axis)
    is_last = op.axis == x.type.rank - 1
    source, axis = (x.rows, 3) if is_last else (x.shaped((1, before, extent, after)), 2)
    if p.limits.argmax and extent <= p.limits.extent:
        shape = source.shape[:axis] + source.shape[axis + 1 :]
        return p.emit("ARGMAX", [source], shape, DType.INT32, axis, PROPAGATE)
    if extent > MAX_SEARCHED:
        raise UnsupportedError(
            f"{p.limits.name} cannot find the largest of {extent:,} values",
            "return the scores, and search them on the CPU",
        )
    # The largest values get minus their index as a key, and all others saturate below that.
    drops = binary(p, "SUB", widen(p, source), widen(p, reduce(p, "REDUCE_MAX", source, axis)))
    drops = multiply(p, binary(p, "MAXIMUM", drops, -1), MAX_SEARCHED)
    positions = np.arange(extent).reshape(views.with_extent((1,) * 4, axis, extent))
    keys = rescale(p, binary(p, "SUB", drops, constant(positions, DType.INT32)), UNIT, DType.INT16)
    return multiply(p, widen(p, reduce(p, "REDUCE_MAX", keys, axis)), -1)


@lowers(ops.Embedding)
def _embedding(p: Program, op: ops.Embedding, x: Operand) -> Variable:
    """An index outside the table is clamped, so that a device never reads past it."""
    rows = op.rows.detach().numpy()
    dtype, count = DType.of(op.rows.dtype), x.type.numel
    indices = x.shaped((1, 1, count, 1))
    if p.limits.integer:  # the floating-point profile has no arithmetic on indices
        indices = binary(p, "MINIMUM", binary(p, "MAXIMUM", indices, 0), len(rows) - 1)
    if p.limits.gather:
        inputs = [constant(rows[None], dtype), p.reshape(indices, (1, count))]
        return p.emit("GATHER", inputs, (1, count, rows.shape[1]), dtype)
    if len(rows) > MAX_ONE_HOT:
        raise UnsupportedError(
            f"{p.limits.name} cannot look up one of {len(rows):,} rows",
            "compile for an Ethos-U85, or give the model the embedded vectors",
        )
    groups = views.pieces(count, max(1, p.limits.temporary // len(rows)))
    parts = [_by_one_hot(p, constant(rows, dtype), views.crop(p, indices, {2: g})) for g in groups]
    return views.concat(p, parts, 2)


def _by_one_hot(p: Program, table: Variable, indices: Variable) -> Variable:
    assert table.data is not None
    positions = constant(np.arange(table.shape[0]).reshape(1, 1, 1, -1), DType.INT32)
    nearness = binary(p, "SUB", 1, unary(p, "ABS", binary(p, "SUB", positions, indices)))
    one_hot = clamp(p, rescale(p, nearness, UNIT, DType.INT8), 0, 1)

    def pick(values: NDArray[Any], offset: int) -> Variable:
        bias = np.full(table.shape[1], offset)
        return accumulate(p, one_hot, 0, Filter(values.T[:, None, None], bias, pointwise(one_hot)))

    if table.dtype is DType.INT8:
        codes = pick(table.data, 0)
    else:  # weights have 8 bits
        high, low = pick(table.data >> 8, 0), pick((table.data & 255) - 128, 128)
        codes = binary(p, "ADD", multiply(p, high, 256), low)
    return rescale(p, codes, UNIT, table.dtype)
