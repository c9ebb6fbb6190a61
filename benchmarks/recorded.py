"""The recorded counts of the models with random weights, and the check against them."""

from __future__ import annotations

import json
from pathlib import Path

RECORD = Path(__file__).with_name("recorded_counts.json")
TOLERANCE = 0.02

Counts = dict[str, dict[str, int]]
"""Instructions by core and model. Estimated cycles stand under a longer name of the core."""


def read(path: Path = RECORD) -> Counts:
    counts: Counts = json.loads(path.read_text(encoding="utf-8"))
    return counts


def update(counts: Counts, path: Path = RECORD) -> None:
    """Record `counts`, and keep the record of the cores and models that they leave out."""
    merged = read(path) if path.exists() else {}
    for core, models in counts.items():
        merged.setdefault(core, {}).update(models)
    path.write_text(json.dumps(merged, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def regressions(counts: Counts, record: Counts) -> list[str]:
    """A sentence for each count that is worse than the record allows, or is not in it."""
    found = []
    for core, models in counts.items():
        for model, count in models.items():
            allowed = record.get(core, {}).get(model)
            if allowed is None:
                found.append(f"{model} on {core} has no recorded count.")
            elif count > allowed * (1 + TOLERANCE):
                found.append(
                    f"{model} on {core} takes {count:,}, "
                    f"{count / allowed - 1:.1%} more than the recorded {allowed:,}."
                )
    return found
