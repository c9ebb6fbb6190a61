"""The walk through a TFLite file, in which each tensor declares its own quantization."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from smidgen.importers.network import Network
from smidgen.importers.quantization import quant_of, reinterpreted, rounded
from smidgen.importers.refusals import unsupported
from smidgen.importers.table import Operator
from smidgen.importers.tflite.operators import TABLE, recurrent
from smidgen.importers.tflite.operators.elementwise import activation
from smidgen.importers.tflite.reader import CUSTOM
from smidgen.importers.walk import Place, Walk
from smidgen.ir.types import Quant

_ACTIVATION = "fused_activation_function"


class TfliteWalk(Walk):
    table = TABLE

    def input_quant(self, network: Network, name: str) -> Quant | None:
        return network.variables[name].quant

    def from_port(self, real: Tensor, quant: Quant | None) -> Any:
        return real

    def to_port(self, value: Any) -> tuple[Any, Quant | None]:
        return value, quant_of(value)

    def explain(self, operator: str) -> tuple[str, str]:
        if operator.startswith(f"{CUSTOM}Flex"):
            return "a Flex operator", "convert the model with TFLITE_BUILTINS alone"
        if operator == f"{CUSTOM}ethos-u":
            return "Vela's output", "give the file as it was before Vela"
        return "a custom operator" if operator.startswith(CUSTOM) else "", ""

    def apply(self, at: Place, operator: Operator, inputs: list[Any]) -> tuple[Any, ...]:
        options, variables = at.layer.attributes, at.network.variables
        has_state = any(name in variables and variables[name].is_state for name in at.layer.inputs)
        if has_state and at.layer.operator not in recurrent.table:
            raise unsupported("it reads the state of a recurrent layer")
        quants = [variables[x].quant if x in variables else None for x in at.layer.outputs]
        if operator.keeps_codes and quants[0] and (given := quant_of(inputs[0])):
            inputs = [reinterpreted(inputs[0], given, quants[0]), *inputs[1:]]
        wanted = {name: value for name, value in options.items() if name in operator.parameters}
        results = self.call(at, operator, inputs, wanted)
        if _ACTIVATION not in operator.parameters and options.get(_ACTIVATION):
            results = tuple(map(activation(options[_ACTIVATION]), results))
        pairs = zip(results, quants, strict=False)
        return tuple(rounded(x.float(), quant) if quant else x for x, quant in pairs)
