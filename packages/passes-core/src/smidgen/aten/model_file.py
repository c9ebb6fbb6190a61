"""What a TFLite or ONNX file says about its model, beyond the ATen graph that it became.

The graph takes and returns real values in the file's axis order. Its placeholders' `meta["val"]`
are its example inputs, and `meta[ORIGIN_KEY]` gives each call the name of its layer.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, GraphModule

from smidgen.ir.types import Quant

_KEY = "smidgen_model_file"


class StatePair(NamedTuple):
    """An output that is an input at the next run: their indices, and the first real values."""

    input: int
    output: int
    initial: Tensor


@dataclass(frozen=True)
class FilePort:
    """One input or output of the file.

    Attributes:
        name: Any text.
        quant: How the device's buffer holds it, uint8 included. None leaves that to the compile.
        in_float: The buffer is float32, whatever the layers beside it compute in.
    """

    name: str
    quant: Quant | None = None
    in_float: bool = False


@dataclass(frozen=True)
class ModelFile:
    """A file's ports, in the order of the graph's placeholders and of its flat outputs.

    Attributes:
        channels_last: The file has its channels last already, so that option moves no axis.
        notes: Sentences for the report.
        state: The ports that stand for the file's variables.
    """

    inputs: tuple[FilePort, ...]
    outputs: tuple[FilePort, ...]
    channels_last: bool = False
    notes: tuple[str, ...] = ()
    state: tuple[StatePair, ...] = ()

    def without_float_ports(self) -> ModelFile:
        """The same record with the compile's choice for each float port, and a note on that."""
        names = ", ".join(repr(port.name) for port in self.inputs + self.outputs if port.in_float)
        if not names:
            return self
        note = (
            f"The file has {names} in float, which this target cannot convert: the firmware "
            "does, with the header's scales and zero points."
        )
        inputs, outputs = (
            tuple(replace(port, in_float=False) for port in ports)
            for ports in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs, notes=(*self.notes, note))

    def attach(self, module: GraphModule) -> None:
        """Note the record on the graph, where every copy of it finds it."""
        module.graph.output_node().meta[_KEY] = self


def model_file_of(graph: Graph) -> ModelFile | None:
    found: ModelFile | None = graph.output_node().meta.get(_KEY)
    return found
