"""What the schedules for each core are for, as the kernels' code is priced. Nothing is run."""

import pytest
import torch

from smidgen.cortex_m.assembler import Routine
from smidgen.cortex_m.cost.cycles import work_of, work_of_call
from smidgen.cortex_m.kernels import armv6m, dsp, helium
from smidgen.cortex_m.kernels.kernel import Call, Kernel, Layer
from smidgen.cortex_m.targets import TARGETS
from smidgen.firmware.cores import Isa
from smidgen_testing.layers import LayerFactory

REFETCH_CYCLES_PER_BYTE = 5 / 8
"""Five wait states for each line of eight bytes, with nothing prefetched."""

make = LayerFactory(0)


def kernels_for(case, core):
    target = TARGETS[core]
    family = {Isa.DSP: dsp, Isa.HELIUM: helium}.get(target.isa, armv6m)
    layer = Layer(case.op, case.inputs, case.output, target)
    return [offer for offer in family.candidates(layer) if isinstance(offer, Kernel)]


def cycles_per_mac(case, core):
    cycles = min(work_of(kernel, TARGETS[core]).cycles for kernel in kernels_for(case, core))
    return cycles / case.op.macs(*case.inputs)


def refetching_share(call, core):
    """What loops beyond the cache would add to a call, if each turn missed all of their code."""
    cycles, flash = 0, TARGETS[core].typical_chip.flash
    for edge in call.function.flow.edges(call.counts):
        branch = edge.source.last
        if edge.taken and edge.target and branch.mnemonic != "b" and branch.odds:
            end = edge.source.address + sum(each.size for each in edge.source.instructions)
            if end - edge.target.address > (flash.code_cache or flash.shared_cache):
                cycles += edge.runs * (end - edge.target.address) * REFETCH_CYCLES_PER_BYTE
    return cycles / work_of_call(call, TARGETS[core]).cycles


@pytest.mark.parametrize("core", ["cortex-m3", "cortex-m4", "cortex-m33"])
def test_hot_loops_fit_the_flash_cache_of_a_typical_chip(core):
    cases = [
        make.conv((1, 25, 5, 64), 64),
        make.conv((1, 12, 12, 36), 144),
        make.conv((1, 12, 12, 200), 24),
        make.conv((1, 16, 16, 16), 16, 3, padding=1),
        make.conv((1, 32, 32, 3), 16, 3, 2, 1),
        make.residual_conv((1, 8, 8, 32), 32, 3, padding=1),
        make.conv((1, 1, 100, 24), 32, (1, 9), padding="same"),
        make.depthwise((1, 25, 5, 64)),
        make.depthwise((1, 23, 23, 16), 3, 2),
        make.depthwise((1, 11, 11, 16), 5),
        make.depthwise((1, 14, 14, 16), 7),
        make.depthwise((1, 1, 200, 16), (1, 31)),
        make.linear((1, 640), 128),
        make.matmul(1, 32, 64, 32),
        make.add((1, 16, 16, 32)),
        LayerFactory(0, dtype=torch.int16).conv((1, 12, 12, 64), 32),
    ]
    overflowing = [
        f"{kernel.name}: {share:.0%}: {case}"
        for case in cases
        for kernel in kernels_for(case, core)
        for call in kernel.flat_calls
        if isinstance(call.function, Routine) and (share := refetching_share(call, core)) > 0.1
    ]
    assert not overflowing


def test_a_loop_beyond_the_cache_shows():
    (longest, *_) = kernels_for(make.conv((1, 25, 5, 64), 64), "cortex-m7")
    (call,) = longest.flat_calls
    assert isinstance(call, Call) and refetching_share(call, "cortex-m4") > 0.5


@pytest.mark.parametrize("kernel", [5, 7])
@pytest.mark.parametrize(("size", "stride"), [(5, 1), (7, 1), (14, 1), (22, 1), (14, 2), (44, 2)])
def test_large_depthwise_windows_take_at_most_two_cycles_a_mac(kernel, size, stride):
    assert cycles_per_mac(make.depthwise((1, size, size, 24), kernel, stride), "cortex-m4") <= 2


def test_the_m7_issues_a_multiply_in_nearly_every_cycle():
    assert cycles_per_mac(make.conv((1, 12, 12, 128), 128), "cortex-m7") < 0.55


@pytest.mark.parametrize(("depth", "share"), [(16, 0), (14, 1 / 2), (15, 3 / 4)])
def test_helium_pays_a_cycle_for_each_vector_that_is_off_a_word(depth, share):
    def stalls(case):
        return {call.work.cycles for k in kernels_for(case, "cortex-m55") for call in k.flat_calls}

    image = 1, 8, 8, depth
    assert stalls(make.max_pool(image, 2, 2, 0)) == {16 * (4 + 1) * share}
    assert stalls(make.add(image)) == {0}
    # Four vectors a pixel, loaded and stored. The broadcast input starts afresh each time.
    assert stalls(make.add(image, (1, 1, 1, depth))) == {64 * 4 * 2 * share}


def test_the_m7_pays_for_unaligned_loads_but_not_for_stores():
    def stalls(case):
        return {call.work.cycles for k in kernels_for(case, "cortex-m7") for call in k.flat_calls}

    # Of pixels with 15 channels, three in four are off a word, and each such load takes 3 more.
    image, per_word = (1, 8, 8, 15), 3 * 3 / 4
    assert stalls(make.max_pool(image, 2, 2, 0)) == {16 * 4 * 4 * per_word}
    assert stalls(make.add(image)) == {0}
    # The broadcast input starts afresh, on a word, at each pixel.
    assert stalls(make.add(image, (1, 1, 1, 15))) == {64 * 15 / 4 * per_word}
