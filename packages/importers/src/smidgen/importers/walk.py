"""Taking a network's layers through its format's table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from smidgen.errors import UnsupportedError
from smidgen.importers.network import Layer, Network
from smidgen.importers.recorder import Recorder
from smidgen.importers.refusals import (
    CUT_OR_EXPORT,
    MOST_LAYERS,
    Budget,
    as_damage,
    damaged,
    require_shallow,
)
from smidgen.importers.state import State
from smidgen.importers.table import Operator, Table
from smidgen.ir.types import Quant


@dataclass(frozen=True)
class Place:
    """Where a walk is, for the operators that need more than their inputs and attributes."""

    walk: Walk
    network: Network
    layer: Layer
    values: ChainMap[str, Any]

    def run(self, body: Network, inputs: Sequence[Any] = ()) -> tuple[Any, ...]:
        """The results of a branch, a function or one round of a loop."""
        return self.walk.run(body, inputs, self.values)

    def note(self, text: str) -> None:
        """Tell the user something about this layer, in the report."""
        self.walk.notes.append(f"Layer '{self.layer.name}' {text}")


class Walk(ABC):
    """One import. A format's subclass knows how its files quantize.

    Attributes:
        notes: Sentences for the report.
        keep_state: As in `load`.
        states: By name, what is read before it is written, and so comes from the run before.
        assigned: By name, the values of the other variables.
        initial: By name, the values that variables have before the first run.
    """

    table: ClassVar[Table]

    def __init__(self, recorder: Recorder, *, keep_state: bool) -> None:
        self.recorder = recorder
        self.notes: list[str] = []
        self.keep_state = keep_state
        self.states: dict[str, State] = {}
        self.assigned: dict[str, Tensor] = {}
        self.initial: dict[str, Tensor] = {}
        self._layers = Budget(2 * MOST_LAYERS, "layers, with its loops unrolled")

    @abstractmethod
    def input_quant(self, network: Network, name: str) -> Quant | None:
        """What the integers of one of the model's inputs mean, if they are codes."""

    @abstractmethod
    def from_port(self, real: Tensor, quant: Quant | None) -> Any:
        """An input of the model as the operators take it."""

    @abstractmethod
    def to_port(self, value: Any) -> tuple[Any, Quant | None]:
        """A result's real values, and its quantization if the file returns codes."""

    @abstractmethod
    def apply(self, at: Place, operator: Operator, inputs: list[Any]) -> tuple[Any, ...]:
        """A layer's results."""

    @abstractmethod
    def explain(self, operator: str) -> tuple[str, str]:
        """For an operator that is not in the table, what it is and a remedy; both may be empty."""

    def run(
        self, network: Network, inputs: Sequence[Any], around: ChainMap[str, Any] | None = None
    ) -> tuple[Any, ...]:
        """A network's results."""
        self.require_supported(network)
        if len(inputs) != len(network.inputs):
            raise damaged(f"a graph with {len(network.inputs)} inputs is given {len(inputs)}")
        given = dict(zip(network.inputs, inputs, strict=True))
        values = ChainMap(given) if around is None else around.new_child(given)
        require_shallow(len(values.maps))
        self._layers.spend(len(network.needed) + 1)
        caller = self.recorder.origin
        for layer in network.needed:
            self.recorder.origin = layer.origin
            with as_damage("this layer's inputs and attributes do not fit", layer.origin):
                self._run_layer(Place(self, network, layer, values))
        self.recorder.origin = caller
        return tuple(_value(name, network, values) for name in network.outputs)

    def require_supported(self, network: Network) -> None:
        """Refuse, in one message, all the operators that are not in the table."""
        if not any(layer.operator not in self.table for layer in network.needed):
            return
        uses: dict[str, list[Layer]] = {}
        for layer in _with_nested(network):
            if layer.operator not in self.table:
                uses.setdefault(layer.operator, []).append(layer)
        lines, remedies = [], []
        for name, (first, *others) in uses.items():
            kind, remedy = self.explain(name)
            where = f"layer '{first.name}'" + (f" and {len(others)} more" if others else "")
            reads = f", which reads {', '.join(map(repr, filter(None, first.inputs[:3])))}"
            lines.append(f"  {name}{kind and f' ({kind})'} in {where}{reads * any(first.inputs)}")
            remedies.append(remedy or CUT_OR_EXPORT)
        raise UnsupportedError(
            "\n".join(["the file has operators that Smidgen cannot compile:", *lines]),
            "; ".join(dict.fromkeys(remedies)),
        )

    def call(
        self, at: Place, operator: Operator, inputs: list[Any], attributes: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """The results of an entry's function."""
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        place = {"at": at} if "at" in operator.parameters else {}
        results = operator.convert(*inputs, **attributes, **place)
        return results if isinstance(results, tuple) else (results,)

    def _run_layer(self, at: Place) -> None:
        layer = at.layer
        for name in layer.captured:  # a nested network does not see this one's constants
            _value(name, at.network, at.values)
        inputs = [_value(name, at.network, at.values) if name else None for name in layer.inputs]
        results = self.apply(at, self.table[layer.operator], inputs)
        for index, name in enumerate(layer.outputs):
            if index < len(results):
                at.values[name] = results[index]
            elif name in at.network.reads:
                raise UnsupportedError(f"its output '{name}' is not supported", CUT_OR_EXPORT)


def _value(name: str, network: Network, values: ChainMap[str, Any]) -> Any:
    if name in network.constants and name not in values.maps[0]:
        with as_damage(f"the constant '{name}' cannot be read"):
            values[name] = network.constants[name]()
    if name not in values:
        raise damaged(f"nothing gives '{name}' a value")
    return values[name]


def _with_nested(network: Network) -> list[Layer]:
    """The needed layers, and those of their branches and bodies."""
    layers, seen = list(network.needed), {id(network)}
    for layer in layers:  # which grows
        for body in layer.attributes.values():
            if isinstance(body, Network) and id(body) not in seen:
                seen.add(id(body))
                layers += body.needed
    return layers
