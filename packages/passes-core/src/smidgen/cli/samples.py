"""Stored arrays as samples for a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from smidgen.cli.array_files import ArrayFiles, StoredArray, read_arrays
from smidgen.cli.matching import match_arrays
from smidgen.errors import SmidgenError
from smidgen.ir import Port, Quant

MAX_SAMPLES = 1_000_000


def read_samples(
    files: ArrayFiles, ports: Sequence[Port], camera: Quant | None = None
) -> list[tuple[Tensor, ...]]:
    """One tensor per input for each run. Only the last run may have a shorter batch.

    The result depends on the numbers alone, not on their dtype or how they were split over files.
    Only with `camera`, which says what the first input's bytes mean, are uint8 arrays its codes.
    """
    matched = match_arrays(files, ports)
    counts = [_count(files, arrays, port) for arrays, port in zip(matched, ports, strict=True)]
    if len(set(counts) - {1}) > 1:
        each = ", ".join(f"{n:,} for '{p.name}'" for n, p in zip(counts, ports, strict=True))
        raise SmidgenError(
            f"'{files.path}' has different numbers of samples: {each}", "save as many of each"
        )
    columns = [_read(arrays, port) for arrays, port in zip(matched, ports, strict=True)]
    if camera and all(array.dtype == np.uint8 for array in matched[0]):
        columns[0] = [camera.dequantize(codes).to(codes.dtype) for codes in columns[0]]
    # An input with one sample, such as a fixed mask, serves every run.
    filled = ([*column] * (max(counts) // len(column)) for column in columns)
    return list(zip(*filled, strict=True))


def read_labels(files: ArrayFiles, ports: Sequence[Port], rows: int) -> Tensor | None:
    """The class of each of `rows` rows, if just one array that is no input could be that."""
    inputs = {array for arrays in match_arrays(files, ports) for array in arrays}
    found = [
        array
        for array in files.arrays
        if array not in inputs and array.shape == (rows,) and array.dtype.kind in "iu"
    ]
    if len(found) != 1:
        return None
    [labels] = read_arrays(found)
    return torch.from_numpy(labels.astype(np.int64))


def _count(files: ArrayFiles, arrays: Sequence[StoredArray], port: Port) -> int:
    values = sum(math.prod(array.shape) for array in arrays)
    count = -(-values // max(math.prod(port.shape), 1))
    if not count:
        raise SmidgenError(f"'{files.path}' has no samples", "save at least one")
    if count > MAX_SAMPLES:
        raise SmidgenError(
            f"'{files.path}' has {count:,} samples, and the limit is {MAX_SAMPLES:,}",
            "use fewer: a few hundred are enough for calibration",
        )
    return count


def _read(arrays: Sequence[StoredArray], port: Port) -> Sequence[Tensor]:
    parts = [
        _converted(data, array, port).reshape(-1, *port.shape[1:])
        for array, data in zip(arrays, read_arrays(arrays), strict=True)
    ]
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    return torch.split(rows, port.shape[0]) if port.shape else rows.unbind()


def _converted(data: NDArray[Any], array: StoredArray, port: Port) -> Tensor:
    real = port.dtype.is_floating_point
    with np.errstate(all="ignore"):
        values = np.array(data, np.float32 if real else np.int64, order="C", ndmin=1)
    tensor = torch.from_numpy(values).to(port.dtype)
    bad = ~np.isfinite(values) if real else tensor.numpy() != data
    if bad.any():
        index = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
        if real:
            raise SmidgenError(
                f"{array} contains NaN or infinity, first at {index}", "remove or fill those values"
            )
        raise SmidgenError(
            f"{array} has {np.atleast_1d(data)[index]} at {index}, but input '{port.name}' is "
            f"{port.dtype}",
            "save whole numbers that this type holds",
        )
    return tensor
