"""From a path to a module."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from smidgen.aten import FilePort, ModelFile, StatePair
from smidgen.aten.qdq import is_converted
from smidgen.errors import Origin, SmidgenError, UnsupportedError
from smidgen.importers import SUFFIXES, arguments
from smidgen.importers.finishing import finish
from smidgen.importers.network import Network
from smidgen.importers.onnx.reader import read_onnx
from smidgen.importers.onnx.walk import OnnxWalk
from smidgen.importers.quantization import rounded
from smidgen.importers.recorder import Recorder, is_known
from smidgen.importers.refusals import MOST_FILE_BYTES, as_damage, damaged, unsupported
from smidgen.importers.tflite.reader import is_tflite, read_tflite
from smidgen.importers.tflite.walk import TfliteWalk
from smidgen.importers.walk import Walk
from smidgen.ir.graph import blaming
from smidgen.ir.types import Quant

_Port = tuple[str, Tensor, Quant | None]


def load_file(
    path: str | os.PathLike[str],
    shapes: Mapping[str, Sequence[int]],
    constants: Mapping[str, Any],
    outputs: Sequence[str] | None,
    *,
    keep_state: bool,
) -> GraphModule:
    network, kind = _read(Path(path))
    recorder = Recorder()
    walk = kind(recorder, keep_state=keep_state)
    arguments.require_names([*shapes, *constants], network.inputs, "input")
    if outputs is not None:
        network = arguments.cut(network, outputs)
    if not network.outputs:
        raise damaged("its graph has no outputs")
    walk.require_supported(network)
    with recorder.recording():
        values, inputs = _enter(walk, network, shapes, constants)
        results = _leave(walk, network, walk.run(network, values))
        pairs = []
        for name, state in walk.states.items():
            pairs.append(StatePair(len(inputs), len(results), state.initial))
            inputs.append((name, state.entering, state.quant))
            results.append((f"next {name}", state.current, state.quant))
        module = finish(recorder, [real for _, real, _ in results], walk.notes)
    quantized = is_converted(module)
    ModelFile(
        tuple(_file_port(port, quantized=quantized) for port in inputs),
        tuple(_file_port(port, quantized=quantized) for port in results),
        channels_last=isinstance(walk, TfliteWalk),
        notes=tuple(dict.fromkeys(walk.notes)),
        state=tuple(pair._replace(initial=pair.initial.clone()) for pair in pairs),
    ).attach(module)
    return module


def _read(path: Path) -> tuple[Network, type[Walk]]:
    if not path.is_file():
        raise SmidgenError(f"there is no file {path}", "check the path")
    if path.stat().st_size > MOST_FILE_BYTES:
        raise SmidgenError(
            f"{path} is larger than the limit of {MOST_FILE_BYTES:,} bytes", "use a smaller model"
        )
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SmidgenError(f"cannot read {path}: {error.strerror}", "check the file") from error
    if content.startswith(b"version https://git-lfs"):
        raise SmidgenError(f"{path} is a Git LFS pointer, not the model", "run git lfs pull")
    if is_tflite(content):
        return read_tflite(content), TfliteWalk
    if path.suffix.lower() == ".onnx":
        return read_onnx(content, path.parent), OnnxWalk
    if path.suffix.lower() == ".tflite":
        raise damaged("it does not begin as a TFLite file does")
    raise SmidgenError(
        f"{path} is no TFLite or ONNX file", f"give a file that ends in {' or '.join(SUFFIXES)}"
    )


def _enter(
    walk: Walk, network: Network, shapes: Mapping[str, Sequence[int]], constants: Mapping[str, Any]
) -> tuple[list[Any], list[_Port]]:
    """A value for each of the network's inputs, and the ports of those that are not frozen."""
    declared = {name: network.variables[name].shape for name in network.inputs}
    quants, dtypes, frozen = {}, {}, {}
    for name in network.inputs:
        with as_damage("its quantization cannot be read", Origin(name, "input")):
            quants[name] = walk.input_quant(network, name)
            dtypes[name] = _real_dtype(network.variables[name].dtype, quants[name])
        if name in constants:
            value = constants[name]
            frozen[name] = arguments.constant_input(name, value, declared[name], dtypes[name])
    given = {name: x.shape for name, x in frozen.items() if x.dim() or not declared[name]}
    fixed = arguments.input_shapes(declared, {**shapes, **given}, walk.notes)
    values, ports = [], []
    for name in network.inputs:
        walk.recorder.origin = Origin(name, "input")
        if name in frozen:
            real = frozen[name].expand(fixed[name])
        else:
            real = walk.recorder.add_input(fixed[name], dtypes[name])
            ports.append((name, real, quants[name]))
        values.append(walk.from_port(rounded(real, quants[name]), quants[name]))
    return values, ports


def _real_dtype(declared: torch.dtype | None, quant: Quant | None) -> torch.dtype:
    if declared is None or (declared == torch.uint16 and not quant):
        raise unsupported("its type is not supported", "export the model with float inputs")
    return torch.float32 if quant else declared


def _leave(walk: Walk, network: Network, values: Sequence[Any]) -> list[_Port]:
    ports = []
    for name, value in zip(network.outputs, values, strict=True):
        real, quant = walk.to_port(value)
        with blaming(Origin(name, "output")):
            if not isinstance(real, Tensor):
                raise unsupported("it is a sequence, not a tensor")
        ports.append((name, real, quant))
    return ports


def _file_port(port: _Port, *, quantized: bool) -> FilePort:
    """A quantized file fixes its buffers. Those of a float file are chosen as for any model."""
    name, real, quant = port
    if not real.numel() and not is_known(real):
        raise UnsupportedError(
            f"the model's input or output '{name}' has no elements: {tuple(real.shape)}",
            "check any shapes that you gave, or leave it out with constants or outputs",
        )
    return FilePort(name, quant, in_float=quantized and not quant and real.is_floating_point())
