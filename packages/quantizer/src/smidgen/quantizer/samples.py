"""Calibration data, in whatever batches it comes, as samples of the example inputs' shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from smidgen.errors import SmidgenError
from smidgen.ir.signature import Port
from smidgen.ir.types import dtype_name


def samples_of(calibration: Any, ports: Sequence[Port]) -> Iterator[list[Tensor]]:
    """One tensor per port at a time. A last incomplete batch is filled up with its own rows."""
    waiting: list[list[Tensor]] = [[] for _ in ports]
    count = 0
    for item in _items(calibration, len(ports)):
        tensors = [_checked(x, port) for x, port in zip(_inputs(item, ports), ports, strict=True)]
        for rows, new in zip(waiting, _rows_of_all(tensors, ports), strict=True):
            rows.extend(new)
        while all(len(rows) >= _batch(port) for rows, port in zip(waiting, ports, strict=True)):
            count += 1
            yield [_take(rows, port) for rows, port in zip(waiting, ports, strict=True)]
    if all(waiting):
        yield [_take(rows * _batch(port), port) for rows, port in zip(waiting, ports, strict=True)]
    elif not count:
        raise SmidgenError(
            "the calibration data has no samples", "give some tens of real inputs of the model"
        )


def _batch(port: Port) -> int:
    return port.shape[0] if port.shape else 1


def _take(rows: list[Tensor], port: Port) -> Tensor:
    taken = [rows.pop(0) for _ in range(_batch(port))]
    return torch.stack(taken).reshape(port.shape)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.generic)


def _items(calibration: Any, inputs: int) -> Iterable[Any]:
    if _is_array(calibration) or isinstance(calibration, Mapping):
        return [calibration]
    arrays = isinstance(calibration, tuple) and all(map(_is_array, calibration))
    if arrays and (inputs > 1 or len({x.ndim for x in calibration}) > 1):
        return [calibration]  # all of each input, or the input and its labels
    if isinstance(calibration, str | bytes) or not (
        isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    ):
        raise SmidgenError(
            f"the calibration data is a {type(calibration).__name__}",
            "give a tensor of samples, a list of tensors or tuples, or a DataLoader",
        )
    items: Iterator[Any] = iter(calibration)
    return items


def _inputs(item: Any, ports: Sequence[Port]) -> list[Any]:
    """An item's inputs: by name where they have names, else the first ones, before any labels."""
    paths, _ = pytree.tree_flatten_with_path(dict(item) if isinstance(item, Mapping) else item)
    arrays = [
        (getattr(path[-1], "key", None) if path else None, x) for path, x in paths if _is_array(x)
    ]
    named = {str(key).lower(): x for key, x in arrays if key is not None}
    found = [named.get(port.name, _by_suffix(named, port.name)) for port in ports]
    if all(x is not None for x in found):
        return found
    names = ", ".join(port.name for port in ports)
    if len(ports) == 1 and len(named) == len(arrays) > 1:  # only its size tells the input
        size = math.prod(ports[0].shape[1:])
        arrays = [pair for pair in arrays if size in (math.prod(pair[1].shape[1:]), pair[1].size)]
    if len(arrays) < len(ports) or (len(named) > 1 and len(arrays) > 1):
        raise SmidgenError(
            f"the model takes {names}, but a calibration item has "
            + (f"the keys {', '.join(named)}" if named else f"{len(arrays)} tensors"),
            "give each item as a tuple in the order of forward(), or as a dict with those names",
        )
    return [x for _, x in arrays[: len(ports)]]


def _by_suffix(named: Mapping[str, Any], name: str) -> Any:
    """Export names the entry `a` of the argument `batch` as `batch_a`."""
    return next((x for key, x in named.items() if name.endswith(f"_{key}")), None)


def _checked(array: Any, port: Port) -> Tensor:
    if not isinstance(array, Tensor):
        if array.dtype.kind not in "biuf":
            raise SmidgenError(f"the samples for '{port.name}' are {array.dtype}", "give numbers")
        array = torch.from_numpy(np.array(array, np.float64, order="C"))
    source = array.detach().cpu()
    tensor: Tensor = source.to(port.dtype, copy=True)  # a loader may fill its buffer again
    if not tensor.isfinite().all() or not source.isfinite().all():
        raise SmidgenError(
            f"the calibration samples for '{port.name}' contain NaN or infinity",
            "remove or fill those values; pass an attention mask as a bool tensor",
        )
    if not port.dtype.is_floating_point and not torch.equal(tensor.double(), source.double()):
        raise SmidgenError(
            f"input '{port.name}' is {dtype_name(port.dtype)}, which cannot hold its samples",
            "give the samples as the model takes them",
        )
    return tensor


def _rows_of_all(tensors: Sequence[Tensor], ports: Sequence[Port]) -> list[list[Tensor]]:
    """Each input's rows along the example's first axis, for equally many samples."""
    rows = [_rows(x, port) for x, port in zip(tensors, ports, strict=True)]
    counts = [len(own) / _batch(port) for own, port in zip(rows, ports, strict=True)]
    most = max(counts)
    if any(count != most and (count != 1 or most % 1) for count in counts):
        shapes = ", ".join(
            f"{p.name} {tuple(x.shape)}" for x, p in zip(tensors, ports, strict=True)
        )
        raise SmidgenError(
            f"the inputs of a calibration item hold different numbers of samples: {shapes}",
            "give equally many of each",
        )
    # An input with one sample, such as a fixed mask, serves the whole batch.
    return [
        own if count == most else own * int(most) for own, count in zip(rows, counts, strict=True)
    ]


def _rows(tensor: Tensor, port: Port) -> list[Tensor]:
    shape, row = tuple(tensor.shape), port.shape[1:]
    if shape == row or shape[1:] in (row, port.shape):
        return list(tensor.reshape(-1, *row)) if tensor.numel() else []
    batch_second = len(port.shape) == 3 and port.shape[0] > 1 == port.shape[1]  # as in nn.LSTM
    if batch_second and len(shape) == 3 and shape[::2] == port.shape[::2]:
        return list(tensor.transpose(0, 1).reshape(-1, *row))
    remedy = "give samples in the example input's shape, with any batch size"
    if len(row) >= 2 and shape[-len(row) :] == (*row[1:], row[0]):
        remedy = "they look channels-last: move the channels first, as in np.moveaxis(x, -1, 1)"
    raise SmidgenError(
        f"the calibration samples for '{port.name}' have shape {shape}, but the model takes "
        f"{port.shape}",
        remedy,
    )
