"""The node tests that ship in the `onnx` package."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from smidgen.errors import UnsupportedError
from smidgen_testing.model_files import loaded

TYPES = {"float16", "float32", "float64", "bool", "int8", "uint8", "int16", "int32", "int64"}

LEFT_OUT = {
    "expanded": "the same case in other operators",
    "empty_set": "PyTorch has no extreme of nothing",
    "log1p_near_negative_one_float64": "doubles are computed in float32",
    "mod_float_edge_cases": "infinite divisors",
    "top_k_same_values": "PyTorch orders ties as it likes; a build orders them by index",
}


def cases_by_operator():
    """Those of one operator on tensors of `TYPES`. Each has one set of data, as arrays."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = defaultdict(list)
    for case in cases:
        operators = {f"{node.domain}.{node.op_type}".lstrip(".") for node in case.model.graph.node}
        case.data_sets = [[list(map(_as_array, side)) for side in case.data_sets[0]]]
        plain = all(_is_plain(x) for side in case.data_sets[0] for x in side)
        if plain and len(operators) == 1 and not any(part in case.name for part in LEFT_OUT):
            found[operators.pop()].append(case)
    return found


def _as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.name in TYPES


def load_case(case, variables=1):
    """The module, and the values of its inputs.

    At most the first `variables` stay inputs, as far as the operator lets them vary.
    """
    values = dict(zip((x.name for x in case.model.graph.input), case.data_sets[0][0], strict=True))
    # The statistics that a norm returns beside its result are not supported.
    outputs = [case.model.graph.output[0].name] if "layer_normalization" in case.name else None
    names = list(values)[:variables]
    shapes = {name: values[name].shape for name in names}
    frozen = {name: x for name, x in values.items() if name not in names}
    try:
        module = loaded(case.model, shapes=shapes, constants=frozen, outputs=outputs)
    except UnsupportedError as error:
        if names and ("input decides" in error.cause or "no elements" in error.cause):
            return load_case(case, len(names) - 1)
        raise
    return module, [values[name] for name in names]
