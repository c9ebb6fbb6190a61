"""The arrays in a `.npy`, a `.npz` or a folder of them, known by their headers until read."""

from __future__ import annotations

import contextlib
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from smidgen.errors import SmidgenError

MAX_SAMPLE_BYTES = 4 << 30
"""For all arrays together, as stored or as float32, whichever is more."""

_SAVE = "save the samples with numpy.savez(path, x=samples)"


@dataclass(frozen=True)
class StoredArray:
    """An array that has not been read yet.

    Attributes:
        name: Its key in an archive, or its path in a folder without the suffix.
        path: Its file.
        member: Its entry if that file is an archive.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"'{self.name}' in '{self.path}'" if self.member else f"'{self.path}'"


@dataclass(frozen=True)
class ArrayFiles:
    """The arrays at `path`: a folder's files by their numbers, an archive's in its own order."""

    path: Path
    arrays: list[StoredArray]


def find_arrays(path: Path) -> ArrayFiles:
    """Read the headers, and refuse damaged files and those past the size limit."""
    if path.is_dir():
        found = [file.relative_to(path) for file in path.rglob("*.[nN][pP][yYzZ]")]
        files = [file for file in found if not any(map(_is_hidden, file.parts))]
        named = [(path / file, file.with_suffix("").as_posix()) for file in files]
        named.sort(key=lambda pair: _natural_order(pair[1]))
    elif path.exists():
        named = [(path, path.stem)]
    else:
        raise SmidgenError(f"the samples '{path}' do not exist", _SAVE)
    arrays = [array for file, name in named for array in _arrays_in(file, name)]
    if not arrays:
        raise SmidgenError(f"'{path}' has no samples: there is no NumPy array in it", _SAVE)
    size = sum(math.prod(array.shape) * max(array.dtype.itemsize, 4) for array in arrays)
    if size > MAX_SAMPLE_BYTES:
        raise SmidgenError(
            f"the samples in '{path}' take {size:,} bytes, and the limit is {MAX_SAMPLE_BYTES:,}",
            "use fewer: a few hundred are enough for calibration",
        )
    return ArrayFiles(path, arrays)


def read_arrays(arrays: Sequence[StoredArray]) -> Iterator[NDArray[Any]]:
    """Each array's data. An archive is opened once for all of its arrays in a row."""
    opened, archive = None, None
    with contextlib.ExitStack() as stack:
        for array in arrays:
            with _blaming(array.path):
                if array.member and array.path != opened:
                    stack.close()
                    opened, archive = array.path, stack.enter_context(zipfile.ZipFile(array.path))
                source = archive.open(array.member) if archive and array.member else None
                with source or array.path.open("rb") as stream:
                    yield npy.read_array(stream, allow_pickle=False)


def _arrays_in(path: Path, name: str) -> list[StoredArray]:
    with _blaming(path), path.open("rb") as file:
        head = file.read(len(npy.MAGIC_PREFIX))
        file.seek(0)
        if head == npy.MAGIC_PREFIX:
            return [StoredArray(name, *_read_header(file, path.stat().st_size), path)]
        if not head.startswith(b"PK"):
            cause = "is not a NumPy .npy or .npz file" if head else "is empty"
            raise SmidgenError(f"'{path}' {cause}", _SAVE)
        arrays = []
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                key = member.filename
                if key.endswith(".npy") and not any(map(_is_hidden, key.split("/"))):
                    with archive.open(member) as stream:
                        header = _read_header(stream, member.file_size)
                    arrays.append(StoredArray(key.removesuffix(".npy"), *header, path, key))
        return arrays


def _read_header(stream: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if npy.read_magic(stream) == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(stream)
    else:
        shape, _, dtype = npy.read_array_header_2_0(stream)
    needed, present = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if not dtype.hasobject and not 0 <= needed <= present:
        raise ValueError(f"an array of shape {shape} needs {needed:,} bytes and has {present:,}")
    return shape, dtype


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError,
    ) as error:  # fmt: skip
        raise SmidgenError(
            f"'{path}' is truncated or damaged ({error})", "copy or save the file again"
        ) from error


def _is_hidden(name: str) -> bool:
    """Such as what macOS leaves beside each file that it copies."""
    return name.startswith(".") or name == "__MACOSX"


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Puts `2` before `10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
