"""Virtual environments, made with uv so that several can share one copy of torch."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "ci/constraints.txt"


@dataclass(frozen=True)
class Environment:
    """The environment at `path`."""

    path: Path

    def create(self, python: str = sys.executable) -> Environment:
        """Make it anew, with nothing in it. `python` is a path, or a version for uv to find."""
        shutil.rmtree(self.path, ignore_errors=True)
        self.run(find_uv_bin(), "venv", "--quiet", "--python", python, self.path)
        return self

    def ensure(self) -> Environment:
        """Make it unless it is there."""
        return self if (self.path / "bin/python").exists() else self.create()

    def install(self, *arguments: str | Path, pinned: bool = True) -> None:
        """`uv pip install`, with the checks' pinned versions unless told otherwise."""
        # uv reads none of pip's settings, and a CPU build of torch is usually found this way.
        links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
        pins = [f"--constraints={CONSTRAINTS.as_uri()}"] if pinned else []
        self.uv_pip("install", *links, *pins, *arguments)

    def uv_pip(self, command: str, *arguments: str | Path) -> None:
        self.run(find_uv_bin(), "pip", command, "--quiet", "--python", self.path, *arguments)

    def borrow_bytecode(self, other: Environment) -> None:
        """Copy bytecode that `other` has for our modules: compiling torch's takes ten seconds.

        It adds no module, since Python uses such a file only beside its unchanged source.
        """
        for theirs in other.path.glob("lib/*/site-packages/**/__pycache__/*.pyc"):
            ours = self.path / theirs.relative_to(other.path)
            if ours.parent.parent.is_dir() and not ours.exists():
                ours.parent.mkdir(exist_ok=True)
                shutil.copy(theirs, ours)

    def variables(self) -> dict[str, str]:
        """The process environment for running in it."""
        unwanted = ("PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE")
        kept = {name: value for name, value in os.environ.items() if name not in unwanted}
        return kept | {
            "VIRTUAL_ENV": str(self.path),
            "PATH": os.pathsep.join([str(self.path / "bin"), os.environ["PATH"]]),
            "OMP_NUM_THREADS": "1",  # checks run side by side
        }

    def run(
        self, *command: str | Path, cwd: Path = ROOT, env: Mapping[str, str] | None = None
    ) -> None:
        """Run a command in it. Raises `CalledProcessError` if that fails."""
        print("$", shlex.join(str(part).replace(f"{ROOT}/", "") for part in command), flush=True)
        subprocess.run(command, cwd=cwd, env={**self.variables(), **(env or {})}, check=True)
