"""Samples as people store them: NumPy files, images and recordings.

`find_samples` reads only headers and needs no torch, so that a bad path is refused at once.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smidgen.errors import SmidgenError
from smidgen.samples.array_files import ARRAY_SUFFIXES, SAVE_ARRAYS, ArrayFiles, find_arrays
from smidgen.samples.folders import IMAGE_SUFFIXES, SOUND_SUFFIXES, ImageFiles, SoundFiles, files_at

if TYPE_CHECKING:
    from smidgen.ir import Port, Quant
    from smidgen.samples.stored import StoredSamples

__all__ = ["SampleFiles", "find_samples", "read_samples"]

SampleFiles = ArrayFiles | ImageFiles | SoundFiles


def find_samples(path: str | os.PathLike[str]) -> SampleFiles:
    """The samples in a file or a folder. Of several kinds, arrays count first, then sound."""
    path = Path(path)
    if not path.exists():
        raise SmidgenError(f"the samples '{path}' do not exist", SAVE_ARRAYS)
    if arrays := files_at(path, ARRAY_SUFFIXES):
        return find_arrays(path, arrays)
    if sounds := files_at(path, SOUND_SUFFIXES):
        return SoundFiles(path, sounds)
    if images := files_at(path, IMAGE_SUFFIXES):
        return ImageFiles(path, images)
    return find_arrays(path, [] if path.is_dir() else [path])


def read_samples(
    files: SampleFiles, ports: Sequence[Port], input_range: Any = None, camera: Quant | None = None
) -> StoredSamples:
    """The samples as a model with these inputs takes them.

    Args:
        input_range: What the bytes 0 and 255 of an image stand for.
        camera: What the first input's bytes mean, if uint8 arrays are to be taken as its codes.
    """
    from smidgen.samples import arrays, images  # noqa: PLC0415 (they import torch)

    if isinstance(files, SoundFiles):
        from smidgen.samples import recordings  # noqa: PLC0415 (it loads a native library)

        return recordings.read_recordings(files, ports)
    if isinstance(files, ImageFiles):
        return images.read_images(files, ports, input_range)
    return arrays.read_array_samples(files, ports, camera)
