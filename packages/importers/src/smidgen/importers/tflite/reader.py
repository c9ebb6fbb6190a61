"""From the bytes of a TFLite file to a `Network`."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import tflite
import torch
from torch import Tensor

from smidgen.errors import Origin
from smidgen.importers.network import Layer, Network, Variable
from smidgen.importers.quantization import CODE_TYPES, checked_quant, dequantized
from smidgen.importers.refusals import (
    MOST_AXES,
    MOST_LAYERS,
    Budget,
    as_damage,
    damaged,
    require_shallow,
    require_small,
    unsupported,
)
from smidgen.importers.tflite.dilation import with_dilations
from smidgen.importers.tflite.tensors import DTYPES, from_bytes, names_of
from smidgen.ir.graph import blaming

CUSTOM = "CUSTOM:"
"""Before the name of an operator that is no builtin."""

_OPERATORS = names_of(tflite.BuiltinOperator)
_OPTIONS = names_of(tflite.BuiltinOptions)
_SUBGRAPH = "_subgraph_index"


def is_tflite(content: bytes) -> bool:
    return content[4:8] == b"TFL3"


def read_tflite(content: bytes) -> Network:
    with as_damage("it is truncated, or an offset in it is wrong"):
        return _Reader(content).network(0)


class _Reader:
    """The parser checks nothing, so each index and length is checked here."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._model = tflite.Model.GetRootAs(content)
        self._networks: dict[int, Network] = {}
        self._layers = Budget(MOST_LAYERS, "layers")
        self._tensors = Budget(8 * MOST_LAYERS, "tensors and uses of them")
        self._letters = Budget(2**26, "letters in its names")

    def network(self, index: int, depth: int = 0) -> Network:
        require_shallow(depth)
        if index not in self._networks:
            graph = _item(self._model, "Subgraphs", index)
            self._networks[index] = self._read_network(graph, depth)
        return self._networks[index]

    def _read_network(self, graph: Any, depth: int) -> Network:
        self._tensors.spend(graph.TensorsLength())
        self._layers.spend(graph.OperatorsLength())
        names: dict[int, str] = {-1: ""}
        variables: dict[str, Variable] = {}
        constants: dict[str, Callable[[], Tensor]] = {}
        inputs = set(_numbers(graph, "Inputs"))
        for index in range(graph.TensorsLength()):
            tensor = graph.Tensors(index)
            name = self._text(tensor.Name())
            while not name or name in variables or name in constants:
                name += f"#{index}"
            names[index] = name
            data = self._data(tensor)
            if len(data) and not tensor.IsVariable() and index not in inputs:
                constants[name] = partial(_constant, tensor, name, data)
            else:
                with blaming(Origin(name, "tensor")):
                    variables[name] = _variable(tensor)
        layers = [
            self._layer(graph.Operators(i), names, depth) for i in range(graph.OperatorsLength())
        ]
        given = {*self._names(graph, "Inputs", names), *(x for y in layers for x in y.outputs)}
        for name, variable in variables.items():
            if name not in given and (variable.is_state or 0 in (variable.shape or ())):
                constants[name] = variable.zeros
        ports = self._names(graph, "Inputs", names), self._names(graph, "Outputs", names)
        return with_dilations(Network(*ports, layers, variables, constants))

    def _layer(self, operator: Any, names: dict[int, str], depth: int) -> Layer:
        code = _item(self._model, "OperatorCodes", operator.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        kind = _OPERATORS.get(number, f"builtin {number}")
        if number == tflite.BuiltinOperator.CUSTOM:
            kind = CUSTOM + self._text(code.CustomCode())
        inputs, outputs = (self._names(operator, side, names) for side in ("Inputs", "Outputs"))
        attributes = _options(operator)
        for key in [key for key in attributes if key.endswith(_SUBGRAPH)]:
            attributes[key.removesuffix(_SUBGRAPH)] = self.network(attributes.pop(key), depth + 1)
        bodies = [body for body in attributes.values() if isinstance(body, Network)]
        assigns = kind == "ASSIGN_VARIABLE" or any(body.assigns for body in bodies)
        name = next(filter(None, (*outputs, *inputs)), kind)
        return Layer(name, kind, inputs, outputs, attributes, assigns=assigns)

    def _names(self, owner: Any, field: str, names: dict[int, str]) -> tuple[str, ...]:
        self._tensors.spend(getattr(owner, f"{field}Length")())
        indices = _numbers(owner, field)
        if missing := set(indices) - names.keys():
            raise damaged(f"it refers to tensor {min(missing)}, and has {len(names) - 1}")
        return tuple(names[index] for index in indices)

    def _data(self, tensor: Any) -> memoryview:
        if not tensor.Buffer():
            return memoryview(b"")
        buffer = _item(self._model, "Buffers", tensor.Buffer())
        if buffer.Offset() > 1:  # the data follows the flatbuffer
            if buffer.Offset() + buffer.Size() > len(self._content):
                raise damaged("it is truncated")
            return memoryview(self._content)[buffer.Offset() :][: buffer.Size()]
        return memoryview(buffer.DataAsNumpy() if buffer.DataLength() else b"")

    def _text(self, text: bytes | None) -> str:
        self._letters.spend(len(text or b""))
        return (text or b"").decode(errors="backslashreplace")


def _item(owner: Any, field: str, index: int) -> Any:
    count = getattr(owner, f"{field}Length")()
    if not 0 <= index < count:
        raise damaged(f"it refers to number {index} of its {count} {_snake_case(field)}")
    return getattr(owner, field)(index)


def _numbers(owner: Any, field: str) -> list[Any]:
    """A vector of numbers. NumPy checks that it ends within the file."""
    if not getattr(owner, f"{field}Length")():
        return []
    found: list[Any] = getattr(owner, f"{field}AsNumpy")().tolist()
    return found


def _shape(tensor: Any, field: str = "Shape") -> list[int]:
    if getattr(tensor, f"{field}Length")() > MOST_AXES:
        raise damaged(f"a tensor has more than {MOST_AXES} axes")
    return _numbers(tensor, field)


def _variable(tensor: Any) -> Variable:
    sizes = _shape(tensor, "ShapeSignature") or _shape(tensor)
    dtype, quant = DTYPES.get(tensor.Type()), None
    parameters = tensor.Quantization()
    if dtype in CODE_TYPES and parameters and parameters.ScaleLength() and parameters.Scale(0):
        if parameters.ScaleLength() > 1:
            raise unsupported("it has several scales", "quantize activations with one scale each")
        zero_point = parameters.ZeroPoint(0) if parameters.ZeroPointLength() else 0
        quant = checked_quant(parameters.Scale(0), zero_point, dtype)
    shape = tuple("" if size == -1 else size for size in sizes)
    return Variable(dtype, shape, quant, bool(tensor.IsVariable()))


def _constant(tensor: Any, name: str, data: memoryview) -> Tensor:
    """Real values, or whole numbers if it has no scale."""
    shape, parameters = _shape(tensor), tensor.Quantization()
    require_small(shape, f"the constant '{name}'")
    if tensor.Sparsity():
        raise unsupported(f"'{name}' is sparse", "convert the model without sparsity")
    values = from_bytes(data, tensor.Type(), shape, name)
    scales = _numbers(parameters, "Scale") if parameters else []
    if values.is_floating_point() or values.dtype == torch.bool or not any(scales):
        return values
    zero_points = torch.tensor(_numbers(parameters, "ZeroPoint") or [0])
    # Old converters gave a bias the axis of its layer's weights.
    axis = parameters.QuantizedDimension() if len(shape) > 1 else 0
    return dequantized(values, torch.tensor(scales), zero_points, axis)


def _options(operator: Any) -> dict[str, Any]:
    """The fields of the operator's options, by their names in the schema."""
    kind, table = _OPTIONS.get(operator.BuiltinOptionsType(), "NONE"), operator.BuiltinOptions()
    if kind == "NONE" or table is None:
        return {}
    options = getattr(tflite, kind)()
    options.Init(table.Bytes, table.Pos)
    return {
        _snake_case(field): _shape(options, field) if is_vector else getattr(options, field)()
        for field, is_vector in _fields(kind).items()
    }


@cache
def _fields(kind: str) -> dict[str, bool]:
    """The fields of a generated class, and whether each is a vector."""
    helpers = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|AsNumpy|Length|IsNone)")
    options = getattr(tflite, kind)
    names = [name for name in vars(options) if not helpers.fullmatch(name)]
    return {name: hasattr(options, f"{name}Length") for name in names}


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
