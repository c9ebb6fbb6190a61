"""The values that a set of nodes touches when it switches to another axis order.

Permutes count as part of the edges here. Each value comes from a node that is no permute, and each
of its uses wants it in some layout. A value is then permuted once per layout that is wanted and
that its producer does not give.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from smidgen.ir.ops.permute import reorder
from smidgen.ir.types import Shape
from smidgen.passes.layout.dialect import Dialect, source_of


class Switch(NamedTuple):
    """A node would read `operands` permuted by `order`, and permute its result by `result`."""

    operands: Sequence[Node]
    order: Shape
    result: Shape


class Layout(NamedTuple):
    """A value's axes in some order, and its shape then; broadcasting may have added unit axes.

    Layouts with equal `memory`, which leaves out the unit axes, are a reshape apart.
    """

    order: Shape
    shape: Shape
    memory: Shape


class End(NamedTuple):
    """The layouts that a producer gives or a user wants, if it stays and if it switches."""

    node: Node
    staying: Layout
    switched: Layout


class Use(NamedTuple):
    """A user, and the node that it reads: the value itself, or a permute of it."""

    end: End
    reads: Node


def behind_permutes(dialect: Dialect, node: Node) -> tuple[Node, Shape]:
    """`(x, order)` such that `node` is `x.permute(order)` and `x` is no permute."""
    order = tuple(range(len(dialect.shape(node))))
    while (step := dialect.order(node)) is not None:
        node, order = source_of(node), reorder(step, order)
    return node, order


class Values:
    """Each value that the `switches` read or give, with its producer and all of its uses."""

    def __init__(self, dialect: Dialect, switches: Mapping[Node, Switch]) -> None:
        self.dialect = dialect
        self.switches = switches
        self.computed: dict[Node, tuple[End, list[Use]]] = {}
        self.constants: list[tuple[Node, Use]] = []
        for node, switch in switches.items():
            self._add(node)
            for operand in switch.operands:
                root, order = behind_permutes(dialect, operand)
                if dialect.is_constant(root):
                    self.constants.append((root, self._use(root, order, operand, node)))
                else:
                    self._add(root)

    def apply(self) -> None:
        """Switch the nodes, and give every use of their values its layout."""
        dialect = self.dialect
        dialect.begin_edit()
        for node, switch in self.switches.items():
            dialect.remap(node, switch.order, self.computed[node][0].switched.shape)
        inputs: dict[Node, dict[Node, Node]] = defaultdict(dict)
        for producer, uses in self.computed.values():
            for use, supplied in self._supply(producer, uses):
                inputs[use.end.node][use.reads] = supplied
        for root, (end, reads) in self.constants:
            wanted = end.switched
            inputs[end.node][reads] = dialect.rearranged(root, wanted.order, wanted.shape, end.node)
        for user, changes in inputs.items():
            renamed = {**{old: old for old in user.all_input_nodes}, **changes}
            user.args, user.kwargs = map_arg((user.args, user.kwargs), renamed.__getitem__)
        dialect.erase(old for changes in inputs.values() for old in changes)
        for node in self.switches:
            if node._erased or dialect.behaviour(node):
                continue
            if dialect.shape(node) == dialect.shape(source_of(node)):  # a reshape that does nothing
                dialect.replace(node, source_of(node))

    def _supply(self, producer: End, uses: list[Use]) -> Iterator[tuple[Use, Node]]:
        dialect, given = self.dialect, producer.switched
        by_memory = {given.memory: producer.node}
        by_shape: dict[tuple[Shape, Shape], Node] = {}
        for use in sorted(uses, key=lambda use: use.end.node):  # the first user anchors new nodes
            user, wanted = use.end.node, use.end.switched
            if wanted.memory not in by_memory:
                order = tuple(given.order.index(axis) for axis in wanted.order)
                by_memory[wanted.memory] = dialect.permute(producer.node, order, user, use.reads)
            node = by_memory[wanted.memory]
            if dialect.shape(node) != wanted.shape and not self._takes_any_shape(user):
                key = wanted.memory, wanted.shape
                if key not in by_shape:
                    by_shape[key] = dialect.reshape(node, wanted.shape, user, use.reads)
                node = by_shape[key]
            yield use, node

    def _takes_any_shape(self, user: Node) -> bool:
        """A switched reshape names its whole shape; others, such as `squeeze`, may not."""
        return user in self.switches and self.dialect.behaviour(user) is None

    def _add(self, root: Node) -> None:
        if root in self.computed:
            return
        identity = tuple(range(len(self.dialect.shape(root))))
        result = self.switches[root].result if root in self.switches else identity
        uses, pending = [], [(root, identity)]
        while pending:
            node, order = pending.pop()
            for user in self.dialect.users(node):
                if (step := self.dialect.order(user)) is not None:
                    pending.append((user, reorder(order, step)))
                else:
                    uses.append(self._use(root, order, node, user))
        producer = End(root, self._layout(root, identity), self._layout(root, result))
        self.computed[root] = producer, uses

    def _use(self, root: Node, order: Shape, reads: Node, user: Node) -> Use:
        staying = self._layout(root, order)
        switch = self.switches.get(user)
        if switch is None or reads not in switch.operands:
            return Use(End(user, staying, staying), reads)
        widened = (*[None] * (len(switch.order) - len(order)), *order)
        return Use(End(user, staying, self._layout(root, reorder(widened, switch.order))), reads)

    def _layout(self, root: Node, axes: Sequence[int | None]) -> Layout:
        sizes, static = self.dialect.shape(root), self.dialect.is_static(root)
        order = tuple(axis for axis in axes if axis is not None)
        return Layout(
            order,
            tuple(1 if axis is None else sizes[axis] for axis in axes),
            tuple(axis for axis in order if sizes[axis] > 1 or not static),
        )
