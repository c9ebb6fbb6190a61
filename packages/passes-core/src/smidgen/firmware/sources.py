"""A model's header, source and CMake file, around the code that a backend generated."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from textwrap import dedent, indent

import numpy as np
import torch

from smidgen.errors import SmidgenError
from smidgen.firmware.board import protocol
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
    kernels: str = "",
    weights: str = "",
    on_pc: tuple[str, str] | None = None,
) -> dict[str, bytes]:
    """The flat folder of a build, by file name. A file that would have no text is left out.

    Args:
        interface: The model's interface.
        definitions: C at file scope that readers of `<name>_run` should see, such as prototypes.
        body: The statements of `<name>_run`, whose parameter is `arena`.
        assembly: The routines of `<name>_kernels.S`.
        notes: C for the header: what this backend adds to the interface.
        kernels: The static functions of `<name>_portable.c`.
        weights: The constants of `<name>_weights.c`.
        on_pc: The definitions and the body of `<name>_pc.c`, which a PC runs in place of all the
            above. There `<NAME>_ON_DEVICE` is 0, and the assembly is left out.
    """
    name = interface.name
    by_rows = f", {name}_fetch_row fetch, void *source" if interface.input_rows else ""
    pc_part = f"{name}_pc.c" if on_pc else None
    values = {
        "model": interface,
        "core": find_core(interface.core) if interface.core else None,
        "result": "int" if interface.fallible else "void",
        "parameters": f"{interface.arena_type}arena{by_rows}",
        "arena_type": interface.arena_type,
        "banded": any(layer.banded for layer in interface.layers),
        "assembly": assembly.strip("\n"),
        "notes": notes.strip("\n"),
        "pc_part": pc_part,
        "axes": _axes,
        "limits": _limits,
        "float_literal": float_literal,
    }

    def part(title: str, text: str) -> bytes:
        return render("part.c", name, title=title, text=text.strip("\n"))

    parts = {}
    if kernels:
        parts[f"{name}_portable.c"] = part(f'The kernels in C of the model "{name}".', kernels)
    if weights:
        parts[f"{name}_weights.c"] = part(f'The constants of the model "{name}".', weights)
    files = {
        f"{name}.h": render("model.h", name, **values),
        f"{name}.c": render(
            "model.c",
            name,
            definitions=definitions.strip("\n"),
            body=_indented(body),
            parts=parts,
            **values,
        ),
        **parts,
    }
    if on_pc and pc_part:
        run = render("run_function", name, body=_indented(on_pc[1]), **values).decode()
        files[pc_part] = part(f'The model "{name}" on a PC, for tests.', f"{on_pc[0]}\n\n{run}")
    if assembly:
        files[f"{name}_kernels.S"] = render("kernels.S", name, **values)
    if interface.monitor:
        build_id = zlib.crc32(b"".join(files.values()))
        code = render(
            "monitor/monitor.c",
            name,
            body=_indented(body),
            protocol=protocol,
            build_id=build_id,
            **values,
        )
        title = f'The monitor through which a PC runs the model "{name}" on a board.'
        files[f"{name}_monitor.c"] = part(title, code.decode())
    files["CMakeLists.txt"] = render("CMakeLists.txt", name, sources=list(files)[1:], **values)
    return files


def build_id_in(files: Mapping[str, bytes | str], interface: Interface) -> int:
    """The number by which a monitor shows which build it belongs to."""
    source = files[f"{interface.name}_monitor.c"]
    text = source if isinstance(source, str) else source.decode(errors="replace")
    if found := re.search(r"#define MONITOR_BUILD_ID (0x[0-9a-f]+)", text):
        return int(found[1], 16)
    raise SmidgenError(f"{interface.name}_monitor.c has been changed", "compile the model again")


def _indented(body: str) -> str:
    return indent(dedent(body).strip("\n"), "    ")


def _axes(buffer: Buffer) -> str:
    """How the stored axes relate to PyTorch's."""
    if not buffer.order:
        return "PyTorch's axis order"
    common = {(0, 2, 3, 1): "channels last (NHWC): ", (0, 2, 1): "channels last (NLC): "}
    return f"{common.get(buffer.order, '')}PyTorch's tensor.permute{buffer.order}"


def _limits(buffer: Buffer) -> tuple[int, int]:
    info = torch.iinfo(buffer.torch_dtype)
    return info.min, info.max


def float_literal(value: float) -> str:
    """The shortest literal that reads back as the same `float`."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isnan(single):
        return "SMIDGEN_NAN"
    if np.isinf(single):
        return "-SMIDGEN_INFINITY" if single < 0 else "SMIDGEN_INFINITY"
    return np.format_float_scientific(single, trim="0") + "f"
