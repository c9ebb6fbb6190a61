"""ReLU and its relatives."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torch import Tensor

from smidgen.ir.op import Op, require
from smidgen.ir.ops.requantize import Requantize
from smidgen.ir.types import Quant, TensorType, Value


@dataclass(frozen=True, eq=False)
class Clamp(Op):
    """Limits its input to the real numbers `low` to `high`, and requantizes it to `quant`."""

    monotonic: ClassVar[bool] = True
    elementwise: ClassVar[bool] = True
    low: float = -math.inf
    high: float = math.inf
    quant: Quant | None = None

    def infer(self, x: TensorType) -> TensorType:
        require(self.low <= self.high, "its limits are in the wrong order")
        require((x.quant is None) == (self.quant is None), "it mixes quantized and float values")
        return self.in_codes().infer(x) if self.quant else x

    def in_codes(self) -> Requantize:
        """The same op as an integer clamp."""
        return self._in_codes

    @cached_property
    def _in_codes(self) -> Requantize:
        assert self.quant is not None
        bounds = self.quant.code(self.low), self.quant.code(self.high)
        return Requantize(quant=self.quant, bounds=None if bounds == self.quant.limits else bounds)

    def compute(self, x: Value) -> Tensor:
        return self.in_codes().compute(x) if self.quant else x.data.clamp(self.low, self.high)
