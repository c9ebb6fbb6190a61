"""The C for an Ethos-U, which calls the core driver directly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from smidgen.arm.delegates import Delegate
from smidgen.arm.firmware import hybrid, npu_only
from smidgen.arm.firmware.request import Firmware, Request
from smidgen.arm.partitioners import Partitioning
from smidgen.arm.specs import EthosUCompileSpec
from smidgen.artifacts import Report
from smidgen.errors import UnsupportedError
from smidgen.ir import TypedGraph, type_of

__all__ = ["Firmware", "generate_firmware"]


def generate_firmware(
    partitioning: Partitioning,
    delegates: Sequence[Delegate],
    spec: EthosUCompileSpec,
    report: Report,
    *,
    self_test: bool,
    sample: Sequence[Tensor] | None,
    ram_budget: int | None,
    flash_budget: int | None,
) -> Firmware:
    """The sources for partitions that Vela has compiled, and `report` with their arena.

    If what is left on the CPU cannot become C, the build has none and a note says why. That is
    an error where a self-test or a budget was asked for, since those are about the C.
    """
    streams = tuple(delegate.vela for delegate in delegates if delegate.vela)
    built_in = (sample or _noise(partitioning.graph)) if self_test else None
    request = Request(partitioning, streams, spec, report, built_in, ram_budget, flash_budget)
    if all(partition.delegated for partition in partitioning.partitions):
        return npu_only.generate(request)
    try:
        return hybrid.generate(request)
    except UnsupportedError as refusal:
        if self_test or ram_budget is not None or flash_budget is not None:
            raise
        place = f"{refusal.origin}: " if refusal.origin else ""
        note = f"This build has no C: {place}{refusal.cause}. To get it, {refusal.remedy}."
        return Firmware({}, None, replace(report, arena_bytes=None, notes=(*report.notes, note)))


def _noise(graph: TypedGraph) -> list[Tensor]:
    """The self-test's input buffers for a graph that came without samples."""
    generator, buffers = torch.Generator().manual_seed(0), []
    for port, kind in zip(graph.signature.inputs, map(type_of, graph.inputs), strict=True):
        low, high = kind.quant.limits if kind.quant else (0, (port.limit or 1) - 1)
        buffers.append(torch.randint(low, high + 1, kind.shape, generator=generator).to(kind.dtype))
    return buffers
