"""Compiles a PyTorch model to dependency-free C for a Cortex-M.

The names are imported on first use, so that listing the targets needs no torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from smidgen.cortex_m.build import CortexMBuild
    from smidgen.cortex_m.compiler import compile_graph
    from smidgen.cortex_m.frontend import compile
    from smidgen.cortex_m.kernels.kernel import SelfCompiling
    from smidgen.cortex_m.pass_manager import CortexMPassManager
    from smidgen.cortex_m.quantizer import CortexMQuantizer

__all__ = [
    "CortexMBuild", "CortexMPassManager", "CortexMQuantizer", "SelfCompiling", "compile",
    "compile_graph",
]  # fmt: skip

_HOMES = {
    "CortexMBuild": "build",
    "CortexMPassManager": "pass_manager",
    "CortexMQuantizer": "quantizer",
    "SelfCompiling": "kernels.kernel",
    "compile": "frontend",
    "compile_graph": "compiler",
}


def __getattr__(name: str) -> object:
    if name == "passes":
        return import_module(f"{__name__}.passes")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "passes"]
