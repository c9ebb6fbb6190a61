"""TFLite's types, and the bytes of its constants."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tflite
import torch
from torch import Tensor

from smidgen.importers.refusals import damaged, unsupported


def names_of(enumeration: type) -> dict[int, str]:
    """The names of one of the parser's classes of constants, by their values."""
    return {value: name for name, value in vars(enumeration).items() if not name.startswith("_")}


_TYPES = tflite.TensorType
_STORED: dict[int, tuple[str, torch.dtype]] = {
    _TYPES.FLOAT32: ("<f4", torch.float32),
    _TYPES.FLOAT16: ("<f2", torch.float32),
    _TYPES.FLOAT64: ("<f8", torch.float32),
    _TYPES.BOOL: ("u1", torch.bool),
    _TYPES.INT8: ("i1", torch.int8),
    _TYPES.UINT8: ("u1", torch.uint8),
    _TYPES.INT16: ("<i2", torch.int16),
    _TYPES.INT32: ("<i4", torch.int32),
    _TYPES.UINT32: ("<u4", torch.int64),
    _TYPES.INT64: ("<i8", torch.int64),
}
DTYPES = {code: dtype for code, (_, dtype) in _STORED.items()}
"""What each type is computed in."""


def from_bytes(data: memoryview, element_type: int, shape: Sequence[int], name: str) -> Tensor:
    count = math.prod(shape)
    if element_type == _TYPES.INT4:  # two to a byte, the first in the low half
        pairs = from_bytes(data, _TYPES.INT8, [math.ceil(count / 2)], name)
        return torch.stack([(pairs << 4) >> 4, pairs >> 4], 1).flatten()[:count].reshape(shape)
    if element_type not in _STORED:
        kind = names_of(_TYPES).get(element_type, element_type)
        raise unsupported(f"the constant '{name}' is of the type {kind}")
    stored, dtype = _STORED[element_type]
    if len(data) < count * np.dtype(stored).itemsize:
        raise damaged(f"the constant '{name}' has {len(data):,} bytes for {count:,} elements")
    array = np.frombuffer(data, stored, count)
    with np.errstate(all="ignore"):  # a double may be beyond float32
        plain = array.astype(np.float32 if dtype.is_floating_point else np.int64)
    return torch.from_numpy(plain).to(dtype).reshape(shape)
