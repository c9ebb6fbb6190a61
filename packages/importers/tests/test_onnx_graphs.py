"""ONNX graphs written by hand, for what neither the node tests nor the exporters reach."""

import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
import torch

from smidgen import importers
from smidgen.aten.model_file import model_file_of
from smidgen.errors import UnsupportedError
from smidgen.ir import Quant
from smidgen_testing.model_files import (
    assert_close,
    calls,
    loaded,
    noise,
    parsed,
    results,
    run_in_onnxruntime,
)

X = noise(2, 3, 4, 4)


def on_image(body, opset=21, functions="", **weights):
    return parsed(
        f"g (float[2, 3, 4, 4] x) => (float y) {{ {body} }} {functions}", opset, **weights
    )


def assert_as_onnxruntime(model, x=X):
    model.graph.output[0].type.tensor_type.ClearField("shape")
    module = loaded(model)
    assert_close(results(module, [x]), run_in_onnxruntime(model, [x]))
    return module


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (8, "y = Softmax(x)"),
        (9, "a = Less(x, one) b = Not(a) y = Cast<to = 1>(b)"),
        (8, "y = Clip<min = -0.5, max = 0.25>(x)"),
        (8, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [1, 3]>(x)"),
        (8, "y = Pad<pads = [0, 1, 0, 2, 0, 0, 1, 0], value = 2.0>(x)"),
        (8, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)"),
        (8, "a, y = Split<axis = 1, split = [1, 2]>(x)"),
        (9, "y, i = TopK<k = 2>(x)"),
        (9, 'y = Upsample<mode = "linear">(x, scales)'),
        (10, "y = Resize(x, scales)"),
        (10, 'y = Resize<mode = "linear">(x, scales)'),
        (11, "a = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(a)"),
        (11, "y = ReduceSum<axes = [1], keepdims = 0>(x)"),
        (12, "y = LogSoftmax<axis = 2>(x)"),
        (18, "y = GroupNormalization<num_groups = 1>(x, one, one)"),
    ],
)
def test_older_opsets(opset, body):
    constants = {"scales": np.float32([1, 1, 2, 3]), "one": np.float32([0.5])}
    assert_as_onnxruntime(on_image(body, opset, **constants))


def test_a_branch_on_a_shape_is_folded_and_the_other_may_hold_anything():
    model = on_image(
        """size = Size(x)
        large = Greater(size, ten)
        y = If(large) <
            then_branch = a () => (float z) { z = Mul(x, two) },
            else_branch = b () => (float z) { z = Reshape(x, wrong) }>""",
        ten=np.int64(10),
        two=np.float32(2),
        wrong=np.int64([5]),
    )
    assert calls(loaded(model)) == ["mul"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_on_the_input_is_a_select(sign):
    model = on_image(
        """total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        y = If(positive) <
            then_branch = a () => (float z) { z = Tanh(x) },
            else_branch = b () => (float z) { z = Abs(x) }>""",
        zero=np.float32(0),
    )
    for branch in model.graph.node[-1].attribute:
        branch.g.output[0].type.tensor_type.ClearField("shape")
    assert_as_onnxruntime(model, sign * X)


def test_functions_take_their_callers_attributes():
    function = """<domain: "own", opset_import: ["" : 21]>
        Leak <slope> (a) => (b) { c = LeakyRelu<alpha: float = @slope>(a) b = Add(c, a) }"""
    body = "z = own.Leak<slope = 0.5>(x) y = own.Leak<slope = 0.1>(z)"
    assert_as_onnxruntime(on_image(body, functions=function))


def test_sequences():
    body = """parts = SplitToSequence<axis = 1, keepdims = 0>(x)
        count = SequenceLength(parts)
        last = Sub(count, one)
        picked = SequenceAt(parts, last)
        nothing = SequenceEmpty()
        single = SequenceInsert(nothing, picked)
        a = ConcatFromSequence<axis = 0>(single)
        first = SequenceAt(parts, one)
        both = SequenceConstruct(a, first)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(both)"""
    assert_as_onnxruntime(on_image(body, one=np.int64(1)))


@pytest.mark.parametrize(
    "layer",
    [
        'GRU<hidden_size = 2, direction = "bidirectional">',
        'GRU<hidden_size = 2, direction = "bidirectional", linear_before_reset = 1>',
        """GRU<hidden_size = 2, direction = "reverse", activations = ["HardSigmoid", "Relu"],
            activation_alpha = [0.3], activation_beta = [0.4]>""",
        'LSTM<hidden_size = 2, direction = "bidirectional">',
    ],
)
def test_recurrent_layers_with_unlike_gates(layer):
    """The node tests give all gates the same weights."""
    count, rows = 1 + ("bidirectional" in layer), 8 if "LSTM" in layer else 6
    weights = {"w": noise(count, rows, 3), "r": noise(count, rows, 2), "b": noise(count, 2 * rows)}
    weights |= {"h": noise(count, 2, 2), "p": noise(count, 6, seed=1)}
    inputs = 'x, w, r, b, "", h' + (", h, p" if "LSTM" in layer else "")
    text = f"g (float[4, 2, 3] x) => (float y) {{ y = {layer}({inputs}) }}"
    assert_as_onnxruntime(parsed(text, **weights), noise(4, 2, 3))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("c = Conv(x, w) m = Mul(c, channels) y = Add(channels, m)", ["conv2d"]),
        (
            "c = Conv(x, w) t = Transpose<perm = [0, 2, 3, 1]>(c) y = Add(t, row)",
            ["conv2d", "permute"],
        ),
        ("c = Conv(x, w) y = Add(c, row)", ["conv2d", "add"]),  # along the width, which is as long
        ("c = Conv(x, w) a = Add(c, channels) y = Sub(a, c)", ["conv2d", "add", "sub"]),
        ("s = Sigmoid(x) y = Mul(s, x)", ["silu"]),
        ("m = Mul(x, half) s = Sigmoid(m) y = Mul(s, x)", ["mul", "sigmoid", "mul"]),
    ],
)
def test_only_what_is_one_layer_is_joined(body, left):
    weights = {"w": noise(4, 3, 1, 1), "channels": noise(4, 1, 1), "row": noise(4)}
    assert calls(assert_as_onnxruntime(on_image(body, half=np.float32(0.5), **weights))) == left


def test_gelu_as_tf2onnx_writes_it():
    body = "a = Mul(x, root) b = Erfc(a) c = Mul(x, half) y = Mul(c, b)"
    module = loaded(on_image(body, root=np.float32(-(0.5**0.5)), half=np.float32(0.5)))
    assert calls(module) == ["gelu"]


def test_integer_ports_are_codes_of_the_operator_that_reads_them():
    text = """g (uint8[1, 1, 4, 4] x) => (int8[1, 1, 3, 2] y) {
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        padded = Pad(pooled, pads)
        real = DequantizeLinear(padded, scale, unsigned)
        y = QuantizeLinear(real, scale, signed)
    }"""
    constants = {"scale": np.float32(0.5), "unsigned": np.uint8(100), "signed": np.int8(-3)}
    model = parsed(text, pads=np.int64([0, 0, 1, 0, 0, 0, 0, 0]), **constants)
    module, codes = loaded(model), (noise(1, 1, 4, 4) * 100 + 110).astype("uint8")
    record = model_file_of(module.graph)
    assert record.inputs[0].quant == Quant(0.5, 100, torch.uint8)
    assert record.outputs[0].quant == Quant(0.5, -3, torch.int8)
    (wanted,) = run_in_onnxruntime(model, [codes])
    assert_close(results(module, [(codes - np.float32(100)) / 2]), [(wanted + 3.0) / 2])


def test_external_data(tmp_path):
    model = on_image("y = Conv(x, w, b)", w=noise(4, 3, 1, 1), b=noise(4))
    wanted = results(loaded(model), [X])
    (tmp_path / "data").mkdir()
    settings = {"save_as_external_data": True, "location": "data/weights", "size_threshold": 0}
    onnx.save(model, tmp_path / "model.onnx", **settings)
    assert (tmp_path / "data/weights").stat().st_size >= 64
    assert_close(results(importers.load(tmp_path / "model.onnx"), [X]), wanted, 0)


@pytest.mark.parametrize(
    "layer", ["OneHot(a, depth, values)", "ai.onnx.ml.OneHotEncoder<cats_int64s = [0, 1, 2]>(a)"]
)
def test_one_hot_layers_drop_a_fraction(layer):
    text = f"g (float[1, 4] x) => (float[1, 4, 3] y) {{ a = Neg(x) y = {layer} }}"
    model = parsed(text, 21, depth=np.int64(3), values=np.float32([0, 1]))
    found = results(loaded(model), [np.float32([[0.5, -1, -1.5, -2.9]])])
    assert_close(found, [np.eye(3, dtype=np.float32)[None, [0, 1, 1, 2]]], 0)


def test_a_resize_that_crops_is_refused_also_if_no_size_changes():
    model = on_image(
        'y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, , sizes)',
        roi=np.float32([0, 0, 0.2, 0.2, 1, 1, 0.7, 0.8]),
        sizes=np.int64(X.shape),
    )
    with pytest.raises(UnsupportedError, match="crops as it resizes"):
        loaded(model)


def test_layers_out_of_order():
    model = on_image("a = Tanh(x) y = Sub(a, x)")
    model.graph.node.reverse()
    assert_close(results(loaded(model), [X]), [np.tanh(X) - X])


@pytest.mark.parametrize("factors", [(1.1, 1.1), (1.1, 2.0)], ids=["copied", "resampled"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "layer"),
    [(9, "Upsample<{}>(x, s)"), (10, "Resize<{}>(x, s)"), (19, "Resize<{}>(x, , s)")],
)
def test_a_factor_that_changes_no_size_acts_as_in_onnxruntime(opset, layer, mode, factors):
    call = layer.format(f'mode = "{mode}"')
    text = f"g (float[1, 1, 7, 9] x) => (float[?, ?, ?, ?] y) {{ y = {call} }}"
    model, x = parsed(text, opset, s=np.float32([1, 1, *factors])), noise(1, 1, 7, 9)
    assert_close(results(loaded(model), [x]), run_in_onnxruntime(model, [x]))


@pytest.mark.parametrize("factors", [(0.6, 0.6), (0.4, 1.7)])
def test_a_resize_of_opset_10_rounds_as_onnxruntime(factors):
    text = 'g (float[1, 1, 7, 9] x) => (float[?, ?, ?, ?] y) { y = Resize<mode = "nearest">(x, s) }'
    model, x = parsed(text, 10, s=np.float32([1, 1, *factors])), noise(1, 1, 7, 9)
    assert_close(results(loaded(model), [x]), run_in_onnxruntime(model, [x]))


@pytest.mark.parametrize("rounding", ["floor", "ceil"])
@pytest.mark.parametrize("extent", [5, 7, 9, 11])
def test_a_resize_takes_the_element_that_a_place_lies_exactly_on(extent, rounding):
    """ONNX Runtime is no judge of this: its float32 arithmetic puts some such places beside it."""
    modes = f'coordinate_transformation_mode = "half_pixel_symmetric", nearest_mode = "{rounding}"'
    text = f"g (float[{extent}] x) => (float[?] y) {{ y = Resize<{modes}>(x, , s) }}"
    size, factor = extent * 3 // 2, Fraction(3, 2)
    places = [Fraction(extent - 1, 2) + (i - Fraction(size - 1, 2)) / factor for i in range(size)]
    wanted = np.float32([getattr(math, rounding)(place) for place in places])
    module = loaded(parsed(text, 19, s=np.float32([factor])))
    assert_close(results(module, [np.arange(extent, dtype=np.float32)]), [wanted], 0)


@pytest.mark.parametrize(
    ("opset", "layer"),
    [
        (9, "y, a, b, c, d = BatchNormalization"),
        (15, "y, a, b = BatchNormalization<training_mode = 1>"),
    ],
)
def test_a_batch_norm_in_training_mode_takes_its_inputs_statistics(opset, layer):
    text = f"g (float[2, 3, 5] x) => (float[2, 3, 5] y) {{ {layer}(x, g, h, m, v) }}"
    numbers = {name: noise(3, seed=seed) + 1.5 for seed, name in enumerate("ghmv")}
    model, x = parsed(text, opset, **numbers), noise(2, 3, 5)
    assert_close(results(loaded(model), [x]), run_in_onnxruntime(model, [x]))
