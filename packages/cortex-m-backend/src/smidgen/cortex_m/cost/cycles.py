"""The cycles and the instructions of a kernel, from the code that it calls.

A routine says how often control passes from each block to each other. A block is timed after each
block that can come before it, since a stall or a dual issue can span the two.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from weakref import WeakKeyDictionary

from smidgen.cortex_m.assembler.flow import Block, Edge, Flow
from smidgen.cortex_m.assembler.operands import PC
from smidgen.cortex_m.cost.decoding import Decoded, Kind, decode
from smidgen.cortex_m.cost.portable import portable_work
from smidgen.cortex_m.cost.timing import TIMINGS, Timing
from smidgen.cortex_m.kernels.kernel import Call, CFunction, Kernel, Work
from smidgen.cortex_m.targets import Target

_REGISTER_ARGUMENTS = 4
_CALL, _ARGUMENT, _STACK_ARGUMENT, _TURN = Work(2, 1), Work(1.5, 1), Work(1, 1), Work(4, 3)
"""What the C around the kernels takes: a `bl`, to form an argument, to store it, and to loop."""

_CONTEXT = 8
"""The instructions before a block that can still delay it."""


_decoded: WeakKeyDictionary[Block, list[Decoded]] = WeakKeyDictionary()
_priced: WeakKeyDictionary[Flow, dict[Hashable, Work]] = WeakKeyDictionary()


def work_of(kernel: Kernel, target: Target) -> Work:
    """One run of a kernel."""
    total = Work()
    for item in kernel.without_single_turns:
        if isinstance(item, Call):
            total += work_of_call(item, target)
        else:
            total += sum((work_of_call(call, target) for call in item.calls), _TURN) * item.count
    return total


def work_of_call(call: Call, target: Target) -> Work:
    """One call, with the passing of its arguments."""
    arguments = len(call.arguments)
    work = _CALL + _ARGUMENT * arguments + _STACK_ARGUMENT * max(arguments - _REGISTER_ARGUMENTS, 0)
    if isinstance(call.function, CFunction):
        return work + portable_work(call, target)
    flow, timing = call.function.flow, TIMINGS[target.cpu]
    known, key = _priced.setdefault(flow, {}), (timing, *call.counts.items())
    if key not in known:
        known[key] = _work_of_routine(flow, call.counts, timing)
    return work + call.work + known[key]


def _work_of_routine(flow: Flow, counts: Mapping[str, float], timing: Timing) -> Work:
    edges = flow.edges(counts)
    cycles, instructions = _mispredictions(edges) * timing.misprediction, 0.0
    for edge in (Edge(Block(), flow.blocks[0], False, 1), *edges):
        if edge.runs:
            cycles += edge.runs * _cycles_along(edge, timing)
            instructions += edge.runs * len(edge.target.instructions if edge.target else ())
    return Work(cycles, instructions)


def _mispredictions(edges: list[Edge]) -> float:
    """How often branches go their less usual way."""
    ways: dict[Block, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for edge in edges:
        if edge.source.last.odds:
            ways[edge.source][edge.taken] += edge.runs
    return sum(map(min, ways.values()))


def _code(block: Block) -> list[Decoded]:
    if block not in _decoded:
        _decoded[block] = [*map(decode, block.instructions)]
    return _decoded[block]


def _cycles_along(edge: Edge, timing: Timing) -> int:
    """The branch, if the edge is one, and then the block that it leads to."""
    before = _code(edge.source)[-_CONTEXT:]
    code = _code(edge.target) if edge.target else []
    refill = 0
    if edge.taken and before[-1].kind is not Kind.LOOP_END:
        branch = before[-1]
        refill = timing.refill
        if branch.kind is Kind.LOAD_LIST:
            refill = timing.refill_from_memory
        elif PC in branch.results or branch.name == "bx":
            refill = timing.refill_from_register
        if edge.target and edge.target.address % 4 and not code[0].narrow:
            refill += timing.refill_straddling
        before = []  # the pipeline has drained
    return refill + sum([*timing.issue([*before, *code])][len(before) :])
