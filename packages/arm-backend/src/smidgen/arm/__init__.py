"""The Arm backend: PyTorch to TOSA, Ethos-U and VGF.

Names are imported on first use, so that listing the targets does not import torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from smidgen.arm.specs import TARGETS, EthosUCompileSpec, TosaCompileSpec, VgfCompileSpec

if TYPE_CHECKING:
    from smidgen.arm.build import ArmBuild
    from smidgen.arm.compiler import compile, compile_graph  # noqa: A004
    from smidgen.arm.partitioners import EthosUPartitioner, TOSAPartitioner, VgfPartitioner
    from smidgen.arm.pass_manager import ArmPassManager
    from smidgen.arm.quantizers import EthosUQuantizer, TOSAQuantizer, VgfQuantizer

_MODULES = {
    "ArmBuild": "build",
    "ArmPassManager": "pass_manager",
    "EthosUPartitioner": "partitioners",
    "EthosUQuantizer": "quantizers",
    "TOSAPartitioner": "partitioners",
    "TOSAQuantizer": "quantizers",
    "VgfPartitioner": "partitioners",
    "VgfQuantizer": "quantizers",
    "compile": "compiler",
    "compile_graph": "compiler",
}

__all__ = [
    "TARGETS", "ArmBuild", "ArmPassManager", "EthosUCompileSpec", "EthosUPartitioner",
    "EthosUQuantizer", "TOSAPartitioner", "TOSAQuantizer", "TosaCompileSpec", "VgfCompileSpec",
    "VgfPartitioner", "VgfQuantizer", "compile", "compile_graph",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
