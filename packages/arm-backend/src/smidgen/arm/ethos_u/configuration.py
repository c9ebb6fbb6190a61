"""Finding Vela, and the `vela.ini` that describes the system."""

from __future__ import annotations

import configparser
import importlib.util
from pathlib import Path

from smidgen.arm.specs import EthosUCompileSpec
from smidgen.errors import SmidgenError


def read_configuration(spec: EthosUCompileSpec) -> str:
    """The text of the spec's `vela.ini`, if Vela is installed and the file has the sections."""
    path = _stock_file()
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


def _stock_file() -> Path:
    package = importlib.util.find_spec("ethosu") and importlib.util.find_spec("ethosu.vela")
    if package is None or package.origin is None:
        raise SmidgenError(
            "compiling for an Ethos-U needs Vela, which is not installed",
            "install the extra smidgen-arm-backend[ethos-u], or: pip install ethos-u-vela",
        )
    return Path(package.origin).parents[1] / "config_files" / "Arm" / "vela.ini"
