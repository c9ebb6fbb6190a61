"""Taking partitions through Vela, whose failures and wrong results name no layer."""

from __future__ import annotations

import bisect
import logging
from dataclasses import dataclass, replace

from torch.fx import Node

from smidgen.arm.delegates import Delegate
from smidgen.arm.ethos_u.check import CommandStreamCheck
from smidgen.arm.ethos_u.copies import with_quick_copies
from smidgen.arm.ethos_u.delay_lines import giving_new_frames
from smidgen.arm.ethos_u.interpreter import StreamError, UnknownModeError
from smidgen.arm.ethos_u.repair import repaired
from smidgen.arm.ethos_u.vela import VelaError, VelaResult, run_vela
from smidgen.arm.ethos_u.workarounds import avoid_vela_faults
from smidgen.arm.partitioners import Partitioning
from smidgen.arm.partitions import Partition
from smidgen.arm.specs import EthosUCompileSpec
from smidgen.arm.tosa.lowering import lower
from smidgen.arm.tosa.program import Program
from smidgen.arm.tosa.serialization import serialize
from smidgen.artifacts.options import Options
from smidgen.errors import UnsupportedError
from smidgen.ir import Builder, Quant, TensorType, TypedGraph, op_of, ops, origin_of

_GAPS_WORTH_A_RUN = 1.02
"""Vela runs a second time only if its arena is this much larger than its peak of live bytes."""

_LEAST_RAM = "--optimise=Size"


@dataclass(frozen=True)
class NpuCompiler:
    """Compiles the partitions of one graph. With a `check`, it also runs each command stream."""

    spec: EthosUCompileSpec
    options: Options
    allow_cpu: bool
    check: CommandStreamCheck | None

    def compile(self, partitioning: Partitioning) -> tuple[Partitioning, list[Delegate]]:
        """Compile each delegated partition.

        The lowering keeps clear of Vela's known limits and faults. Should Vela fail or be wrong
        all the same, the node that makes it so is found and refused like any other.
        """
        delegates = []
        for partition in partitioning.partitions:
            if not partition.delegated:
                continue
            try:
                delegates.append(self._delegate(partition))
            except (VelaError, StreamError) as error:
                node = self._culprit(partitioning.graph, partition)
                if node is None:
                    raise
                refusal = UnsupportedError(_cause(error), "", origin_of(node))
                refusals = {**partitioning.refusals, node: refusal}
                smaller = Partitioning.of(partitioning.graph, refusals)
                if not self.allow_cpu:
                    smaller.require_delegated(self.spec.target)
                return self.compile(smaller)
        return partitioning, delegates

    def _delegate(self, partition: Partition) -> Delegate:
        program = lower(partition.graph, self.spec.limits)
        prepared = self._prepared(program)
        tosa = serialize(prepared)
        # Vela's program gives what the C needs, where the saved one gives the model's results.
        graph, slides = giving_new_frames(partition.graph)
        if slides or program.index_errors:
            program = lower(graph, self.spec.limits)
            program.outputs += program.index_errors
            prepared = self._prepared(program)
        result = self._within_budget(prepared)
        result = replace(result, stream=repaired(replace(result.stream, slides=slides)))
        if self.check:
            logging.getLogger("smidgen").info("Running the command stream")
            self.check.require_exact(partition, result.stream)
        return Delegate(partition, tosa, result)

    def _prepared(self, program: Program) -> Program:
        return avoid_vela_faults(with_quick_copies(program), self.spec)

    def _within_budget(self, program: Program) -> VelaResult:
        """The fastest schedule that fits, or else the smallest. To Vela a size is only a hint."""
        best, budget = self._well_packed(program), self.options.ram_budget
        if self.options.optimize == "ram":
            return min(best, run_vela(program, self.spec, [_LEAST_RAM]), key=_ram)
        if budget is None:
            return best
        # With a dedicated SRAM the size is that of the hardware, which a budget must not override.
        hints = [] if best.stream.fast_scratch_bytes else [f"--arena-cache-size={budget}"]
        for flag in (*hints, _LEAST_RAM):
            if _ram(best) > budget:
                best = min(best, run_vela(program, self.spec, [flag]), key=_ram)
        return best

    def _well_packed(self, program: Program) -> VelaResult:
        """Vela's allocator settles for gaps between tensors unless told that less would do."""
        first = run_vela(program, self.spec)
        peak = max(first.node_sram.values(), default=0)
        if first.stream.fast_scratch_bytes or not 0 < _GAPS_WORTH_A_RUN * peak < first.sram_bytes:
            return first
        second = run_vela(program, self.spec, [f"--arena-cache-size={peak}"])
        return min(first, second, key=_ram) if second.cycles <= first.cycles else first

    def _culprit(self, graph: TypedGraph, partition: Partition) -> Node | None:
        """The first node that Vela cannot add to those before it; None if no node is the cause."""
        b = Builder()
        trivial = b.finish(b.input("x", TensorType.of((1,), Quant(1.0))))
        if replace(self, check=None)._fails(Partition.of(trivial, (), delegated=True)):
            return None
        nodes = [node for node in partition.nodes if not op_of(node, ops.Constant)]
        candidates = [index for index, node in enumerate(nodes) if not op_of(node, ops.Item)]
        if not candidates:
            return None

        def fails_up_to(index: int) -> bool:
            members = nodes[: index + 1]
            items = [user for node in members for user in node.users if op_of(user, ops.Item)]
            return self._fails(Partition.of(graph, members + items, delegated=True))

        # All of them together are known to fail.
        first = bisect.bisect_left(candidates, True, hi=len(candidates) - 1, key=fails_up_to)
        return nodes[candidates[first]]

    def _fails(self, partition: Partition) -> bool:
        try:
            self._delegate(partition)
        except (VelaError, StreamError):
            return True
        return False


def _cause(error: VelaError | StreamError) -> str:
    if isinstance(error, UnknownModeError):
        return f"its command stream cannot be checked, since {error.cause}"
    if isinstance(error, StreamError):
        return f"Vela compiles it wrongly: {error.cause}"
    return error.cause


def _ram(result: VelaResult) -> int:
    return result.stream.ram_bytes
