"""Which files of a folder are samples, their order, and how many may be read."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from smidgen.errors import SmidgenError

MAX_SAMPLES = 1_000_000
MAX_SAMPLE_BYTES = 4 << 30
"""For all samples together, as stored or as float32, whichever is more."""

IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".pgm",
    ".ppm",
)
SOUND_SUFFIXES = (".wav", ".flac")

_FEWER = "use fewer: a few hundred are enough for calibration"


@dataclass(frozen=True)
class ImageFiles:
    """The images at `path`, in order."""

    path: Path
    files: list[Path]


@dataclass(frozen=True)
class SoundFiles:
    """The recordings at `path`, in order."""

    path: Path
    files: list[Path]


def files_at(path: Path, suffixes: Collection[str]) -> list[Path]:
    """The file itself, or those of a folder and its subfolders in natural order."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in suffixes else []
    found = [file.relative_to(path) for file in path.rglob("*") if file.suffix.lower() in suffixes]
    visible = [file for file in found if not any(map(is_hidden, file.parts))]
    visible.sort(key=lambda file: _natural_order(file.with_suffix("").as_posix(), file.suffix))
    return [path / file for file in visible if not (path / file).is_dir()]


def is_hidden(name: str) -> bool:
    """Such as what macOS leaves beside each file that it copies."""
    return name.startswith(".") or name == "__MACOSX"


def require_size(path: Path, nbytes: int) -> None:
    if nbytes > MAX_SAMPLE_BYTES:
        raise SmidgenError(
            f"the samples in '{path}' take {nbytes:,} bytes, and the limit is {MAX_SAMPLE_BYTES:,}",
            _FEWER,
        )


def require_count(path: Path, count: int) -> None:
    if not count:
        raise SmidgenError(f"'{path}' has no samples", "save at least one")
    if count > MAX_SAMPLES:
        raise SmidgenError(
            f"'{path}' has {count:,} samples, and the limit is {MAX_SAMPLES:,}", _FEWER
        )


def _natural_order(name: str, suffix: str) -> tuple[list[str | int], str, str]:
    """Puts `2` before `10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name, suffix
