"""The programs that come from Debian and conda-forge."""

from __future__ import annotations

import os
import shutil
import subprocess
import tomllib
from collections.abc import Iterable
from pathlib import Path

DEBIAN: dict[str, str] = tomllib.loads(Path(__file__).with_name("tools.toml").read_text())["debian"]
QEMU_TOOLS = ("arm-none-eabi-gcc", "qemu-system-arm")


def in_ci() -> bool:
    return bool(os.environ.get("CI"))


def missing_packages(programs: Iterable[str] = DEBIAN) -> list[str]:
    """The Debian packages for those programs that are not on the path."""
    return [name for each in programs if not shutil.which(each) for name in DEBIAN[each].split()]


def install_command(packages: Iterable[str]) -> str:
    return f"sudo apt-get install {' '.join(packages)}"


def install_from_debian(programs: Iterable[str] = DEBIAN) -> list[str]:
    """Install what is missing if we are root or in CI, and return the packages still missing."""
    packages, root = missing_packages(programs), os.geteuid() == 0
    if packages and (root or in_ci()) and shutil.which("apt-get"):
        apt = [*([] if root else ["sudo"]), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
        print(f"Installing {' '.join(packages)}", flush=True)
        for command in (["update"], ["install", "--no-install-recommends", *packages]):
            subprocess.run([*apt, "-qq", *command], stdout=subprocess.DEVNULL, check=False)
    return missing_packages(programs)


def install_lavapipe(prefix: Path) -> bool:
    """Put a software Vulkan driver in `prefix`. Debian 12's loader is too old for VGF."""
    if not (prefix / "share/vulkan/icd.d").is_dir():
        if not shutil.which("micromamba"):
            return False
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(prefix)]
        packages = ["--channel", "conda-forge", "mesa-lavapipe", "libvulkan-loader"]
        subprocess.run([*create, *packages], check=True)
    return True
