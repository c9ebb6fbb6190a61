"""Layers that go over each row several times: softmax and normalization."""

from __future__ import annotations

import torch

from smidgen.cortex_m.kernels.kernel import (
    Data,
    Field,
    Input,
    Kernel,
    Layer,
    Output,
    Scratch,
    Struct,
)
from smidgen.cortex_m.kernels.portable.records import (
    call,
    code_format,
    output_format,
    rescale_factor,
    row_fields,
    softmax_walk,
    walk_plan,
    walk_scratch,
)
from smidgen.cortex_m.kernels.strides import elementwise_leads
from smidgen.cortex_m.kernels.tables import drop_powers
from smidgen.ir import TensorType, ops
from smidgen.ir.ops.normalize import RSQRT
from smidgen.ir.ops.softmax import LOG_TWO, LOGARITHM, PRODUCT_SHIFT, RECIPROCAL


def softmax(layer: Layer, op: ops.Softmax) -> Kernel:
    x, axes = layer.inputs[0], softmax_walk(layer)
    params = Struct(
        "softmax_params",
        {
            "walk": walk_plan(axes),
            "exponential": _exponential_plan(op, x),
            "reciprocals": Data.of(RECIPROCAL, "reciprocals"),
            "product_shift": PRODUCT_SHIFT,
            "factor": rescale_factor(op.rescale()),
            "output": output_format(layer),
        },
    )
    inputs = [Input(index) for index in range(len(layer.inputs))]
    function = "masked_softmax_rows" if len(inputs) > 1 else "softmax_rows"
    return Kernel(
        "portable softmax",
        (call("softmax", function, params, *inputs, Output(), Scratch()),),
        walk_scratch(axes),
        elementwise_leads(layer),
    )


def log_softmax(layer: Layer, op: ops.LogSoftmax) -> Kernel:
    (x,) = layer.inputs
    of_drop, of_log, shift = op.rescales(x)
    params = Struct(
        "log_softmax_params",
        {
            **row_fields(x),
            "exponential": _exponential_plan(op, x),
            "logarithms": Data.of(LOGARITHM, "logarithms"),
            "log_two": LOG_TWO,
            "of_drop": rescale_factor(of_drop),
            "of_log": rescale_factor(of_log),
            "shift": shift,
            "output": output_format(layer),
        },
    )
    return Kernel(
        "portable log-softmax",
        (call("softmax", "log_softmax_rows", params, Input(), Output()),),
        leads=elementwise_leads(layer),
    )


def normalize(layer: Layer, op: ops.Normalize) -> Kernel:
    (x,) = layer.inputs
    plan = op.plan(x)
    params = Struct(
        "normalize_params",
        {
            **row_fields(x),
            "center": int(op.center),
            "spread": rescale_factor(plan.spread),
            "mean": rescale_factor(plan.mean),
            "factor": rescale_factor(plan.output),
            "square_shift": plan.square_shift,
            "epsilon": plan.epsilon,
            "inverse_roots": Data.of(RSQRT, "inverse_roots"),
            "input": code_format(x),
            "output": output_format(layer),
        },
    )
    return Kernel(
        "portable normalize",
        (call("normalize", "normalize_rows", params, Input(), Output()),),
        leads=elementwise_leads(layer),
    )


def float_softmax(layer: Layer, op: ops.Softmax) -> Kernel:
    axes = softmax_walk(layer)
    params = Struct("float_softmax_params", {"walk": walk_plan(axes)})
    inputs = [Input(index) for index in range(len(layer.inputs))]
    function = "float_masked_softmax" if len(inputs) > 1 else "float_softmax"
    return Kernel(
        "portable float softmax",
        (call("float_rows", function, params, *inputs, Output(), Scratch()),),
        walk_scratch(axes),
        elementwise_leads(layer),
    )


def float_statistics(layer: Layer, op: ops.LogSoftmax | ops.Normalize) -> Kernel:
    fields: dict[str, Field] = {**row_fields(layer.output)}
    name, function = "log-softmax", "float_log_softmax"
    if isinstance(op, ops.Normalize):
        name, function = "normalize", "float_normalize"
        fields |= {"center": int(op.center), "epsilon": float(op.eps)}
    params = Struct("float_rows_params", fields)
    return Kernel(
        f"portable float {name}",
        (call("float_rows", function, params, Input(), Output()),),
        leads=(0,),
    )


def _exponential_plan(op: ops.Softmax | ops.LogSoftmax, x: TensorType) -> Struct:
    stretch, table = op.exponential(x)
    if x.dtype == torch.int8:
        table = drop_powers(op, x)
        table = table[table > 0]  # the powers only fall
    return Struct(
        "exponential_plan",
        {
            "table": Data.of(table, "powers"),
            "entries": len(table),
            "stretch": rescale_factor(stretch),
            "input": code_format(x),
        },
    )
