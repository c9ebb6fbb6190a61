"""A user's `torch.library` op, kept whole until a pass rewrites it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from smidgen.ir.op import Op, require
from smidgen.ir.types import NodeType, TensorType, Value


@dataclass(frozen=True)
class Operand:
    """In `Custom.arguments`, the place of the node's input `index`."""

    index: int


@dataclass(frozen=True, eq=False)
class Custom(Op):
    """Its reference dequantizes, calls the op in PyTorch and quantizes the results.

    Attributes:
        overload: The op, such as `torch.ops.mylib.soft_clip.default`.
        arguments: `(name, value)` in the schema's order, with an `Operand` for each tensor.
        inputs: The types that it was imported for.
        results: Its type, or a tuple if it has several results.
    """

    overload: torch._ops.OpOverload
    arguments: tuple[tuple[str, Any], ...]
    inputs: tuple[TensorType, ...]
    results: NodeType

    @property
    def is_pure(self) -> bool:
        return False  # it is the user's code

    def argument(self, name: str) -> Any:
        """The value that the model passed for `name`."""
        return dict(self.arguments)[name]

    def infer(self, *inputs: TensorType) -> NodeType:
        require(inputs == self.inputs, "its inputs have changed")
        return self.results

    def __call__(self, *inputs: Value) -> Value | tuple[Value, ...]:
        tensors = [x.real.float() if x.quant else x.data for x in inputs]
        named = pytree.tree_map_only(Operand, lambda at: tensors[at.index], dict(self.arguments))
        found = self.overload(**named)
        if isinstance(self.results, TensorType):
            return _stored(found, self.results)
        return tuple(_stored(*pair) for pair in zip(found, self.results, strict=True))


def _stored(real: torch.Tensor, stored: TensorType) -> Value:
    data = stored.quant.quantize(real) if stored.quant else real.to(stored.dtype)
    return Value(data.reshape(stored.shape), stored.quant)
