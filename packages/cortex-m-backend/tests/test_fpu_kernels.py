"""The tuned float kernels, at and around the edges of their tiles."""

import math
import random

import pytest
import torch

from smidgen.cortex_m.kernels import fpu
from smidgen.cortex_m.kernels.kernel import Declined, Layer
from smidgen.cortex_m.targets import TARGETS
from smidgen.ir import Quant, TensorType, ops
from smidgen_testing.float_layers import FloatCase, conv, linear, on_floats, on_values
from smidgen_testing.kernel_rig import check_estimates, check_layers

pytestmark = pytest.mark.needs("arm-none-eabi-gcc", "qemu-system-arm")
CORES = "cortex-m4", "cortex-m55"


def dense_layers():
    pixels, depths = (1, 2, 3, 4, 5, 7, 9), (1, 2, 3, 4, 5, 8)
    for index, channels in enumerate((1, 3, 4, 5, 7, 8, 9, 12, 13, 15, 16, 17, 23, 24, 25, 49)):
        yield linear((pixels[index % 7], depths[index % 6]), channels, int8=index % 2 == 0)
        yield linear((1, depths[index % 5]), channels, int8=index % 2 == 1)
    yield linear((5, 300), 300)  # beyond the reach of any offset
    for a, columns in (((2, 5, 7), 3), ((1, 1, 4), 26), ((3, 2, 1), 9), ((1, 4, 3), 140)):
        yield on_floats(ops.MatMul(quant=None), a, (a[0], a[2], columns))


def convolutions(count, seed=0):
    pick = random.Random(seed)
    for _ in range(count):
        kernel, stride, dilation = (
            (pick.choice(sizes), pick.choice(sizes))
            for sizes in ((1, 2, 3, 3, 5), (1, 1, 2), (1, 1, 2))
        )
        reach = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
        padding = tuple(pick.randint(0, each) for each in reach for _ in range(2))
        groups, depth, channels = pick.choice(
            [
                (1, pick.choice((1, 2, 3, 4, 6)), pick.randint(1, 26)),
                (pick.choice((2, 3, 4, 5, 8, 9, 17, 130)), 1, 1),
                (pick.randint(2, 3), pick.randint(1, 3), pick.randint(2, 9)),
            ]
        )
        rows, columns = reach[0] + pick.randint(1, 3), reach[1] + pick.choice((1, 1, 2, 5, 9))
        shape = (pick.choice((1, 1, 2)), rows, columns, groups * depth)
        geometry = kernel, stride, padding, dilation
        yield conv(shape, groups * channels, *geometry, groups=groups, int8=pick.random() < 0.4)


def elementwise_layers():
    combinations = ops.Add(quant=None), ops.Add(-1.0, quant=None), ops.Mul(quant=None)
    for index, count in enumerate((1, 3, 4, 5, 7, 8, 9, 16, 19)):
        op = combinations[index % 3]
        yield on_floats(op, (count,), (count,))
        yield on_floats(op, (3, 1), (3, count))
        yield on_floats(op, (2, 3, count), (2, 1, 1))
        yield on_floats(op, (2, 1, 2, 1, count), (1, 3, 1, 2, count))
        yield on_floats(ops.Clamp(0.0, (1.5, math.inf)[index % 2]), (count,))
        steps = (
            ops.Step("tanh"),
            ops.Step("pow", (2,)),
            ops.Step("atan"),
            ops.Step("affine", (2, -1)),
        )
        yield on_floats(ops.Table((*steps, ops.Step("clamp", (0.0, 1.0)))), (count,))
        quant = (Quant(0.02, -9), Quant(1e-4, 0, torch.int16), Quant(0.02, 200, torch.uint8))[
            index % 3
        ]
        edges = torch.tensor([math.nan, math.inf, -3e38, 0.5, 1.5, -2.5]) * quant.scale
        yield on_values(ops.Quantize(quant), torch.cat([edges, torch.linspace(-4, 4, count)]))
        yield FloatCase(ops.Dequantize(), (TensorType.of((count,), quant),))
    yield FloatCase(ops.Dequantize(), (TensorType((6,), torch.int32),))


@pytest.mark.parametrize("core", CORES)
def test_every_candidate_is_right(core):
    cases = [*dense_layers(), *convolutions(24), *elementwise_layers()]
    check_layers(cases, core, select=fpu.candidates, interrupts=True)


@pytest.mark.parametrize(
    ("core", "options"),
    [
        ("cortex-m7", {}),
        ("cortex-m4", {"flags": ["-mfloat-abi=soft"]}),
        ("cortex-m55", {"flags": ["-mcpu=cortex-m55+nofp"]}),
        *(
            pytest.param(core, {"compiler": "clang"}, marks=pytest.mark.needs("clang-19"))
            for core in ("cortex-m33", "cortex-m55")
        ),
    ],
)
def test_other_cores_assemblers_and_the_c_that_stands_in(core, options):
    cases = [*[*dense_layers()][::5], *convolutions(10, seed=1), *[*elementwise_layers()][-26:]]
    check_layers(cases, core, select=fpu.candidates, **options)


@pytest.mark.parametrize("core", CORES)
def test_the_instructions_that_are_priced_are_those_that_run(core):
    cases = [*[*dense_layers()][::5], *convolutions(12, seed=2), on_floats(ops.Clamp(0, 6), (999,))]
    check_estimates(cases, core, fpu.candidates)


@pytest.mark.parametrize(("core", "most"), [("cortex-m4", 2.5), ("cortex-m55", 0.7)])
def test_instructions_per_mac_of_dense_layers(core, most):
    cases = [linear((1, 128), 128), linear((1, 257), 64), linear((10, 64), 40)]
    for result in check_layers(cases, core, profile=True):
        assert result.instructions <= most * result.case.op.macs(*result.case.inputs), result


@pytest.mark.parametrize("target", ["host", *CORES])
def test_fourier_transforms_of_every_mix_of_radices(target):
    cases = []
    for index, length in enumerate((4, 6, 8, 10, 16, 24, 30, 40, 64, 90, 200, 400, 480, 512, 2048)):
        rows = 1 + index % 3 * (length < 100)
        cases.append(on_floats(ops.RealFft(power=index % 2 == 0), (rows, length)))
        cases.append(on_floats(ops.InverseRealFft(), (rows, length + 2)))
    check_layers(cases, target, select=None if target == "host" else fpu.candidates)


def test_windows_of_padding_alone_are_declined():
    case = conv((1, 3, 3, 2), 4, 1, padding=1)
    (offer,) = fpu.candidates(Layer(case.op, case.inputs, case.output, TARGETS["cortex-m4"]))
    assert isinstance(offer, Declined)
