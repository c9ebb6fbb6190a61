"""Max and average pools, four channels to a word.

r0  source        r3-r5, r9  the largest bytes, or four sums    r6   output
r1  row start     r7, lr     counters                           r12  channels left
r2  a word        r8         row step                           r10, r11  the walk's position
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from smidgen.cortex_m.assembler import LR, R0, R1, R2, R3, R6, R7, R12, Mem, Routine
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import (
    Cursor,
    DspAssembler,
    in_each_lane,
    registers,
    words_of,
)
from smidgen.cortex_m.kernels.dsp.offers import OVERFLOW, kernel_name, unaligned
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.dsp.walk import ROW_STEP, SOURCE, StagedWindows, Walk
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import (
    Argument,
    Call,
    Declined,
    Input,
    Kernel,
    Layer,
    Loop,
    Offer,
    Output,
    Scratch,
)
from smidgen.cortex_m.targets import Target
from smidgen.ir.ops import AvgPool2d, MaxPool2d

_ROW, _WORD, _OUTPUT = R1.named("row start"), R2.named("word"), R6.named("output")
_ROWS_LEFT, _TAPS_LEFT = R7.named("rows left"), LR.named("taps left")
_CHANNELS_LEFT = R12.named("channels left")
_SUMS = registers("sum", 3, 4, 5, 9)
_LANES = len(_SUMS)
_UNROLL = 9


@dataclass(frozen=True)
class _Pool:
    """Without `scaling` it is a max pool. `unroll` is the most taps between two branches."""

    windows: StagedWindows
    scaling: Scaling | None
    unroll: int


def max_pool(layer: Layer, op: MaxPool2d) -> Iterator[Offer]:
    return _pool(layer, Geometry.of(op.window, layer.inputs[0], layer.output), None, 0, -128)


def average_pool(layer: Layer, op: AvgPool2d) -> Iterator[Offer]:
    x = layer.inputs[0]
    shape, rescale = Geometry.of(op.window, x, layer.output), op.rescale(x)
    scaling = Scaling.of([rescale], shape.taps * x.q.span, shape.output_width)
    if scaling is None:
        yield OVERFLOW
        return
    start = -shape.taps * x.q.zero_point
    parameters = words_of([start, scaling.multiplier(rescale), scaling.addend(op.q.zero_point)])
    yield from _pool(layer, shape, scaling, parameters, x.q.zero_point)


def _pool(
    layer: Layer, shape: Geometry, scaling: Scaling | None, parameters: Argument, fill: int
) -> Iterator[Offer]:
    windows = StagedWindows(replace(shape, batch=1), shape.depth)
    if shape.input_width > 1 or shape.depth < _LANES or not windows.contiguous:
        yield Declined("it is on int16, is dilated, or has fewer than four channels")
        return
    arguments = (
        Input(stride=shape.input_image_bytes),
        Output(stride=shape.output_image_bytes),
        parameters,
        Scratch() if shape.padded else 0,
        *([windows.rectangle.padding(fill)] if shape.padded else []),
    )
    # A last word that overlaps the one before reads channels that are already written.
    lead = shape.lead() if shape.depth % _LANES else shape.channelwise_lead()
    accesses = (
        windows.geometry.pixels * ceil_div(shape.depth, _LANES) * (shape.taps + (not scaling))
    )
    work = unaligned(accesses + windows.copied_words, shape.depth, layer.target)
    for unroll in _UNROLL, 1:
        call = Call(_routine(_Pool(windows, scaling, unroll), layer.target), arguments, work=work)
        yield Kernel(
            kernel_name("average pool" if scaling else "max pool", compact=unroll == 1),
            (Loop(shape.batch, (call,)),),
            windows.scratch_bytes,
            (lead,),
            windows.overread,
        )


@lru_cache(maxsize=256)
def _routine(plan: _Pool, target: Target) -> Routine:
    """`(input, output, parameters, scratch[, padding])`, for one image."""
    shape = plan.windows.geometry
    asm = DspAssembler(
        "average_pool" if plan.scaling else "max_pool",
        f"{shape.rows.kernel}x{shape.columns.kernel} pool of {shape.depth} channels",
        target,
    )
    walk, parameters = Walk(asm, plan.windows), asm.local()

    def back_up(channels: int) -> None:
        asm.add_constant(SOURCE, SOURCE, -channels)
        asm.add_constant(_OUTPUT, _OUTPUT, -channels * shape.output_width)

    asm.mov(_OUTPUT, R1)
    if plan.scaling:
        asm.str_(R2, parameters)
    walk.start(R0, R3)
    with asm.loop(asm.local(), shape.pixels, spare=R1):
        walk.locate()
        with asm.covering(_CHANNELS_LEFT, shape.depth, _LANES, back_up):
            if plan.scaling:
                _average_word(asm, plan, plan.scaling, parameters)
            else:
                asm.constant(_SUMS[0], in_each_lane(-128, 1))
                _reduce_window(asm, plan)
                asm.str_(_SUMS[0], _OUTPUT.post(_LANES))
            asm.adds(SOURCE, SOURCE, _LANES)
        walk.advance()
    return asm.finish()


def _average_word(asm: DspAssembler, plan: _Pool, scaling: Scaling, parameters: Mem) -> None:
    asm.ldr(_WORD, parameters)
    asm.ldr(_SUMS[0], _WORD[0])
    for total in _SUMS[1:]:
        asm.mov(total, _SUMS[0])
    _reduce_window(asm, plan)
    multiplier, addend = R1.named("multiplier"), R2.named("addend")
    asm.ldr(_WORD, parameters)
    asm.ldrd(multiplier, addend, _WORD[4])
    for total in _SUMS:
        scaling.apply(asm, total, multiplier, addend)
        scaling.store(asm, total, _OUTPUT.post(scaling.width))


def _reduce_window(asm: DspAssembler, plan: _Pool) -> None:
    """Fold one word of each of a window's pixels into `_SUMS`."""
    shape = plan.windows.geometry
    taps, pixel = shape.columns.kernel, shape.input_pixel_bytes
    looped = taps // plan.unroll * plan.unroll if taps > plan.unroll else 0

    def reduce_taps(count: int, advance: int) -> None:
        row = Cursor(asm, _ROW)
        with asm.straight([_WORD] if plan.scaling else [_WORD, *_SUMS[2:]]):
            for tap in range(count):
                word = asm.fetch(row.at(tap * pixel), "inputs")
                if plan.scaling:
                    for lane, total in enumerate(_SUMS):
                        asm.sxtab(total, total, word.ror(8 * lane))
                else:
                    asm.pick_lanes(_SUMS[0], _SUMS[0], word, _SUMS[1], 1, largest=True)
            row.move_to(advance * pixel)

    def reduce_rows(count: int) -> None:
        for _ in range(count):
            if looped:
                with asm.loop(_TAPS_LEFT, looped // plan.unroll):
                    reduce_taps(plan.unroll, plan.unroll)
            reduce_taps(taps - looped, -looped)
            if shape.rows.kernel > 1:
                asm.add(_ROW, _ROW, ROW_STEP)

    asm.mov(_ROW, SOURCE)
    asm.repeat(shape.rows.kernel, max(1, plan.unroll // taps), _ROWS_LEFT, reduce_rows)
