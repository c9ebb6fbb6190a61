"""Outputs that no input changes, such as a detector's anchors.

No layer chooses their precision, and the self-check sees nothing move in them. So they get a type
that is fine enough by itself.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.aten.model_file import FilePort, is_for_buffers_only
from smidgen.aten.ports import signed
from smidgen.errors import UnsupportedError
from smidgen.ir.graph import Builder
from smidgen.ir.ops.constant import Constant, constant, fitting_quant
from smidgen.ir.types import BOOLEAN, Quant, TensorType, Value

_WHOLE_DTYPES = torch.int8, torch.int16, torch.int32

_MOST_ERROR = 0.01
"""Of each real number, as a share of itself."""


def constant_output(
    b: Builder,
    value: Tensor,
    port: FilePort,
    others: Sequence[TensorType],
    *,
    quantized: bool,
    float_ports: bool,
) -> Node:
    """Whole numbers stay exact, and real ones are at least as fine as the types of the `others`."""
    is_whole = not value.is_floating_point() and value.dtype != torch.bool
    if is_whole and not port.quant:
        return _exact(b, value, _WHOLE_DTYPES if quantized else [torch.int32])
    if not quantized or port.in_float or (port.quant and is_for_buffers_only(port.quant)):
        return constant(b, value, None)
    if port.quant:
        return constant(b, value, signed(port.quant))
    if value.dtype == torch.bool:
        return constant(b, value, BOOLEAN)
    if any(other.is_float for other in others):
        return constant(b, value, None)
    coarse, fine = (fitting_quant(value, dtype) for dtype in (torch.int8, torch.int16))
    if _holds(coarse, value) and not any(other.dtype == torch.int16 for other in others):
        return constant(b, value, coarse)
    return constant(b, value, fine if _holds(fine, value) or not float_ports else None)


def _holds(quant: Quant, value: Tensor) -> bool:
    errors = (Value.from_real(value, quant).real - value).abs()
    return bool((errors <= _MOST_ERROR * value.abs()).all())


def _exact(b: Builder, numbers: Tensor, dtypes: Sequence[torch.dtype]) -> Node:
    """In the first of `dtypes` that holds them."""
    for dtype in dtypes:
        stored = torch.atleast_1d(numbers).to(dtype).contiguous()
        if (stored.long() == numbers.long()).all():
            return b.add(Constant(stored, None if dtype == torch.int32 else Quant(1.0, 0, dtype)))
    raise UnsupportedError("it is a constant of numbers beyond 32 bits", "return it as floats")
