"""Sums, means, extremes, softmax and norms over axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.aten.spellings.normalization import standardize
from smidgen.importers.quantization import between_steps, quant_of, rounded
from smidgen.importers.recorder import integer, integers
from smidgen.importers.shared import arithmetic
from smidgen.importers.table import Table
from smidgen.importers.tflite.operators.results import result_dtype
from smidgen.importers.walk import Place
from smidgen.ir.types import Quant

table = Table()

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "MEAN": torch.mean,
    "REDUCE_ALL": torch.all,
    "REDUCE_ANY": torch.any,
    "REDUCE_MAX": torch.amax,
    "REDUCE_MIN": arithmetic.smallest,
    "REDUCE_PROD": arithmetic.product,
    "SUM": arithmetic.summed,
}


def _reduce(
    function: Callable[..., Tensor], x: Tensor, axes: Tensor, *, keep_dims: bool = False
) -> Tensor:
    return arithmetic.reduce(function, x, integers(axes, "axes"), keep=bool(keep_dims))


for _name, _function in _REDUCTIONS.items():
    table.add(_name)(functools.partial(_reduce, _function))


@table.add("ARG_MAX")
def _arg_max(x: Tensor, axis: Tensor, *, at: Place) -> Tensor:
    return x.argmax(integer(axis, "axis")).to(result_dtype(at))


@table.add("ARG_MIN")
def _arg_min(x: Tensor, axis: Tensor, *, at: Place) -> Tensor:
    return arithmetic.place_of_smallest(x, integer(axis, "axis"), False).to(result_dtype(at))


@table.add("CUMSUM")
def _cumsum(x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return arithmetic.cumulative_sum(x, integer(axis, "axis"), exclusive=exclusive, reverse=reverse)


@table.add("SOFTMAX")
def _softmax(x: Tensor, *, beta: float) -> Tensor:
    if beta != 1:
        quant = quant_of(x)
        scaled = quant and beta > 0 and replace(quant, scale=quant.scale * beta)
        x = rounded(x * beta, scaled) if scaled else between_steps(x * beta, x, gain=abs(beta))
    return x.softmax(-1)


@table.add("LOG_SOFTMAX")
def _log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(-1)


@table.add("L2_NORMALIZATION")
def _l2_normalization(x: Tensor) -> Tensor:
    """An RMS norm, which is one op on every target. The runtime's least length is 1e-6."""
    count = x.shape[-1]
    if quant_of(x) is None:
        return F.normalize(x, 2, -1, 1e-6)
    unit = standardize(x, 1e-12 / count, False)
    bound = math.sqrt(count)
    return rounded(unit, Quant.covering(-bound, bound, torch.int16)) / bound


@table.add("LOCAL_RESPONSE_NORMALIZATION")
def _local_response_normalization(
    x: Tensor, *, radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    return arithmetic.local_response_norm(x, -1, (radius, radius), bias, alpha, beta)
