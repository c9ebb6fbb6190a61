"""Does a wheel work alone, with only what it declares?"""

from __future__ import annotations

import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from ci.environments import ROOT, Environment

SCRIPTS = ROOT / "ci/scripts"


class IsolationError(Exception):
    """A wheel lacks part of its package."""


def install_alone(
    environment: Environment, wheel: Path, siblings: Sequence[Path], extras: str = ""
) -> None:
    """Install a wheel in a new environment. It gets one of `siblings` only by declaring it."""
    environment.create()
    places = environment.path / "siblings.txt"
    places.write_text("".join(f"{_requirement(sibling)}\n" for sibling in siblings))
    environment.install(f"--constraints={places.as_uri()}", _requirement(wheel, extras))


def check_alone(environment: Environment, wheel: Path, package: Path) -> None:
    """Import each module of the package's source in a process of its own, and run its README."""
    source = package / "src"
    files = sorted(
        path.relative_to(source)
        for path in source.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    )
    with zipfile.ZipFile(wheel) as archive:
        if lacking := {file.as_posix() for file in files} - set(archive.namelist()):
            raise IsolationError(f"{wheel.name} lacks {', '.join(sorted(lacking))}")
    modules = [
        ".".join(file.with_suffix("").parts).removesuffix(".__init__")
        for file in files
        if file.suffix == ".py"
    ]
    with tempfile.TemporaryDirectory() as away:
        listing = Path(away, "modules.txt")
        listing.write_text("\n".join(modules))
        script, readme = SCRIPTS / "run_apart.py", package / "README.md"
        environment.run("python", script, "--modules", listing, readme, cwd=Path(away))


def _requirement(wheel: Path, extras: str = "") -> str:
    name = wheel.name.partition("-")[0]
    return f"{name}{f'[{extras}]' if extras else ''} @ {wheel.resolve().as_uri()}"
