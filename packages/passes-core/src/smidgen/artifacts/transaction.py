"""Replacing some files of a folder, all of them or none.

The new files are first written aside, where a full disk does no harm. Then the old files move
out, and only then do the new ones move in, so the folder never mixes the two. A journal lets a
failure undo the moves, and lets the next call undo those of a process that was killed.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

STAGING = ".smidgen-staging"


def replace_files(folder: Path, old: Sequence[str], new: Mapping[str, bytes]) -> None:
    """Remove the files `old` and write `new`, each in its order. Paths are relative."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    staging = folder / STAGING
    try:
        staging.mkdir(parents=True)
        for index, content in enumerate(new.values()):
            (staging / f"new-{index}").write_bytes(content)
        (staging / "draft").write_bytes(msgspec.json.encode([old, list(new)]))
        (staging / "draft").replace(staging / "journal")
        for index, name in enumerate(old):
            (folder / name).replace(staging / f"old-{index}")
        for index, name in enumerate(new):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / f"new-{index}").replace(folder / name)
        (staging / "journal").unlink()
    except BaseException:
        roll_back(folder)
        _remove_if_empty(missing)
        raise
    shutil.rmtree(staging)
    _remove_emptied_folders(folder, old)


def roll_back(folder: Path) -> None:
    """Undo an unfinished `replace_files`, if there is one. It can itself be interrupted."""
    staging = folder / STAGING
    if (staging / "journal").exists():
        journal = (staging / "journal").read_bytes()
        old, new = msgspec.json.decode(journal, type=tuple[list[str], list[str]])
        for index, name in enumerate(new):
            moved_in = not (staging / f"new-{index}").exists()
            if moved_in and is_inside(folder, name) and (folder / name).exists():
                (folder / name).replace(staging / f"new-{index}")
        for index, name in enumerate(old):
            if is_inside(folder, name) and (staging / f"old-{index}").exists():
                (staging / f"old-{index}").replace(folder / name)
        (staging / "journal").unlink()
        _remove_emptied_folders(folder, new)
    shutil.rmtree(staging, ignore_errors=True)


def is_inside(folder: Path, name: str) -> bool:
    """Whether a path that was read from a file stays within the folder."""
    return (folder / name).parent.resolve().is_relative_to(folder.resolve())


def _remove_emptied_folders(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if is_inside(folder, name):
            _remove_if_empty(folder / parent for parent in Path(name).parents[:-1])


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
