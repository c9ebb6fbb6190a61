"""Our own elementary functions against PyTorch's in float64, in units in the last place."""

import math

import pytest
import torch

from smidgen.cortex_m import compile_graph
from smidgen.firmware import run_on_host, run_on_qemu
from smidgen.ir import Builder, TensorType, ops
from smidgen.ir.ops import Step
from smidgen.ir.ops.table import FUNCTIONS

ARGUMENTS = {
    "affine": [(2.5, 0.0)],
    "clamp": [(-1.0, math.inf), (-math.inf, 2.0), (0.0, 6.0), (-math.inf, math.inf), (2.0, 1.0)],
    "elu": [(1.5, 1.25, 0.5)],
    "exponential": [(2.5,), (10.0,), (0.5,), (1.0,)],
    "leaky_relu": [(), (1.5,)],
    "pow": [(2,), (3,), (-2,), (0,), (0.3,), (1.5,), (5,), (-3,), (-1,)],
    "softplus": [(), (2.0, 1.0)],
    "step": [(0.5, -1.0, 0.5, 1.0)],
}
STEPS = [Step(name, each) for name in FUNCTIONS for each in ARGUMENTS.get(name, [()])]

ROUND_THEIR_ARGUMENT = {"exponential", "gelu", "gelu_tanh", "pow"}
ULPS = 4
SMALLEST_NORMAL = 2.0**-126


def arguments(count):
    """Every exponent, the range that models use, and the edges."""
    random = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (count,), generator=random).int().view(torch.float32)
    usual = [scale * torch.randn(count, generator=random) for scale in (0.5, 3, 40)]
    edges = torch.tensor([0, 0.5, 1, 1.5, 2.5, 3, 88.7, 88.8, 103.9, 2**23 - 0.5, 2**31, 1e-45])
    edges = torch.cat([edges, torch.tensor([3.4028234e38, math.inf, math.nan, math.pi, 355])])
    return torch.cat([bits, *usual, edges, -edges])


def errors_in_ulps(step, x, found):
    def exactly(x):
        return FUNCTIONS[step.function](x, *torch.tensor(step.arguments).float().tolist())

    wanted = exactly(x.double())
    ulp = 2.0 ** (wanted.abs().clamp(min=SMALLEST_NORMAL).log2().floor() - 23)
    if step.function in ROUND_THEIR_ARGUMENT:  # a steep function magnifies that
        ulp += (exactly(x.double() * (1 + 2**-24)) - wanted).abs()
    gaps = (found - wanted).abs()
    # A subnormal factor, as in x * sigmoid(x), has fewer bits.
    tiny = gaps < SMALLEST_NORMAL * x.abs().clamp(1, 200)
    same = (found == wanted.float()) | (found.isnan() & wanted.isnan()) | tiny
    return (gaps / ulp).nan_to_num(math.inf).where(~same, 0.0)


def check(x, target, run):
    b = Builder()
    source = b.input("x", TensorType.of(x.shape, None))
    graph = b.finish(*(b.add(ops.Table((step,)), source) for step in STEPS))
    build = compile_graph(graph, target=target)
    (outputs,) = run(build.files, build.interface, [[x]]).outputs
    faults = []
    for step, found in zip(STEPS, outputs, strict=True):
        errors = errors_in_ulps(step, x, found)
        if errors.max() > ULPS:
            at = errors.argmax()
            faults.append(f"{step} of {x[at]:.9g} is {found[at]:.9g}: {errors[at]:.1f} ulps off")
    assert not faults, "\n".join(faults)


@pytest.mark.needs("cc")
def test_functions_are_right_to_a_few_ulps():
    check(arguments(20_000), "cortex-m0", lambda *run: run_on_host(*run, sanitize=True))


@pytest.mark.needs("arm-none-eabi-gcc", "qemu-system-arm")
@pytest.mark.parametrize(
    ("target", "flags"),
    [("cortex-m0plus", ()), ("cortex-m4", ("-ffp-contract=fast",)), ("cortex-m55", ())],
)
def test_on_every_kind_of_core(target, flags):
    x = arguments(300)
    if target == "cortex-m55":  # Helium takes subnormal numbers for zero
        x = x[~((x != 0) & (x.abs() < SMALLEST_NORMAL))]
    check(x, target, lambda files, face, xs: run_on_qemu(files, face, target, xs, flags=flags))
