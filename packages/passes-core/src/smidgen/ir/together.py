"""Running the reference on several samples together, with one call of each op for them all.

Most layers of a small model have so few numbers that their time is that of Python's calls.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.ir.graph import Interpreter, TypedGraph, operands, type_of, types_of
from smidgen.ir.op import Op
from smidgen.ir.ops import Item, Scan
from smidgen.ir.types import Value

_MOST_SAMPLES = 64

_MOST_ELEMENTS, _MOST_MACS = 1 << 20, 1 << 26
"""Of one op on all samples. Larger calls gain nothing, and their copies take much memory."""

Buffers = Sequence[Tensor]


def execute_each(graph: TypedGraph, samples: Sequence[Buffers]) -> list[list[Tensor]]:
    """What `graph.execute` gives for each sample's input buffers."""
    count = min(len(samples), _samples_at_once(graph))
    if count < 2:
        return [*map(Interpreter(graph).run, samples)]
    groups = (samples[first : first + count] for first in range(0, len(samples), count))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # in that one torch call
        return [outputs for group in groups for outputs in _op_by_op(graph, group)]


def _samples_at_once(graph: TypedGraph) -> int:
    counts = [_MOST_SAMPLES]
    for node, op in graph.ops(Op):
        sources = [kind for source in operands(node) for kind in types_of(source)]
        counts += [_MOST_ELEMENTS // max(kind.numel, 1) for kind in (*sources, *types_of(node))]
        if not isinstance(op, Scan):  # whose calls are those of single steps
            counts.append(_MOST_MACS // max(op.macs(*sources), 1))
    return min(counts)


def _op_by_op(graph: TypedGraph, samples: Sequence[Buffers]) -> list[list[Tensor]]:
    # Each node's results, with the samples along a new first axis.
    stacked: dict[Node, Sequence[Tensor]] = {
        node: [torch.stack([buffers[index] for buffers in samples])]
        for index, node in enumerate(graph.inputs)
    }
    for node, op, sources, read_last in Interpreter(graph).plan:
        if isinstance(op, Item):
            stacked[node] = [stacked[sources[0]][op.index]]
        else:
            inputs = [stacked[source][0] for source in sources]
            stacked[node] = _for_each_sample(node, op, inputs, len(samples))
        for source in read_last:
            del stacked[source]
    outputs = [stacked[node][0].contiguous() for node in graph.outputs]
    return [[output[index] for output in outputs] for index in range(len(samples))]


def _for_each_sample(node: Node, op: Op, inputs: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    quants = [type_of(source).quant for source in operands(node)]

    def for_one(*tensors: Tensor) -> list[Tensor]:
        result = op(*map(Value, tensors, quants))
        return [result.data] if isinstance(result, Value) else [each.data for each in result]

    if not inputs:
        return [result.expand(count, *result.shape) for result in for_one()]
    if op.is_pure:
        with suppress(RuntimeError):  # vmap refuses an op that looks at its data
            return list(torch.vmap(for_one)(*inputs))
    return [torch.stack(results) for results in zip(*map(for_one, *inputs), strict=True)]
