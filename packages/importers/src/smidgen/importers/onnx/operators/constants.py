"""Operators that make a tensor from sizes, which are known."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from smidgen.importers.onnx.tensors import dtype_of
from smidgen.importers.recorder import integers, known
from smidgen.importers.shared import arithmetic
from smidgen.importers.table import Table

table = Table()


@table.add("Shape", keeps_codes=True)
def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@table.add("Size", keeps_codes=True)
def _size(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@table.add("ConstantOfShape")
def _constant_of_shape(shape: Tensor, *, value: Callable[[], Tensor] | None = None) -> Tensor:
    filling = value().reshape(()) if value else torch.zeros(())
    return filling.expand(integers(shape, "shape"))


@table.add("Range")
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    return arithmetic.counted(start, limit, delta)


@table.add("EyeLike")
def _eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = map(torch.arange, x.shape)
    return (rows[:, None] + k == columns).to(x.dtype if dtype is None else dtype_of(dtype))


@table.add("NonZero")
def _non_zero(x: Tensor) -> Tensor:
    return known(x, "result's size").nonzero().t()
