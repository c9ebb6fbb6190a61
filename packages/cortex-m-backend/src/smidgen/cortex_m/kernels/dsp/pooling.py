"""Max and average pools, a word of channels at a time.

They take any window and padding, where `small_pools` is only for the usual ones. Up to 128 taps of
int8 are summed in `Halves`, whose multiplier and addend then stay in r5 and r9.

r0  source        r3-r5, r9  the largest codes, or the sums     r6   output
r1  row start     r7, lr     counters                           r12  channels left
r2  a word        r8         row step                           r10, r11  the walk's position
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from smidgen.cortex_m.assembler import LR, R0, R1, R2, R3, Mem, Reg, Routine, registers
from smidgen.cortex_m.kernels.access import MovingPointer
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.dsp.small_pools import Halves, small_pool
from smidgen.cortex_m.kernels.dsp.walk import ROW_STEP, SOURCE, StagedWindows, WindowWalk
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import (
    OVERFLOW,
    Argument,
    Call,
    Declined,
    Kernel,
    Layer,
    Loop,
    Offer,
    Scratch,
)
from smidgen.cortex_m.kernels.packing import in_each_lane, parameter_words
from smidgen.cortex_m.kernels.timing import unaligned
from smidgen.cortex_m.targets import Target
from smidgen.ir.ops import AvgPool2d, MaxPool2d

_ROW, _WORD, _OUTPUT = Reg(1, "row start"), Reg(2, "word"), Reg(6, "output")
_ROWS_LEFT, _TAPS_LEFT = Reg(7, "rows left"), LR.named("taps left")
_CHANNELS_LEFT = Reg(12, "channels left")
_SUMS = registers("sum", 3, 4, 5, 9)
_MULTIPLIER, _ADDEND = _SUMS[2].named("multiplier"), _SUMS[3].named("addend")
_UNROLL = 9


@dataclass(frozen=True)
class _PoolPlan:
    """Without `scaling` it is a max pool. `unroll` is the most taps between two branches."""

    windows: StagedWindows
    scaling: Scaling | Halves | None
    unroll: int

    @property
    def width(self) -> int:
        return self.windows.geometry.input_width

    @property
    def sums(self) -> tuple[Reg, ...]:
        """One for each channel of a word."""
        return _SUMS[: 4 // self.width]


def max_pool(layer: Layer, op: MaxPool2d) -> Iterator[Offer]:
    x = layer.inputs[0]
    return _pool(layer, Geometry.of_layer(layer), None, 0, x.q.limits[0])


def average_pool(layer: Layer, op: AvgPool2d) -> Iterator[Offer]:
    x = layer.inputs[0]
    geometry, rescale = Geometry.of_layer(layer), op.rescale(x)
    start = -geometry.taps * x.q.zero_point
    if halves := Halves.of(geometry, start, rescale, op.q.zero_point):
        yield from _pool(layer, geometry, halves, 0, x.q.zero_point)
        return
    scaling = Scaling.of([rescale], geometry.taps * x.q.span, geometry.output_width)
    if scaling is None:
        yield OVERFLOW
        return
    parameters = parameter_words(
        [start, scaling.multiplier(rescale), scaling.addend(op.q.zero_point)]
    )
    yield from _pool(layer, geometry, scaling, parameters, x.q.zero_point)


def _pool(
    layer: Layer,
    geometry: Geometry,
    scaling: Scaling | Halves | None,
    parameters: Argument,
    fill: int,
) -> Iterator[Offer]:
    small = [] if isinstance(scaling, Scaling) else [*small_pool(geometry, scaling, layer.target)]
    yield from small
    pixel_bytes = geometry.input_pixel_bytes
    windows = StagedWindows(replace(geometry, batch=1), pixel_bytes)
    if pixel_bytes < 4 or not windows.contiguous:
        yield Declined("it is dilated, or its pixels have fewer than four bytes")
        return
    arguments = (
        *geometry.images,
        parameters,
        Scratch() if geometry.padded else 0,
        *([windows.rectangle.padding(fill, geometry.input_width)] if geometry.padded else []),
    )
    # A last word that overlaps the one before reads channels that are already written.
    lead = geometry.lead() if pixel_bytes % 4 else geometry.channelwise_lead()
    words, copied = windows.geometry.pixels * ceil_div(pixel_bytes, 4), windows.copied_words
    stores = copied + (0 if scaling else words)  # an average is stored code by code
    work = unaligned(words * geometry.taps + copied, pixel_bytes, layer.target, stores=stores)
    for unroll in (1,) if small else (_UNROLL, 1):
        call = Call(
            _routine(_PoolPlan(windows, scaling, unroll), layer.target), arguments, work=work
        )
        yield Kernel(
            kernel_name("average pool" if scaling else "max pool", compact=unroll == 1),
            (Loop(geometry.batch, (call,)),),
            windows.scratch_bytes,
            (lead,),
            windows.overread,
        )


@lru_cache(maxsize=256)
def _routine(plan: _PoolPlan, target: Target) -> Routine:
    """`(input, output, parameters, scratch[, padding])`, for one image."""
    geometry = plan.windows.geometry
    asm = DspAssembler(
        "average_pool" if plan.scaling else "max_pool",
        f"{geometry.window_text} pool of {geometry.depth} channels",
        target,
    )
    walk, parameters = WindowWalk(asm, plan.windows), asm.local()

    def back_up(channels: int) -> None:
        asm.add_constant(SOURCE, SOURCE, -channels * plan.width)
        asm.add_constant(_OUTPUT, _OUTPUT, -channels * geometry.output_width)

    asm.mov(_OUTPUT, R1)
    if isinstance(plan.scaling, Scaling):
        asm.str_(R2, parameters)
    walk.start(R0, R3)
    with asm.loop(asm.local(), geometry.pixels, spare=R1):
        asm.comment("find the window")
        walk.locate()
        if isinstance(plan.scaling, Halves):
            asm.constant(_MULTIPLIER, plan.scaling.multiplier)
            asm.constant(_ADDEND, plan.scaling.addend)
        with asm.covering(_CHANNELS_LEFT, geometry.depth, len(plan.sums), back_up):
            if isinstance(plan.scaling, Halves):
                _average_in_halves(asm, plan, plan.scaling)
            elif plan.scaling:
                _average_word(asm, plan, plan.scaling, parameters)
            else:
                lowest = -(1 << (8 * plan.width - 1))
                asm.constant(_SUMS[0], in_each_lane(lowest, plan.width))
                _reduce_window(asm, plan)
                asm.str_(_SUMS[0], _OUTPUT.post(4))
            asm.adds(SOURCE, SOURCE, 4)
        asm.comment("step to the next window")
        walk.advance()
    return asm.finish()


def _average_word(asm: DspAssembler, plan: _PoolPlan, scaling: Scaling, parameters: Mem) -> None:
    asm.ldr(_WORD, parameters)
    asm.ldr(_SUMS[0], _WORD[0])
    for total in plan.sums[1:]:
        asm.mov(total, _SUMS[0])
    _reduce_window(asm, plan)
    asm.comment("rescale and store")
    multiplier, addend = Reg(1, "multiplier"), Reg(2, "addend")
    asm.ldr(_WORD, parameters)
    asm.ldrd(multiplier, addend, _WORD[4])
    for total in plan.sums:
        scaling.apply(asm, total, multiplier, addend)
        scaling.store(asm, total, _OUTPUT.post(scaling.width))


def _average_in_halves(asm: DspAssembler, plan: _PoolPlan, halves: Halves) -> None:
    width = plan.windows.geometry.output_width
    asm.constant(_SUMS[0], in_each_lane(halves.start, 2))
    asm.mov(_SUMS[1], _SUMS[0])
    _reduce_window(asm, plan)
    asm.comment("rescale and store")
    with asm.scheduled([_ROW, _WORD, _ROWS_LEFT, _TAPS_LEFT]):
        halves.store(asm, _SUMS, (_MULTIPLIER, _ADDEND), _OUTPUT, width)


def _reduce_window(asm: DspAssembler, plan: _PoolPlan) -> None:
    """Fold one word of each of a window's pixels into `_SUMS`."""
    geometry = plan.windows.geometry
    taps, pixel = geometry.columns.kernel, geometry.input_pixel_bytes
    looped = taps // plan.unroll * plan.unroll if taps > plan.unroll else 0

    free = [_WORD] if plan.scaling else [_WORD, *_SUMS[2:]]
    if not looped:
        free.append(_TAPS_LEFT)

    def reduce_taps(count: int, advance: int) -> None:
        row = MovingPointer(asm, _ROW)
        with asm.scheduled(free):
            for tap in range(count):
                word = asm.fetch(row.at(tap * pixel), "inputs")
                if isinstance(plan.scaling, Halves):
                    for lane, total in enumerate(_SUMS[:2]):
                        asm.sxtab16(total, total, word.ror(8 * lane))
                elif plan.scaling:
                    add = asm.sxtab if plan.width == 1 else asm.sxtah
                    for lane, total in enumerate(plan.sums):
                        add(total, total, word.ror(8 * plan.width * lane))
                else:
                    asm.pick_lanes(_SUMS[0], _SUMS[0], word, _SUMS[1], plan.width, largest=True)
            row.move_to(advance * pixel)

    def reduce_rows(count: int) -> None:
        for _ in range(count):
            if looped:
                with asm.loop(_TAPS_LEFT, looped // plan.unroll):
                    reduce_taps(plan.unroll, plan.unroll)
            reduce_taps(taps - looped, -looped)
            if geometry.rows.kernel > 1:
                asm.add(_ROW, _ROW, ROW_STEP)

    asm.comment("fold a word of each tap")
    asm.mov(_ROW, SOURCE)
    asm.repeat(geometry.rows.kernel, max(1, plan.unroll // taps), _ROWS_LEFT, reduce_rows)
