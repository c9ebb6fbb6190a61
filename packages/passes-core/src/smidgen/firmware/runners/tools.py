"""Finding and running compilers and emulators, so that each failure is one clear error."""

from __future__ import annotations

import shutil
import signal
import subprocess
import threading
from collections.abc import Sequence
from pathlib import Path

from smidgen.errors import SmidgenError

_MESSAGE_LINES = 12
_OTHER_NAMES = {
    "clang": tuple(f"clang-{version}" for version in range(24, 13, -1)),  # as on Debian
    "cc": ("gcc", "clang"),  # as on Windows
}
_PACKAGES = {
    "arm-none-eabi-gcc": "gcc-arm-none-eabi libnewlib-arm-none-eabi",
    "qemu-system-arm": "qemu-system-arm",
    "clang": "clang",
}
_STARTING = threading.Lock()
"""A process that starts while a program is being written holds it open, and then it cannot run."""


class RunError(SmidgenError):
    """Generated code could not be built, or failed while it ran."""


def find_tool(name: str) -> str:
    """The path of a program."""
    for candidate in (name, *_OTHER_NAMES.get(name, ())):
        if path := shutil.which(candidate):
            return str(Path(path).absolute())
    packages = _PACKAGES.get(name)
    raise RunError(
        f"the program '{name}' was not found",
        f"put it on the PATH; on Debian or Ubuntu: sudo apt-get install {packages}"
        if packages
        else "install a C compiler, or name one in the environment variable CC",
    )


def run_tool(command: Sequence[str], folder: Path, remedy: str) -> str:
    """Run a command to its end in `folder`, and return what it printed."""
    with _start(command, folder) as process:
        printed: str = process.communicate()[0]
    if process.returncode:
        raise RunError(describe_failure(command[0], process.returncode, printed), remedy)
    return printed


def write_program(path: Path, program: bytes) -> None:
    with _STARTING:
        path.write_bytes(program)
    path.chmod(0o700)


def run_watched(command: Sequence[str], progress: Path, timeout: float) -> tuple[int, str]:
    """Run a program that appends to `progress`, and stop it if that file rests for too long.

    Returns its exit status and what it printed.
    """
    with _start(command, progress.parent) as process:
        try:
            size = 0
            while True:
                try:
                    printed = process.communicate(timeout=timeout)[0]
                    return process.returncode, printed
                except subprocess.TimeoutExpired:
                    previous, size = size, progress.stat().st_size if progress.exists() else 0
                    if size == previous:
                        raise RunError(
                            f"the model hangs: it finished no sample in {timeout:g} seconds",
                            "if the model is only slow, give a longer timeout",
                        ) from None
        finally:
            process.kill()


def describe_failure(program: str, status: int, printed: str) -> str:
    """How a program ended, with the first lines that it printed."""
    ending = f"exit status {status}" if status >= 0 else f"'{signal.strsignal(-status)}'"
    lines = [f"    {line[:300]}" for line in printed.splitlines() if line.strip()]
    return "\n".join([f"{Path(program).name} ended with {ending}", *lines[:_MESSAGE_LINES]])


def _start(command: Sequence[str], folder: Path) -> subprocess.Popen[str]:
    try:
        with _STARTING:
            return subprocess.Popen(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
    except OSError as error:
        raise RunError(
            f"{command[0]} could not be started: {error.strerror}", "install it again"
        ) from error
