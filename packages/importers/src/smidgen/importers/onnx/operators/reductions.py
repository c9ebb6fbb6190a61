"""Sums, means, extremes and norms over axes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from smidgen.importers.recorder import integer, integers
from smidgen.importers.shared import arithmetic, movement
from smidgen.importers.table import Table

table = Table()

Reduction = Callable[[Tensor, list[int], bool], Tensor]


def _largest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.any(axes, keep) if x.dtype == torch.bool else x.amax(axes, keep)


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    largest = x.amax(axes, True)
    result = (x - largest).exp().sum(axes, True).log() + largest
    return result if keep else movement.squeezed(result, axes)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, *how: arithmetic.summed(x.abs(), *how),
    "ReduceL2": lambda x, *how: torch.linalg.vector_norm(x, 2, *how),
    "ReduceLogSum": lambda x, *how: arithmetic.summed(x, *how).log(),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _largest,
    "ReduceMean": torch.mean,
    "ReduceMin": arithmetic.smallest,
    "ReduceProd": arithmetic.product,
    "ReduceSum": arithmetic.summed,
    "ReduceSumSquare": lambda x, *how: arithmetic.summed(x.square(), *how),
}


def _reduce(
    function: Reduction,
    x: Tensor,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    given = [] if axes is None else integers(axes, "axes")
    chosen = given if given or noop_with_empty_axes else range(x.dim())
    return arithmetic.reduce(function, x, chosen, keep=bool(keepdims))


for _name, _function in _REDUCTIONS.items():
    table.add(_name, keeps_codes=_name == "ReduceMax")(functools.partial(_reduce, _function))


def _place_of(
    function: Callable[..., Tensor],
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
    return function(x, axis, bool(keepdims))


table.add("ArgMax", keeps_codes=True)(functools.partial(_place_of, torch.argmax))
table.add("ArgMin", keeps_codes=True)(functools.partial(_place_of, arithmetic.place_of_smallest))


@table.add("CumSum")
def _cum_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along_axis = integer(axis, "axis")
    return arithmetic.cumulative_sum(
        x, along_axis, exclusive=bool(exclusive), reverse=bool(reverse)
    )
