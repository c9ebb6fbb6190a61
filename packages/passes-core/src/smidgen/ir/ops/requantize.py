"""Changes of quantization."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.fx import Node

from smidgen.ir.fixed_point import Rescale
from smidgen.ir.graph import Builder, type_of
from smidgen.ir.op import Op, Rescaling, require
from smidgen.ir.ops.quantize import Dequantize, Quantize
from smidgen.ir.types import Quant, TensorType, Value


@dataclass(frozen=True, eq=False)
class Requantize(Rescaling):
    """The same numbers in another quantization. With `bounds` it is the integer clamp."""

    monotonic: ClassVar[bool] = True
    elementwise: ClassVar[bool] = True

    def infer(self, x: TensorType) -> TensorType:
        require(x.quant, "its input is not quantized")
        self.rescale(x)
        return self._output(x.shape, x)

    def rescale(self, x: TensorType) -> Rescale:
        return self._rescale(x.q.scale)

    def compute(self, x: Value) -> Tensor:
        if x.quant == self.quant:  # a ReLU, mostly
            return x.data.clamp(*self.limits)
        return self._saturate(self.rescale(x.type)(x.centered))


@dataclass(frozen=True, eq=False)
class Relabel(Op):
    """The same codes with another meaning. Multiplying by a positive number costs only this."""

    monotonic: ClassVar[bool] = True
    elementwise: ClassVar[bool] = True
    quant: Quant

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == self.quant.dtype, "it cannot change the dtype")
        return TensorType.of(x.shape, self.quant)

    def compute(self, x: Value) -> Tensor:
        return x.data


def requantize(b: Builder, x: Node, quant: Quant | None) -> Node:
    """`x` in `quant`, or in float for None; adds nothing if it is in it already."""
    source = type_of(x)
    if source.quant == quant:
        return x
    if quant is None:
        return b.add(Dequantize(), x)
    return b.add(Quantize(quant) if source.is_float else Requantize(quant=quant), x)


def same_width(b: Builder, *nodes: Node) -> list[Node]:
    """The nodes, each widened to the widest of their types: int8, int16 or float."""
    if len({type_of(node).dtype for node in nodes}) == 1:
        return list(nodes)
    if any(type_of(node).is_float for node in nodes):
        return [node if type_of(node).is_float else b.add(Dequantize(), node) for node in nodes]
    return [requantize(b, node, type_of(node).q.widened()) for node in nodes]
