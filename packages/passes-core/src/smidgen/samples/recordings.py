"""Sound files as samples for a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.artifacts.figures import counted
from smidgen.errors import SmidgenError
from smidgen.ir import Port
from smidgen.samples.folders import SoundFiles, require_count, require_size
from smidgen.samples.stored import USE_ARRAYS, StoredSamples

_FULL_SCALE = 32768


def read_recordings(sounds: SoundFiles, ports: Sequence[Port]) -> StoredSamples:
    """Each recording, cut into pieces of the length that the model's only input takes.

    A float input gets values from -1 to 1, and an int16 input 16-bit PCM.
    """
    if len(ports) != 1 or not (ports[0].dtype.is_floating_point or ports[0].dtype == torch.int16):
        raise SmidgenError(
            f"'{sounds.path}' holds sound, but the model does not take one float or int16 input",
            USE_ARRAYS,
        )
    [port] = ports
    headers = _alike_headers(sounds.files)
    channels = headers[0].channels
    length, channels_first = _layout_of(port, channels, sounds.files[0])
    counts = [math.ceil(header.frames / length) for header in headers]
    require_count(sounds.path, sum(counts))
    require_size(sounds.path, 4 * sum(counts) * length * channels)
    samples, owners, filled = [], [], 0
    for file in sounds.files:
        sound = _sound(file, port)
        filled += bool(len(sound) % length)
        for piece in F.pad(sound, (0, 0, 0, -len(sound) % length)).view(-1, length, channels):
            samples.append(((piece.T if channels_first else piece).reshape(port.shape),))
            owners.append(file)
    note = (
        f"The sound in '{sounds.path}' is at {headers[0].samplerate:,} Hz, and gave "
        f"{counted(len(samples), 'sample')}"
    )
    note += f"; silence fills the end of {counted(filled, 'file')}." if filled else "."
    return StoredSamples.by_folder(sounds.path, owners, samples, [note])


def _alike_headers(files: Sequence[Path]) -> list[Any]:
    headers = []
    for file in files:
        try:
            with file.open("rb") as stream:
                headers.append(soundfile.info(stream))
        except soundfile.LibsndfileError as error:
            raise _unreadable(file, error) from error
        for fact, unit in (("samplerate", "Hz"), ("channels", "channels")):
            own, first = getattr(headers[-1], fact), getattr(headers[0], fact)
            if own != first:
                what = "sample rate" if unit == "Hz" else "channel count"
                raise SmidgenError(
                    f"the {what} differs: '{file}' has {own:,} {unit}, and '{files[0]}' {first:,}",
                    "convert all recordings to what the model was trained on",
                )
    return headers


def _layout_of(port: Port, channels: int, file: Path) -> tuple[int, bool]:
    """How many frames the input takes, and whether each channel's lie together."""
    sizes = [size for size in port.shape if size > 1]
    if channels == 1 and len(sizes) <= 1:
        return math.prod(sizes), True
    if sizes == [channels]:
        return 1, True
    if len(sizes) == 2 and sizes.count(channels) == 1:
        return math.prod(sizes) // channels, sizes[0] == channels
    raise SmidgenError(
        f"'{file}' has {counted(channels, 'channel')}, which does not fit input '{port.name}' of "
        f"shape {port.shape}",
        "record or mix to the model's channels; if the model takes features rather than sound, "
        "put their computation in front of it, or " + USE_ARRAYS,
    )


def _sound(file: Path, port: Port) -> Tensor:
    """As (frames, channels)."""
    try:
        with file.open("rb") as stream:
            sound = torch.from_numpy(soundfile.read(stream, dtype="float32", always_2d=True)[0])
    except soundfile.LibsndfileError as error:
        raise _unreadable(file, error) from error
    if not sound.isfinite().all():
        raise SmidgenError(f"'{file}' contains NaN or infinity", "remove the file")
    if port.dtype == torch.int16:
        sound = (sound * _FULL_SCALE).round().clamp(-_FULL_SCALE, _FULL_SCALE - 1)
    return sound.to(port.dtype)


def _unreadable(file: Path, error: soundfile.LibsndfileError) -> SmidgenError:
    return SmidgenError(
        f"'{file}' cannot be read as sound ({error.error_string})", "copy it again, or remove it"
    )
