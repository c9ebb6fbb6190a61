"""What the rounding in each unit does to the outputs, estimated for all units at once.

The layer where an error first shows is often not the one that matters. So each unit's typed nodes
are run on the float model's own values, which gives the error that this unit alone makes. One
backward pass through the float model then says how much of each such error reaches the outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.aten.spellings.suppression import SUPPRESSION
from smidgen.aten.toolkit import is_float, is_op, run_call, tensor_inputs
from smidgen.ir.graph import operands, type_of
from smidgen.ir.op import Op
from smidgen.ir.types import Value
from smidgen.quantizer.calibrate.calibrated import Variant
from smidgen.quantizer.calibrate.keeping import Sample, spread
from smidgen.quantizer.check.result import Result
from smidgen.quantizer.check.self_check import SelfCheck
from smidgen.quantizer.check.trials import Kind
from smidgen.quantizer.precision.units import Unit

_WORST, _OTHERS = 3, 5
"""How many of the samples that fared worst are looked at, and how many from all over."""

_THOROUGH_OTHERS, _THOROUGH_PROJECTIONS = 16, 8
"""On eight published image models, twice as many of both chose layers that were at most 0.2 dB
better, and half of either chose layers up to 0.9 dB worse."""

_STEPS = ("step", "sign", "floor", "ceil", "round", "trunc")
"""Functions with no slope, through which no gradient comes back."""

_UNEXPLAINED = 1e-4
"""The share of a unit's own relative error that counts even where the gradient sees none of it."""


class _Witness(NamedTuple):
    """A sample with `Comparison.weights`, scaled by how many samples it stands for."""

    sample: Sample
    weights: dict[int, Tensor]
    identity: int | None


def estimate_harm(
    check: SelfCheck,
    base: Result,
    units: Sequence[Unit],
    variants: Sequence[Variant],
    *,
    thorough: bool = False,
) -> list[dict[Unit, float]]:
    """For each variant and unit: the outputs' ratio of noise to signal if only it were rounded.

    `thorough` is for errors that are the same at each pixel, as those of coarse weights are. They
    add up or cancel by chance, so it takes more samples, and several projections of each.
    """
    outputs = sum(type_of(node).numel for node in variants[0].graph.outputs)
    projections = min(outputs, _THOROUGH_PROJECTIONS) if thorough else 1
    results = [node for unit in units for node in unit.results]
    gradients = _Gradients(check, results, projections)
    totals = [dict.fromkeys(results, 0.0) for _ in variants]
    witnesses = _witnesses(check, base, _THOROUGH_OTHERS if thorough else _OTHERS)
    for sample, weights, identity in witnesses:
        values, projected = gradients.run(sample, weights)
        for variant, total in zip(variants, totals, strict=True):
            errors = _own_errors(variant, sample, values, variant.saturating_without(identity))
            for node, error in errors.items():
                slopes = [each[node] for each in projected if node in each]
                total[node] += _harm(values[node], error, slopes, len(witnesses))
    return [{unit: sum(total[x] for x in unit.results) for unit in units} for total in totals]


def _witnesses(check: SelfCheck, base: Result, from_all_over: int) -> list[_Witness]:
    """From the first trial, last to first, and from the probes."""
    trial = check.trials.first
    samples, weights, ranked = trial.samples, check.weights(trial), check.worst_first(base)
    others = spread(ranked[_WORST:], from_all_over)
    stands_for = dict.fromkeys(ranked[:_WORST], 1.0)
    stands_for |= {place: len(ranked[_WORST:]) / len(others) for place in others}
    identities = dict(trial.left_out)
    witnesses = [
        _Witness(samples[at], _scaled(weights, at, stands_for[at]), identities.get(at))
        for at in sorted(stands_for, reverse=True)
    ]
    for probes in (each for each in check.trials.each if each.kind is Kind.PROBES):
        places, weights = spread(range(len(probes.samples)), _OTHERS), check.weights(probes)
        count = len(probes.samples) / len(places)
        witnesses += [_Witness(probes.samples[x], _scaled(weights, x, count), None) for x in places]
    return witnesses


def _scaled(weights: Mapping[int, Tensor], place: int, factor: float) -> dict[int, Tensor]:
    return {at: each[place] * factor for at, each in weights.items()}


def _harm(value: Tensor, error: Tensor, slopes: Sequence[Tensor], witnesses: int) -> float:
    noise = float(error.square().sum())
    signal = float(value.double().square().sum())
    relative = noise / max(signal, noise) / witnesses if noise else 0.0
    if not slopes:
        return relative
    effects = [(slope * error).nan_to_num(0, 1e30, -1e30) for slope in slopes]
    # The first sum sees errors that add up, such as a bias; the second is far less noisy.
    along = fmean(float(effect.sum().square() + effect.square().sum()) / 2 for effect in effects)
    return along + _UNEXPLAINED * relative


class _Gradients:
    """Of seeded random projections of the outputs, whose square is their weighted error's."""

    def __init__(self, check: SelfCheck, wanted: Sequence[Node], projections: int) -> None:
        self._check, self._analysis, self._wanted = check, check.analysis, wanted
        self._inputs = tensor_inputs(check.module)
        self._random = torch.Generator().manual_seed(0)
        self._carried: list[dict[int, Tensor]] = [{} for _ in range(projections)]
        self._before_steps = [
            source
            for node in check.analysis.roles
            if self._is_step(node)
            for source in check.analysis.variables(node)
            if is_float(source)
        ]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def run(
        self, sample: Sample, weights: Mapping[int, Tensor]
    ) -> tuple[dict[Node, Tensor], list[dict[Node, Tensor]]]:
        """The wanted values and their slopes. Give the samples of a stream from last to first."""
        values = self._forward(sample)
        projected = [self._backward(values, weights, carried) for carried in self._carried]
        return {x: values[x].detach() for x in self._wanted}, projected

    def _backward(
        self, values: Mapping[Node, Any], weights: Mapping[int, Tensor], carried: dict[int, Tensor]
    ) -> dict[Node, Tensor]:
        """`carried` has the state's slopes from the next step, and gets this step's."""
        outputs = self._check.outputs
        seeds = [(outputs[at], self._signs(own) * own.sqrt()) for at, own in weights.items()]
        seeds += [(outputs[at], slope) for at, slope in carried.items()]
        for node in self._before_steps:  # what a decision is made from counts as an output
            size = values[node].detach().norm().clamp(min=1e-30)
            seeds.append((node, self._signs(values[node]) / size))
        ends = [(values[x], seed) for x, seed in seeds if x in values and is_float(x)]
        sources = [x for x in (*self._wanted, *self._inputs) if is_float(x)]
        try:
            projection = sum((end.flatten() * seed.flatten()).sum() for end, seed in ends)
            tensors = [values[x] for x in sources]
            found = torch.autograd.grad(
                torch.as_tensor(projection), tensors, retain_graph=True, materialize_grads=True
            )
            slopes = dict(zip(sources, found, strict=True))
        except RuntimeError:  # a custom op need not have a gradient: its own errors rank them then
            slopes = {}
        for at, back in self._check.runner.feedback.items():
            if self._inputs[at] in slopes:
                carried[back] = slopes[self._inputs[at]].nan_to_num(0, 0, 0)
        return slopes

    def _forward(self, sample: Sample) -> dict[Node, Any]:
        values: dict[Node, Any] = {}

        def value_of(node: Node) -> Any:
            found = values[node] if node in values else self._analysis.constants.value(node)
            return found.clone() if torch.is_tensor(found) and found.is_inference() else found

        for node, tensor in zip(self._inputs, sample, strict=True):
            values[node] = tensor.clone().requires_grad_(is_float(node))
        for node in self._analysis.roles:
            result = run_call(node, value_of)
            values[node] = self._check.prepared.model.standard(node, result)
            if is_float(node) and not values[node].requires_grad:
                values[node] = values[node].detach().requires_grad_()
        return values

    def _is_step(self, node: Node) -> bool:
        step = self._analysis.steps.get(node)
        decides = isinstance(node.meta.get("val"), Tensor) and not is_float(node)
        decides = decides or is_op(node, SUPPRESSION)
        return decides or (step is not None and step.function in _STEPS)

    def _signs(self, like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=self._random) * 2.0 - 1


def _own_errors(
    variant: Variant, sample: Sample, exact: Mapping[Node, Tensor], saturate: Callable[..., Tensor]
) -> dict[Node, Tensor]:
    """Run the typed graph, with each of these values put right as soon as it is computed.

    Args:
        saturate: Limits a value to the range that it would have without this sample.
    """
    graph = variant.graph
    stands_for = {variant.values[node]: node for node in reversed(list(exact))}
    inputs = map(saturate, (x for x in variant.values if x.op == "placeholder"), sample)
    buffers = zip(graph.inputs, graph.encode(list(inputs)), strict=True)
    values: dict[Node, Any] = {x: Value(buffer, type_of(x).quant) for x, buffer in buffers}
    errors = {}
    for typed, op in graph.ops(Op):
        value = values[typed] = op(*(values[x] for x in operands(typed)))
        if node := stands_for.get(typed):
            right, gain = exact[node].double(), variant.gains.get(node, 1.0)
            found = saturate(node, value.real.reshape(right.shape) / gain)
            errors[node] = (found - right).nan_to_num(0, 0, 0)
            real = (right * gain).reshape(value.data.shape)
            data = value.quant.quantize(real) if value.quant else real.to(value.data.dtype)
            values[typed] = Value(data, value.quant)
    return errors
