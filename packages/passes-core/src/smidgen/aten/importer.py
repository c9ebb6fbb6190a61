"""From a canonical ATen graph, with its quantization as notes, to a typed graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from smidgen.aten import ports, toolkit
from smidgen.aten.analysis import Analysis
from smidgen.aten.call import Call, resolvable, step_of
from smidgen.aten.canonical import only_first_result
from smidgen.aten.constant_outputs import constant_output
from smidgen.aten.grid import is_noted_float
from smidgen.aten.model_file import FilePort, in_terms_of_file, model_file_of
from smidgen.aten.precision import Precision
from smidgen.aten.registry import MOVES, SPELLINGS, Role, is_spelled, lookup
from smidgen.aten.runs import fuse_elementwise_runs
from smidgen.aten.spellings.linear import map_tokens
from smidgen.aten.spellings.unary import apply_steps
from smidgen.errors import UnsupportedError
from smidgen.ir.graph import ORIGIN_KEY, Builder, TypedGraph, blaming, op_of, operands, type_of
from smidgen.ir.op import Op
from smidgen.ir.ops import Clamp, Custom, Dequantize, Item, Permute, Quantize, Reshape, Step
from smidgen.ir.ops.custom import Operand
from smidgen.ir.ops.requantize import requantize
from smidgen.ir.ops.reshape import reshape
from smidgen.ir.steep_tables import correct_steep_tables
from smidgen.ir.types import Quant, TensorType, dtype_name
from smidgen.ir.verifier import verify

_MOST_LISTED = 8


@dataclass(frozen=True)
class ImportOptions:
    """How to import.

    Attributes:
        channels_last: Store inputs and outputs of rank 3 and 4 with axis 1 last, or with `inputs`
            only those.
        bytes_quant: If given, the first input is uint8 with this meaning.
        custom: The ops to keep whole as `Custom`, with the role of each.
        keep_unknown: Keep any operator without a spelling as `Custom` instead of refusing it.
        float_ports: False stores a model file's float ports as the codes next to them, for a
            target that cannot convert them.
        file_codes: False stores a model file's quantized ports as any other model's.
    """

    channels_last: bool | Literal["inputs"] = False
    bytes_quant: Quant | None = None
    custom: Mapping[object, Role] = field(default_factory=dict)
    keep_unknown: bool = False
    float_ports: bool = True
    file_codes: bool = True


class _Chain(NamedTuple):
    """Functions of `source` that wait for the rest of their table."""

    source: Node
    steps: tuple[Step, ...]


def require_supported(analysis: Analysis, options: ImportOptions) -> None:
    """Refuse, in one message, the operators that have no typed form."""
    unknown = [
        node
        for node in analysis.roles
        if not (is_spelled(node) or node.target in options.custom)
        and not (options.keep_unknown and toolkit.names_of(node))
    ]
    if unknown:
        others = [str(toolkit.trace_origin(node)) for node in unknown[1:]]
        listed = ", ".join(others[:_MOST_LISTED]) + (", ..." if others[_MOST_LISTED:] else "")
        with in_terms_of_file(unknown[0].graph):
            raise UnsupportedError(
                f"Smidgen has no form of {_as_written(unknown[0])}"
                + (f"; nor can it compile {listed}" if others else ""),
                "write it with the operators in the manual's table, or leave it out of the model "
                "and do it in the firmware; on the Arm backend, register_custom_partition_op "
                "keeps a torch.library op for a pass of yours",
                toolkit.trace_origin(unknown[0]),
            )


def _as_written(node: Node) -> str:
    """The operator, and the user's own if this one is only a part of it."""
    written = toolkit.trace_origin(node).operator
    own = toolkit.is_op(node, written) or not toolkit.names_of(node) or not written
    return str(node.target) if own else f"this {written}, which needs {node.target}"


class Importer:
    """Converts one graph.

    Attributes:
        graph: The typed graph.
        values: The typed node that holds each ATen node's result. A value inside a run of
            elementwise steps that became one step has a node that is no longer in the graph.
        float_nodes: The calls that are computed in float.
    """

    def __init__(self, module: GraphModule, options: ImportOptions, *, quantized: bool) -> None:
        with in_terms_of_file(module.graph):
            self._import(module, options, quantized=quantized)

    def _import(self, module: GraphModule, options: ImportOptions, *, quantized: bool) -> None:
        self._options = options
        self._analysis = Analysis(module, options.custom)
        require_supported(self._analysis, options)
        self._precision = Precision(module, self._analysis, quantized=quantized)
        self._b = Builder()
        self._converted: dict[Node, Node] = {}
        self.values: dict[Node, Any] = {}
        self.float_nodes = [x for x in self._analysis.roles if x in self._precision.in_float]
        file = model_file_of(module.graph)
        if file and not options.float_ports:
            file = file.without_float_ports()
        if file and not options.file_codes:
            file = file.without_codes()
        asked = False if file and file.channels_last else options.channels_last
        self._last = ports.ChannelsLast(bool(asked), outputs=bool(asked) and asked != "inputs")

        inputs = toolkit.tensor_inputs(module)
        given = list(file.inputs) if file else [FilePort(node.name) for node in inputs]
        if options.bytes_quant and given:
            given[0] = FilePort(given[0].name, options.bytes_quant)
        stored = [self._add_input(node, port) for node, port in zip(inputs, given, strict=True)]
        for node, placeholder in zip(inputs, stored, strict=True):
            with blaming(toolkit.trace_origin(node)):
                call, shape = self._call(node), toolkit.shape_of(node)
                x = ports.from_stored(call.b, placeholder, shape, self._last.inputs)
                self.values[node] = self._on_grid(call, x)
        for node in self._analysis.roles:
            with blaming(toolkit.trace_origin(node)):
                self.values[node] = self._convert(self._call(node))

        results = toolkit.tensor_outputs(module)
        plain = FilePort("", in_float=is_noted_float(module.graph.output_node()))
        wanted = file.outputs if file else [plain] * len(results)
        chosen = (port if port.quant or port.in_float else plain for port in wanted)
        outputs = self._add_outputs([*zip(results, chosen, strict=True)], stored)
        self.graph: TypedGraph = self._b.finish(*outputs)
        for rewrite in (fuse_elementwise_runs, correct_steep_tables):
            replaced = rewrite(self.graph)
            self.values.update(
                {k: replaced[x] for k, x in self.values.items() if _is_tensor(x) and x in replaced}
            )
        self.graph.signature = ports.signature(module, self.graph, self._analysis, self._last)
        self.graph.notes.extend(file.notes if file else ())
        verify(self.graph)

    def _builder(self, node: Node) -> Builder:
        return Builder(self._b.graph, toolkit.trace_origin(node))

    def _call(self, node: Node) -> Call:
        in_float = node in self._precision.in_float
        values = {
            source: self._as_float(source) if in_float else self._as_codes(source)
            for source in self._analysis.variables(node)
        }
        return Call(node, self._builder(node), self._analysis, self._precision, values)

    def _as_float(self, node: Node) -> Any:
        x = self.values[node]
        if not _is_tensor(x) or not type_of(x).quant:
            return x
        if node not in self._converted:
            self._converted[node] = self._builder(node).add(Dequantize(), x)
        return self._converted[node]

    def _as_codes(self, node: Node) -> Any:
        """The value as integer layers read it. It stays float if it has no quantization."""
        x, quant = self.values[node], self._precision.wanted(node)
        if not _is_tensor(x) or type_of(x).dtype != torch.float32 or quant is None:
            return x
        if node not in self._converted:
            self._converted[node] = self._quantize(node, x, quant)
        return self._converted[node]

    def _quantize(self, node: Node, x: Node, quant: Quant) -> Node:
        b, grid = self._builder(node), self._precision.grid(node)
        x = b.add(Quantize(quant), x)
        narrower = grid and grid.limits != quant.limits
        return b.add(Clamp(*grid.range, quant), x) if grid and narrower else x

    def _add_input(self, node: Node, port: FilePort) -> Node:
        with blaming(toolkit.trace_origin(node)):
            stored = ports.stored_type(self._call(node), port, self._last.inputs)
        placeholder = self._b.input(node.name, stored)
        if model_file_of(node.graph):
            placeholder.meta[ORIGIN_KEY] = toolkit.trace_origin(node)
        return placeholder

    def _add_outputs(self, results: list[tuple[Node, FilePort]], inputs: list[Node]) -> list[Node]:
        """Constants come last, since their types follow the others', or else the inputs'."""
        constants, outputs = self._analysis.constants, {}
        for at, (node, port) in enumerate(results):
            if node not in constants:
                with blaming(toolkit.trace_origin(node)):
                    x = self._as_float(node) if port.in_float else self._as_codes(node)
                    outputs[at] = self._stored(node, x, port)
        reals = [x for at, x in outputs.items() if toolkit.is_float(results[at][0])] or inputs
        for at, (node, port) in enumerate(results):
            if node in constants:
                with blaming(toolkit.trace_origin(node)):
                    x = constant_output(
                        self._builder(node),
                        constants.value(node),
                        port,
                        [*map(type_of, reals)],
                        quantized=self._precision.quantized,
                        float_ports=self._options.float_ports,
                    )
                    outputs[at] = self._stored(node, x, port)
        return [outputs[at] for at in range(len(results))]

    def _stored(self, node: Node, x: Node, port: FilePort) -> Node:
        return ports.to_stored(self._builder(node), x, port.quant, self._last.outputs)

    def _convert(self, call: Call) -> Any:
        node, role = call.node, self._analysis.roles[call.node]
        spelling = lookup(SPELLINGS, node)
        result: Any
        if role is Role.RESULT:
            result = _pick(call.b, call.values[node.all_input_nodes[0]], node.args[1])
        elif node in self._analysis.steps:
            result = self._unary(call)
        elif spelling and node.target not in self._options.custom:
            result = spelling.convert(call, *toolkit.arguments(node))
        elif node.target in self._options.custom or self._options.keep_unknown:
            result = self._custom(call)
        else:
            raise UnsupportedError(
                "it is supported only on one tensor, with constant numbers as its other arguments",
                "write it with torch.minimum, torch.maximum, torch.exp or torch.log",
            )
        if not isinstance(result, Node) or not toolkit.dtype_of(node):
            return result
        if type_of(result).dtype != torch.int32:
            self._require_real_result(node)
        result = reshape(call.b, result, call.shape)
        return self._on_grid(call, result)

    def _require_real_result(self, node: Node) -> None:
        """Integer arithmetic truncates and wraps, which quantized arithmetic does not."""
        dtype, moves = toolkit.dtype_of(node), self._analysis.roles[node] is Role.SHARED
        if dtype and not (dtype.is_floating_point or moves or node in self._analysis.whole.ranges):
            raise UnsupportedError(
                f"it computes in {dtype_name(dtype)}",
                "compute in float: call .float() first, and round with torch.floor",
            )

    def _on_grid(self, call: Call, x: Node) -> Node:
        """`x` rounded as the quantizer said, where computing it has not done so already."""
        grid, quant = self._precision.grid(call.node), type_of(x).quant
        if grid is None:
            return x
        if quant is None:
            rounded = type_of(x).dtype == torch.float32 and not is_noted_float(call.node)
            return self._quantize(call.node, x, grid.quant) if rounded else x
        role = self._analysis.roles.get(call.node)
        sources = self._analysis.variables(call.node)
        if role is Role.SHARED and {*map(self._precision.grid, sources)} == {grid}:
            return x
        if grid.limits != grid.quant.limits:
            return call.b.add(Clamp(*grid.range, grid.quant), x)
        if role not in MOVES:
            return x
        return requantize(call.b, x, resolvable(grid.quant, quant.scale))

    def _unary(self, call: Call) -> Node | _Chain:
        node = call.node
        (argument,) = self._analysis.variables(node)
        chain = call.values[argument]
        if not isinstance(chain, _Chain):
            if mapped := map_tokens(call, argument, self._analysis.steps[node]):
                return mapped
            chain = _Chain(call.real(argument), ())
        self._require_real_result(node)  # also inside a chain
        steps = (*chain.steps, self._analysis.steps[node])
        in_float = self._precision.in_float
        chained = self._analysis.continues_table(node)
        chained = chained and (node in in_float) == (self._analysis.only_user(node) in in_float)
        # Another quantizer may round between two functions, and its model then does too.
        if chained and not self._precision.grid(node):
            return _Chain(chain.source, steps)
        if [step.function for step in steps] != ["clamp"]:
            return apply_steps(call.b, chain.source, steps, call.quant)
        low, high = steps[0].arguments
        clamp = Clamp(low, high, call.quant_for(step_of(chain.source)))
        if argument in self._analysis.absorbed:
            return _before_views(call.b, clamp, chain.source)
        return call.b.add(clamp, chain.source)

    def _custom(self, call: Call) -> Node:
        node = call.node
        wide = type_of(call.values[self._analysis.variables(node)[0]]).dtype == torch.int16
        width = torch.int16 if wide else torch.int8
        sources = [call.tensor(source, width) for source in node.all_input_nodes]
        places: dict[Node, Any] = {x: Operand(i) for i, x in enumerate(node.all_input_nodes)}
        named = map_arg(toolkit.named_arguments(node), places.__getitem__)
        picks = toolkit.picked_results(node)

        def result_type(example: torch.Tensor, holder: Node | None) -> TensorType:
            shape = tuple(example.shape) or (1,)
            if not (example.is_floating_point() or example.dtype == torch.bool):
                return TensorType(shape, torch.int32)
            if not call.quantized:
                return TensorType.of(shape, None)
            return TensorType.of(shape, self._precision.wanted(holder) if holder else Quant(1.0))

        example = node.meta["val"]
        results = (
            result_type(example, node)
            if isinstance(example, torch.Tensor)
            else tuple(result_type(part, picks.get(i)) for i, part in enumerate(example))
        )
        plain = tuple((name, _frozen(value)) for name, value in named.items())
        assert isinstance(node.target, torch._ops.OpOverload)
        op = Custom(node.target, plain, tuple(map(type_of, sources)), results)
        return call.b.add(op, *sources)


def _is_tensor(value: object) -> bool:
    """Whether it is one typed value, and not several results or the start of a table."""
    return isinstance(value, Node) and isinstance(type_of(value), TensorType)


def _pick(b: Builder, results: Node | list[Node], index: Any) -> Node:
    if isinstance(results, Node):
        return b.add(Item(index), results)
    if index >= len(results):
        raise only_first_result()
    return results[int(index)]


def _frozen(value: Any) -> Any:
    """FX's immutable lists as plain tuples."""
    return tuple(pytree.tree_leaves(value)) if isinstance(value, list) else value


def _before_views(b: Builder, op: Clamp, x: Node) -> Node:
    """`op(x)`, put directly after the layer that `x` is a view of, where it can be fused."""
    views: list[Op] = []
    while view := op_of(x, Permute) or op_of(x, Reshape):
        views.append(view)
        x = operands(x)[0]
    for each in (op, *reversed(views)):
        x = b.add(each, x)
    return x
