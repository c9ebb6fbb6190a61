"""What skl2onnx puts around a network: scalers, linear models and labels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.importers.recorder import is_known
from smidgen.importers.refusals import unsupported
from smidgen.importers.shared import movement
from smidgen.importers.table import Table
from smidgen.importers.walk import Place

table = Table()


@table.add("ai.onnx.ml.Scaler")
def _scaler(x: Tensor, *, offset: Sequence[float], scale: Sequence[float]) -> Tensor:
    return (x.float() - torch.tensor(offset)) * torch.tensor(scale)


@table.add("ai.onnx.ml.Normalizer")
def _normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    if norm == "MAX":
        raise unsupported("it divides by the largest element", "normalize by 'l1' or 'l2'")
    return F.normalize(x.float(), {"L1": 1, "L2": 2}[norm], -1)


@table.add("ai.onnx.ml.LinearRegressor")
def _linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    if post_transform != "NONE":
        raise unsupported(f"its result goes through {post_transform}")
    bias = torch.tensor(intercepts) if intercepts else None
    return F.linear(x.float(), torch.tensor(coefficients).reshape(targets, -1), bias)


@table.add("ai.onnx.ml.ArrayFeatureExtractor")
def _array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    """A classifier looks its label up with this, in a list that is often 0, 1, 2 and so on."""
    rows = x.reshape(1, -1) if x.dim() == 1 else x
    counts = is_known(x) and x.dim() == 1 and torch.equal(x.long(), torch.arange(len(x)))
    if counts and not x.is_floating_point():
        return indices.reshape(1, -1).to(x.dtype)
    return movement.gather(rows, indices.reshape(-1), -1)


@table.add("ai.onnx.ml.ZipMap")
def _zip_map(
    x: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    at: Place,
) -> Tensor:
    at.note("gives its values as a tensor in the order of the classes, and not as a dictionary.")
    return x
