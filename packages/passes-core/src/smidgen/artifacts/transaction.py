"""Replacing some files of a folder, all of them or none.

The new files are first written aside, where a full disk does no harm. Then the old files move
out, and only then do the new ones move in, so the folder never mixes the two. A journal lets a
failure undo the moves, and lets the next call undo those of a process that was killed.
A lock keeps any other writer from taking a running call for a killed one.
"""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

STAGING = ".smidgen-staging"
LOCK = ".smidgen-lock"


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. It is made if need be, and is whole as the block starts."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK):
            try:
                _roll_back(folder)
                yield
            finally:
                with contextlib.suppress(OSError):  # on Windows the library removes it
                    (folder / LOCK).unlink()
    except BaseException:
        _remove_if_empty(missing)
        raise


def replace_files(folder: Path, old: Sequence[str], new: Mapping[str, bytes]) -> None:
    """Remove the files `old` and write `new`, each in its order, while `writing`.

    Paths are relative to the folder.
    """
    staging = folder / STAGING
    try:
        staging.mkdir()
        for index, content in enumerate(new.values()):
            (staging / f"new-{index}").write_bytes(content)
        (staging / "draft").write_text(json.dumps([old, list(new)]), "ascii")
        (staging / "draft").replace(staging / "journal")
        for index, name in enumerate(old):
            (folder / name).replace(staging / f"old-{index}")
        for index, name in enumerate(new):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / f"new-{index}").replace(folder / name)
        (staging / "journal").unlink()
    except BaseException:
        _roll_back(folder)
        raise
    shutil.rmtree(staging)
    _remove_emptied_folders(folder, old)


def _roll_back(folder: Path) -> None:
    """Undo an unfinished `replace_files`, if there is one. It can itself be interrupted."""
    staging = folder / STAGING
    if (staging / "journal").exists():
        old, new = json.loads((staging / "journal").read_bytes())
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
