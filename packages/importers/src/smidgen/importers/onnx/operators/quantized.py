"""The operators that read or make codes: those of the QDQ and the QOperator formats."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.aten.grid import along
from smidgen.importers.onnx.codes import Codes, decoded, encoded
from smidgen.importers.onnx.operators import layers
from smidgen.importers.onnx.operators.normalization import over_axis
from smidgen.importers.onnx.tensors import dtype_of
from smidgen.importers.quantization import dequantized
from smidgen.importers.recorder import is_known, known
from smidgen.importers.refusals import unsupported
from smidgen.importers.shared import arithmetic, movement
from smidgen.importers.table import Table

table = Table()


@table.add("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Codes | Tensor:
    _require_no_blocks(block_size)
    dtype = dtype_of(output_dtype) if output_dtype else torch.uint8
    if not is_known(x):
        return encoded(x, scale, zero_point, dtype)
    zero = torch.zeros(1, dtype=dtype) if zero_point is None else known(zero_point, "zero point")
    step, offset = (
        along(term, axis, x.dim()) if term.numel() > 1 else term.reshape(())
        for term in (known(scale, "scale"), zero.long())
    )
    limits = torch.iinfo(zero.dtype)
    return ((x / step).round() + offset).clamp(limits.min, limits.max).to(zero.dtype)


@table.add("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize_linear(
    x: Codes | Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    _require_no_blocks(block_size)
    return decoded(x, scale, zero_point, axis)


def _require_no_blocks(block_size: int) -> None:
    if block_size:
        raise unsupported("it is quantized in blocks", "quantize per channel or per tensor")


@table.add("QLinearConv")
def _conv(*inputs: Any, **attributes: Any) -> Codes:
    x, weight, (scale, zero_point, *bias) = inputs[:3], inputs[3:6], inputs[6:]
    offset = _bias(bias[0], x[1], weight[1]) if bias else None
    result = layers.conv(decoded(*x), decoded(*weight), offset, **attributes)
    return encoded(result, scale, zero_point)


def _bias(codes: Tensor, input_scale: Tensor, weight_scales: Tensor) -> Tensor:
    return dequantized(known(codes, "bias"), input_scale * weight_scales, torch.zeros(1), -1)


@table.add("QLinearMatMul")
def _matmul(*inputs: Any) -> Codes:
    a, (b, b_scale, b_zero), result = inputs[:3], inputs[3:6], inputs[6:]
    return encoded(arithmetic.matmul(decoded(*a), decoded(b, b_scale, b_zero, -1)), *result)


@table.add("com.microsoft.QGemm")
def _gemm(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Codes | Tensor:
    a, (b, b_scale, b_zero), (bias, scale, zero_point) = inputs[:3], inputs[3:6], _three(inputs[6:])
    b_scale = b_scale * alpha
    offset = None if bias is None else _bias(bias, a[1], b_scale)
    weight = decoded(b, b_scale, b_zero, 0 if transB else 1)
    result = layers.gemm(decoded(*a), weight, offset, transA=transA, transB=transB)
    return result if scale is None else encoded(result, scale, zero_point)


def _three(inputs: Sequence[Any]) -> Sequence[Any]:
    return [*inputs, None, None, None][:3]


def _on_codes(name: str, function: Callable[..., Tensor], count: int = 1) -> None:
    """Enter an operator of ONNX Runtime's.

    It takes `count` tensors, each with its scale and zero point, and then those of its result.
    """

    def convert(*inputs: Any, **attributes: Any) -> Codes:
        operands = [decoded(*inputs[first : first + 3]) for first in range(0, 3 * count, 3)]
        scale, zero_point, _ = _three(inputs[3 * count :])
        return encoded(function(*operands, **attributes), scale, zero_point, _code_type(inputs[0]))

    table.add(f"com.microsoft.{name}")(convert)


def _code_type(x: Codes | Tensor) -> torch.dtype:
    return x.quant.dtype if isinstance(x, Codes) else x.dtype


def _pool(function: Callable[..., Tensor], x: Tensor, channels_last: int = 0, **how: Any) -> Tensor:
    if channels_last:
        return movement.channels_last(function(movement.channels_first(x), **how))
    return function(x, **how)


_on_codes("QLinearAdd", torch.add, 2)
_on_codes("QLinearMul", torch.mul, 2)
_on_codes("QLinearSigmoid", torch.sigmoid)
_on_codes("QLinearLeakyRelu", lambda x, alpha=0.01: F.leaky_relu(x, alpha))
_on_codes("QLinearSoftmax", lambda x, opset, axis=-1: over_axis(torch.softmax, x, axis, opset))
_on_codes("QLinearAveragePool", functools.partial(_pool, layers.average_pool))
_on_codes("QLinearGlobalAveragePool", functools.partial(_pool, layers.global_average_pool))


@table.add("com.microsoft.QLinearConcat")
def _concat(scale: Tensor, zero_point: Tensor, *inputs: Any, axis: int) -> Codes:
    parts = [decoded(*inputs[first : first + 3]) for first in range(0, len(inputs), 3)]
    alike = [encoded(part, scale, zero_point).real for part in parts]
    return encoded(movement.joined(alike, axis), scale, zero_point)


READS_CODES = frozenset(table)
"""These are given `Codes` as they are. A scale and a zero point follow each."""
