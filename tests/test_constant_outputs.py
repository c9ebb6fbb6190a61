"""Outputs that no input changes, such as the anchors that a detector returns."""

import pytest
import torch
from torch import nn

from smidgen import arm, cortex_m
from smidgen.errors import UnsupportedError
from smidgen.quantizer import Quantizer
from smidgen_testing.models import Model

RANDOM = torch.Generator().manual_seed(0)
X, ANCHORS = (
    torch.randn(64, 8, generator=RANDOM),
    100 + 220 * torch.rand(1, 50, 4, generator=RANDOM),
)


def compiled(constant, backend=cortex_m, **options):
    model = Model(lambda m, x: (m.fc(x), m.constant + 0), fc=nn.Linear(8, 8), constant=constant)
    return backend.compile(model.eval(), (X[:1],), calibration=[X], **options)


@pytest.mark.parametrize(("precision", "step"), [("int8", 1.26), ("int16", 0.01), ("float32", 0)])
def test_real_numbers_have_the_precision_of_the_other_outputs(precision, step):
    build = compiled(ANCHORS, precision=precision)
    assert [port.dtype for port in build.report.outputs] == [precision] * 2
    assert (build.run(X[:1])[1] - ANCHORS).abs().max() <= step / 2


@pytest.mark.parametrize(("size", "dtype"), [(1.0, "int16"), (0.001, "float32")])
def test_small_numbers_beside_large_ones_are_kept(size, dtype):
    anchors = torch.cat([ANCHORS[..., :2], torch.full((1, 50, 2), size)], 2)
    build = compiled(anchors)
    assert [port.dtype for port in build.report.outputs] == ["int8", dtype]
    torch.testing.assert_close(build.run(X[:1])[1], anchors, rtol=0.01, atol=0)


def test_a_float_model_with_no_other_output_stays_float():
    model = Model(lambda m, x: m.anchors + 0, anchors=ANCHORS).eval()
    assert cortex_m.compile(model, (X[:1],), precision="float32").run(X[:1]).equal(ANCHORS)


@pytest.mark.parametrize("largest", [100, 30_000, 2_000_000_000])
@pytest.mark.parametrize(
    ("backend", "target", "on"),
    [
        pytest.param(
            cortex_m,
            "cortex-m4",
            "qemu",
            marks=pytest.mark.needs("arm-none-eabi-gcc", "qemu-system-arm"),
        ),
        pytest.param(arm, "ethos-u55-128", "npu", marks=pytest.mark.needs("ethosu.vela")),
    ],
)
def test_whole_numbers_are_exact(largest, backend, target, on):
    numbers = torch.tensor([[-largest, -1, 0, 7, largest - 1]])
    assert compiled(numbers, backend, target=target).run(X[:1], on=on)[1].equal(numbers)


@pytest.mark.needs("ethosu.vela")
@pytest.mark.parametrize("count", [1, 3])
def test_floats_are_left_to_the_cpu_beside_an_npu(count):
    parts = {"coarse": nn.Linear(8, 8), "fine": nn.Linear(8, 8), "anchors": ANCHORS}
    model = Model(lambda m, x: (m.anchors + 0, m.coarse(x), m.fine(x))[:count], **parts).eval()
    options = {"precision": "float32"}
    if count > 1:
        options = {"quantizer": Quantizer().set_module_name("fine", None), "calibration": [X]}
    build = arm.compile(model, (X[:1],), target="ethos-u55-128", allow_cpu=True, **options)
    assert build.run(X[:1], on="npu")[0].equal(ANCHORS)


def test_whole_numbers_beyond_32_bits_are_refused():
    with pytest.raises(UnsupportedError, match="beyond 32 bits"):
        compiled(torch.tensor([[2**40 + 1]]))
