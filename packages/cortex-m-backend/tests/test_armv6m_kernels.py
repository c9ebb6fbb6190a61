"""The boundaries that are particular to the Armv6-M kernels."""

import numpy as np
import pytest
import torch

from smidgen.cortex_m.kernels import armv6m
from smidgen.cortex_m.kernels.armv6m import spans
from smidgen.cortex_m.kernels.kernel import Declined, Kernel, Layer
from smidgen.cortex_m.targets import TARGETS
from smidgen.ir import Quant, TensorType, ops
from smidgen_testing.kernel_rig import check_estimates, check_layers
from smidgen_testing.layer_families import FAMILIES, cases
from smidgen_testing.layers import Case, LayerFactory, window

CORE = "cortex-m0plus"
on_qemu = pytest.mark.needs("qemu-system-arm", "arm-none-eabi-gcc")


def check(layers, named="", **options):
    """Run every kernel whose name has `named` in it. Each layer must have one."""

    def select(layer):
        kernels = (offer for offer in armv6m.candidates(layer) if isinstance(offer, Kernel))
        return [kernel for kernel in kernels if named in kernel.name]

    results = check_layers(layers, CORE, select=select, **options)
    assert len({id(result.case) for result in results}) == len(layers)
    return [result.kernel for result in results]


def offers(case, core=CORE):
    layer = Layer(case.op, case.inputs, case.output, TARGETS[core])
    return [*armv6m.candidates(layer)]


def routines(kernels):
    return {call.function for kernel in kernels for call in kernel.flat_calls}


@pytest.mark.parametrize("largest", [8, 40, 128])
def test_spans_fit_16_bits_and_are_as_long_as_they_can_be(largest):
    weights = np.random.default_rng(largest).integers(-largest, largest, (40, 90)).astype(np.int8)

    def safe(part):
        products = part.astype(int)[:, None] * [-128, 127]
        return max(products.max(1).sum(), -products.min(1).sum()) < 2**15

    for row, lengths in zip(weights, spans.cut_spans(weights), strict=True):
        assert sum(lengths) == len(row)
        for stop, length in zip(np.cumsum(lengths), lengths, strict=True):
            assert safe(row[stop - length : stop])
            if stop < len(row) and length < spans.LONGEST:
                assert not safe(row[stop - length : stop + 1])


def worst_inputs(magnitudes, signs):
    """Every pairing of the inputs that make all sums greatest and least. No output saturates."""
    values = (magnitudes * signs).clamp(-128, 127).to(torch.int8)
    greatest = torch.where(signs > 0, 127, -128)
    rows = torch.stack([greatest, -1 - greatest])[[0, 0, 0, 1, 1, 0, 1, 1]].to(torch.int8)
    scales = 1 / magnitudes.sum(1).double()
    weights = ops.Weights(values, torch.zeros(len(values), dtype=torch.long), scales)
    x = TensorType.of(rows.shape, Quant(1.0))
    return Case(ops.Linear(weights, quant=Quant(2**-7 * 1.1, 0, torch.int16)), (x,), (rows,))


@on_qemu
def test_paired_sums_are_exact_for_the_worst_inputs():
    sizes = (1, 25, 26, 28, 32, 36, 42, 51, 64, 85, 86, 127, 128)  # every length of span
    even = torch.tensor(sizes)[:, None].expand(-1, 41)
    magnitudes = torch.cat([even, torch.randint(129, (30, 41)) >> torch.randint(3, (30, 1))])
    signs = torch.ones(41).long(), -torch.ones(41).long(), torch.randint(2, (41,)) * 2 - 1
    check([worst_inputs(magnitudes, each) for each in signs], "paired")


@on_qemu
def test_every_control_byte():
    def span(length):  # so full that not one more weight fits
        return [128] if length == 1 else [128, *[1] * (length - 2), 129 - length]

    rows = []
    for _, lengths in spans.CONTROLS:
        row = [weight for length in lengths for weight in span(length)] + [128]
        rows += [row, row[:-1]]
    by_length = {}
    for row in rows:
        by_length.setdefault(len(row), []).append(row[::-1])  # runs are read backwards
    layers, seen = [], set()
    for group in by_length.values():
        magnitudes = torch.tensor(group * -(-8 // len(group)))
        layers.append(worst_inputs(magnitudes, -torch.ones(magnitudes.shape[1]).long()))
        seen.update(map(tuple, spans.cut_spans((-magnitudes.flip(1)).char().numpy())))
    assert all((*lengths, 1) in seen for kind, lengths in spans.CONTROLS if kind != "last")
    assert all(lengths in seen for kind, lengths in spans.CONTROLS if kind == "last")
    check(layers, "paired")


@on_qemu
def test_paired_tiles_and_tails_under_interrupts():
    make = LayerFactory(1, extreme=True)
    layers = [make.conv((1, 1, pixels, 13), 9) for pixels in range(4, 19)]
    layers += [make.conv((1, 2, 8, depth), 8, (2, 1)) for depth in range(4, 9)]
    for family in ("convolution", "first_layer", "grouped"):
        layers += cases(family, 10, seed=77)
    names = {routine.name for routine in routines(check(layers, interrupts=True))}
    assert {f"paired_convolution_{tile}" for tile in (4, 6, 8)} <= names


@on_qemu
@pytest.mark.parametrize("output", [torch.int8, torch.int16])
def test_thresholds_at_every_shift(output):
    """Each channel sweeps across one end of the output's range, or across its middle."""
    quant = Quant(1.0, 9 * (output == torch.int8), output)
    low, high = (limit - quant.zero_point for limit in quant.limits)
    powers = range(-8, 24 if output == torch.int8 else 14)
    scales = torch.tensor([factor * 2.0**-n for n in powers for factor in (1, 0.777)]).double()
    edges = torch.tensor([low - 0.5, low + 0.5, 2.5, high - 0.5, high + 0.5])
    scales, edges = torch.cartesian_prod(scales, edges.double()).T
    bias = (edges / scales).round().long()
    kept = bias.abs() < 2**30
    weights = ops.Weights(torch.ones(len(bias), 1, 1, 1).char(), bias, scales).channels(kept)
    depth = len(weights.bias)
    codes = torch.arange(-128, 128).char()[None, None, :, None].expand(1, 1, -1, depth)
    op = ops.Conv2d(weights, window(1), depth, quant=quant)
    case = Case(op, (TensorType.of(codes.shape, Quant(1.0)),), (codes.contiguous(),))
    names = {kernel.name for kernel in check([case])}
    assert names >= {"armv6m depthwise", "armv6m compact depthwise"}


@on_qemu
def test_depthwise_in_bands_and_in_place():
    make = LayerFactory(2, extreme=True)
    layers = [
        make.depthwise((1, 31, 29, 3)),
        make.depthwise((2, 24, 48, 2), stride=2, padding=(0, 1, 0, 1)),
        make.depthwise((1, 40, 23, 2), 5, dilation=2),
        make.depthwise((1, 29, 41, 2), 7, stride=2),
        make.depthwise((1, 50, 50, 2), 2, stride=3, padding=0),
        make.depthwise((1, 9, 331, 2)),
        make.depthwise((1, 700, 1, 3), (5, 1), dilation=(9, 1), padding=(36, 0, 0, 0)),
        make.depthwise((2, 25, 40, 2), 1),
    ]
    assert all(kernel.in_place for kernel in check(layers, "armv6m depthwise"))
    growing = make.depthwise((1, 20, 30, 2), padding=(2, 0, 2, 2))
    sparse = make.depthwise((1, 20, 30, 2), 5, stride=5)
    assert not any(kernel.in_place for kernel in check([growing, sparse]))


@on_qemu
@pytest.mark.parametrize(("core", "dtype"), [(CORE, torch.int8), ("cortex-m3", torch.int16)])
def test_depthwise_for_a_few_pixels(core, dtype):
    make = LayerFactory(9, extreme=True, dtype=dtype)
    layers = [
        make.depthwise((1, 15, 1, 9), (15, 1), padding=0),
        make.depthwise((1, 32, 1, 3), (32, 1), padding=0),
        make.depthwise((1, 1, 11, 5), (1, 3), stride=2, padding=0, dilation=2),
        make.depthwise((1, 3, 4, 300), 3, padding=0),
        make.depthwise((1, 9, 1, 260), (2, 1), padding=0, dilation=8),
    ]

    def select(layer):
        return [kernel for kernel in armv6m.candidates(layer) if "pixel" in kernel.name]

    assert len(check_layers(layers, core, select=select)) == len(layers)


@on_qemu
def test_long_tensors():
    make = LayerFactory(3, extreme=True)
    layers = [make.add((3, length)) for length in (400, 402, 405, 401)]
    layers += [make.mul((2, 3, 300), (2, 1, 300)), make.mul((3, 400), (3, 1))]
    layers += [make.table((length,)) for length in (15, 16, 17, 32, 33)]
    layers += [make.max_pool((1, 4, 4, 900)), make.avg_pool((1, 3, 3, 900), 3, 1, 1)]
    layers += [make.matmul(1, 2, 300, 7), make.matmul(1, 2, 3, 800), make.softmax((2, 1000))]
    check(layers)


def test_layers_of_any_shape_share_one_routine():
    make = LayerFactory(4)
    layers = make.conv((1, 32, 32, 3), 16, 3, 2, 1), make.conv((1, 25, 5, 40), 33)
    assert len(routines(offers(each)[0] for each in layers)) == 1
    layers = make.depthwise((1, 12, 12, 16)), make.depthwise((1, 12, 12, 37))
    assert len(routines(offers(each)[0] for each in layers)) == 1


def test_a_deep_layer_has_a_fast_kernel_without_scratch():
    kernels = offers(LayerFactory(5).conv((1, 8, 8, 700), 64))
    assert "armv6m dense pointwise" in {each.name for each in kernels if not each.scratch_bytes}


@on_qemu
def test_sums_past_32_bits_are_added_up_in_chunks():
    def linear(taps, count, scale=2.0**-14, gains=(1, -1, 0.6, -0.3)):
        """Rows of equal codes drive the sums far past 32 bits, and the last row back within."""
        values = torch.tensor([127 * gains[n % 4] for n in range(count)])[:, None].expand(-1, taps)
        bias = torch.tensor([(-1) ** n * 123_456_789 for n in range(count)])
        weights = ops.Weights(values.char(), bias, torch.full((count,), scale).double())
        rows = torch.tensor([[32767], [-32768], [301], [32767]]).repeat(1, taps).short()
        rows[-1, taps // 2 :] = -32700
        x = TensorType.of(rows.shape, Quant(1.0, 0, torch.int16))
        return Case(ops.Linear(weights, quant=Quant(1.0, 0, torch.int16)), (x,), (rows,))

    make = LayerFactory(6, dtype=torch.int16)
    layers = [linear(767, 4), linear(768, 9), linear(1025, 3), make.linear((2, 2000), 12)]
    check([*layers, make.conv((1, 3, 3, 200), 5, 3, padding=1)], "vector")
    # At so fine a scale, a sum past 32 bits need not saturate.
    assert offers(linear(768, 4, 2.0**-17)) == [Declined("its sums could overflow 32 bits")]


def some_of_every_family(count):
    return [case for family in FAMILIES for case in cases(family, count, seed=5)]


def test_code_for_thumb2_cores_has_no_literals():
    def with_literals(core):
        offered = (offer for case in some_of_every_family(2) for offer in offers(case, core))
        kernels = (offer for offer in offered if isinstance(offer, Kernel))
        return [routine.name for routine in routines(kernels) if ".word" in routine.text]

    assert with_literals(CORE)
    assert not with_literals("cortex-m3")


@on_qemu
def test_every_kernel_is_exact_in_thumb2():
    check_layers(some_of_every_family(3), "cortex-m3", select=armv6m.candidates)


@on_qemu
@pytest.mark.parametrize("core", [CORE, "cortex-m3"])
def test_estimates_count_the_instructions_that_run(core):
    make = LayerFactory(8)
    layers = [
        make.conv((1, 12, 11, 3), 8, 3, 2, 1),
        make.conv((2, 6, 7, 16), 12, 3, padding=1),
        make.conv((1, 5, 5, 40), 24),
        make.conv((1, 1, 40, 8), 8, (1, 3), dilation=2, groups=2),
        make.linear((1, 100), 10),
        make.depthwise((1, 31, 29, 3)),
        make.depthwise((1, 9, 9, 8), 7, stride=2),
        make.depthwise((1, 6, 1, 40), (5, 1), padding=0),
        make.add((7, 100)),
        make.mul((7, 100), (1, 100)),
        make.table((500,)),
        make.max_pool((1, 8, 8, 8)),
        make.avg_pool((1, 9, 9, 8), 3, 2, 1),
        make.matmul(2, 5, 30, 7),
        make.softmax((9, 40)),
    ]
    check_estimates(layers, core, armv6m.candidates)
