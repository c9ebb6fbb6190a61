"""Kernels that keep their weights in four bits, on every family."""

from dataclasses import replace

import pytest
import torch

from smidgen.cortex_m import compile_graph
from smidgen.cortex_m.cost.flash import flash_use
from smidgen.cortex_m.kernels.kernel import Layer
from smidgen.cortex_m.kernels.narrow import unpacking
from smidgen.cortex_m.selection import Candidates
from smidgen.cortex_m.targets import PLAIN_C, find_target
from smidgen.ir import Builder, ops
from smidgen_testing import float_layers
from smidgen_testing.kernel_rig import check_estimates, check_layers
from smidgen_testing.layers import LayerFactory, in_four_bits

on_qemu = pytest.mark.needs("arm-none-eabi-gcc", "qemu-system-arm")
CORES = "cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m55"


def narrowed(case, lowest=-8):
    op = getattr(case.op, "conv", case.op)
    new = in_four_bits(op, lowest)
    return replace(case, op=new if op is case.op else replace(case.op, conv=new))


def four_bit(layer):
    found = Candidates(layer)
    kernels = [each.kernel for each in found.of_family(found.best_family)]
    assert all(kernel.name.endswith("4-bit") for kernel in kernels), layer
    return kernels


def layer_for(case, target):
    return Layer(case.op, case.inputs, case.output, target)


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(unpacking, "_SLICE_BYTES", (4096, 1024))


def rows():
    plain, extreme = LayerFactory(1), LayerFactory(2, extreme=True)
    to_int16 = LayerFactory(3, extreme=True, output_dtype=torch.int16)
    shapes = (128, 8), (16, 64), (33, 37), (129, 16), (301, 21), (7, 152)
    cases = [make.linear((1, n), m) for make in (plain, extreme, to_int16) for n, m in shapes]
    return [narrowed(case) for case in [*cases, plain.conv((1, 3, 2, 11), 17, (3, 2))]]


def windows():
    make, wide = LayerFactory(4), LayerFactory(5, dtype=torch.int16)
    cases = (
        make.conv((1, 4, 4, 12), 16, 3, padding=1),
        make.conv((2, 3, 3, 61), 21),
        make.conv((1, 3, 4, 64), 32, groups=2),
        make.linear((1, 400), 4),
        wide.linear((1, 96), 50),
        wide.linear((3, 64), 24),
    )
    # Without -8, the DSP kernels store each code with its neighbour's borrow.
    return [*map(narrowed, cases), narrowed(cases[0], -7), narrowed(cases[1], -7)]


def floats():
    cases = (
        float_layers.linear((1, 64), 40, True),
        float_layers.conv((1, 4, 4, 8), 20, 3, int8=True),
    )
    return [*map(narrowed, cases)]


@on_qemu
@pytest.mark.parametrize("core", CORES)
def test_one_row(core):
    results = check_layers(rows(), core, select=four_bit)
    direct = [each for each in results if "unpack" not in each.kernel.flat_calls[0].function.name]
    assert len(direct) > len(rows()) / 2


@on_qemu
@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m4", "cortex-m55"])
def test_the_largest_sums_of_one_row(core):
    """The second sample has only the extreme inputs, which these weights follow or oppose."""
    case = narrowed(LayerFactory(6).linear((1, 4096), 16))
    is_low = case.sample(1)[0] < 0
    following = torch.where(is_low, -8, 7)
    codes = torch.cat([following, -1 - following, following * 0 - 8, following * 0 + 7] * 4)
    weights = ops.Weights(
        codes[torch.randperm(16, generator=torch.Generator().manual_seed(0))].to(torch.int8),
        torch.zeros(16, dtype=torch.int64),
        case.op.weights.scales / 50,
    )
    check_layers([replace(case, op=replace(case.op, weights=weights))], core, select=four_bit)


@on_qemu
@pytest.mark.parametrize("core", CORES)
def test_unpacking_before_ordinary_kernels(core, small_slices):
    names = [each.kernel.name for each in check_layers(windows() + floats(), core, select=four_bit)]
    assert any("channels at a time" in name for name in names)
    assert any("channels at a time" not in name for name in names)


@on_qemu
def test_a_fused_addition():
    check_layers(
        [narrowed(LayerFactory(7).residual_conv((1, 3, 3, 48), 32))], "cortex-m4", select=four_bit
    )


@pytest.mark.needs("cc")
def test_plain_c(small_slices):
    def in_c(layer):
        return four_bit(replace(layer, target=PLAIN_C))

    check_layers([*windows(), *floats(), *rows()[:3]], "host", select=in_c)


@on_qemu
@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m4", "cortex-m55"])
def test_estimates(core):
    check_estimates([*rows()[:6], windows()[1]], core, four_bit, tolerance=0.05)


@pytest.mark.parametrize("target", [*CORES, "c", "stm32h743"])
@pytest.mark.parametrize("pixels", [1, 6])
def test_the_constants_are_nearly_halved(target, pixels):
    core, case = find_target(target), LayerFactory(8).conv((1, pixels, pixels, 192), 64)

    def constants(case):
        pieces = flash_use(Candidates(layer_for(case, core)).fastest.kernel, core).pieces
        return sum(piece.size for piece in pieces if piece.constant)

    assert constants(narrowed(case)) < 0.58 * constants(case)


def test_weights_go_into_bytes_only_if_the_ram_leaves_no_room_to_unpack():
    case, b = narrowed(LayerFactory(9).conv((1, 4, 4, 64), 64)), Builder()
    graph = b.finish(b.add(case.op, b.input("x", case.inputs[0])))

    def report(**options):
        return compile_graph(graph, target="cortex-m4", **options).report

    assert report(ram_budget=1_000_000).constant_bytes == report().constant_bytes < 3000
    least = report(optimize="ram").arena_bytes
    assert least < 4096 < report(ram_budget=least).constant_bytes
