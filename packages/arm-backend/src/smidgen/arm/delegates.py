"""A delegated partition in the forms that the tools take and give."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from smidgen.arm.limits import VGF, Limits
from smidgen.arm.partitions import Partition
from smidgen.arm.tosa.lowering import lower
from smidgen.arm.tosa.program import Program
from smidgen.arm.tosa.serialization import serialize
from smidgen.arm.vgf.workarounds import avoid_sdk_faults

if TYPE_CHECKING:
    from smidgen.arm.ethos_u.vela import VelaResult


@dataclass(frozen=True)
class Delegate:
    """A partition with its TOSA program, that program's file and, for an Ethos-U, Vela's result."""

    partition: Partition
    program: Program
    tosa: bytes
    vela: VelaResult | None = None

    @classmethod
    def of(cls, partition: Partition, limits: Limits) -> Delegate:
        """Lower a partition."""
        program = lower(partition.graph, limits)
        if limits == VGF:
            avoid_sdk_faults(program)
        return cls(partition, program, serialize(program))
