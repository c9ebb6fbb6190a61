"""The ML SDK's programs, which come in the wheels of the `vgf` extra."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from smidgen.arm.child_runner import with_last_words
from smidgen.errors import SmidgenError


def package_folder(module: str) -> Path:
    """Where one of the SDK's wheels is installed."""
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise SmidgenError(
            f"the vgf target needs the ML SDK for Vulkan, and {module} is not installed",
            "install the extra: pip install 'smidgen-arm-backend[vgf]'",
        )
    return Path(spec.origin).parent


def program(module: str, name: str) -> str:
    """The path of a wheel's program, which need not be on `PATH`."""
    binaries = package_folder(module) / "binaries" / "bin"
    return shutil.which(name, path=binaries) or str(binaries / name)


def run_tool(
    command: Sequence[str],
    folder: Path,
    failure: str,
    remedy: str,
) -> str:
    """Run a command in `folder` and return its standard output, or raise with its last words."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise SmidgenError(f"{failure}: {error}", "reinstall smidgen-arm-backend[vgf]") from error
    if done.returncode:
        said = f"{done.stdout}\n{done.stderr}"
        raise with_last_words(SmidgenError(failure, remedy), done.returncode, said)
    return done.stdout
