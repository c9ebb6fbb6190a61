"""Cross-compiling a model with the harness, and reading sizes and symbols from the result."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from smidgen.firmware.cores import Core
from smidgen.firmware.rendering import render
from smidgen.firmware.runners.tools import RunError, find_tool, run_tool
from smidgen.firmware.runners.workspace import BUILD_REMEDY, WARNINGS, Workspace

GCC = "arm-none-eabi-gcc"

# Without these GCC turns the harness's loops into calls, which would count as the model's flash.
_NO_LIBRARY_CALLS = ("-O1", "-fno-builtin", "-fno-tree-loop-distribute-patterns")


@dataclass(frozen=True)
class Image:
    """A linked program."""

    path: Path

    def model_sizes(self) -> tuple[int, int]:
        """The bytes of code and of constants that are not the harness's."""
        code = constants = 0
        with self.path.open("rb") as stream:
            for section in ELFFile(stream).iter_sections():
                flags, size = section["sh_flags"], section["sh_size"]
                stored = flags & SH_FLAGS.SHF_ALLOC and section["sh_type"] != "SHT_NOBITS"
                if not stored or section.name.startswith(".harness"):
                    continue
                if flags & SH_FLAGS.SHF_EXECINSTR:
                    code += size
                else:
                    constants += size
        return code, constants

    def locate(self, address: int) -> str:
        """`function+offset` for an address in the code, else the address."""
        with self.path.open("rb") as stream:
            elf = ELFFile(stream)
            table = elf.get_section_by_name(".symtab")
            assert isinstance(table, SymbolTableSection)
            starts = [
                (symbol["st_value"] & ~1, symbol.name)
                for symbol in table.iter_symbols()
                if symbol["st_info"]["type"] == "STT_FUNC" and symbol["st_value"] & ~1 <= address
            ]
            in_program = any(True for _ in elf.address_offsets(address))
        if not starts or not in_program:
            return f"{address:#010x}"
        start, name = max(starts)
        return f"{name}+{address - start:#x}"


def build_image(
    space: Workspace, core: Core, compiler: str, optimization: str, flags: Sequence[str]
) -> Image:
    """Compile the model with `compiler`, and link it with the harness and GCC's libraries."""
    gcc = find_tool(GCC)
    common = [*core.flags, "-std=c99", *WARNINGS, "-Iharness", "-pipe", *flags]
    sections = ["-ffunction-sections", "-fdata-sections"]
    model = [*_compiler_command(compiler), optimization, *common, *sections]
    objects = []
    for folder, command in ("model", model), ("harness", [gcc, *common, *_NO_LIBRARY_CALLS]):
        for source in space.sources(folder):
            objects.append(source.replace("/", "-") + ".o")
            run_tool([*command, "-c", source, "-o", objects[-1]], space.root, BUILD_REMEDY)
    script = render("qemu.ld", space.interface.name, board=core.board)
    (space.root / "qemu.ld").write_bytes(script)
    link = [gcc, *core.flags, *flags, "-nostartfiles", "-Tqemu.ld", "-Wl,--gc-sections"]
    try:
        run_tool([*link, *objects, "-o", "program.elf"], space.root, BUILD_REMEDY)
    except RunError as error:
        if re.search(r"region .main. overflowed|not fit in region .main.", error.cause):
            raise RunError(
                f"the model and its arena do not fit the {core.board.memory_bytes >> 20} MB of "
                f"QEMU's {core.board.machine}",
                "run it on the host instead",
            ) from None
        raise
    if not (space.root / "program.elf").exists():
        raise RunError(f"{GCC} reported no error, but wrote no program", BUILD_REMEDY)
    return Image(space.root / "program.elf")


def _compiler_command(compiler: str) -> list[str]:
    if compiler == "gcc":
        return [find_tool(GCC)]
    if compiler == "clang":
        target = ["--target=arm-none-eabi", "-fshort-enums", "-Wno-unused-command-line-argument"]
        return [find_tool("clang"), *target, "-isystem", _library_headers(find_tool(GCC))]
    raise RunError(f"there is no cross compiler '{compiler}'", "choose 'gcc' or 'clang'")


@cache
def _library_headers(gcc: str) -> str:
    """The folder of GCC's C library headers. Clang comes with no C library for Cortex-M."""
    library = run_tool([gcc, "-print-file-name=libc.a"], Path.cwd(), BUILD_REMEDY)
    return os.path.normpath(Path(library.strip()).parent.parent / "include")
