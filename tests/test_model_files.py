"""TFLite and ONNX files through `compile`. packages/importers tests what their modules compute."""

import random
import warnings
from collections import Counter

import numpy as np
import pytest
import torch

from smidgen import arm, cortex_m, importers
from smidgen.aten.model_file import model_file_of
from smidgen.errors import GraphError, PassError, SmidgenError
from smidgen.ir import Op, ops
from smidgen.quantizer import import_model
from smidgen_testing.model_files import assert_close, loaded, noise, parsed, run_in_onnxruntime
from smidgen_testing.targets import assert_same_bits
from smidgen_testing.tflite_cases import CASES, QUANTIZED_CASES, STATEFUL_CASES, strides
from smidgen_testing.tflite_files import (
    RELU6,
    open_in_litert,
    options,
    quantized,
    random_inputs,
    run_in_litert,
    stream_in_litert,
    written,
)

MUTATIONS = 100


def classifier(file):
    x = file.input(1, 8, 8, 3, name="image")
    chosen = options("Conv2D", **strides(2, 2), fusedActivationFunction=RELU6)
    x = file.op(
        "CONV_2D", x, file.weights(4, 3, 3, 3), file.weights(4), options=chosen, name="stem"
    )
    chosen = options("DepthwiseConv2D", **strides(), depthMultiplier=1)
    y = file.op("DEPTHWISE_CONV_2D", x, file.weights(1, 3, 3, 4), file.weights(4), options=chosen)
    x = file.op("ADD", x, y, options=options("Add"))
    chosen = options("Pool2D", **strides(2, 2), filterHeight=3, filterWidth=3)
    x = file.op("RESHAPE", file.op("MAX_POOL_2D", x, options=chosen), [1, 16])
    weights, chosen = (file.weights(5, 16), file.weights(5)), options("FullyConnected")
    x = file.op("FULLY_CONNECTED", x, *weights, options=chosen, name="head")
    return file.op("SOFTMAX", x, options=options("Softmax", beta=1.0), name="scores")


def onnx_classifier():
    """In the QDQ format, with a ReLU that only its range implies, and then a layer in float."""
    text = """g (float[1, 2, 4, 4] x) => (float[1, 3] y) {
        xq = QuantizeLinear(x, scale, middle)
        xd = DequantizeLinear(xq, scale, middle)
        wd = DequantizeLinear<axis = 0>(w, scales)
        c = Conv<pads = [1, 0, 1, 1], strides = [2, 1]>(xd, wd)
        cq = QuantizeLinear(c, scale, lowest)
        cd = DequantizeLinear(cq, scale, lowest)
        flat = Reshape(cd, shape)
        y = Gemm<transB = 1>(flat, head)
    }"""
    weights = {"w": (noise(2, 2, 3, 3) * 127).astype("int8"), "scales": np.float32([0.004, 0.002])}
    points = {"scale": np.float32(0.01), "middle": np.int8(3), "lowest": np.int8(-128)}
    return parsed(text, head=noise(3, 12), shape=np.int64([1, -1]), **weights, **points)


def tensors(samples):
    return [tuple(map(torch.from_numpy, sample)) for sample in samples]


def kinds(graph):
    return Counter(type(op) for _, op in graph.ops(Op))


def snr_db(found, wanted):
    error = np.square(np.float64(found) - np.float64(wanted)).sum()
    return 10 * np.log10(np.square(np.float64(wanted)).sum() / max(error, 1e-30))


@pytest.mark.parametrize(
    ("activations", "ports"),
    [("int8", "int8"), ("int8", "uint8"), ("int8", "float32"), ("int16", "int16")],
)
def test_a_quantized_file_keeps_its_buffers_weights_and_names(activations, ports):
    content = quantized(written(classifier), activations, ports)
    build, runtime = cortex_m.compile(loaded(content), target="cortex-m4"), open_in_litert(content)
    theirs = *runtime.get_input_details(), *runtime.get_output_details()
    for port, wanted in zip((*build.report.inputs, *build.report.outputs), theirs, strict=True):
        assert (port.name, port.dtype, port.shape) == (
            wanted["name"],
            ports,
            tuple(wanted["shape"]),
        )
        assert (port.scale or 0, port.zero_point or 0) == wanted["quantization"]
    assert not kinds(build.graph)[ops.Permute] and not kinds(build.graph)[ops.Pad]
    assert {"stem", "head"} <= {layer.layer for layer in build.report.layers}
    stem = next(op for _, op in build.graph.ops(ops.Conv2d))
    (kept,) = (x for x in runtime.get_tensor_details() if tuple(x["shape"]) == (4, 3, 3, 3))
    assert stem.weights.values.tolist() == runtime.get_tensor(kept["index"]).tolist()
    assert stem.weights.scales.tolist() == kept["quantization_parameters"]["scales"].tolist()
    for inputs in random_inputs(content, 4):
        assert_close([build.run(*inputs)], run_in_litert(content, inputs), 2 / 256)


@pytest.mark.needs("arm-none-eabi-gcc", "qemu-system-arm", "ethosu.vela")
def test_a_file_of_bytes_gives_the_same_bits_on_a_cpu_and_an_npu():
    content = quantized(written(classifier), ports="uint8")
    cpu = cortex_m.compile(loaded(content), target="cortex-m55")
    npu = arm.compile(loaded(content), target="ethos-u55-128")
    assert_same_bits(tensors(random_inputs(content, 3)), (cpu, "qemu"), (npu, "npu"))


def test_a_float_file_is_calibrated_and_has_no_transpose():
    content = written(classifier)
    samples = random_inputs(content, 16)
    build = cortex_m.compile(loaded(content), calibration=tensors(samples), target="cortex-m4")
    assert build.report.inputs[0].shape == (1, 8, 8, 3) and not kinds(build.graph)[ops.Permute]
    assert snr_db(build.run(*samples[0]), run_in_litert(content, samples[0])[0]) > 25


def test_what_a_quantized_file_leaves_in_float_stays_so():
    model, x = onnx_classifier(), noise(1, 2, 4, 4)
    build = cortex_m.compile(loaded(model), target="cortex-m4")
    assert_close([build.run(x)], run_in_onnxruntime(model, [x]), 0.011)


@pytest.mark.parametrize("name", [name for name, width in QUANTIZED_CASES if width == "int8"])
def test_a_quantized_operator_stays_in_integers(name):
    content = quantized(written(CASES[name]))
    module, (inputs,) = loaded(content), random_inputs(content)
    graph = import_model(module).graph
    assert not kinds(graph)[ops.Dequantize]
    found = graph.decode(graph.execute(graph.encode(tensors([inputs])[0])))
    step = max(
        port.quant.scale if port.quant else 0 for port in model_file_of(module.graph).outputs
    )
    assert_close(found, run_in_litert(content, inputs), 2.01 * step)


@pytest.mark.parametrize("name", STATEFUL_CASES)
def test_a_files_state_is_the_builds(name):
    content = written(STATEFUL_CASES[name])
    steps = random_inputs(content, 12)
    calibration = None if "quantized" in name else tensors(steps)
    build = cortex_m.compile(loaded(content), calibration=calibration, target="cortex-m4")
    found = build.run_stream(np.stack([x for (x,) in steps]))
    assert len(build.report.inputs) == 1 and snr_db(found, stream_in_litert(content, steps)) > 25


def mutated(content, generator):
    """Mostly one small change, which leaves a file that still parses."""
    changed = bytearray(content)
    for _ in range(generator.choice([1, 1, 2, 8])):
        place = generator.randrange(len(changed))
        nearby = [
            changed[place] + 1,
            changed[place] - 1,
            changed[place] ^ 1 << generator.randrange(8),
        ]
        changed[place] = generator.choice([0, 127, 255, *nearby]) % 256
    return bytes(changed)


def outcome(path):
    """A fault of the compiler's own is no refusal."""
    try:
        module = importers.load(path)
        shapes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        sample = tuple(torch.ones(x.shape, dtype=x.dtype) for x in shapes)
        cortex_m.compile(module, calibration=[sample], target="cortex-m4", check=False)
    except (GraphError, PassError):
        raise
    except SmidgenError:
        return "refusal"
    return "build"


@pytest.mark.parametrize("suffix", importers.SUFFIXES)
def test_a_mutated_file_gives_a_refusal_or_a_build(suffix, tmp_path):
    is_onnx = suffix == ".onnx"
    content = onnx_classifier().SerializeToString() if is_onnx else quantized(written(classifier))
    path, outcomes = tmp_path / f"mutated{suffix}", Counter()
    for seed in range(MUTATIONS):
        path.write_bytes(mutated(content, random.Random(seed)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outcomes[outcome(path)] += 1
    assert outcomes["refusal"] and outcomes["build"]


@pytest.mark.parametrize(
    "transform", ["STFT(x, step, window)", "DFT<onesided = 1>(x)", "DFT(x, length)"]
)
def test_onnx_spectra_are_ffts(transform):
    text = f"g (float[1, 60, 1] x) => (float y) {{ z = {transform} y = Mul(z, z) }}"
    model = parsed(text, step=np.int64(8), length=np.int64(64), window=np.hanning(20).astype("f4"))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    x = noise(1, 60, 1)
    build = cortex_m.compile(loaded(model), target="cortex-m4", precision="float32")
    assert any("fft" in kind.__name__.lower() for kind in kinds(build.graph))
    assert_close([build.run(x)], run_in_onnxruntime(model, [x]), 1e-3)


def test_a_range_for_reading_images_leaves_a_files_own_bytes_alone(tmp_path):
    text = """g (uint8[1, 3, 4, 4] x) => (uint8[1, 3, 4, 4] y) {
        real = DequantizeLinear(x, scale, zero)
        doubled = Add(real, real)
        y = QuantizeLinear(doubled, coarse, zero)
    }"""
    constants = {"scale": np.float32(1 / 128), "coarse": np.float32(1 / 64), "zero": np.uint8(128)}
    module, x = loaded(parsed(text, **constants)), torch.rand(4, 3, 4, 4) * 2 - 1
    np.save(tmp_path / "x.npy", x.numpy())
    build = cortex_m.compile(module, validation=tmp_path / "x.npy", input_range=([-1] * 3, [1] * 3))
    torch.testing.assert_close(build.run(x), 2 * x, atol=1 / 32, rtol=0)
