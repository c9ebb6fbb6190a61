"""A readable text form of the typed graph; FX's own printer hides an op's fields."""

from __future__ import annotations

import dataclasses
import textwrap

from torch import Tensor

from smidgen.ir.graph import TypedGraph, operands, origin_of, types_of
from smidgen.ir.op import Op
from smidgen.ir.types import Quant, TensorType, dtype_name

_LONGEST_TUPLE = 12


def format_graph(graph: TypedGraph) -> str:
    """One line per node: `name: type = Op(inputs, fields)  # layer`."""
    inputs = ", ".join(f"{node.name}: {types_of(node)[0]}" for node in graph.inputs)
    lines = [f"graph({inputs}):"]
    for node, op in graph.ops(Op):
        arguments = ", ".join([*(arg.name for arg in operands(node)), *_format_fields(op)])
        types = ", ".join(map(str, types_of(node)))
        layer = origin_of(node).layer.encode("unicode_escape").decode()
        lines.append(f"  {node.name}: {types} = {op.__name__}({arguments})  # {layer}")
    lines.append(f"  return {', '.join(node.name for node in graph.outputs)}")
    return "\n".join(lines)


def _format_fields(record: object) -> list[str]:
    """Fields at their defaults say nothing, and the result's type shows the quantization."""
    fields = []
    for field in dataclasses.fields(record):  # type: ignore[arg-type]
        value = getattr(record, field.name)
        default = not isinstance(value, Tensor) and value in (None, field.default)
        if field.repr and not default and not isinstance(value, Quant):
            fields.append(f"{field.name}={_format_value(value)}")
    return fields


def _format_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)}[{'x'.join(map(str, value.shape))}]"
    if isinstance(value, TypedGraph):
        return "{\n" + textwrap.indent(format_graph(value), "    ") + "\n  }"
    if isinstance(value, tuple):
        rest = ", ..." if len(value) > _LONGEST_TUPLE else ""
        return f"({', '.join(map(_format_value, value[:_LONGEST_TUPLE]))}{rest})"
    if dataclasses.is_dataclass(value) and not isinstance(value, TensorType):
        return f"{type(value).__name__}({', '.join(_format_fields(value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
