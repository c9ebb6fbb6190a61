"""Hardswish."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from smidgen.ir.composite import Composite
from smidgen.ir.graph import Builder, type_of
from smidgen.ir.op import require
from smidgen.ir.ops.arithmetic import Add, Mul
from smidgen.ir.ops.clamp import Clamp
from smidgen.ir.ops.constant import constant
from smidgen.ir.ops.requantize import Relabel
from smidgen.ir.ops.table import Step, table
from smidgen.ir.types import Quant, TensorType

_ZERO_TO_SIX = Quant.covering(0.0, 6.0, torch.int16)


@dataclass(frozen=True, eq=False)
class Hardswish(Composite):
    """`x * clamp(x + 3, 0, 6) / 6`.

    For int8 it is an exact table. An int16 table would cut the function's two corners, so int16
    clamps and multiplies.
    """

    elementwise: ClassVar[bool] = True
    quant: Quant | None = None

    def infer(self, x: TensorType) -> TensorType:
        require((x.quant is None) == (self.quant is None), "it mixes quantized and float values")
        return TensorType.of(x.shape, self.quant)

    def expand(self, b: Builder, x: Node) -> Node:
        if type_of(x).dtype != torch.int16:
            return table(b, x, [Step("hardswish")], self.quant)
        three = torch.full((1,) * type_of(x).rank, 3.0)
        offset = constant(b, three, Quant.covering(0.0, 3.0, torch.int16))
        shifted = b.add(Add(quant=_ZERO_TO_SIX), x, offset)
        gate = b.add(Clamp(0.0, 6.0, _ZERO_TO_SIX), shifted)
        sixth = b.add(Relabel(Quant(_ZERO_TO_SIX.scale / 6, 0, torch.int16)), gate)
        return b.add(Mul(quant=self.quant), x, sixth)
