"""What a file says, in the same terms for both formats."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from smidgen.errors import Origin
from smidgen.importers.refusals import damaged
from smidgen.ir.types import Quant


@dataclass(frozen=True)
class Variable:
    """What a file declares about a tensor that is not constant.

    Attributes:
        dtype: None if PyTorch has no such type, or the value is no tensor.
        shape: A text stands for an open size, and is its name if it has one. None leaves even the
            number of axes open.
        quant: What its integers mean, if they are codes.
        is_state: Whether the runtime keeps it from one run to the next.
    """

    dtype: torch.dtype | None
    shape: tuple[int | str, ...] | None
    quant: Quant | None = None
    is_state: bool = False

    def zeros(self) -> Tensor:
        """In real values, with open sizes of 1."""
        shape = [1 if isinstance(size, str) else size for size in self.shape or ()]
        return torch.zeros(shape, dtype=torch.float32 if self.quant else self.dtype)


@dataclass(frozen=True)
class Layer:
    """One use of an operator. The name of an input or output that is left out is empty.

    Attributes:
        opset: The version of ONNX's operators that it is written in.
        captured: The tensors from around it that the networks among its attributes read.
        assigns: Whether it, or a network among its attributes, writes to a variable.
    """

    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = 0
    captured: tuple[str, ...] = ()
    assigns: bool = False

    @property
    def origin(self) -> Origin:
        return Origin(self.name, self.operator)


@dataclass(frozen=True)
class Network:
    """A file's graph, or a branch, loop body or function in it.

    Attributes:
        constants: Each is read when it is used, so that a part that is cut off may hold anything.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: Sequence[Layer]
    variables: dict[str, Variable]
    constants: dict[str, Callable[[], Tensor]]

    @cached_property
    def producers(self) -> dict[str, int]:
        """By a tensor's name, the index of the layer that computes it."""
        found: dict[str, int] = {}
        for index, layer in enumerate(self.layers):
            for name in filter(None, layer.outputs):
                if name in found or name in self.inputs or name in self.constants:
                    raise damaged(f"{layer.origin} writes '{name}', which has a value already")
                found[name] = index
        return found

    @cached_property
    def needed(self) -> list[Layer]:
        """The layers that outputs or variables depend on, in the file's order if that can run."""
        end = len(self.layers)
        reads = [*((*layer.inputs, *layer.captured) for layer in self.layers), self.outputs]
        flow = nx.DiGraph()
        flow.add_node(end)
        for index, names in enumerate(reads):
            flow.add_edges_from((self.producers[x], index) for x in names if x in self.producers)
        flow.add_edges_from((i, end) for i, layer in enumerate(self.layers) if layer.assigns)
        used = flow.subgraph(nx.ancestors(flow, end)).copy()
        if not nx.is_directed_acyclic_graph(used):
            raise damaged("a layer depends on its own result")
        return [self.layers[index] for index in nx.lexicographical_topological_sort(used)]

    @cached_property
    def reads(self) -> set[str]:
        """The tensors that the needed layers read, and the outputs."""
        names = {name for layer in self.needed for name in (*layer.inputs, *layer.captured)}
        return (names | set(self.outputs)) - {""}

    @cached_property
    def assigns(self) -> bool:
        return any(layer.assigns for layer in self.layers)

    @property
    def captured(self) -> set[str]:
        """The tensors that it reads from the network around it."""
        return self.reads - {*self.inputs, *self.constants, *self.producers}
