"""Depthwise convolutions with very few output pixels, as in a streaming model.

Each weight is used hardly more than once, so nothing is staged. A word of four channels goes down
the window's taps, and on a Cortex-M4 a tap costs about 11 cycles.

    r0  input    r1  output    r2  weights    r3-r8  operands    r9-r12  sums    lr  counter
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from torch import Tensor

from smidgen.cortex_m.assembler import LR, Mem, Reg, Routine, registers
from smidgen.cortex_m.kernels.access import MovingPointer
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Output
from smidgen.cortex_m.kernels.loop_nest import loop_nest
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.strides import merged
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.timing import unaligned
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target

_INPUT, _OUTPUT, _WEIGHTS = Reg(0, "input"), Reg(1, "output"), Reg(2, "weights")
_POOL, _SUMS = registers("", 3, 4, 5, 6, 7, 8), registers("sum", 9, 10, 11, 12)
_LANES = len(_SUMS)
_UNROLL = 8
_MOST_PIXELS = 8
"""With more, staging a plane costs less than unpacking each weight again."""


def by_words(
    geometry: Geometry, channels: Channels, scaling: Scaling, target: Target
) -> Iterator[Kernel]:
    """The kernels for an int8 layer without padding, if it has few pixels."""
    plain = geometry.input_width == 1 and geometry.channels == geometry.depth >= _LANES
    if not plain or geometry.padded or geometry.rows.size * geometry.columns.size > _MOST_PIXELS:
        return
    words = Tiling(geometry.depth, _LANES)

    def contents() -> dict[str, Tensor]:
        picks = words.members()
        return {
            "biases": channels.bias[picks],
            "taps": channels.values.flatten(1)[picks].mT,
            "multipliers": scaling.multipliers(channels)[picks],
        }

    taps = Codes(_LANES * geometry.taps)
    record = Record(biases=Words(_LANES), taps=taps, multipliers=Words(_LANES))
    weights = record.data(words.tiles, contents, [scaling.addend(channels.zero_point)])
    work = unaligned(geometry.pixels * words.tiles * geometry.taps, geometry.depth, target)
    for unroll in _UNROLL, 1:
        routine = _routine(geometry, scaling, unroll, target)
        call = Call(routine, (Input(), Output(), weights), work=work)
        name = kernel_name("depthwise by words", compact=unroll == 1)
        yield Kernel(name, (call,), leads=(geometry.lead(),))


@lru_cache(maxsize=256)
def _routine(geometry: Geometry, scaling: Scaling, unroll: int, target: Target) -> Routine:
    """`(input, output, weights)`."""
    window = geometry.window_text
    summary = f"{window} depthwise convolution of {geometry.depth} channels, four at a time"
    asm = DspAssembler("depthwise", summary, target)
    addend, first_weights, saved = asm.local(), asm.local(), asm.local()
    channels_left = LR.named("channels left")

    def back_up(channels: int) -> None:
        asm.add_constant(_INPUT, _INPUT, -channels)
        asm.add_constant(_OUTPUT, _OUTPUT, -channels * scaling.width)

    def pixel() -> list[int]:
        asm.ldr(_WEIGHTS, first_weights)
        with asm.covering(channels_left, geometry.depth, _LANES, back_up):
            asm.str_(channels_left, saved)
            moved = _multiply_window(asm, geometry, unroll)
            _store(asm, scaling, addend)
            asm.add_constant(_INPUT, _INPUT, _LANES - moved)
            asm.ldr(channels_left, saved)
        return [geometry.depth]

    asm.read(_WEIGHTS, _POOL[:1])
    asm.str_(_POOL[0], addend)
    asm.str_(_WEIGHTS, first_weights)
    loop_nest(asm, merged(geometry.pixel_loops), [_INPUT], pixel, spare=_POOL[0])
    return asm.finish()


def _multiply_window(asm: DspAssembler, geometry: Geometry, unroll: int) -> int:
    """Sum one word of channels, and return how far that moves the input."""
    *outer, (taps, (step,)) = merged(geometry.tap_loops) or geometry.tap_loops[-1:]

    def multiply(count: int) -> None:
        source = MovingPointer(asm, _INPUT)
        with asm.scheduled(_POOL, constants=[_WEIGHTS]):
            for tap in range(count):
                inputs = asm.fetch(source.at(tap * step), "inputs")
                weights = asm.fetch(_WEIGHTS[4 * tap], "weights")
                even_and_odd = zip(asm.widened(inputs), asm.widened(weights), strict=True)
                for odd, factors in enumerate(even_and_odd):
                    for half, total in enumerate(_SUMS[odd::2]):
                        asm.multiply_halves(total, *factors, total, (half, half))
            source.move_to(count * step)
            asm.add_constant(_WEIGHTS, _WEIGHTS, 4 * count)

    def row() -> list[int]:
        asm.repeat(taps, unroll, LR.named("taps left"), multiply)
        return [taps * step]

    asm.comment("multiply, starting from the biases")
    asm.read(_WEIGHTS, _SUMS)
    (moved,) = loop_nest(asm, outer, [_INPUT], row, spare=_POOL[0])
    return moved


def _store(asm: DspAssembler, scaling: Scaling, addend: Mem) -> None:
    asm.comment("rescale and store")
    with asm.scheduled(_POOL, constants=[_WEIGHTS]):
        rounding = asm.fetch(addend, "addend")
        for lane, total in enumerate(_SUMS):
            scaling.apply(asm, total, asm.fetch(_WEIGHTS[4 * lane], "multiplier"), rounding)
            scaling.store(asm, total, _OUTPUT.post(scaling.width))
        asm.add_constant(_WEIGHTS, _WEIGHTS, 4 * _LANES)
