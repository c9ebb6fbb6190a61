"""State, which lives in the arena's first bytes and survives between runs.

To the planner all of it is one buffer, which is both the last input and the last output, so that
nothing overlaps it. Ops of `access` read and write their parts of it:

    state ── ... ── next      area ── LoadState ── ... ── StoreState

A delay line is never copied as a whole: `rings` finds it, and it becomes a ring.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.artifacts import Report
from smidgen.cortex_m.arena import Program
from smidgen.cortex_m.state.access import AdvanceRing, LoadState, ReadRing, Ring, StoreState
from smidgen.cortex_m.state.rings import DelayLine, find_delay_line
from smidgen.firmware import Interface
from smidgen.firmware.interface import StateBlock, lay_out_state, self_test_of, state_bytes
from smidgen.ir import (
    Builder,
    Port,
    Quant,
    TensorType,
    TypedGraph,
    operands,
    origin_of,
    remove_unused,
    type_of,
)
from smidgen.ir.state import visible, visible_inputs, visible_outputs

__all__ = ["ArenaState"]

_ALIGNMENT = 32
"""The most that a kernel asks for. The other buffers move by the area's size."""


class ArenaState:
    """A graph's state as a part of the arena. Without state, every method changes nothing.

    Attributes:
        original: The graph as it was given.
        graph: A copy to schedule, which has no state.
    """

    def __init__(self, graph: TypedGraph) -> None:
        self.original, self.graph = graph, graph.copy()
        self._blocks = _lower(self.graph) if graph.signature.state else ()

    def marked(self, program: Program) -> Program:
        """The program of `graph`, which then knows the buffer that holds the state."""
        return replace(program, state=program.inputs[-1].buffer) if self._blocks else program

    def sample(self, buffers: Sequence[Tensor] | None) -> Sequence[Tensor] | None:
        """A sample's input buffers, for `graph`."""
        if buffers is None or not self._blocks:
            return buffers
        area = torch.zeros(type_of(self.graph.inputs[-1]).shape, dtype=torch.int8)
        return [*self._visible(buffers), area]

    def interface(self, scheduled: Interface, sample: Sequence[Tensor] | None) -> Interface:
        """The model's interface, from that of `graph`."""
        if not self._blocks:
            return scheduled
        ports = visible(self.original.signature)
        return replace(
            scheduled,
            inputs=scheduled.inputs[: len(ports.inputs)],
            outputs=scheduled.outputs[: len(ports.outputs)],
            state=self._blocks,
            self_test=self_test_of(self.original, self._visible(sample)) if sample else None,
        )

    def report(self, scheduled: Report) -> Report:
        """The model's report, from that of `graph`."""
        if not self._blocks:
            return scheduled
        ports = visible(self.original.signature)
        area = self.graph.signature.inputs[-1].name
        buffers = (
            replace(buffer, kind="state") if (buffer.name, buffer.offset) == (area, 0) else buffer
            for buffer in scheduled.buffers
        )
        return replace(
            scheduled,
            inputs=scheduled.inputs[: len(ports.inputs)],
            outputs=scheduled.outputs[: len(ports.outputs)],
            buffers=tuple(buffers),
            state_bytes=state_bytes(self._blocks, 4),
        )

    def _visible(self, buffers: Sequence[Tensor]) -> Sequence[Tensor]:
        signature = self.original.signature
        return (
            visible_inputs(signature, buffers) if len(buffers) == len(signature.inputs) else buffers
        )


def _lower(graph: TypedGraph) -> tuple[StateBlock, ...]:
    """Replace the state's ports by one area and the ops that use it."""
    signature, inputs, outputs = graph.signature, graph.inputs, graph.outputs
    pairs = [(inputs[state.input], outputs[state.output]) for state in signature.state]
    lines: dict[int, DelayLine] = {}
    for index, (current, following) in enumerate(pairs):
        taken = {node for line in lines.values() for node in line.picks}
        if line := find_delay_line(current, following, taken):
            lines[index] = line
    extra = {index: Ring.extra_bytes(type_of(pairs[index][0]).nbytes) for index in lines}
    blocks = lay_out_state(graph, extra=extra)
    with graph.graph.inserting_after(inputs[-1]):
        kind = TensorType.of((state_bytes(blocks, _ALIGNMENT),), Quant(1.0))
        area = Builder(graph.graph).input("state", kind)

    # A write has a result only so that it is not dropped, and operands so that it comes late.
    writes = []
    for index, ((current, following), block) in enumerate(zip(pairs, blocks, strict=True)):
        with graph.graph.inserting_before(graph.graph.output_node()):
            b = Builder(graph.graph, origin_of(current))
            if line := lines.get(index):
                ring = Ring(block.offset, line.rows, type_of(current), type_of(line.source))
                writes.append(b.add(AdvanceRing(ring), area, line.source))
            else:
                writes.append(b.add(StoreState(block.offset), area, following, current))
    results = [*writes, area]
    graph.graph.output_node().args = ((*visible_outputs(signature, outputs), *results),)

    for index, (state, write) in enumerate(zip(signature.state, writes, strict=True)):
        if index in lines:
            _read_ring(lines[index], write, state.initial)
        else:
            current = pairs[index][0]
            _replace(
                current,
                set(),
                LoadState(blocks[index].offset, type_of(current), state.initial),
                area,
            )
    remove_unused(graph)
    for write in writes:
        max(operands(write)).append(write)  # an operand that is no input follows the area
    for current, _ in pairs:
        graph.graph.erase_node(current)
    ports = visible(signature)
    graph.signature = replace(
        ports, inputs=(*ports.inputs, _port(area)), outputs=(*ports.outputs, *map(_port, results))
    )
    return blocks


def _read_ring(line: DelayLine, advance: Node, initial: Tensor) -> None:
    """Let each part of the line that a layer takes come out of the ring, before that advances."""
    assert isinstance(advance.target, AdvanceRing)
    ring = advance.target.ring
    for node, picks in line.picks.items():
        if set(node.users) - set(line.picks):
            area, source = operands(advance)[:2]
            newest = [source] if int(picks.max()) >= ring.row_length else []
            read = ReadRing(ring, picks, type_of(node).shape, initial)
            advance.args = (*advance.args, _replace(node, set(line.picks), read, area, *newest))


def _replace(old: Node, but: set[Node], op: LoadState | ReadRing, *inputs: Node) -> Node:
    """Give `op`'s result to the users of `old`, apart from some."""
    with old.graph.inserting_before(min(set(old.users) - but)):
        new = Builder(old.graph, origin_of(old)).add(op, *inputs)
    old.replace_all_uses_with(new, lambda user: user not in but and user is not new)
    return new


def _port(node: Node) -> Port:
    return Port(node.name, type_of(node).shape, torch.float32)
