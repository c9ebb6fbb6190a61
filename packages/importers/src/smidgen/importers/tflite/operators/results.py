"""What the file declares about a layer's result."""

from __future__ import annotations

import torch

from smidgen.importers.network import Variable
from smidgen.importers.refusals import unsupported
from smidgen.importers.walk import Place


def declared_result(at: Place) -> Variable:
    return at.network.variables[at.layer.outputs[0]]


def result_dtype(at: Place) -> torch.dtype:
    dtype = declared_result(at).dtype
    if dtype is None:
        raise unsupported("its result is not a tensor of real numbers")
    return dtype
