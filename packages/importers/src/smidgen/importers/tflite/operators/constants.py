"""Operators that make a tensor from sizes, which are known."""

from __future__ import annotations

import torch
from torch import Tensor

from smidgen.importers.recorder import integers
from smidgen.importers.shared import arithmetic
from smidgen.importers.table import Table
from smidgen.importers.tflite.operators.results import result_dtype

table = Table()

table.add("SHAPE")(lambda x, *, at: torch.tensor(x.shape, dtype=result_dtype(at)))
table.add("RANK")(lambda x: torch.tensor(x.dim(), dtype=torch.int32))
table.add("ZEROS_LIKE")(lambda x: torch.zeros(x.shape, dtype=x.dtype))
table.add("FILL")(lambda shape, value: value.reshape(()).expand(integers(shape, "shape")))
table.add("RANGE")(arithmetic.counted)


@table.add("BROADCAST_ARGS")
def _broadcast_args(a: Tensor, b: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(integers(a, "shape"), integers(b, "shape"))
    return torch.tensor(shape, dtype=a.dtype)
