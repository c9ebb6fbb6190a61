"""Taking partitions through Vela, whose own failures name no layer."""

from __future__ import annotations

import bisect
from dataclasses import replace

from torch.fx import Node

from smidgen.arm.delegates import Delegate
from smidgen.arm.ethos_u.vela import VelaError, VelaResult, run_vela
from smidgen.arm.partitioners import Partitioning
from smidgen.arm.partitions import Partition
from smidgen.arm.specs import EthosUCompileSpec
from smidgen.arm.tosa.lowering import lower
from smidgen.errors import UnsupportedError
from smidgen.ir import Builder, Quant, TensorType, TypedGraph, op_of, ops, origin_of

_GAPS_WORTH_A_RUN = 1.02


def compile_partitions(
    partitioning: Partitioning, spec: EthosUCompileSpec, ram_budget: int | None, allow_cpu: bool
) -> tuple[Partitioning, list[Delegate]]:
    """Compile each delegated partition.

    The lowering keeps to the limits that Vela is known to have. Should Vela fail all the same, the
    node that makes it fail is found and refused like any other.
    """
    delegates = []
    for partition in partitioning.partitions:
        if not partition.delegated:
            continue
        delegate = Delegate.of(partition, spec.limits)
        try:
            delegates.append(replace(delegate, vela=_within_budget(delegate, spec, ram_budget)))
        except VelaError as error:
            node = _culprit(partitioning.graph, partition, spec)
            if node is None:
                raise
            refusal = UnsupportedError(error.cause, "", origin_of(node))
            smaller = Partitioning.of(partitioning.graph, {**partitioning.refusals, node: refusal})
            if not allow_cpu:
                smaller.require_delegated(spec.target)
            return compile_partitions(smaller, spec, ram_budget, allow_cpu)
    return partitioning, delegates


def _within_budget(delegate: Delegate, spec: EthosUCompileSpec, budget: int | None) -> VelaResult:
    """The fastest schedule that fits, or else the smallest. To Vela a size is only a hint."""
    best = _well_packed(delegate, spec)
    # With a dedicated SRAM the size is that of the hardware, which a budget must not override.
    hints = [] if best.fast_scratch_bytes else [f"--arena-cache-size={budget}"]
    for flag in (*hints, "--optimise=Size"):
        if budget is not None and _ram(best) > budget:
            best = min(best, run_vela(delegate.program, spec, [flag]), key=_ram)
    return best


def _well_packed(delegate: Delegate, spec: EthosUCompileSpec) -> VelaResult:
    """Vela's allocator settles for gaps between tensors unless it is told that less would do."""
    first = run_vela(delegate.program, spec)
    peak = max(first.node_sram.values(), default=0)
    if first.fast_scratch_bytes or not 0 < _GAPS_WORTH_A_RUN * peak < first.sram_bytes:
        return first
    second = run_vela(delegate.program, spec, [f"--arena-cache-size={peak}"])
    return min(first, second, key=_ram) if second.cycles <= first.cycles else first


def _ram(result: VelaResult) -> int:
    return result.scratch_bytes + result.fast_scratch_bytes


def _culprit(graph: TypedGraph, partition: Partition, spec: EthosUCompileSpec) -> Node | None:
    """The first node that Vela cannot add to those before it; None if no node is the cause."""
    b = Builder()
    trivial = b.finish(b.input("x", TensorType.of((1,), Quant(1.0))))
    if _fails(Partition.of(trivial, (), delegated=True), spec):
        return None
    nodes = [node for node in partition.nodes if not op_of(node, ops.Constant)]
    candidates = [index for index, node in enumerate(nodes) if not op_of(node, ops.Item)]

    def fails_up_to(index: int) -> bool:
        members = nodes[: index + 1]
        items = [user for node in members for user in node.users if op_of(user, ops.Item)]
        return _fails(Partition.of(graph, members + items, delegated=True), spec)

    first = bisect.bisect_left(candidates, True, key=fails_up_to)
    return nodes[candidates[first]] if first < len(candidates) else None


def _fails(partition: Partition, spec: EthosUCompileSpec) -> bool:
    try:
        run_vela(lower(partition.graph, spec.limits), spec)
    except VelaError:
        return True
    return False
