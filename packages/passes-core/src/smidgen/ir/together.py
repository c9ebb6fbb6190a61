"""Running the reference on several samples, so that a loop takes its steps once for them all.

A loop's body works on a few numbers, so its time is that of Python's calls, whatever their size.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.ir.graph import Interpreter, TypedGraph, operands, type_of, types_of
from smidgen.ir.ops import Scan
from smidgen.ir.types import Value

_MOST_AT_ONCE = 64
"""Each sample's live values are held meanwhile."""

Buffers = Sequence[Tensor]


def execute_each(graph: TypedGraph, samples: Sequence[Buffers]) -> list[list[Tensor]]:
    """What `graph.execute` gives for each sample's input buffers."""
    if len(samples) < 2 or not graph.ops(Scan):
        return [*map(Interpreter(graph).run, samples)]
    groups = (samples[i : i + _MOST_AT_ONCE] for i in range(0, len(samples), _MOST_AT_ONCE))
    return [outputs for group in groups for outputs in _layer_by_layer(graph, group)]


def _layer_by_layer(graph: TypedGraph, samples: Sequence[Buffers]) -> list[list[Tensor]]:
    values: dict[Node, list[Any]] = {
        node: [Value(buffers[index], type_of(node).quant) for buffers in samples]
        for index, node in enumerate(graph.inputs)
    }
    for node, op, sources, read_last in Interpreter(graph).plan:
        given = [[values[x][i] for x in sources] for i in range(len(samples))]
        together = _scanned_together(node, op, given) if isinstance(op, Scan) else None
        values[node] = together or [op(*inputs) for inputs in given]
        for source in read_last:
            del values[source]
    return [[values[x][i].data.contiguous() for x in graph.outputs] for i in range(len(samples))]


def _scanned_together(
    node: Node, scan: Scan, given: Sequence[Sequence[Value]]
) -> list[tuple[Value, ...]] | None:
    """None if the body has an op that looks at its data, which `vmap` does not allow."""
    quants = [type_of(source).quant for source in operands(node)]

    def one_sample(*tensors: Tensor) -> list[Tensor]:
        return [result.data for result in scan(*map(Value, tensors, quants))]

    stacked = [torch.stack([value.data for value in each]) for each in zip(*given, strict=True)]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # for that one call
            results = torch.vmap(one_sample)(*stacked)
    except RuntimeError:
        return None
    result_quants = [result.quant for result in types_of(node)]
    return [tuple(map(Value, own, result_quants)) for own in zip(*results, strict=True)]
