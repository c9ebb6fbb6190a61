"""Looking up rows by computed indices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from smidgen.errors import SmidgenError
from smidgen.ir.graph import TypedGraph
from smidgen.ir.op import Op, require
from smidgen.ir.reads import Reads, same_unless
from smidgen.ir.signature import Port
from smidgen.ir.types import Quant, TensorType, Value


@dataclass(frozen=True, eq=False)
class Embedding(Op):
    """The row of `rows`, which are codes in `quant`, for each int32 index.

    With `wraps`, a negative index counts from the end.
    """

    exact: ClassVar[bool] = True

    rows: Tensor
    quant: Quant | None = None
    wraps: bool = False

    @property
    def lowest_index(self) -> int:
        return -len(self.rows) if self.wraps else 0

    def infer(self, indices: TensorType) -> TensorType:
        require(indices.dtype == torch.int32 and self.rows.dim() == 2, "it needs int32 indices")
        return TensorType((*indices.shape, self.rows.shape[1]), self.rows.dtype, self.quant)

    def compute(self, indices: Value) -> Tensor:
        if ((indices.data < self.lowest_index) | (indices.data >= len(self.rows))).any():
            raise SmidgenError(f"an index is outside the embedding's {len(self.rows)} rows")
        return self.rows[indices.data.long()]

    def reads(self, axis: int, *inputs: TensorType) -> Reads:
        return same_unless([inputs[0].rank], axis, *inputs)


def noise_limit(graph: TypedGraph, port: Port, stored: TensorType) -> int:
    """Random whole numbers from 0 up to below this are valid anywhere in an input.

    That may be less than the port's limit, since its parts may index tables of several sizes.
    """
    tables = graph.ops(Embedding) if stored.dtype == torch.int32 else []
    return min([port.limit or 2, *(len(op.rows) for _, op in tables)])
