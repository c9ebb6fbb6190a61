"""From TOSA to VGF, through the ML SDK's model converter."""

from __future__ import annotations

import tempfile
from pathlib import Path

from smidgen.arm.specs import VgfCompileSpec
from smidgen.arm.vgf.tools import program, run_tool


def require_converter() -> str:
    """The converter's path. Says what to install if it is missing."""
    return program("model_converter", "model-converter")


def convert(tosa: bytes, spec: VgfCompileSpec) -> bytes:
    """The VGF for a TOSA file."""
    files = ("--input", "model.tosa", "--output", "model.vgf")
    with tempfile.TemporaryDirectory(prefix="smidgen-vgf-") as name:
        folder = Path(name)
        (folder / "model.tosa").write_bytes(tosa)
        run_tool(
            [require_converter(), *files, *spec.compiler_flags],
            folder,
            "the model converter failed",
            "check the spec's compiler_flags; the targets tosa-int and tosa-fp need no converter",
        )
        return (folder / "model.vgf").read_bytes()
