"""What a compile gives: the build and its report. Reports can be read without importing torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from smidgen.artifacts.accuracy import Accuracy, AccuracyWarning, LayerAccuracy, OutputAccuracy
from smidgen.artifacts.backends import Backend
from smidgen.artifacts.report import BufferReport, CpuOperator, LayerReport, PortReport, Report

if TYPE_CHECKING:
    from smidgen.artifacts.build import Build, load

__all__ = [
    "Accuracy", "AccuracyWarning", "Backend", "BufferReport", "Build", "CpuOperator",
    "LayerAccuracy", "LayerReport", "OutputAccuracy", "PortReport", "Report", "load",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("Build", "load"):
            return getattr(importlib.import_module("smidgen.artifacts.build"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
