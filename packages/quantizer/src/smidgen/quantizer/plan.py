"""Which values are observed, which of them share an observer, and how each is quantized."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from smidgen.aten.analysis import Analysis
from smidgen.aten.registry import SPELLINGS, Role, lookup
from smidgen.aten.toolkit import (
    arguments,
    flat_outputs,
    is_float,
    picked_results,
    tensor_inputs,
)
from smidgen.quantizer.config import get_symmetric_a16w8_quantization_config
from smidgen.quantizer.settings import BOUNDARY, Choice, Settings


@dataclass(frozen=True)
class Group:
    """Values with one quantization, in the graph's order."""

    nodes: list[Node]
    spec: QuantizationSpec


@dataclass(frozen=True)
class Plan:
    """The quantization of a graph.

    Attributes:
        groups: Every observed value is in one.
        weights: For each weighted layer, how its weight is quantized.
        in_float: The calls that the settings leave in float.
    """

    groups: list[Group]
    weights: dict[Node, QuantizationSpec]
    in_float: list[Node]


def make_plan(module: GraphModule, settings: Settings) -> Plan:
    analysis = Analysis(module, settings.custom)
    choices = {node: settings.choice(node) for node in (*tensor_inputs(module), *analysis.roles)}
    leaders = _Leaders()
    for node, role in analysis.roles.items():
        for pair in _ties(node, role, analysis):
            leaders.join(*pair)
    # A layer's choice holds for what it reads and for what it writes.
    wishes: dict[Node, list[Choice]] = defaultdict(list)
    for node, choice in choices.items():
        for value in (node, *analysis.variables(node)):
            wishes[leaders.of(value)].append(choice)
    for value in (*tensor_inputs(module), *flat_outputs(module)):
        if settings.io and value in choices:
            wishes[leaders.of(value)].append(settings.io)
    wide = {leaders.of(result) for node in analysis.roles for result in _wide_results(node)}
    members: dict[Node, list[Node]] = defaultdict(list)
    for node in choices:
        if is_float(node) and node not in analysis.absorbed:
            members[leaders.of(node)].append(node)
    specs = {leader: _spec(wishes[leader], wide=leader in wide) for leader in members}
    weights = {}
    for node, role in analysis.roles.items():
        if role is Role.WEIGHTED and (config := choices[node].config):
            weights[node] = _weight_spec(node, config.weight)
    return Plan(
        [Group(members[leader], spec) for leader, spec in specs.items() if spec],
        weights,
        [node for node in analysis.roles if choices[node].config is None],
    )


def _ties(node: Node, role: Role, analysis: Analysis) -> list[tuple[Node, Node]]:
    """Pairs of values that have one quantization."""
    if node in analysis.absorbed:
        return [(node, next(iter(node.users)))]
    if role is Role.SHARED and is_float(node):
        return [(node, source) for source in analysis.variables(node) if is_float(source)]
    spelling, results = lookup(SPELLINGS, node), picked_results(node)
    return [
        (arguments(node)[argument], results[result])
        for argument, result in (spelling.ties if spelling else ())
        if result in results and arguments(node)[argument] not in analysis.constants
    ]


def _wide_results(node: Node) -> list[Node]:
    spelling, results = lookup(SPELLINGS, node), picked_results(node)
    return [results[i] for i in (spelling.wide if spelling else ()) if i in results]


def _spec(wishes: list[Choice], *, wide: bool) -> QuantizationSpec | None:
    """Between equally specific wishes the wider wins, so no layer gets less than it asked for."""
    if Choice(None, BOUNDARY) in wishes:
        return None
    specs = [(wish.priority, wish.config.activation) for wish in wishes if wish.config]
    if not specs:
        return None
    priority, spec = max(specs, key=lambda pair: (pair[0], pair[1].dtype.itemsize))
    if wide and priority < BOUNDARY and spec.dtype != torch.int16:
        return get_symmetric_a16w8_quantization_config().activation
    return spec


def _weight_spec(node: Node, spec: QuantizationSpec) -> QuantizationSpec:
    spelling = lookup(SPELLINGS, node)
    assert spelling is not None
    return spec if spec.ch_axis is None else replace(spec, ch_axis=spelling.weight_axis)


class _Leaders:
    """Disjoint sets of nodes."""

    def __init__(self) -> None:
        self._parents: dict[Node, Node] = {}

    def of(self, node: Node) -> Node:
        path = []
        while node in self._parents:
            path.append(node)
            node = self._parents[node]
        self._parents.update(dict.fromkeys(path, node))
        return node

    def join(self, a: Node, b: Node) -> None:
        if self.of(a) is not self.of(b):
            self._parents[self.of(a)] = self.of(b)
