"""Elementwise layers."""

from __future__ import annotations

from collections.abc import Mapping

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
    walk_plan,
    walk_scratch,
)
from smidgen.cortex_m.kernels.strides import broadcast_walk, elementwise_leads
from smidgen.cortex_m.kernels.tables import byte_table
from smidgen.ir import ops


def add(layer: Layer, op: ops.Add) -> Kernel:
    *multipliers, shift = op.plan(*layer.inputs)
    fields: dict[str, Field] = {"multipliers": multipliers, "shift": shift}
    return _binary(layer, "add", "add_tensors", {**fields, **_formats(layer)})


def multiply(layer: Layer, op: ops.Mul) -> Kernel:
    factor = rescale_factor(op.rescale(*layer.inputs))
    return _binary(layer, "multiply", "multiply_tensors", {"factor": factor, **_formats(layer)})


def extremum(layer: Layer, op: ops.Extremum) -> Kernel:
    fields: dict[str, Field] = {"largest": int(op.largest), "format": output_format(layer)}
    return _binary(layer, "extremum", "pick_extremum", fields)


def _formats(layer: Layer) -> dict[str, Field]:
    a, b = layer.inputs
    return {"a": code_format(a), "b": code_format(b), "output": output_format(layer)}


def _binary(layer: Layer, kind: str, function: str, fields: Mapping[str, Field]) -> Kernel:
    axes = broadcast_walk(layer)
    params = Struct(f"{kind}_params", {"walk": walk_plan(axes), **fields})
    return Kernel(
        f"portable {kind}",
        (call("binary", function, params, Input(0), Input(1), Output(), Scratch()),),
        walk_scratch(axes),
        elementwise_leads(layer),
    )


def requantize(layer: Layer, op: ops.Requantize) -> Kernel:
    (x,) = layer.inputs
    params = Struct(
        "requantize_params",
        {
            "count": x.numel,
            "factor": rescale_factor(op.rescale(x)),
            "input": code_format(x),
            "output": output_format(layer),
        },
    )
    function = "requantize_unsigned" if x.dtype == torch.uint8 else "requantize_codes"
    return Kernel(
        "portable requantize",
        (call("unary", function, params, Input(), Output()),),
        leads=elementwise_leads(layer),
    )


def prelu(layer: Layer, op: ops.Prelu) -> Kernel:
    (x,) = layer.inputs
    plan = op.plan(x)
    params = Struct(
        "prelu_params",
        {
            "below": Data.of(plan.below.to(torch.int16), "slopes"),
            **row_fields(x),
            "above": plan.above,
            "shift": plan.shift,
            "input": code_format(x),
            "output": output_format(layer),
        },
    )
    return Kernel(
        "portable prelu", (call("unary", "prelu_codes", params, Input(), Output()),), leads=(0,)
    )


def table(layer: Layer, op: ops.Table) -> Kernel:
    (x,) = layer.inputs
    wide = x.dtype == torch.int16
    entries = Data.of(op.entries(x) if wide else byte_table(op, x), "table")
    function = "look_up_int16" if wide else "look_up_int8"
    return Kernel(
        "portable table",
        (call("unary", function, entries, Input(), Output(), x.numel),),
        leads=(0,),
    )
