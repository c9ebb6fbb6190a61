"""Finding Vela, and the `vela.ini` that describes the system."""

from __future__ import annotations

import configparser
import importlib.util
from pathlib import Path

from smidgen.arm.specs import EthosUCompileSpec
from smidgen.errors import SmidgenError


def read_configuration(spec: EthosUCompileSpec) -> str:
    """The text of the spec's `vela.ini`, if Vela is installed and the file has the sections."""
    path = require_vela("compiling for an Ethos-U") / "config_files" / "Arm" / "vela.ini"
    if spec.config_ini is not None and str(spec.config_ini) != "Arm/vela.ini":  # Vela's name for it
        path = Path(spec.config_ini)
    sections = configparser.ConfigParser(interpolation=None)
    try:
        text = path.read_text(encoding="utf-8-sig")
        sections.read_string(text, path.name)
    except OSError as error:
        raise SmidgenError(
            f"cannot read the Vela configuration {path}: {error.strerror}", "check the path"
        ) from error
    except (UnicodeDecodeError, configparser.Error) as error:
        raise SmidgenError(
            f"{path} is not a Vela configuration: {error}", "save it as an INI file in UTF-8"
        ) from error
    for kind, chosen in (("System_Config", spec.system_config), ("Memory_Mode", spec.memory_mode)):
        if f"{kind}.{chosen}" not in sections:
            known = [name.partition(".")[2] for name in sections if name.startswith(f"{kind}.")]
            raise SmidgenError(
                f"{path} has no section [{kind}.{chosen}]",
                f"set {kind.lower()} to one of: {', '.join(known)}" if known else "add one",
            )
    return text


def on_second_port(spec: EthosUCompileSpec, area: str) -> bool:
    """Whether the memory mode has the `const`, `arena` or `cache` area behind the port `Axi1`."""
    sections = configparser.ConfigParser(interpolation=None)
    sections.read_string(read_configuration(spec))
    name, key = f"Memory_Mode.{spec.memory_mode}", f"{area}_mem_area"
    for _ in sections:  # no chain of sections is longer, unless it is a loop
        if sections.has_option(name, key):
            return sections[name][key] == "Axi1"
        name = sections.get(name, "inherit", fallback=name)
    return False


def require_vela(purpose: str) -> Path:
    """The folder of Vela's package `ethosu`."""
    package = importlib.util.find_spec("ethosu") and importlib.util.find_spec("ethosu.vela")
    if package is None or package.origin is None:
        raise SmidgenError(
            f"{purpose} needs Vela, which is not installed",
            "install the extra smidgen-arm-backend[ethos-u]",
        )
    return Path(package.origin).parents[1]
