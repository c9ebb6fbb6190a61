"""The typed graph: a `torch.fx` graph whose targets are `Op`s and whose values all have types."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from smidgen.errors import Origin, SmidgenError
from smidgen.ir.op import Op
from smidgen.ir.printer import format_fields
from smidgen.ir.signature import Port, Signature
from smidgen.ir.types import NodeType, TensorType, Value

TYPE_KEY = "smidgen_type"
ORIGIN_KEY = "smidgen_origin"

OpT = TypeVar("OpT", bound=Op)


def type_of(node: Node) -> TensorType:
    """The type of a node with one result."""
    result: TensorType = node.meta[TYPE_KEY]
    return result


def types_of(node: Node) -> tuple[TensorType, ...]:
    """The type of each of a node's results."""
    result: NodeType = node.meta[TYPE_KEY]
    return result if isinstance(result, tuple) else (result,)


def origin_of(node: Node) -> Origin:
    """The layer of the user's model that a typed node belongs to."""
    origin: Origin = node.meta.get(ORIGIN_KEY) or Origin(node.name)
    return origin


def op_of(node: Node, kind: type[OpT]) -> OpT | None:
    """The node's op if it is a `kind`."""
    return node.target if isinstance(node.target, kind) else None


def operands(node: Node) -> list[Node]:
    """A node's inputs in order, repeats included."""
    return [arg for arg in node.args if isinstance(arg, Node)]


@contextmanager
def blaming(origin: Origin | None) -> Iterator[None]:
    """Name `origin` in any refusal that names no layer yet."""
    try:
        yield
    except SmidgenError as error:
        error.origin = error.origin or origin
        raise


class TypedGraph(GraphModule):
    """A typed graph. Call it like the model, or use `execute` for the integer buffers.

    `meta["notes"]` collects sentences for the report, such as what a pass removed.
    """

    def __init__(self, graph: Graph, signature: Signature | None = None) -> None:
        super().__init__(torch.nn.Module(), graph, "TypedGraph")
        self.signature = signature or Signature(
            tuple(_plain_port(node) for node in self.inputs),
            tuple(_plain_port(node) for node in self.outputs),
        )

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @property
    def outputs(self) -> list[Node]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    @property
    def notes(self) -> list[str]:
        notes: list[str] = self.meta.setdefault("notes", [])
        return notes

    def ops(self, kind: type[OpT]) -> list[tuple[Node, OpT]]:
        """The nodes whose op is a `kind`, in order. The list is safe to edit the graph under."""
        return [(node, node.target) for node in self.graph.nodes if isinstance(node.target, kind)]

    def encode(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The input buffers for one PyTorch tensor per input."""
        ports = zip(self.signature.inputs, self.inputs, tensors, strict=True)
        return [port.encode(tensor, type_of(node)) for port, node, tensor in ports]

    def decode(self, buffers: Sequence[Tensor]) -> list[Tensor]:
        """One PyTorch tensor per output buffer."""
        ports = zip(self.signature.outputs, self.outputs, buffers, strict=True)
        return [port.decode(buffer, type_of(node)) for port, node, buffer in ports]

    def execute(
        self, buffers: Sequence[Tensor], observe: Callable[[Node, Any], None] | None = None
    ) -> list[Tensor]:
        """Run the reference on input buffers. `observe` sees each node with its `Value`."""
        return Interpreter(self).run(buffers, observe)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        buffers = self.execute(self.encode(self.signature.flatten_inputs(args, kwargs)))
        return self.signature.structure_outputs(self.decode(buffers))

    def recompile(self) -> None:  # type: ignore[override]
        """Do nothing: the graph is interpreted, so an edit needs no generated Python."""

    def copy(self) -> TypedGraph:
        """An independent graph that shares the immutable ops."""
        graph = Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        duplicate = TypedGraph(graph, self.signature)
        duplicate.meta = {**self.meta, "notes": list(self.notes)}
        return duplicate

    def __deepcopy__(self, memo: object) -> TypedGraph:
        return self.copy()

    def __str__(self) -> str:
        return format_graph(self)


class PlannedOp(NamedTuple):
    """One op of a run. No later op and no output reads the values of `read_last`."""

    node: Node
    op: Op
    sources: list[Node]
    read_last: set[Node]


class Interpreter:
    """Runs the reference of a graph as it is now. A loop keeps one for all its steps."""

    def __init__(self, graph: TypedGraph) -> None:
        self._inputs = [(node, type_of(node).quant) for node in graph.inputs]
        self._outputs = graph.outputs
        read_later = set(self._outputs)
        self.plan: list[PlannedOp] = []
        for node, op in reversed(graph.ops(Op)):
            sources = operands(node)
            self.plan.append(PlannedOp(node, op, sources, set(sources) - read_later))
            read_later.update(sources)
        self.plan.reverse()

    def run(
        self, buffers: Sequence[Tensor], observe: Callable[[Node, Any], None] | None = None
    ) -> list[Tensor]:
        values: dict[Node, Any] = {}
        for (node, quant), buffer in zip(self._inputs, buffers, strict=True):
            values[node] = Value(buffer, quant)
            if observe:
                observe(node, values[node])
        for node, op, sources, read_last in self.plan:
            values[node] = op(*[values[source] for source in sources])
            if observe:
                observe(node, values[node])
            for source in read_last:
                del values[source]
        return [values[node].data.contiguous() for node in self._outputs]


def format_graph(graph: TypedGraph) -> str:
    """One line per node: `name: type = Op(inputs, fields)  # layer`."""
    inputs = ", ".join(f"{node.name}: {types_of(node)[0]}" for node in graph.inputs)
    lines = [f"graph({inputs}):"]
    for node, op in graph.ops(Op):
        arguments = ", ".join([*(arg.name for arg in operands(node)), *format_fields(op)])
        types = ", ".join(map(str, types_of(node)))
        layer = origin_of(node).layer.encode("unicode_escape").decode()
        lines.append(f"  {node.name}: {types} = {op.__name__}({arguments})  # {layer}")
    lines.append(f"  return {', '.join(node.name for node in graph.outputs)}")
    return "\n".join(lines)


def _plain_port(node: Node) -> Port:
    stored = type_of(node)
    return Port(node.name, stored.shape, torch.float32 if stored.quant else stored.dtype)


class Builder:
    """Adds typed nodes at a graph's insertion point.

    ```python
    b = Builder()
    x = b.input("x", TensorType.of((1, 8), Quant(0.1)))
    graph = b.finish(b.add(Clamp(0.0, 6.0, quant=Quant(0.05)), x))
    ```
    """

    def __init__(self, graph: Graph | None = None, origin: Origin | None = None) -> None:
        self.graph = Graph() if graph is None else graph
        self.origin = origin

    @classmethod
    @contextmanager
    def before(cls, node: Node) -> Iterator[Builder]:
        """A builder whose nodes go just before `node` and belong to its layer."""
        with node.graph.inserting_before(node):
            yield cls(node.graph, origin_of(node))

    def input(self, name: str, stored: TensorType) -> Node:
        node = self.graph.placeholder(name)
        node.meta.update({TYPE_KEY: stored, ORIGIN_KEY: Origin(name, "input")})
        return node

    def add(self, op: Op, *inputs: Node) -> Node:
        """Add `op(*inputs)`, checking and inferring its type."""
        with blaming(self.origin):
            result = op.infer(*(node.meta[TYPE_KEY] for node in inputs))
        node = self.graph.create_node("call_function", op, inputs, name=op.__name__.lower())
        node.meta.update({TYPE_KEY: result, ORIGIN_KEY: self.origin})
        return node

    def inline(self, graph: TypedGraph, *inputs: Node) -> list[Node]:
        """Add a copy of `graph` applied to `inputs`, and return its outputs."""
        copies = dict(zip(graph.inputs, inputs, strict=True))
        for node, op in graph.ops(Op):
            copies[node] = self.add(op, *(copies[arg] for arg in operands(node)))
        return [copies[node] for node in graph.outputs]

    def finish(self, *outputs: Node, signature: Signature | None = None) -> TypedGraph:
        self.graph.output(outputs)
        graph = TypedGraph(self.graph, signature)
        remove_unused(graph)
        return graph


def replace_node(old: Node, new: Node) -> None:
    """Give `old`'s users `new`, and erase `old`."""
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def remove_unused(graph: TypedGraph) -> bool:
    """Erase the ops that no output depends on, and say whether there were any."""
    removed = False
    for node, _ in reversed(graph.ops(Op)):
        if not node.users:
            graph.graph.erase_node(node)
            removed = True
    return removed
