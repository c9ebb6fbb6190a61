"""ONNX's types and constant tensors, whose data may lie in another file."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from smidgen.errors import SmidgenError
from smidgen.importers.refusals import damaged, require_small, unsupported

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float32,
    TensorProto.BFLOAT16: torch.float32,
    TensorProto.DOUBLE: torch.float32,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT16: torch.int16,
    TensorProto.UINT16: torch.uint16,
    TensorProto.INT32: torch.int32,
    TensorProto.UINT32: torch.int64,
    TensorProto.INT64: torch.int64,
}
"""What each type is computed in."""


def dtype_of(element_type: int) -> torch.dtype:
    if element_type not in DTYPES:
        name = TensorProto.DataType.Name(element_type)
        raise unsupported(f"it has a tensor of the type {name}")
    return DTYPES[element_type]


def read_tensor(proto: TensorProto, folder: Path) -> Tensor:
    """`folder` is the model's, in which any external data must be."""
    require_small(proto.dims, f"the constant '{proto.name}'")
    dtype = dtype_of(proto.data_type)
    if proto.data_location == TensorProto.EXTERNAL:
        data = _external_data(proto, folder)
        proto = TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data)
    array = numpy_helper.to_array(proto)
    with np.errstate(all="ignore"):  # a double may be beyond float32
        plain = array.astype(np.float32 if dtype.is_floating_point else np.int64)
    return torch.from_numpy(plain).to(dtype)


def _external_data(proto: TensorProto, folder: Path) -> bytes:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location: str = entries.get("location", "")
    path = (folder / location).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise SmidgenError(
            f"the data of '{proto.name}' is in {location!r}, outside the model's folder",
            "save the model with its data in a file beside it, which is no link to elsewhere",
        )
    if not path.is_file():
        raise SmidgenError(
            f"the data of '{proto.name}' is in {location!r}, which is missing",
            f"put that file, which was saved with the model, in {folder.resolve()}",
        )
    size = math.prod(proto.dims) * helper.tensor_dtype_to_np_dtype(proto.data_type).itemsize
    offset = int(entries.get("offset", 0))
    if int(entries.get("length", size)) != size:
        raise damaged(f"the data of '{proto.name}' has another length than its shape needs")
    if not 0 <= offset <= path.stat().st_size - size:
        raise damaged(f"{location!r} is too short for the data of '{proto.name}'")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
