"""Arithmetic on one or two tensors."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from smidgen.arm.limits import BRICK
from smidgen.arm.tosa import views
from smidgen.arm.tosa.arithmetic import (
    UNIT,
    binary,
    bounded,
    clamp,
    extremum,
    look_up,
    multiply,
    rescale,
    saturate,
    select,
    shift_right,
    unary,
    widen,
)
from smidgen.arm.tosa.lowering.dispatch import Operand, lowers
from smidgen.arm.tosa.program import DType, Program, Variable, constant
from smidgen.arm.tosa.views import check_rank
from smidgen.ir import Quant, Rescale, ops
from smidgen.ir.types import Shape

_WORTH_A_COPY = 64
"""From so many results on, copying a constant to RAM takes less time than it saves."""

_FEW_CHANNELS, _WORTH_RESHAPING = 4, 256
"""Another shape may cost a copy, which only pays where a brick is mostly empty, and for many."""


def aligned(a: Operand, b: Operand) -> tuple[Variable, Variable]:
    """The two under shapes that broadcast as their types do, where they are quick to read."""
    p, shaped = a.program, _broadcastable(a, b)
    results = math.prod(np.broadcast_shapes(*(x.shape for x in shaped)))

    def near(x: Variable) -> Variable:
        """An elementwise operator reads flash in short bursts, and a copy in long ones."""
        if not p.limits.npu or x.data is None or not 1 < x.numel <= p.limits.temporary:
            return x
        is_slow = results >= _WORTH_A_COPY and (p.limits.slow_constants or x.numel == results)
        return views.copy(p, x) if is_slow else x

    return near(shaped[0]), near(shaped[1])


def _in_full_bricks(p: Program, shape: Shape) -> Shape:
    """For an operator on equal shapes. With few channels, most of an NPU would idle."""
    count = math.prod(shape)
    if not p.limits.npu or shape[3] > _FEW_CHANNELS or count < _WORTH_RESHAPING:
        return shape
    depth = next(n for n in range(BRICK, 0, -1) if count % n == 0)
    return (1, 1, count // depth, depth) if depth > 2 * shape[3] else shape


def _broadcastable(a: Operand, b: Operand) -> tuple[Variable, Variable]:
    """With as few axes as will serve."""
    if a.type.shape == b.type.shape:
        shape = _in_full_bricks(a.program, (a if a.variable.data is None else b).any_shape.shape)
        return a.shaped(shape), b.shaped(shape)
    if 1 in (a.type.numel, b.type.numel):
        first, second = (x.shaped((1,) * 4) if x.type.numel == 1 else x.any_shape for x in (a, b))
        return first, second
    if a.type.rank < 4 or (a.type.rank == 4 and a.type.shape[0] == b.type.shape[0] == 1):
        return a.standard, b.standard
    pairs = [pair for pair in zip(a.type.shape, b.type.shape, strict=True) if pair != (1, 1)]
    runs = [list(run) for _, run in itertools.groupby(pairs, lambda p: (p[0] == 1, p[1] == 1))]
    shapes = [
        (1,) * (4 - len(runs)) + tuple(math.prod(pair[side] for pair in run) for run in runs)
        for side in (0, 1)
    ]
    check_rank(shapes[0])
    return a.shaped(shapes[0]), b.shaped(shapes[1])


def _should_swap(a: Operand, b: Operand) -> bool:
    """Vela computes the second input first, and that should be the one with the longer history.

    The other then waits in no buffer, and a residual branch loads its weights while the layer
    before it is busy.
    """
    return a.depth > b.depth


@lowers(ops.Add)
def _add(p: Program, op: ops.Add, a: Operand, b: Operand) -> Variable:
    """Whole multipliers for the inputs and a shift for the sum make one operation on any NPU."""
    if op.quant and p.limits.npu and (result := _add_to_padded(p, op, a, b)):
        return result
    first, second = aligned(a, b)
    if op.quant is None:
        second = second if abs(op.alpha) == 1 else multiply(p, second, abs(op.alpha))
        return binary(p, "SUB" if op.alpha < 0 else "ADD", first, second)
    plan = op.plan(a.type, b.type)
    is_reversed = plan.b_multiplier < 0 and a.type.numel < max(b.type.numel, 2)

    def scaled(x: Variable, zero_point: int, multiplier: int) -> Variable:
        if is_reversed and not p.limits.scaled_reversal:  # as products, which Vela leaves apart
            return multiply(p, widen(p, x, zero_point), multiplier)
        return rescale(p, x, Rescale(multiplier, 0), DType.INT32, input_zero=zero_point)

    first = scaled(first, a.zero_point, plan.a_multiplier)
    second = scaled(second, b.zero_point, abs(plan.b_multiplier))
    if plan.b_multiplier >= 0 and _should_swap(a, b):
        first, second = second, first
    total = binary(p, "SUB" if plan.b_multiplier < 0 else "ADD", first, second)
    return saturate(p, op, total, shift_right(plan.shift), 2**31 - 1)


def _add_to_padded(p: Program, op: ops.Add, a: Operand, b: Operand) -> Variable | None:
    """A shortcut that was padded with channels is not copied: the sum is made in parts.

    An NPU reads a slice and writes its part of a concatenation in place.
    """
    pads = [views.channel_padding(p, x.variable) for x in (a, b)]
    if a.type.shape != b.type.shape or sum(pad is not None for pad in pads) != 1:
        return None
    side = 0 if pads[0] else 1
    padded, other = (a, b) if side == 0 else (b, a)
    parts, whole, start = [], other.shaped(padded.variable.shape), 0
    for piece, channels in pads[side] or ():
        rest = views.crop(p, whole, {3: range(start, start + channels)})
        pair = [
            replace(operand, type=operand.type.with_shape(part.shape), variable=part)
            for operand, part in ((padded, piece), (other, rest))
        ]
        parts.append(p.reshape(_add(p, op, *(pair[::-1] if side else pair)), rest.shape))
        start += channels
    return views.concat(p, parts, 3)


@lowers(ops.Mul)
def _mul(p: Program, op: ops.Mul, a: Operand, b: Operand) -> Variable:
    if _should_swap(a, b):
        a, b = b, a
    first, second = aligned(a, b)
    if op.quant is None:
        return multiply(p, first, second)
    if a.zero_point or b.zero_point:
        first, second = widen(p, first, a.zero_point), widen(p, second, b.zero_point)
    bound = a.type.q.span * b.type.q.span
    return saturate(p, op, multiply(p, first, second), op.rescale(a.type, b.type), bound)


@lowers(ops.Extremum)
def _extremum(p: Program, op: ops.Extremum, a: Operand, b: Operand) -> Variable:
    return extremum(p, "MAXIMUM" if op.largest else "MINIMUM", *aligned(a, b))


@lowers(ops.Difference)
def _difference(p: Program, op: ops.Difference, a: Operand, b: Operand) -> Variable:
    first, second = aligned(a, b)
    return select(p, binary(p, "EQUAL", first, second), 0, binary(p, "SUB", first, second))


@lowers(ops.Select)
def _select(p: Program, op: ops.Select, *inputs: Operand) -> Variable:
    check_rank(inputs[0].type.shape)
    condition, chosen, other = (x.standard for x in inputs)
    return select(p, binary(p, "EQUAL", condition, 0), other, chosen)


@lowers(ops.Requantize)
def _requantize(p: Program, op: ops.Requantize, x: Operand) -> Variable:
    if op.q.dtype == torch.uint8:
        return _to_uint8(p, op, x)
    codes = x.any_shape
    if p.limits.npu and x.shared and x.type.dtype == op.q.dtype == torch.int8:
        # No layer can do it on the way. By itself Vela would use a pool, and a product is quicker.
        one = widen(p, constant(np.ones((1, 1, 1, 1)), DType.INT8))
        product = multiply(p, widen(p, codes, x.zero_point), one)
        return saturate(p, op, product, op.rescale(x.type), x.type.q.span)
    if x.type.quant != op.quant:
        codes = rescale(
            p,
            codes,
            op.rescale(x.type),
            DType.of(op.q.dtype),
            input_zero=x.zero_point,
            output_zero=op.q.zero_point,
            unsigned=x.type.dtype == torch.uint8,
        )
    return bounded(p, op, codes)


def _to_uint8(p: Program, op: ops.Requantize, x: Operand) -> Variable:
    """The int8 codes that lie 128 lower, through a table. TOSA cannot clamp unsigned codes."""
    signed = Quant(op.q.scale, op.q.zero_point - 128, torch.int8)
    codes = _requantize(p, ops.Requantize(quant=signed), x)
    entries = torch.arange(256).clamp(*op.limits).to(torch.uint8).view(torch.int8)
    earlier = p.producers.get(codes.viewed or codes)
    if earlier and earlier.operator == "TABLE" and not x.shared:  # as a last sigmoid is
        codes, table = earlier.inputs
        entries = entries[torch.tensor(table.data).long() + 128]
    return look_up(p, entries, codes)


@lowers(ops.Quantize)
def _quantize(p: Program, op: ops.Quantize, x: Operand) -> Variable:
    scaled = multiply(p, x.any_shape, op.factor)
    numbers = select(p, binary(p, "EQUAL", scaled, scaled), scaled, 0)
    if op.quant.dtype == torch.int32:
        return p.emit("CAST", [numbers], scaled.shape, DType.INT32)
    rounded = p.emit("CAST", [clamp(p, numbers, -(2**16), 2**16)], scaled.shape, DType.INT32)
    if op.quant.dtype == torch.int16 and op.quant.zero_point:  # which RESCALE cannot add
        return rescale(p, binary(p, "ADD", rounded, op.quant.zero_point), UNIT, DType.INT16)
    return rescale(p, rounded, UNIT, DType.of(op.quant.dtype), output_zero=op.quant.zero_point)


@lowers(ops.Truncate)
def _truncate(p: Program, op: ops.Truncate, x: Operand) -> Variable:
    """TOSA's CAST rounds to the nearest, and saturates."""
    real = x.any_shape
    numbers = select(p, binary(p, "EQUAL", real, real), real, 0)
    down, up = unary(p, "FLOOR", numbers), unary(p, "CEIL", numbers)
    whole = select(p, binary(p, "GREATER", numbers, 0), down, up)
    return binary(p, "MAXIMUM", p.emit("CAST", [whole], whole.shape, DType.INT32), 1 - 2**31)


@lowers(ops.Dequantize)
def _dequantize(p: Program, op: ops.Dequantize, x: Operand) -> Variable:
    if x.type.dtype == torch.int16 and x.zero_point:  # which RESCALE cannot subtract
        centered = binary(p, "SUB", widen(p, x.any_shape, 0), x.zero_point)
    else:
        centered = widen(p, x.any_shape, x.zero_point)
    return multiply(p, p.emit("CAST", [centered], centered.shape, DType.FP32), op.factor(x.type))


@lowers(ops.Clamp)
def _clamp(p: Program, op: ops.Clamp, x: Operand) -> Variable:
    return _requantize(p, op.in_codes(), x) if op.quant else clamp(p, x.any_shape, op.low, op.high)
