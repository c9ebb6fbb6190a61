"""Which nodes of a region should switch their axis order: a minimum cut.

A permute is needed when some user wants a layout and the producer gives another. Each such
condition is an edge between the nodes that switch and those that stay, with the permute's cost as
its capacity.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import NamedTuple

from torch.fx import Node

from smidgen.passes.layout.borders import Layout, Switch, Values

_BYTE = 2**32
"""Bytes moved decide. Between equals, the number of permutes does, free ones included."""

_SWITCHED, _STAYING = "switched", "staying"


class _Need(NamedTuple):
    """One permute that may be needed.

    Attributes:
        cost: Its cost.
        producer: Gives the layout itself if it stays (`given` 0) or switches (1), or never (None).
        always: Whether some user wants the layout in any case.
        staying: The users that want it if they stay.
        switched: Those that want it if they switch.
    """

    cost: int
    producer: Node
    given: int | None
    always: bool
    staying: list[Node]
    switched: list[Node]

    def arises(self, switched: Collection[Node]) -> bool:
        return self.given != int(self.producer in switched) and (
            self.always
            or any(user not in switched for user in self.staying)
            or any(user in switched for user in self.switched)
        )


def best_switches(values: Values) -> dict[Node, Switch]:
    """The switches that lower the cost most; none if it cannot fall."""
    needs = list(_needs(values))

    def cost(switched: Collection[Node]) -> int:
        return sum(need.cost for need in needs if need.arises(switched))

    before, chosen = cost(()), set(values.switches)
    if not cost(chosen) < min(before, _BYTE):  # in most networks the whole region is best
        chosen &= _minimum_cut(needs, values.switches)
    if cost(chosen) >= before:
        return {}
    return {node: switch for node, switch in values.switches.items() if node in chosen}


def _needs(values: Values) -> Iterator[_Need]:
    for root, (producer, uses) in values.computed.items():
        levels: list[tuple[int, Callable[[Layout], Hashable]]] = [
            (values.dialect.nbytes(root) * _BYTE, lambda layout: layout.memory),
            (1, lambda layout: (layout.memory, layout.shape)),
        ]
        for cost, key in levels:
            gives = key(producer.staying), key(producer.switched)
            wants: dict[Hashable, tuple[list[Node], ...]] = defaultdict(lambda: ([], [], []))
            for end, _ in uses:
                staying, switched = key(end.staying), key(end.switched)
                if staying == switched:
                    wants[staying][0].append(end.node)
                else:
                    wants[staying][1].append(end.node)
                    wants[switched][2].append(end.node)
            for layout, (always, *sometimes) in wants.items():
                if gives != (layout, layout):
                    given = gives.index(layout) if layout in gives else None
                    yield _Need(cost, root, given, bool(always), *sometimes)


def _minimum_cut(needs: list[_Need], region: Collection[Node]) -> set[Hashable]:
    """The fewest nodes to switch for the least cost. An edge is paid if only its head switches."""
    import networkx as nx  # noqa: PLC0415 (slow to import, and seldom needed)

    capacities: dict[tuple[Hashable, Hashable], float] = defaultdict(int)
    for index, need in enumerate(needs):
        # The sides on which the producer fails to give the layout.
        producer = need.producer if need.producer in region else _STAYING
        if_switched = producer if need.given == 0 else _SWITCHED
        if_staying = producer if need.given == 1 else _STAYING
        if need.always:
            capacities[if_staying, if_switched] += need.cost
            continue
        if need.staying:
            capacities[(index, _STAYING), if_switched] += need.cost
            capacities.update({(user, (index, _STAYING)): math.inf for user in need.staying})
        if need.switched:
            capacities[if_staying, (index, _SWITCHED)] += need.cost
            capacities.update({((index, _SWITCHED), user): math.inf for user in need.switched})
    network = nx.DiGraph()
    network.add_nodes_from((_STAYING, _SWITCHED))
    for (tail, head), capacity in capacities.items():
        if tail != head:
            network.add_edge(tail, head, capacity=capacity)
    flow = nx.algorithms.flow.boykov_kolmogorov
    return set(nx.minimum_cut(network, _STAYING, _SWITCHED, flow_func=flow)[1][1])
