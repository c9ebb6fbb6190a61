"""The Arm backend: PyTorch to TOSA, Ethos-U and VGF.

Names are imported on first use, so that listing the targets does not import torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from smidgen.arm.specs import TARGETS, EthosUCompileSpec, TosaCompileSpec, VgfCompileSpec

if TYPE_CHECKING:
    from smidgen.arm.build import ArmBuild
    from smidgen.arm.frontend import compile, compile_graph
    from smidgen.arm.partitioners import EthosUPartitioner, TOSAPartitioner, VgfPartitioner
    from smidgen.arm.pass_manager import ArmPassManager
    from smidgen.arm.quantizers import EthosUQuantizer, TOSAQuantizer, VgfQuantizer
    from smidgen.arm.registry import (
        Registration,
        clear_registered_pass_insertions,
        register_pass_insertions_after,
        register_pass_insertions_before,
    )
    from smidgen.arm.vgf.shader import ComputeShader

_MODULES = {
    "ArmBuild": "build",
    "ArmPassManager": "pass_manager",
    "ComputeShader": "vgf.shader",
    "EthosUPartitioner": "partitioners",
    "EthosUQuantizer": "quantizers",
    "Registration": "registry",
    "TOSAPartitioner": "partitioners",
    "TOSAQuantizer": "quantizers",
    "VgfPartitioner": "partitioners",
    "VgfQuantizer": "quantizers",
    "clear_registered_pass_insertions": "registry",
    "compile": "frontend",
    "compile_graph": "frontend",
    "register_pass_insertions_after": "registry",
    "register_pass_insertions_before": "registry",
}

__all__ = [
    "TARGETS", "ArmBuild", "ArmPassManager", "ComputeShader", "EthosUCompileSpec",
    "EthosUPartitioner", "EthosUQuantizer", "Registration", "TOSAPartitioner", "TOSAQuantizer",
    "TosaCompileSpec", "VgfCompileSpec", "VgfPartitioner", "VgfQuantizer",
    "clear_registered_pass_insertions", "compile", "compile_graph",
    "register_pass_insertions_after", "register_pass_insertions_before",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
