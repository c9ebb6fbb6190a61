"""BatchNorm, LayerNorm, RMSNorm, GroupNorm and InstanceNorm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.aten.batch_norm import batch_norm_terms
from smidgen.aten.call import Call
from smidgen.aten.grid import along
from smidgen.aten.library import float_op
from smidgen.aten.registry import Role, decomposes, spells
from smidgen.aten.spellings.convolution import scale_channels
from smidgen.errors import UnsupportedError
from smidgen.ir.ops import Normalize

Optional = Tensor | None


@float_op
def standardize(x: Tensor, eps: float, center: bool) -> Tensor:
    """A norm over the last axis, without its affine part."""
    deviation = x - x.mean(-1, keepdim=True) if center else x
    return deviation * torch.rsqrt(deviation.square().mean(-1, keepdim=True) + eps)


@float_op
def channel_affine(x: Tensor, factor: Tensor, shift: Tensor, axis: int) -> Tensor:
    """`x * factor + shift` along an axis."""
    return x * along(factor, axis, x.dim()) + along(shift, axis, x.dim())


@spells(Role.COMPUTE, "smidgen::standardize")
def _standardize(call: Call, x: Node, eps: float, center: bool) -> Node:
    return call.b.add(Normalize(eps, center, quant=call.quant), call.real(x))


@spells(Role.COMPUTE, "smidgen::channel_affine")
def _channel_affine(call: Call, x: Node, factor: Node, shift: Node, axis: int) -> Node:
    terms = call.constant(factor), call.constant(shift)
    return scale_channels(call.b, call.real(x), axis % len(call.shape), *terms, call.quant)


def _is_evaluated(constants: object, x: Node, *parameters: Any) -> bool:
    return not parameters[4]


@decomposes("batch_norm", when=_is_evaluated)
def _lone_batch_norm(x: Tensor, *parameters: Any) -> Tensor:
    weight, bias, mean, variance, _, _, eps, _ = parameters
    factor, shift = batch_norm_terms(weight, bias, mean, variance, eps)
    return _affine(x, factor.to(x.dtype), shift.to(x.dtype), 1)


@spells(Role.COMPUTE, "batch_norm")
def _training_batch_norm(call: Call, *arguments: Any) -> Node:
    """It has a spelling so that it stays whole, which torchao needs in training."""
    raise UnsupportedError("it is in training mode", "move the model to eval mode first")


@decomposes("_native_batch_norm_legit_no_training")
def _evaluated_batch_norm(x: Tensor, *parameters: Any) -> tuple[Tensor, None, None]:
    *tensors, momentum, eps = parameters
    return torch.batch_norm(x, *tensors, False, momentum, eps, False), None, None  # type: ignore[call-arg]


def _affine(x: Tensor, weight: Optional, bias: Optional, axis: int) -> Tensor:
    if weight is None and bias is None:
        return x
    factor = torch.ones(x.shape[axis]) if weight is None else weight.flatten()
    shift = torch.zeros(x.shape[axis]) if bias is None else bias.flatten()
    result: Tensor = channel_affine(x, factor, shift, axis)
    return result


def _over_last(x: Tensor, shape: Sequence[int], affine: Any, eps: float, *, center: bool) -> Tensor:
    rows = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
    return _affine(standardize(rows, eps, center), affine[0], affine[1], -1).reshape(x.shape)


@decomposes("layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[int], *rest: Any) -> Tensor:
    return _over_last(x, shape, rest[:2], rest[2], center=True)


@decomposes("rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Optional, eps: float | None) -> Tensor:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _over_last(x, shape, (weight, None), eps, center=False)


@decomposes("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Optional, bias: Optional, *rest: Any) -> Tensor:
    rows = standardize(x.reshape(x.shape[0], groups, -1), rest[0], True)
    return _affine(rows.reshape(x.shape), weight, bias, 1)


@decomposes("instance_norm")
def _instance_norm(x: Tensor, weight: Optional, bias: Optional, *rest: Any) -> Tensor:
    mean, variance, own_statistics, momentum, eps, _ = rest
    if own_statistics:
        return _group_norm(x, x.shape[1], weight, bias, eps)
    return _evaluated_batch_norm(x, weight, bias, mean, variance, momentum, eps)[0]


@decomposes("_native_batch_norm_legit.no_stats")
def _own_statistics(x: Tensor, weight: Optional, bias: Optional, *rest: Any) -> Any:
    channels = x.transpose(0, 1)
    rows = standardize(channels.flatten(1), rest[-1], True)
    return _affine(rows.reshape(channels.shape).transpose(0, 1), weight, bias, 1), None, None


decomposes("native_layer_norm")(lambda *args: (_layer_norm(*args), None, None))
decomposes("native_group_norm")(
    lambda x, weight, bias, *sizes: (_group_norm(x, sizes[3], weight, bias, sizes[4]), None, None)
)
