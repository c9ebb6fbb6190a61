"""A model's header, source and CMake file, around the code that a backend generated."""

from __future__ import annotations

from textwrap import dedent, indent

import numpy as np
import torch

from smidgen.firmware.cores import find_core
from smidgen.firmware.interface import Buffer, Interface
from smidgen.firmware.rendering import render


def render_sources(
    interface: Interface,
    definitions: str,
    body: str,
    *,
    assembly: str = "",
    notes: str = "",
    desktop: bool = False,
) -> dict[str, bytes]:
    """The flat folder of a build, by file name.

    Args:
        interface: The model's interface.
        definitions: C at file scope: constants, static functions and prototypes.
        body: The statements of `<name>_run`, whose parameter is `void *arena`.
        assembly: The routines of `<name>_kernels.S`; without any there is no such file.
        notes: C for the header: what this backend adds to the interface.
        desktop: The C has a branch for a PC, where `<NAME>_ON_DEVICE` is 0 and the assembly is
            left out.
    """
    name = interface.name
    values = {
        "model": interface,
        "core": find_core(interface.core) if interface.core else None,
        "assembly": assembly.strip("\n"),
        "definitions": definitions.strip("\n"),
        "body": indent(dedent(body).strip("\n"), "    "),
        "notes": notes.strip("\n"),
        "desktop": desktop,
        "axes": _axes,
        "limits": _limits,
        "float_literal": _float_literal,
    }
    files = {
        f"{name}.h": render("model.h", name, **values),
        f"{name}.c": render("model.c", name, **values),
    }
    if assembly:
        files[f"{name}_kernels.S"] = render("kernels.S", name, **values)
    files["CMakeLists.txt"] = render("CMakeLists.txt", name, sources=list(files)[1:])
    return files


def _axes(buffer: Buffer) -> str:
    """How the stored axes relate to PyTorch's."""
    if not buffer.order:
        return "PyTorch's axis order"
    common = {(0, 2, 3, 1): "channels last (NHWC): ", (0, 2, 1): "channels last (NLC): "}
    return f"{common.get(buffer.order, '')}PyTorch's tensor.permute{buffer.order}"


def _limits(buffer: Buffer) -> tuple[int, int]:
    info = torch.iinfo(buffer.torch_dtype)
    return info.min, info.max


def _float_literal(value: float) -> str:
    """The shortest literal that reads back as the same `float`."""
    return np.format_float_scientific(np.float32(value), trim="0") + "f"
