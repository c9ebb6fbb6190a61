"""The partitioners: they decide, by trying the real lowering, what runs on the target."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.operator_support import OperatorSupportBase

from smidgen.arm.partitions import Partition, split
from smidgen.arm.specs import CompileSpec, EthosUCompileSpec, VgfCompileSpec, spec_for
from smidgen.arm.tosa.lowering import lower_node
from smidgen.aten import import_graph
from smidgen.errors import SmidgenError, UnsupportedError
from smidgen.ir import Op, TypedGraph, ops, origin_of
from smidgen.quantizer.quantizer import overloads_of

Check: TypeAlias = OperatorSupportBase | Callable[[Node], bool | str | None]
"""Given a typed node, it keeps it on the CPU by returning False or the reason."""

_LISTED = 10


@dataclass(frozen=True)
class Partitioning:
    """A partitioner's decision.

    Attributes:
        graph: The whole graph.
        partitions: Its parts, in the order in which they run.
        refusals: For each node that the target does not get, the reason and a remedy.
    """

    graph: TypedGraph
    partitions: tuple[Partition, ...]
    refusals: Mapping[Node, UnsupportedError]

    @classmethod
    def of(cls, graph: TypedGraph, refusals: Mapping[Node, UnsupportedError]) -> Partitioning:
        """Delegate all but the refused nodes, and the views that only they would surround."""
        partitions, on_cpu = split(graph, refusals), set(refusals)
        for partition in partitions if refusals else ():
            if all(isinstance(node.target, ops.FREE_OPS) for node in partition.nodes):
                on_cpu.update(partition.nodes)
        if len(on_cpu) > len(refusals):
            partitions = split(graph, on_cpu)
        return cls(graph, tuple(partitions), refusals)

    def require_delegated(self, target: str) -> None:
        """Raise an `UnsupportedError` with the reasons, if any node is left on the CPU."""
        if not self.refusals:
            return
        first, *others = self.refusals.values()
        lines = [f"{target} cannot run it: {first.cause}"]
        lines += [f"  nor {other.origin}: {other.cause}" for other in others[:_LISTED]]
        if len(others) > _LISTED:
            lines.append(f"  nor {len(others) - _LISTED:,} more")
        fallback = "pass allow_cpu=True (--allow-cpu) to run such layers on the CPU"
        remedy = f"{first.remedy}; or {fallback}" if first.remedy else fallback
        raise UnsupportedError("\n".join(lines), remedy, first.origin)


class TOSAPartitioner:
    """Forms the largest partitions without cycles from the nodes that lower to TOSA.

    Args:
        compile_spec: The target, or its name.
        additional_checks: Each sees every typed node that the target can run. A function returns
            False or a reason to keep the node on the CPU; a `torch.fx` `OperatorSupportBase`
            returns False.
    """

    _spec_type: ClassVar[Any] = CompileSpec

    def __init__(
        self, compile_spec: CompileSpec | str, additional_checks: Iterable[Check] | None = None
    ) -> None:
        self.compile_spec = spec_for(compile_spec)
        if not isinstance(self.compile_spec, self._spec_type):
            raise SmidgenError(
                f"{type(self).__name__} cannot partition for {self.compile_spec.target}",
                f"give it a {self._spec_type.__name__}, or use that target's partitioner",
            )
        self.additional_checks = list(additional_checks or ())
        self._custom_ops: list[torch._ops.OpOverload] = []

    @property
    def custom_ops(self) -> tuple[torch._ops.OpOverload, ...]:
        """The ops that `register_custom_partition_op` has claimed."""
        return tuple(self._custom_ops)

    def register_custom_partition_op(self, op: Any) -> None:
        """Keep a `torch.library` op whole, and claim it: an inserted pass must rewrite it.

        Args:
            op: Such as `torch.ops.mylib.soft_clip`, one of its overloads, or the function that
                `torch.library.custom_op` returned.
        """
        self._custom_ops += [found for found in overloads_of(op) if found not in self._custom_ops]

    def partition(self, graph_module: GraphModule) -> Partitioning:
        """Partition a typed graph, or what imports as one. The graph is not changed."""
        graph = import_graph(graph_module)
        refusals = {}
        for node, op in graph.ops(Op):
            if type(op) is ops.Custom and op.overload in self._custom_ops:
                raise UnsupportedError(
                    f"the custom op {op.overload} is registered with the partitioner, "
                    "but no pass rewrote it",
                    "insert a pass that rewrites it, with register_pass_insertions_before",
                    origin_of(node),
                )
            # An item goes with its producer, and a constant that is no output with each user.
            goes_with_users = isinstance(op, ops.Constant) and node not in graph.outputs
            has_own_place = not (goes_with_users or isinstance(op, ops.Item))
            if has_own_place and (refusal := self._refusal(node)):
                refusal.origin = origin_of(node)
                refusals[node] = refusal
        return Partitioning.of(graph, refusals)

    def _refusal(self, node: Node) -> UnsupportedError | None:
        try:
            lower_node(node, self.compile_spec.limits)
        except UnsupportedError as refusal:
            return refusal
        for check in self.additional_checks:
            if isinstance(check, OperatorSupportBase):
                verdict: bool | str | None = check.is_node_supported({}, node)
            else:
                verdict = check(node)
            if isinstance(verdict, str) and verdict:
                return UnsupportedError(verdict)
            if verdict is not None and not verdict:
                name = getattr(check, "__name__", type(check).__name__)
                return UnsupportedError(f"the additional check {name} refused it")
        return None


class EthosUPartitioner(TOSAPartitioner):
    """The partitioner for an Ethos-U. It rewrites an op to fit the NPU before it refuses it."""

    _spec_type = EthosUCompileSpec


class VgfPartitioner(TOSAPartitioner):
    """The partitioner for a VGF."""

    _spec_type = VgfCompileSpec


def partitioner_for(spec: CompileSpec) -> TOSAPartitioner:
    """The target's own partitioner."""
    kinds = {EthosUCompileSpec: EthosUPartitioner, VgfCompileSpec: VgfPartitioner}
    return kinds.get(type(spec), TOSAPartitioner)(spec)
