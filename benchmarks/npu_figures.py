"""Vela's figures for one build, beside those of a peer."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tables import print_table
from smidgen.artifacts import Report

Baselines = dict[str, dict[str, dict[str, dict[str, int]]]]
"""Figures by peer, target, model and name."""


def read_baselines(folder: Path | None) -> Baselines:
    baselines: Baselines = json.loads((folder / "totals.json").read_bytes()) if folder else {}
    return baselines


@dataclass(frozen=True)
class Figures:
    """A build's report, and the peer to hold it against."""

    model: str
    report: Report
    peer: str
    baselines: Baselines

    @property
    def ours(self) -> dict[str, int]:
        sram = int(self.report.details["sram_bytes"])
        return {"cycles": self.report.npu_cycles or 0, "sram_bytes": sram}

    @property
    def theirs(self) -> dict[str, int] | None:
        return self.baselines.get(self.peer, {}).get(self.report.target, {}).get(self.model)

    def misses(self, **largest_ratios: float) -> list[str]:
        """What is over the given multiples of the peer's figures."""
        theirs = self.theirs
        return [
            f"{self.model} on {self.report.target}: {name} over {ratio} times {self.peer}'s"
            for name, ratio in largest_ratios.items()
            if theirs and self.ours[name] > ratio * theirs[name]
        ]


def print_figures(figures: Sequence[Figures]) -> None:
    rows = []
    for each in figures:
        row: list[object] = [each.model, each.report.target, each.theirs and each.peer]
        for name, value in each.ours.items():
            theirs = each.theirs and each.theirs[name]
            row += [value, theirs, value / theirs if isinstance(theirs, int) else None]
        rows.append([*row, each.report.constant_bytes])
    header = "Model", "NPU", "Peer", "Cycles", "Peer's", "Ratio", "SRAM", "Peer's", "Ratio", "Flash"
    print_table("Vela's estimates, each model in one partition", header, rows)


def print_layers(each: Figures) -> None:
    layers = [layer for layer in each.report.layers if layer.cycles]
    rows = [[layer.layer, layer.operator, layer.macs, layer.cycles] for layer in layers]
    title = f"{each.model} on {each.report.target}"
    print_table(title, ("Layer", "Operator", "MACs", "Cycles"), rows)
