"""Exact Winograd F(4x4, 3x3), for 3x3 convolutions with stride 1 on the M3, M4, M7 and M33.

A tile of 4x4 outputs takes 36 products for each pair of channels instead of 144. All arithmetic is
in whole numbers, so the bits are those of the plain sum. The weights stay int8 in flash:

    for each block of tiles:
        transform each tile's 6x6 inputs into scratch                      `inputs`
        for each two output channels:
            transform their weights into scratch                           `weights`
            for each group of up to four tiles:
                sum over the input channels, at each of the 36 positions   `products`
                transform the 36 sums into 16 outputs                      `outputs`

Each transform is applied along both axes:

    inputs d0..d5      a = d4 - 4 d2    b = d3 - 4 d1    c = d4 - d2    e = d3 - d1
                       c + 4 (d0 - d2),  a + b,  a - b,  c + 2 e,  c - 2 e,  d5 - d3 - 4 e
    weights g0..g2     g0,  g0 + g1 + g2,  g0 - g1 + g2,  g0 + 2 g1 + 4 g2,  g0 - 2 g1 + 4 g2,  g2
    sums m0..m5        s = m1 + m2    d = m1 - m2    t = m3 + m4    u = m3 - m4
                       24 y0 = 6 m0 + t - 4 s    12 y1 = u - 2 d
                        6 y2 = t - s              6 y3 = 2 u - d + 6 m5

Transformed inputs and weights fit int16. Sums may wrap around, since the division at the end is a
multiplication modulo 2**32, which leaves 64 times the accumulator. So that must fit 26 bits.

On a Cortex-M4, with C inputs, N outputs and T tiles in a block, a MAC costs about
0.27 + 2.2/C + 1.4/N + 0.5/T cycles. A larger block needs more scratch, so several are offered.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, Reg, Routine
from smidgen.cortex_m.kernels.access import add_to, set_constant
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import in_slices
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Kernel, Layer, Loop, Scratch
from smidgen.cortex_m.kernels.slices import cached_channels
from smidgen.cortex_m.kernels.timing import unaligned
from smidgen.cortex_m.kernels.weights import Channels, fold_channels
from smidgen.cortex_m.kernels.winograd import inputs, outputs, products, weights
from smidgen.cortex_m.kernels.winograd.plan import PAIR, POSITIONS, Frame, WinogradPlan
from smidgen.firmware.cores import Isa
from smidgen.ir import ops

__all__ = ["candidates"]

_BLOCK_GROUPS = 4, 2, 1
"""The most groups of tiles in the blocks that are offered. Beyond four, under 3 % is to be had."""

_GROUPS_ARGUMENT = 5


def candidates(layer: Layer) -> Iterator[Kernel]:
    """The kernels for a layer that suits the method, from the largest block to the smallest."""
    op, target = layer.op, layer.target
    if not (isinstance(op, ops.Conv2d) and target.thumb2 and target.isa <= Isa.DSP):
        return
    (x,) = layer.inputs
    geometry = Geometry.of_layer(layer)
    if not layer.gives_signed_codes or op.groups > 1 or not WinogradPlan.suits(geometry, target):
        return
    channels = fold_channels(op, x)
    rescaling = outputs.rescaling_of(channels, geometry.output_width)
    if rescaling is None:
        return
    plan = WinogradPlan(replace(geometry, batch=1), rescaling, target)
    cached = cached_channels(channels, PAIR, target)
    for blocks in dict.fromkeys(ceil_div(plan.groups, most) for most in _BLOCK_GROUPS):
        groups = ceil_div(plan.groups, blocks)
        call_for = partial(_call, plan, channels, groups)
        kernel = Kernel(
            f"Winograd in blocks of {groups * plan.group}",
            (Loop(geometry.batch, (call_for(slice(None)),)),),
            plan.scratch_bytes(groups),
            (plan.lead(geometry.batch, groups),),
            overread=-geometry.depth % 4,
        )
        yield kernel
        if cached and blocks > 1:
            yield in_slices(kernel, geometry, cached, call_for)


def _call(plan: WinogradPlan, channels: Channels, groups: int, picks: slice) -> Call:
    """The call that computes these channels of an image, in blocks of so many groups."""
    geometry, picked, blocks = plan.geometry, channels.pick(picks), ceil_div(plan.groups, groups)
    arguments = (
        *geometry.images,
        weights.packed(plan, picked),
        Scratch(),
        inputs.border(plan).padding(channels.input_zero_point) if plan.has_borders else 0,
        groups,
    )
    counts = {"blocks": blocks, "groups": plan.groups / blocks}
    # A tile that reaches into the padding is also copied, which loads and stores each word.
    words = len(plan.tiles) * POSITIONS * plan.words // 2
    copied = words * plan.border_share
    stalls = unaligned(words + copied, geometry.depth, plan.target, stores=copied)
    return Call(_routine(plan, len(picked)), arguments, counts=counts, work=stalls)


@lru_cache(maxsize=64)
def _routine(plan: WinogradPlan, channels: int) -> Routine:
    """`(input, output, weights, scratch, padding, groups in a block)`, for one image."""
    geometry = plan.geometry
    summary = (
        f"3x3 convolution of {geometry.depth} channels to {geometry.rows.size}x"
        f"{geometry.columns.size}x{channels} outputs, by Winograd's F(4x4, 3x3)"
    )
    asm = DspAssembler("winograd", summary, plan.target)
    frame = Frame(asm)
    groups_left, first_pair = asm.local(), asm.local()
    tiles = inputs.TileWalk(asm, plan, frame)
    asm.str_(R3, frame.scratch)
    tiles.start(R0, R1)
    finisher = outputs.Finisher(asm, plan, frame)
    finisher.read_header(R2)
    asm.str_(R2, first_pair)
    set_constant(asm, groups_left, plan.groups, R4)

    top = asm.place("block")
    asm.comment("the last block may have fewer groups")
    asm.ldr(R4, asm.argument(_GROUPS_ARGUMENT))
    asm.ldr(R5, groups_left)
    asm.cmp(R4, R5)
    asm.when("hi", "mov", R4, R5)
    asm.subs(R5, R5, R4)
    asm.str_(R4, frame.block_groups)
    asm.str_(R5, groups_left)
    with frame.each_group(plan):
        tiles.transform_group()
    asm.ldr(R0, first_pair)
    asm.str_(R0, frame.weights)
    _all_channels(asm, plan, channels, frame, finisher)
    asm.ldr(R4, groups_left)
    asm.cmp(R4, 0)
    asm.branch(top, "ne", turns="blocks")
    return asm.finish()


def _all_channels(
    asm: DspAssembler, plan: WinogradPlan, count: int, frame: Frame, finisher: outputs.Finisher
) -> None:
    """Compute a block whose inputs are transformed. An odd last channel overlaps the one before."""
    channels_left, saved = Reg(1, "channels left"), asm.local()

    def advance(channels: int) -> None:
        add_to(asm, frame.channel, channels * plan.geometry.output_width, R0)

    set_constant(asm, frame.channel, 0, R0)
    with asm.covering(channels_left, count, PAIR, lambda channels: advance(-channels)):
        asm.str_(channels_left, saved)
        weights.transform_pair(asm, plan, frame)
        with frame.each_group(plan):
            products.multiply_group(asm, plan, frame)
            finisher.finish_group()
        add_to(asm, frame.weights, PAIR * outputs.RECORD_BYTES, R0)
        advance(PAIR)
        asm.ldr(channels_left, saved)
