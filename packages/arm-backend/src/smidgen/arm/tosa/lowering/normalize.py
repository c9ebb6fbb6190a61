"""The statistics of a norm, step for step as in `ops.Normalize.compute`."""

from __future__ import annotations

import math

from smidgen.arm.tosa.arithmetic import (
    binary,
    look_up_wide,
    multiply,
    reduce,
    rescale,
    saturate,
    unary,
    widen,
)
from smidgen.arm.tosa.lowering.dispatch import Operand, lowers
from smidgen.arm.tosa.lowering.rows import in_groups
from smidgen.arm.tosa.lowering.softmax import table_index
from smidgen.arm.tosa.program import DType, Program, Variable
from smidgen.ir import ops
from smidgen.ir.ops.normalize import RSQRT


@lowers(ops.Normalize)
def _normalize(p: Program, op: ops.Normalize, x: Operand) -> Variable:
    if op.quant is None:
        return _float_normalize(p, op, x.rows)
    plan, count = op.plan(x.type), x.type.shape[-1]

    def compute(codes: Variable) -> Variable:
        deviation = rescale(p, codes, plan.spread, DType.INT32, input_zero=x.zero_point)
        if op.center:
            total = reduce(p, "REDUCE_SUM", widen(p, codes, x.zero_point), 3)
            mean = rescale(p, total, plan.mean, DType.INT32, bound=count * x.type.q.span)
            deviation = binary(p, "SUB", deviation, mean)
        squares = multiply(p, deviation, deviation, plan.square_shift)
        energy = binary(p, "ADD", reduce(p, "REDUCE_SUM", squares, 3), plan.epsilon)
        zeros = binary(p, "SUB", unary(p, "CLZ", energy), 2)
        half_shift = binary(p, "ARITHMETIC_RIGHT_SHIFT", zeros, 1)  # it rounds: (clz - 1) >> 1
        shifted = binary(p, "LOGICAL_LEFT_SHIFT", energy, multiply(p, half_shift, 2))
        inverse = look_up_wide(p, RSQRT, table_index(p, shifted, 15, 32768))
        # Shifting the row's factor left gives every row the same shift to the right.
        result = multiply(p, deviation, binary(p, "LOGICAL_LEFT_SHIFT", inverse, half_shift), 15)
        # No square exceeds the energy.
        return saturate(p, op, result, plan.output, math.ceil(2 ** (15 + plan.square_shift / 2)))

    return in_groups(p, compute, x.rows)


def _float_normalize(p: Program, op: ops.Normalize, x: Variable) -> Variable:
    def mean(y: Variable) -> Variable:
        return multiply(p, reduce(p, "REDUCE_SUM", y, 3), 1 / x.shape[3])

    deviation = binary(p, "SUB", x, mean(x)) if op.center else x
    variance = binary(p, "ADD", mean(multiply(p, deviation, deviation)), op.eps)
    return multiply(p, deviation, unary(p, "RSQRT", variance))
