"""From whatever the user calls a model to a flat ATen graph of fixed sizes that is ours to edit."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from smidgen.aten import working_copy
from smidgen.aten.canonical import canonicalize
from smidgen.aten.editor import TRACING
from smidgen.aten.mutation import AliasedWriteError, bypass_written_dropouts
from smidgen.aten.ports import structures
from smidgen.aten.qdq import is_converted
from smidgen.aten.toolkit import (
    dtype_of,
    input_name,
    is_dynamic,
    shape_of,
    tensor_inputs,
    trace_origin,
)
from smidgen.errors import SmidgenError
from smidgen.ir.signature import Port, Signature
from smidgen.quantizer.hidden_state import require_no_hidden_state
from smidgen.quantizer.settings import remember_names

MOST_NODES = 50_000
MOST_ELEMENTS = 2**26
MOST_PARAMETERS = 2**28


@dataclass
class Captured:
    """A model as a canonical graph.

    Attributes:
        module: The graph. It shares its weights with the model, so they are never written to.
        converted: Whether it came already quantized.
        example: The example inputs, where there are real ones.
        notes: For the report.
    """

    module: GraphModule
    converted: bool
    example: list[Tensor] | None
    notes: list[str] = field(default_factory=list)

    @property
    def ports(self) -> list[Port]:
        inputs = tensor_inputs(self.module)
        return [Port(input_name(node), shape_of(node), node.meta["val"].dtype) for node in inputs]


def capture(model: Any, example_inputs: Any, keep: Collection[object] = ()) -> Captured:
    """Export `model` if it is not yet. The operators in `keep` are not decomposed."""
    with using_torch_tracers():
        captured = _capture(model, example_inputs, keep)
        if not isinstance(model, ExportedProgram | GraphModule):
            require_no_hidden_state(model, *_as_arguments(example_inputs))
    return captured


@contextmanager
def using_torch_tracers() -> Iterator[None]:
    """One thread at a time, without the warnings that PyTorch gives about its own code."""
    with TRACING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(_flat_weights|LeafSpec)")
        yield


def _capture(model: Any, example_inputs: Any, keep: Collection[object]) -> Captured:
    args, kwargs = _as_arguments(example_inputs)
    if isinstance(model, ExportedProgram):
        program: ExportedProgram | None = model
        if example_inputs is None and model.example_inputs:
            args, kwargs = model.example_inputs
    else:
        program = None if _is_exported(model) else _export(model, args, kwargs)
    module = program.module(check_guards=False) if program else model
    try:
        return _canonical(module, args, kwargs, keep, exported=program is not None)
    except AliasedWriteError:  # rare, and PyTorch's general answer takes seconds
        program = _functional(program or _export(model, args, kwargs), args, kwargs)
        return _canonical(program.module(check_guards=False), args, kwargs, keep, exported=True)


def _functional(program: ExportedProgram, args: Any, kwargs: Any) -> ExportedProgram:
    module = program.module(check_guards=False)
    if bypass_written_dropouts(module):
        module.recompile()
        program = _export(module, args, kwargs)
    functional: ExportedProgram = program.run_decompositions({})
    return functional


def _as_arguments(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    example_inputs = pytree.tree_map_only(np.ndarray, _from_numpy, example_inputs)
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs), {}
    return (() if example_inputs is None else (torch.as_tensor(example_inputs),)), {}


def _from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """NumPy's default is float64, and a model's float32."""
    tensor = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    return tensor.float() if tensor.is_floating_point() else tensor


def _is_exported(model: Any) -> bool:
    if not isinstance(model, GraphModule):
        return False
    inputs = tensor_inputs(model)
    return bool(inputs) and not model.graph.find_nodes(op="call_method")


def _export(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedProgram:
    if isinstance(model, torch.jit.ScriptModule) or not isinstance(model, torch.nn.Module):
        raise SmidgenError(
            f"the model is a {type(model).__name__}",
            "give the nn.Module itself with its weights loaded, or an ExportedProgram",
        )
    if not args and not kwargs:
        raise SmidgenError(
            "an nn.Module needs example inputs", "pass a tuple of tensors as forward() takes them"
        )
    _require_few_parameters(model)
    logging.getLogger("smidgen").info("Exporting")
    # One tensor passed twice would be traced as one input.
    args, kwargs = pytree.tree_map_only(Tensor, _fresh, (args, kwargs))
    try:
        return torch.export.export(model, args, kwargs, strict=False)
    except Exception as error:  # the user's forward() can raise anything
        first_line = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise SmidgenError(
            f"torch.export cannot trace the model: {first_line}",
            "check that model(*example_inputs) runs, and that no Python branch depends on a "
            "tensor's values",
        ) from error


def _fresh(tensor: Tensor) -> Tensor:
    _require_few_elements(tensor.shape, "an example input")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _canonical(
    module: GraphModule, args: Any, kwargs: Any, keep: Collection[object], *, exported: bool
) -> Captured:
    _require_few_parameters(module)
    if len(module.graph.nodes) > MOST_NODES:
        raise SmidgenError(
            f"the graph has {len(module.graph.nodes):,} nodes, above the limit of {MOST_NODES:,}",
            "use nn.LSTM or nn.GRU instead of a Python loop over time, or split the model",
        )
    inputs, converted = tensor_inputs(module), is_converted(module)
    dynamic = any(map(is_dynamic, inputs))
    example = None
    if args or kwargs:
        ports = tuple(Port(input_name(node), (), torch.float32) for node in inputs)
        example = Signature(ports, (), structures(module)[0]).flatten_inputs(args, kwargs)
        for node, tensor in zip(inputs, example, strict=True):
            _require_fit(node.name, shape_of(node), tuple(tensor.shape))
    known = exported and not dynamic and not converted
    copy = working_copy(module, example if dynamic else None, shapes_known=known)
    for node in copy.graph.nodes:
        if dtype_of(node) and node.op != "get_attr":
            _require_few_elements(shape_of(node), str(trace_origin(node)))
    remember_names(copy)
    captured = Captured(canonicalize(copy, keep), converted, example)
    if dynamic:
        sizes = ", ".join(f"{port.name} {port.shape}" for port in captured.ports)
        captured.notes.append(f"Dynamic shapes take their sizes from the example input: {sizes}.")
    return captured


def _require_fit(name: str, exported: tuple[Any, ...], given: tuple[int, ...]) -> None:
    pairs = zip(exported, given, strict=False)
    if len(exported) != len(given) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise SmidgenError(
            f"the example for '{name}' has shape {given}, but it was exported for {exported}",
            "leave the example inputs out, or export the model with them",
        )


def _require_few_parameters(model: torch.nn.Module) -> None:
    count = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
    if count > MOST_PARAMETERS:
        raise SmidgenError(
            f"the model has {count:,} parameters, above the limit of {MOST_PARAMETERS:,}",
            "use a smaller model",
        )


def _require_few_elements(shape: Collection[int], what: str) -> None:
    if math.prod(shape) > MOST_ELEMENTS:
        raise SmidgenError(
            f"{what} has {math.prod(shape):,} elements, above the limit of {MOST_ELEMENTS:,}",
            "export the model with a batch of 1, or a smaller input",
        )
