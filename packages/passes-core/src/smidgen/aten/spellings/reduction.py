"""Means, sums, extremes and norms over any axes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from smidgen.aten.call import Call, step_of
from smidgen.aten.registry import Role, decomposes, spells
from smidgen.aten.spellings.arithmetic import precise
from smidgen.aten.toolkit import is_op, shape_of
from smidgen.errors import UnsupportedError
from smidgen.ir.graph import type_of
from smidgen.ir.ops import ArgMax, Linear, Mean, ReduceMax, Relabel, Weights
from smidgen.ir.ops.permute import axis_to_end, inverse, permute
from smidgen.ir.ops.pool import sum_fits
from smidgen.ir.ops.reshape import reshape
from smidgen.ir.types import Shape

_LONGEST_RUNNING_SUM = 64


def _axes(x: Node, given: Any) -> Shape:
    """No axes mean all of them."""
    rank = type_of(x).rank
    listed = [given] if isinstance(given, int) else given if isinstance(given, list) else []
    return tuple(sorted({axis % rank for axis in listed or range(rank)}))


@spells(Role.COMPUTE, "mean", "sum")
def _mean(call: Call, source: Node, axes: Any, *options: Any) -> Node:
    x = call.real(source)
    stored, average, remaining = type_of(x), is_op(call.node, "mean"), list(_axes(x, axes))
    # What 32 bits cannot sum at once is averaged an axis at a time.
    while stored.quant and len(remaining) > 1 and not sum_fits(stored, _count(x, remaining)):
        axis = remaining.pop()
        x = call.b.add(Mean((axis,), quant=type_of(x).quant), x)
        if not average:
            scale = type_of(x).q.scale * stored.shape[axis]
            x = call.b.add(Relabel(replace(stored.quant, scale=scale)), x)
    quant = call.quant_for(step_of(x))
    return call.b.add(Mean(tuple(remaining), average, quant=quant), x)


def _count(x: Node, axes: list[int]) -> int:
    return math.prod(type_of(x).shape[axis] for axis in axes)


@spells(Role.COMPUTE, "cumsum")
def _running_sum(call: Call, source: Node, axis: int, dtype: Any) -> Node:
    """A linear layer whose weights are a triangle of ones."""
    x = call.real(source)
    order = axis_to_end(type_of(x).rank, axis % type_of(x).rank)
    x = permute(call.b, x, order)
    ones, quant = torch.ones(type_of(x).shape[-1]), type_of(x).quant
    weights = Weights.of(ones.outer(ones).tril(), None, quant, ones)
    sums = call.b.add(Linear(weights, quant=call.quant_for(step_of(x))), x)
    return permute(call.b, sums, inverse(order))


def _is_long(constants: object, x: Node, axis: int, dtype: Any) -> bool:
    return (shape_of(x) or (1,))[axis] > _LONGEST_RUNNING_SUM


@decomposes("cumsum", when=_is_long)
def _running_sum_in_blocks(x: Tensor, axis: int, dtype: Any) -> Tensor:
    """Within each block, plus the sum of the blocks before: the triangles stay small."""
    rows, length = x.movedim(axis, -1), x.shape[axis]
    size = min(math.isqrt(length) + 1, _LONGEST_RUNNING_SUM)
    blocks = torch.unflatten(F.pad(rows, (0, -length % size)), -1, (-1, size))
    earlier = F.pad(blocks.sum(-1, dtype=dtype), (1, -1)).cumsum(-1)
    sums = blocks.cumsum(-1, dtype=dtype) + earlier.unsqueeze(-1)
    return sums.flatten(-2)[..., :length].movedim(-1, axis)


@decomposes("prod.dim_int")
def _product(x: Tensor, axis: int, keepdim: bool, dtype: Any) -> Tensor:
    """Halves times halves. The partial products span a wide range, so they are int16."""
    x = x if dtype is None else x.to(dtype)
    while (length := x.shape[axis]) > 1:
        half = length // 2
        pairs = x.narrow(axis, 0, half) * x.narrow(axis, half, half)
        if length > 2 and pairs.is_floating_point():
            (pairs,) = precise(pairs)
        x = torch.cat([pairs, x.narrow(axis, length - 1, 1)], axis) if length % 2 else pairs
    return x if keepdim else x.squeeze(axis)


decomposes("prod.default")(lambda x, dtype: _product(x.flatten(), 0, False, dtype))


@spells(Role.SHARED, "amax", "max.default")
def _largest(call: Call, source: Node, axes: Any = None, keepdim: bool = False) -> Node:
    x = call.real(source)
    return call.b.add(ReduceMax(_axes(x, axes)), x)


@spells(Role.COMPUTE, "argmax")
def _argmax(call: Call, source: Node, axis: int | None, keepdim: bool) -> Node:
    x = call.real(source)
    if axis is None:
        x = reshape(call.b, x, (type_of(x).numel,))
    return call.b.add(ArgMax(_axes(x, axis)[0]), x)


def _any(x: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
    return torch.amax(
        x if x.dtype == torch.bool else x != 0, axes if axes is not None else [], keepdim
    )


decomposes("any")(_any)
decomposes("all")(lambda x, *rest: ~_any(torch.logical_not(x), *rest))
decomposes("amin", "min.default")(lambda x, *rest: -torch.amax(-x, *rest))
decomposes("argmin")(lambda x, *rest: torch.argmax(-x, *rest))
decomposes("max.dim")(lambda x, *rest: (torch.amax(x, *rest), torch.argmax(x, *rest)))
decomposes("min.dim")(lambda x, *rest: (torch.amin(x, *rest), torch.argmin(x, *rest)))


def _sum_of_squares(x: Tensor, axes: Any, keepdim: bool) -> Tensor:
    """Squares span twice the bits of their roots."""
    total: Tensor = precise(precise(x.square())[0].sum(axes, keepdim))[0]
    return total


@decomposes("linalg_vector_norm")
def _norm(x: Tensor, order: float, axes: Any, keepdim: bool, dtype: Any) -> Tensor:
    if order == 2:
        return _sum_of_squares(x, axes, keepdim).sqrt()
    if order == 1:
        return x.abs().sum(axes, keepdim)
    if order == math.inf:
        return x.abs().amax(axes or [], keepdim)
    raise UnsupportedError(f"it is a norm of order {order}", "use order 1, 2 or infinity")


@decomposes("var.correction", "var.dim")
def _variance(x: Tensor, axes: Any, correction: float | None, keepdim: bool) -> Tensor:
    mean = x.mean(axes, keepdim=True)
    count = x.numel() // mean.numel() - (1 if correction is None else correction)
    return _sum_of_squares(x - mean, axes, keepdim) / count


decomposes("var.default")(lambda x, unbiased: _variance(x, None, unbiased, keepdim=False))
decomposes("std.default")(lambda x, unbiased: _variance(x, None, unbiased, keepdim=False).sqrt())
decomposes("std.correction", "std.dim")(lambda *args: _variance(*args).sqrt())


@decomposes("var_mean.correction", "var_mean.dim")
def _variance_and_mean(x: Tensor, axes: Any, correction: Any, keepdim: bool) -> tuple[Tensor, ...]:
    return _variance(x, axes, correction, keepdim), x.mean(axes, keepdim)


@decomposes("std_mean.correction", "std_mean.dim")
def _deviation_and_mean(*args: Any) -> tuple[Tensor, ...]:
    variance, mean = _variance_and_mean(*args)
    return variance.sqrt(), mean
