"""Laying a flat build out as a package for a build system. Importing it does not import torch."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from smidgen.errors import SmidgenError
from smidgen.firmware.cores import find_core
from smidgen.firmware.rendering import render

if TYPE_CHECKING:
    from smidgen.firmware.interface import Interface

_DESCRIPTIONS = {  # path: template
    "zephyr": {
        "zephyr/module.yml": "zephyr/module.yml",
        "zephyr/Kconfig": "zephyr/Kconfig",
        "zephyr/CMakeLists.txt": "zephyr/CMakeLists.txt",
    },
    "arduino": {
        "library.properties": "arduino/library.properties",
        "examples/RunOnce/RunOnce.ino": "arduino/RunOnce.ino",
    },
    "platformio": {"library.json": "platformio/library.json"},
    "cmsis-pack": {"Smidgen.{name}.pdsc": "cmsis_pack/pdsc"},
    "library": {"CMakeLists.txt": "library/CMakeLists.txt"},
}
_MONITOR_EXAMPLES = {
    "zephyr": {
        f"samples/monitor/{file}": f"zephyr/monitor/{file}"
        for file in ("CMakeLists.txt", "prj.conf", "main.c")
    },
    "arduino": {"examples/Monitor/Monitor.ino": "arduino/Monitor.ino"},
}
PACKAGES = tuple(_DESCRIPTIONS)

_VERSIONS = 100_000


def lay_out(
    files: Mapping[str, bytes], interface: Interface, package: str | None, *, npu: str | None = None
) -> dict[str, bytes]:
    """A build's files by their paths in a package; without a package, as they are.

    A library has an archive in place of the sources. The others keep the flat folder of sources,
    with its CMake file, in `src`.

    Args:
        npu: An Ethos-U's name. The Zephyr module brings in its driver, and checks the board has it.
    """
    if package is None:
        return dict(files)
    if package not in PACKAGES:
        raise SmidgenError(f"there is no package '{package}'", f"choose {', '.join(PACKAGES)}")
    name = interface.name
    sources = [file for file in files if file.endswith((".c", ".S"))]
    if not sources:
        raise SmidgenError(
            f"this build has no C to lay out for {package}",
            "leave the package out; the report's notes say why there is no C",
        )
    if package == "library":
        from smidgen.firmware.archive import build_archive  # noqa: PLC0415 (it imports torch)

        laid_out = {file: data for file, data in files.items() if file not in sources}
        laid_out[f"lib{name}.a"] = build_archive(files, interface)
    else:
        moved = {*sources, "CMakeLists.txt", *(file for file in files if file.endswith(".h"))}
        laid_out = {f"src/{file}" if file in moved else file: data for file, data in files.items()}

    # Package managers keep what they have installed under a version, so it follows the content.
    version = f"1.0.{zlib.crc32(b''.join(files.values())) % _VERSIONS}"
    values = {
        "model": interface,
        "core": find_core(interface.core) if interface.core else None,
        "sources": sources,
        "assembly": any(source.endswith(".S") for source in sources),
        "version": version,
        "npu": npu,
    }
    examples = _MONITOR_EXAMPLES.get(package, {}) if interface.monitor else {}
    for path, template in (_DESCRIPTIONS[package] | examples).items():
        laid_out[path.format(name=name)] = render(template, name, **values)
    if package == "cmsis-pack":
        laid_out[f"Smidgen.{name}.{version}.pack"] = _zipped(laid_out)
    return laid_out


def _zipped(files: Mapping[str, bytes]) -> bytes:
    """With no dates in it, so that the same build gives the same bytes."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, data in files.items():
            # The usual level takes seconds over the weights of a large model.
            archive.writestr(zipfile.ZipInfo(path), data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return content.getvalue()
