"""What the C for an Ethos-U is made from, and what comes of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from smidgen.arm.ethos_u.vela import VelaResult
from smidgen.arm.partitioners import Partitioning
from smidgen.arm.specs import EthosUCompileSpec
from smidgen.artifacts import Report
from smidgen.firmware import Interface


@dataclass(frozen=True)
class Request:
    """The arguments of `generate_firmware`.

    Attributes:
        streams: Vela's result for each delegated partition, in order.
        report: What is known before there is an arena.
        self_test: One sample's input buffers.
    """

    partitioning: Partitioning
    streams: tuple[VelaResult, ...]
    spec: EthosUCompileSpec
    report: Report
    self_test: Sequence[Tensor] | None
    ram_budget: int | None
    flash_budget: int | None


@dataclass(frozen=True)
class Firmware:
    """Sources by name, their interface (None if there are none), and the completed report."""

    files: dict[str, bytes]
    interface: Interface | None
    report: Report
