"""The axis behaviour of ATen operators: one row per family.

Names have no overload and no `_copy` suffix. An operator in no row has a fixed layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from smidgen.ir.ops.permute import reorder
from smidgen.ir.types import Shape

_Q = "quantized_decomposed::"

PERMUTES = {
    "permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis", "mT", "numpy_T",
}  # fmt: skip

IDENTITIES = {"clone", "contiguous", "alias", "detach", "lift_fresh"}

RESHAPES = IDENTITIES | {
    "view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as",
    "reshape_as", "expand",
}  # fmt: skip
"""These are reshapes when they keep the number of elements and the dtype."""

PER_TENSOR = {_Q + "quantize_per_tensor", _Q + "dequantize_per_tensor"}

ELEMENTWISE = IDENTITIES | PER_TENSOR | {
    "_to", "to", "dropout", "relu6", "hardtanh", "hardswish", "hardsigmoid", "hardshrink",
    "softshrink", "leaky_relu", "elu", "selu", "celu", "gelu", "mish", "silu", "softplus",
    "log_sigmoid", "threshold", "where", "masked_fill", "rsub", "floor_divide", "multiply",
    "subtract", "divide", "negative", "absolute", "square", "clip", "__and__", "__or__", "__xor__",
    "full_like", "zeros_like", "ones_like", "fake_quantize_per_tensor_affine",
}  # fmt: skip
"""Besides those that PyTorch tags as pointwise."""

AXIS_ARGUMENT = {
    **dict.fromkeys(("cat", "concat", "concatenate", "slice", "narrow", "index_select"), "dim"),
    **dict.fromkeys(("split", "split_with_sizes", "chunk", "tensor_split", "glu"), "dim"),
    **dict.fromkeys(("softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum"), "dim"),
    **dict.fromkeys((_Q + "quantize_per_channel", _Q + "dequantize_per_channel"), "axis"),
    "fake_quantize_per_channel_affine": "axis",
    "flip": "dims",
    "roll": "dims",
}
"""Operators that work along the axes in one argument, which must be given."""

REDUCTIONS = {
    "mean",
    "sum",
    "amax",
    "amin",
    "prod",
    "var",
    "std",
    "logsumexp",
    "linalg_vector_norm",
}
"""These work along `dim`, or along every axis if it is missing, None or empty."""

SELECTIONS = {"select", "max", "min", "argmax", "argmin", "any", "all"}
"""Reductions that need their `dim`: without it an index would count over the flattened tensor."""

SIZE_ARGUMENT = {"expand": "size", "repeat": "repeats"}
"""Operators with one number per axis of the result, which broadcast their input."""

PADS = {"constant_pad_nd", "pad"}

NOT_ELEMENTWISE = {*AXIS_ARGUMENT, *REDUCTIONS, *SELECTIONS, *PADS, *(RESHAPES - IDENTITIES)}
"""The table knows better than a caller who lists one of these as elementwise."""


def axes_of(dims: int | Sequence[int] | None, rank: int) -> Shape:
    """An axis argument as non-negative axes; none means all."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return tuple(axis % rank for axis in listed)


def remapped_arguments(name: str, given: dict[str, Any], order: Shape) -> dict[str, Any]:
    """The arguments that change when the operator's operands are permuted by `order`."""
    if name in SIZE_ARGUMENT:
        return {SIZE_ARGUMENT[name]: list(reorder(given[SIZE_ARGUMENT[name]], order))}
    if name in PADS:  # pairs, from the last axis backwards
        amounts = [*given["pad"], *[0] * (2 * len(order) - len(given["pad"]))]
        pairs = [*zip(amounts[::2], amounts[1::2], strict=True)][::-1]
        return {"pad": [amount for pair in reversed(reorder(pairs, order)) for amount in pair]}
    key = AXIS_ARGUMENT.get(name, "dim" if name in REDUCTIONS | SELECTIONS else "")
    dims = given.get(key)
    if not isinstance(dims, int) and not dims:
        return {}
    moved = [order.index(axis) for axis in axes_of(dims, len(order))]
    return {key: moved[0] if isinstance(dims, int) else moved}
