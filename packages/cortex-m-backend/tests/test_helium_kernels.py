"""The Helium kernels at and around each boundary between their paths."""

import contextlib
import itertools
import re
from dataclasses import replace

import pytest
import torch

from smidgen.cortex_m.cost.cycles import work_of
from smidgen.cortex_m.kernels import armv6m, helium
from smidgen.cortex_m.kernels.kernel import Input, Kernel, Layer, Loop
from smidgen.cortex_m.targets import TARGETS, find_target
from smidgen.firmware import RunError
from smidgen.ir import TensorType, UnsupportedError, ops
from smidgen.ir.types import BOOLEAN, Quant
from smidgen_testing.float_layers import on_floats
from smidgen_testing.kernel_rig import check_estimates, check_layers
from smidgen_testing.layers import Case, LayerFactory, window

pytestmark = pytest.mark.needs("qemu-system-arm", "arm-none-eabi-gcc")

CHIP = find_target("ra8d1")  # for a chip there are also kernels in slices


def dense(make):
    # Depths: masked and padded tails, staying chunks, the reach of an offset, the chunk loop.
    for depth, channels in zip(
        (1, 15, 16, 17, 32, 33, 49, 80, 81, 143, 161, 208, 209, 288, 289, 531, 580),
        itertools.cycle((1, 3, 4, 8, 9, 15, 16, 37)),
    ):
        yield make.linear((1, depth), channels)
        yield make.linear((2 + depth % 2, depth), channels)
    for channels in (63, 64, 127, 128):  # the reach of the second pixel's store
        yield make.linear((4, 20), channels)
    # Tiles: without a loop, and entering the loop at its first and at a later tile.
    for depth, channels in (16, 36), (16, 40), (9, 70), (32, 20), (32, 28), (64, 16), (50, 21):
        yield make.linear((2, depth), channels)
    yield make.linear((1, 24), 61)
    yield make.conv((1, 3, 3, 18), 15, groups=3)
    for pixels in 1, 3:  # with int16 inputs, the sums outgrow 32 bits
        yield make.linear((pixels, 1501), 9)
    yield make.conv((1, 3, 3, 150), 5, 3, padding=1)


def windows(make):
    for width in (2, 3, 4, 5, 8):  # no run, and runs that start on either pixel of a pair
        yield make.conv((1, 5, width, 16), 5, 3, padding=1)
    yield make.conv((2, 7, 9, 3), 8, 3, stride=2, padding=(0, 1, 0, 1))
    yield make.conv((1, 13, 10, 1), 4, (10, 4), stride=2, padding=(4, 5, 1, 1))
    yield make.conv((1, 4, 47, 3), 4, 3)
    yield make.conv((1, 6, 12, 5), 4, 3, padding=3, dilation=3)
    yield make.conv((1, 1, 21, 17), 6, (1, 3), padding=(0, 0, 8, 0), dilation=4)
    yield make.conv((1, 21, 1, 4), 6, (5, 1), stride=(3, 1), padding=(2, 0))
    yield make.conv((1, 2, 2, 4), 4, 2, padding=3)  # windows wholly in the padding
    yield make.conv((2, 5, 6, 16), 8, stride=2)
    yield make.conv((1, 4, 5, 80), 4, 3, padding=1)
    yield make.conv((3, 3, 3, 7), 11, 3)
    yield make.conv((2, 4, 5, 12), 9, 3, padding=1, groups=3)
    yield make.depthwise((1, 4, 4, 2), multiplier=33)
    yield make.conv((1, 5, 1, 41), 9, (5, 1))  # windows that are one run each need no copy
    yield make.conv((1, 1, 14, 7), 30, (1, 4), stride=(1, 2))
    yield make.conv((1, 9, 3, 5), 6, (2, 3), stride=(3, 1))
    yield make.conv((1, 7, 4, 6), 5, (1, 3), stride=2)


def columns(make):
    for depth in 1, 2, 4, 5, 15, 17, 32, 256, 257:  # scattered, part of a vector, whole ones
        yield make.conv((1, 3, 2 + depth % 5, depth), 3, (2, 3), padding=1)
    for width in 4, 5, 6, 10, 11:  # five pixels fill a scatter
        yield make.conv((2, 4, width, 3), 4, 3, stride=(2, 1), padding=(1, 0, 0, 2))
    for rows in 16, 17:  # the reach of a scatter's offsets
        yield make.conv((1, 18, 17, 1), 4, (rows, 2), stride=(1, 3))
    yield make.conv((1, 9, 8, 4), 16, (3, 1), stride=2)  # the last column is never read


def depthwise(make):
    for rows, columns, channels in ((1, 1, 4), (2, 3, 5), (3, 8, 8), (5, 9, 7), (4, 2, 128)):
        yield make.depthwise((1, rows, columns, channels))
        yield make.depthwise((1, rows, columns, channels), stride=2)
    for kernel in (2, 4, 5, 7, (1, 16), (1, 17), (9, 1)):
        yield make.depthwise((1, 6, 7, 4), kernel)
    for width in 5, 6, 11, 12, 14:  # tiles without a loop, and entering it anywhere
        yield make.depthwise((1, 2, width, 4))
    for kernel, stride in (5, 2), (7, 2), (3, (1, 9)):
        yield make.depthwise((1, 5, 19, 4), kernel, stride)
    yield make.depthwise((2, 7, 7, 6), padding=0)
    yield make.depthwise((1, 2, 3, 512))
    yield make.depthwise((2, 1, 9, 10), (1, 3), stride=2)  # in place
    yield make.depthwise((1, 6, 6, 8), dilation=2)
    yield make.depthwise((1, 1, 40, 3), (1, 3), dilation=16)
    yield make.depthwise((1, 2, 2, 4), 2, padding=3)
    for channels, multiplier in ((4, 2), (5, 3), (2, 8)):
        yield make.depthwise((1, 3, 4, channels), multiplier=multiplier)
    for channels in (3, 4, 9):
        yield make.depthwise((1, 2, 3, channels), 1)


def sweeps(make):
    for depth, channels in (8, 4), (16, 5), (17, 8), (48, 7), (160, 4):  # 1 to 10 chunks
        for pixels in 6, 7, 21, 30:  # written out, and in a loop with every remainder
            yield make.linear((pixels, depth), channels)
    for rows in 12, 13:  # in equal bands, and with a shorter last one
        yield make.conv((1, rows, 11, 150), 4)
    yield make.conv((1, 27, 24, 48), 4, (2, 1), 2)
    for width in 5, 6, 12, 23, 26, 36:  # the loop runs on from row to row, or starts anew
        yield make.conv((2, 7, width, 16), 6, stride=2)
    yield make.conv((1, 5, 13, 6), 4, 3, dilation=2)
    for depth, dilation in (1, 1), (3, 1), (16, 3), (20, 1):  # a signal is staged as it lies
        yield make.conv((2, 1, 37, depth), 4, (1, 3), padding=(0, 0, 5, 1), dilation=dilation)
    for depth in 1, 2, 3, 16:  # a narrow image is staged on its side
        yield make.conv((2, 15, 3, depth), 5, (4, 2), (2, 1), (1, 2, 1, 0))


def slices(make):
    yield make.linear((3, 700), 22)
    yield make.linear((3, 2100), 9)  # one quad outgrows half of the cache
    yield make.conv((1, 3, 2, 48), 37, 3, padding=1)
    yield make.conv((1, 3, 3, 80), 20, 3, 2, 2, dilation=2)


def cells(make):
    for rows, columns, channels in (2, 2, 16), (5, 12, 17), (4, 13, 3), (3, 22, 4), (7, 1, 33):
        for stride in 1, 2:  # short rows and long ones, of whole tiles or not
            yield make.depthwise((1, rows, columns, channels), stride=stride)
    yield make.depthwise((2, 23, 19, 18))  # a first, a middle and a shorter last band
    yield make.depthwise((1, 18, 30, 16), 3, 2, (0, 1, 0, 1))
    for kernel, stride in (3, 1), (13, 1), (14, 1), (9, 2), (10, 2), (16, 4):  # what fills a patch
        yield make.depthwise((1, 1, 41, 5), (1, kernel), (1, stride))
    yield make.depthwise((1, 1, 700, 2), (1, 3), dilation=6)
    yield make.depthwise((1, 6, 9, 4), (1, 5))
    yield make.depthwise((1, 8, 8, 4), 4, 2)


def by_channel(make):
    for pixels, channels in (1, 1), (3, 4), (8, 7), (17, 8), (9, 21), (2, 130), (97, 100):
        yield make.depthwise((1, 1, pixels, channels), 1)
        yield make.mul((pixels, channels), (1, channels))
        yield make.mul((1, channels), (pixels, channels))
        if make.dtype == make.output_dtype:
            yield make.prelu((pixels, channels))
    for pool in make.max_pool, make.avg_pool:
        yield pool((2, 7, 19, 9), 3, 2)
        yield pool((1, 4, 16, 17), 4)
    x = make.tensor((1, 4, 20, 9))
    if make.dtype == make.output_dtype:  # a rescale of 1/4 stays in halfwords
        yield Case(ops.AvgPool2d(window(2, 2), 4, quant=x.q), (x,))


def elementwise(make):
    for length in (1, 4, 5, 16, 21, 64, 83, 283):
        yield make.add((length,))
        yield make.mul((3, length), (1, length))
        yield make.add((2, 1, length), (2, 3, 1))
        yield make.requantize((length,))
        if make.dtype == make.output_dtype:
            yield make.clamp((length,))
            yield make.table((length,))
            x = make.tensor((2, length))
            yield Case(ops.Extremum(length % 2 == 0), (x, x.with_shape((2, 1))))
    yield make.requantize((515,))
    camera = TensorType.of((70,), Quant(0.1, 3, torch.uint8))
    yield Case(ops.Requantize(quant=Quant(0.1, -125)), (camera,))
    yield Case(ops.Requantize(quant=make.quant(0.07)), (camera,))


def pools(make):
    for pool in make.max_pool, make.avg_pool:
        for channels in (1, 7, 8, 16, 19):
            yield pool((2, 4, 5, channels), 2)
            yield pool((1, 5, 5, channels), 3, 2, 1)
        yield pool((1, 16, 16, 3), 16)
        yield pool((1, 1, 257, 5), (1, 257))
        yield pool((1, 3, 37, 1), (1, 37))
        yield pool((1, 4, 20, 1), (3, 7), 2, 1)
        yield pool((1, 9, 1, 4), (3, 1), (2, 1), (1, 0))
        yield pool((1, 2, 2, 4), 2, 1, 2)
    yield make.max_pool((1, 7, 7, 5), 3, 1, 2, 2)


def rows(make):
    for length in (1, 4, 9, 16, 35):
        softmax = make.softmax((2, 3, length))
        yield softmax
        keep = torch.rand((1, 3, length), generator=make.generator) < 0.6
        keep[0, 0] = False
        inputs = (*softmax.inputs, TensorType.of(keep.shape, BOOLEAN))
        yield replace(softmax, inputs=inputs, constants=(None, keep.to(torch.int8)))
        scale = 6 / 256**make.output_dtype.itemsize
        quant = make.quant(scale, make.output_dtype)
        for center in True, False:
            yield Case(ops.Normalize(1e-5, center, quant=quant), (make.tensor((3, length)),))
    for shape in (1, 1, 1, 1), (2, 3, 16, 4), (1, 4, 33, 7), (1, 2, 13, 260), (1, 5, 300, 9):
        yield make.matmul(*shape)


def resizes(make):
    for channels, size in (1, 6), (4, 7), (7, 2):
        x = make.tensor((2, 3, 3, channels))
        sampling = ops.Sampling(size, 6, 3 - size, 2 * size)
        quant = make.quant(
            x.q.scale * 256**x.dtype.itemsize / 256**make.output_dtype.itemsize, make.output_dtype
        )
        yield Case(ops.ResizeBilinear(sampling, ops.Sampling(5, 2, 0, 4), quant=quant), (x,))


def copies(make):
    for shape, order in (
        ((3, 37), (1, 0)),
        ((37, 3), (1, 0)),
        ((20, 19), (1, 0)),
        ((9, 300), (1, 0)),
        ((2, 3, 2), (2, 1, 0)),
        ((3, 2, 5), (1, 0, 2)),
        ((3, 2, 16), (1, 0, 2)),
        ((3, 2, 17), (1, 0, 2)),
    ):
        yield Case(ops.Permute(order), (make.tensor(shape),))
    x = make.tensor((4, 40))
    yield Case(ops.Slice((1, 3), (3, 18), (1, 2)), (x,))
    yield Case(ops.Slice((0, 1), (4, 35), (1, 1)), (x,))
    yield Case(ops.Concat(1), (x, x.with_shape((4, 1)), x.with_shape((4, 3))))
    yield Case(ops.Take((None, tuple(range(39, -1, -1)))), (x,))
    yield Case(ops.Take(((0, 0, 1, 1), tuple(i // 2 for i in range(80)))), (x,))


FAMILIES = dense, windows, columns, sweeps, slices, depthwise, cells, by_channel
FAMILIES += elementwise, pools, rows, resizes, copies


def all_cases(make):
    """Without those whose random scales are too far apart to be accepted."""
    cases = []
    for case in itertools.chain.from_iterable(family(make) for family in FAMILIES):
        with contextlib.suppress(UnsupportedError):
            case.op.infer(*case.inputs)
            cases.append(case)
    return cases


def trapping(layer):
    """The layer's kernels with a probe before each word-sized vector access.

    A real core faults if such an address is not aligned. QEMU only does so for `ldrd`.
    """

    def probed(call):
        if isinstance(call, Loop):
            return replace(call, calls=tuple(map(probed, call.calls)))
        lines, block, left = [], 0, 0
        for line in call.function.text.splitlines():
            mnemonic = line.split()[0]
            if left == 0:
                block = len(lines)  # a probe must not split a predicated block
            left = mnemonic.count("t") if re.match("vps?t", mnemonic) else max(0, left - 1)
            if access := re.match(r" +v(?:ldrw|strw|ld40|st40).*\[(r\d+)", line):
                lines.insert(block, f"push {{r0, r1}}; ldrd r0, r1, [{access[1]}]; pop {{r0, r1}}")
            lines.append(line)
        return replace(call, function=replace(call.function, text="\n".join(lines)))

    kernels = (
        offer
        for offer in helium.candidates(replace(layer, target=CHIP))
        if isinstance(offer, Kernel)
    )
    return [replace(kernel, calls=tuple(map(probed, kernel.calls))) for kernel in kernels]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_int8_case_has_an_exact_kernel(family):
    cases = list(family(LayerFactory(seed=1)))
    results = check_layers(cases, "cortex-m55", select=trapping, interrupts=True)
    assert len({id(result.case) for result in results}) == len(cases)


@pytest.mark.parametrize(
    ("dtype", "output_dtype", "part"),
    [
        (torch.int8, torch.int8, slice(0, None, 2)),
        (torch.int8, torch.int16, slice(1, None, 2)),
        (torch.int16, torch.int16, slice(None)),
        (torch.int16, torch.int8, slice(0, None, 3)),
    ],
)
def test_extreme_parameters_in_every_width(dtype, output_dtype, part):
    make = LayerFactory(seed=2, extreme=True, dtype=dtype, output_dtype=output_dtype)
    check_layers(all_cases(make)[part], "cortex-m55", select=trapping)


@pytest.mark.parametrize(("core", "family"), [("cortex-m55", helium), ("cortex-m0plus", armv6m)])
def test_copies_move_floats(core, family):
    cases = [
        on_floats(ops.Permute((1, 0)), (33, 18)),
        on_floats(ops.Slice((1, 3), (3, 18), (1, 2)), (4, 40)),
        on_floats(ops.Concat(1), (4, 7), (4, 1)),
    ]
    results = check_layers(cases, core, select=family.candidates)
    assert len({id(result.case) for result in results}) == len(cases)


def test_a_depthwise_layers_scratch_does_not_grow_with_its_channels():
    def scratch(channels):
        case = LayerFactory().depthwise((1, 3, 20, channels), padding=(0, 1))
        layer = Layer(case.op, case.inputs, case.output, TARGETS["cortex-m55"])
        return max(
            kernel.scratch_bytes
            for kernel in helium.candidates(layer)
            if "depthwise" in kernel.name
        )

    assert scratch(8) == scratch(400)


@pytest.mark.parametrize(
    ("family", "name"), [(sweeps, "swept"), (slices, "at a time"), (cells, "by cells")]
)
def test_the_cases_reach_the_kernel_that_they_are_for(family, name):
    cases = list(family(LayerFactory(seed=1)))
    missed = [case for case in cases if not any(name in k.name for k in offered(case))]
    assert len(missed) <= len(cases) // 8


def offered(case):
    return helium.candidates(Layer(case.op, case.inputs, case.output, CHIP))


def test_slices_fit_a_cache_and_cost_little():
    kernels = list(offered(LayerFactory().conv((1, 8, 8, 64), 64, 3, padding=1)))
    (blocked,) = (kernel for kernel in kernels if "at a time" in kernel.name)
    cycles = [work_of(kernel, TARGETS["cortex-m55"]).cycles for kernel in (blocked, *kernels)]
    assert blocked.block_bytes <= 8192 and cycles[0] < 1.06 * min(cycles)


def test_the_alignment_probe_traps():
    def misaligned(layer):
        kernel = trapping(layer)[0]
        (call,) = kernel.flat_calls
        return replace(kernel, calls=(replace(call, arguments=(Input(0, 1), *call.arguments[1:])),))

    with pytest.raises(RunError):
        check_layers([LayerFactory().linear((1, 32), 4)], "cortex-m55", select=misaligned)


@pytest.mark.needs("clang-19")
def test_clang_reads_the_assembly_alike():
    make = LayerFactory(seed=3, extreme=True)
    cases = all_cases(make)[::3]
    check_layers(cases, "cortex-m85", select=helium.candidates, compiler="clang")


def test_estimates_count_the_instructions_that_run():
    cases = (
        all_cases(LayerFactory(seed=4))[::3] + all_cases(LayerFactory(4, dtype=torch.int16))[1::10]
    )
    check_estimates(cases, "cortex-m55", helium.candidates)
