"""The node tests of the `onnx` package, for every operator in the table."""

import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

from smidgen.aten.model_file import model_file_of
from smidgen.errors import UnsupportedError
from smidgen.importers.onnx.operators import TABLE
from smidgen_testing.model_files import loaded

TYPES = {"float16", "float32", "float64", "bool", "int8", "uint8", "int16", "int32", "int64"}

REFUSED = re.compile(
    "attention.*(past|softcap|window|qk_matmul|nonpad|padded_kv|short)|averagepool.*dilations"
    "|training|col2im_5d|quantizelinear_(axis|blocked)|cubic|antialias|crop_and_resize|scan_sum"
    "|scatter.*(mean|add|mul|max|min|duplicate)|with_argmax|dropout.*mask"
    "|^test_not_"  # in opset 1
)
"""The forms that may be refused. Any other must give the test's outputs."""

LEFT_OUT = {
    "empty_set": "PyTorch has no extreme of nothing",
    "log1p_near_negative_one_float64": "doubles are computed in float32",
    "mod_float_edge_cases": "infinite divisors",
    "top_k_same_values": "PyTorch orders ties as it likes; a build orders them by index",
}

WITHOUT_NODE_TESTS = {
    "<function>", "Erfc", "Not", "SequenceAt", "SequenceConstruct", "SequenceEmpty",
    "SequenceInsert", "SequenceLength", "SplitToSequence", "ConcatFromSequence",
    "ai.onnx.ml.LinearRegressor", "ai.onnx.ml.Normalizer", "ai.onnx.ml.Scaler",
    "ai.onnx.ml.ZipMap",
}  # fmt: skip
"""On tensors, that is. These and ONNX Runtime's own operators are in the other test files."""


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def cases_by_operator():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = defaultdict(list)
    for case in cases:
        operators = {f"{node.domain}.{node.op_type}".lstrip(".") for node in case.model.graph.node}
        case.data_sets = [[list(map(as_array, side)) for side in case.data_sets[0]]]
        arrays = [x for side in case.data_sets[0] for x in side]
        plain = all(
            isinstance(x, np.ndarray | np.generic) and x.dtype.name in TYPES for x in arrays
        )
        if (
            plain
            and len(operators) == 1
            and not any(x in case.name for x in ("expanded", *LEFT_OUT))
        ):
            found[operators.pop()].append(case)
    return found


def load_case(case, inputs):
    """With the first input variable if the operator allows that, and the others frozen."""
    values = dict(zip((info.name for info in case.model.graph.input), inputs, strict=True))
    first, *others = values
    # The statistics that a norm returns beside its result are not supported.
    outputs = [case.model.graph.output[0].name] if "layer_normalization" in case.name else None
    try:
        frozen = {name: values[name] for name in others}
        shapes = {first: values[first].shape}
        return loaded(case.model, shapes=shapes, constants=frozen, outputs=outputs), inputs[:1]
    except UnsupportedError as error:
        if "the model's input decides" not in error.cause:
            raise
    return loaded(case.model, constants=values), []


def check(case):
    inputs, outputs = case.data_sets[0]
    module, variables = load_case(case, inputs)
    record, arguments = model_file_of(module.graph), []
    for port, x in zip(record.inputs, variables, strict=True):
        x = torch.from_numpy(np.array(x))
        real = port.quant.dequantize(x) if port.quant else x
        arguments.append(real.float() if real.is_floating_point() else real)
    found = module(*arguments)
    found = found if isinstance(found, tuple) else (found,)
    # Weights that are not symmetric int8 are rounded again, and a note says so.
    slack = any("rounded again" in note for note in record.notes)
    for port, ours, wanted in zip(record.outputs, found, outputs, strict=False):
        ours = (port.quant.quantize(ours) if port.quant else ours).double().numpy()
        assert ours.shape == wanted.shape, case.name
        tolerance = slack + (2e-3 if wanted.dtype == np.float16 else 1e-5)
        np.testing.assert_allclose(
            ours, wanted.astype("float64"), 2e-3, tolerance, err_msg=case.name
        )


def test_node_tests():
    """One test, since making the cases takes longer than running them."""
    cases, passed = cases_by_operator(), set()
    for operator in TABLE:
        for case in cases[operator]:
            try:
                check(case)
                passed.add(operator)
            except UnsupportedError as error:
                if not REFUSED.search(case.name):
                    pytest.fail(f"{case.name} is refused: {error}")
    untried = {name for name in TABLE.keys() - passed if not name.startswith("com.microsoft")}
    assert untried <= WITHOUT_NODE_TESTS
