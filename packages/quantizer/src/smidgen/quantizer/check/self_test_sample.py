"""The sample of `<name>_self_test`, whose results must depend on every layer's weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.errors import SmidgenError
from smidgen.ir.graph import TypedGraph, origin_of, type_of
from smidgen.ir.ops.embedding import noise_limit
from smidgen.ir.ops.weighted import Weighted
from smidgen.ir.state import run_steps, self_test_steps, visible_inputs
from smidgen.quantizer.calibrate.keeping import spread

_TRIED_SAMPLES = 3
_TRIED_LAYERS = 32
"""Each takes a run of the whole graph."""

_NOISE_SIZES = (1.0, 1 / 16, 16.0)
_FLOAT_SHARE = 0.01
"""A float result has changed, beyond the self-test's tolerance, by this share of its size."""


def self_test_sample(graph: TypedGraph, real: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    """The first of the user's samples, or else noise, that notices each layer being erased.

    If none notices all, the graph gets a note.
    """
    layers = spread([node for node, _ in graph.ops(Weighted)], _TRIED_LAYERS)
    tried = []
    usable = [x for x in spread(real, _TRIED_SAMPLES) if _varies(x) and _stays_valid(graph, x)]
    for sample in (*usable, *_noises(graph)):
        results = _run(graph, sample)
        missed = [x for x in layers if not _differ(results, _run(_erased(graph, x), sample))]
        if not missed:
            return sample
        tried.append((missed, sample))
    missed, sample = min(tried, key=lambda each: len(each[0]))
    graph.notes.append(
        f"No sample was found on which the weights of {origin_of(missed[0])} change the result, "
        "so the self-test does not cover them."
    )
    return sample


def _varies(sample: Sequence[Tensor]) -> bool:
    return any(x.min() < x.max() or (x.numel() == 1 and x.any()) for x in sample)


def _stays_valid(graph: TypedGraph, sample: Sequence[Tensor]) -> bool:
    """A stream's steps turn the sample, which can bring an index to a table that is too small."""
    try:
        _run(graph, sample)
    except SmidgenError:
        return False
    return True


def _noises(graph: TypedGraph) -> Iterator[list[Tensor]]:
    generator = torch.Generator().manual_seed(0)
    ports = zip(graph.signature.inputs, map(type_of, graph.inputs), strict=True)
    visible = visible_inputs(graph.signature, ports)
    for size in _NOISE_SIZES:
        buffers = []
        for port, stored in visible:
            if stored.is_float and port.dtype.is_floating_point:
                buffers.append(size * torch.rand(stored.shape, generator=generator))
                continue
            is_real = stored.quant and port.dtype.is_floating_point
            low, high = stored.q.limits if is_real else (0, noise_limit(graph, port, stored) - 1)
            codes = torch.randint(low, high + 1, stored.shape, generator=generator)
            buffers.append(codes.to(stored.dtype))
        yield buffers


def _erased(graph: TypedGraph, layer: Node) -> TypedGraph:
    copy = graph.copy()
    node = list(copy.graph.nodes)[list(graph.graph.nodes).index(layer)]
    op = node.target
    assert isinstance(op, Weighted)
    node.target = replace(op, weights=replace(op.weights, values=op.weights.values * 0))
    return copy


def _run(graph: TypedGraph, sample: Sequence[Tensor]) -> list[Tensor]:
    steps = self_test_steps(graph.signature, sample)
    return [x for results in run_steps(graph.signature, graph.execute, steps) for x in results]


def _differ(right: Sequence[Tensor], other: Sequence[Tensor]) -> bool:
    def changed(a: Tensor, b: Tensor) -> bool:
        if not a.is_floating_point():
            return not a.equal(b)
        return bool(((a - b).abs() > _FLOAT_SHARE * a.abs().max()).any())

    return any(map(changed, right, other))
