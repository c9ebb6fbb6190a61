"""List what breaks the public interfaces of a git revision: `compare_api.py REVISION`.

Public is what the API reference documents: the `__all__` of the modules that it names.
"""

from __future__ import annotations

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import griffe


def public_modules(checkout: Path) -> list[str]:
    pages = sorted((checkout / "docs/api").glob("*.md"))
    return [name for page in pages for name in re.findall(r"(?m)^::: (\S+)", page.read_text())]


def load(checkout: Path) -> griffe.Object | griffe.Alias:
    sources = sorted(checkout.glob("packages/*/src"))
    package = griffe.load("smidgen", search_paths=sources, allow_inspection=False)
    _hide_submodules(package)
    return package


def _hide_submodules(module: griffe.Object | griffe.Alias) -> None:
    """griffe takes every module without an underscore for public."""
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            member.public = False
            _hide_submodules(member)


def breakages(old_checkout: Path, new_checkout: Path) -> list[str]:
    """One line for each change that can break a program."""
    old, new = load(old_checkout), load(new_checkout)
    found = []
    for name in public_modules(old_checkout):
        path = name.removeprefix("smidgen.")
        try:
            successor = new[path]
        except KeyError:
            found.append(f"{name}: the module was removed")
        else:
            found += [each.explain() for each in griffe.find_breaking_changes(old[path], successor)]
    return list(dict.fromkeys(found))


def main(revision: str) -> int:
    archive = subprocess.run(["git", "archive", revision], check=True, stdout=subprocess.PIPE)
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        found = breakages(Path(old), Path.cwd())
    print("\n".join(found) or f"Nothing breaks the public interfaces of {revision}.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
