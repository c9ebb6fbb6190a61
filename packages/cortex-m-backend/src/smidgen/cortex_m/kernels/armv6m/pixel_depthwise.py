"""Depthwise convolution for a few output pixels without padding, as a streamed model has them.

Staging a channel would cost more than its products. So each channel reads its taps where they lie,
in unrolled code. Its packed weights are its bias, its settings, and its taps in whole words.

    r0   the channel's first tap     r1   output      r2   weights      r3   sum      r4   settings
    r5 r6   input and weight         r7   a tap's offset, then the zero point
    r8   channels left               r9-r11   the zero point, the lowest and the highest code
"""

from __future__ import annotations

from collections.abc import Iterator

from smidgen.cortex_m.assembler import Reg, Routine
from smidgen.cortex_m.kernels.access import MAX_OFFSET, set_constant, store_code
from smidgen.cortex_m.kernels.armv6m.access import assembler_for, load_code
from smidgen.cortex_m.kernels.armv6m.rescaling import (
    channel_records,
    clamp,
    rescale_by_settings,
    rescale_counts,
)
from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Layer, Loop, Output
from smidgen.cortex_m.kernels.weights import Channels

_INPUT, _OUTPUT, _WEIGHTS = Reg(0, "first tap"), Reg(1, "output"), Reg(2, "weights")
_SUM, _SETTINGS, _OFFSET = Reg(3, "sum"), Reg(4, "settings"), Reg(7, "tap's offset")
_CODE, _WEIGHT, _CHANNELS = Reg(5, "input"), Reg(6, "weight"), Reg(8, "channels")
_ZERO_POINT, _LOW, _HIGH = Reg(9, "zero point"), Reg(10, "lowest"), Reg(11, "highest")

_MOST_PIXELS = 4
_MOST_TAPS = 32
"""A 16-bit load reaches so many weights."""


def pixel_depthwise(layer: Layer, channels: Channels) -> Iterator[Kernel]:
    geometry = Geometry.of_layer(layer).column_as_row()
    one_short_row = geometry.pixels == geometry.columns.size <= _MOST_PIXELS
    plain = geometry.channels == geometry.depth and not geometry.padded
    if not (one_short_row and plain and geometry.taps <= _MOST_TAPS):
        return
    arguments = (
        Input(stride=geometry.columns.stride * geometry.input_pixel_bytes),
        Output(stride=geometry.output_pixel_bytes),
        channel_records(channels),
    )
    routine = _routine(layer, geometry, channels)
    call = Call(routine, arguments, counts=rescale_counts(channels.rescales))
    leads = (geometry.channelwise_lead(),)
    yield Kernel("armv6m pixel depthwise", (Loop(geometry.pixels, (call,)),), leads=leads)


def _routine(layer: Layer, geometry: Geometry, channels: Channels) -> Routine:
    offsets, width = geometry.tap_offsets, geometry.input_width
    asm = assembler_for(
        layer.target,
        "pixel_depthwise",
        "One pixel of a depthwise layer. Arguments: window, output, weights.",
    )
    indexed = not asm.wide or offsets[-1] > MAX_OFFSET
    constants = channels.zero_point, *channels.limits
    for register, value in zip((_ZERO_POINT, _LOW, _HIGH), constants, strict=True):
        set_constant(asm, register, value, _SUM)
    with asm.loop(_CHANNELS, geometry.depth, spare=_SUM):
        asm.comment("Sum a channel's taps.")
        asm.ldm(_WEIGHTS.updated, [_SUM, _SETTINGS])
        for tap, offset in enumerate(offsets):
            if indexed and tap:
                asm.add_constant(_OFFSET, _OFFSET, offset - offsets[tap - 1], _CODE)
            elif indexed:
                asm.constant(_OFFSET, 0)
            load_code(asm, _WEIGHT, _WEIGHTS[tap], 1)
            load_code(asm, _CODE, _INPUT[_OFFSET if indexed else offset], width)
            asm.muls(_CODE, _CODE, _WEIGHT)
            asm.adds(_SUM, _SUM, _CODE)
        asm.comment("Rescale and store it.")
        asm.mov(_OFFSET, _ZERO_POINT)
        rescale_by_settings(asm, _SUM, _SETTINGS, _OFFSET, (_CODE, _WEIGHT))
        clamp(asm, _SUM, _LOW, _HIGH)
        store_code(asm, _SUM, _OUTPUT[0], geometry.output_width)
        asm.adds(_OUTPUT, _OUTPUT, geometry.output_width)
        asm.adds(_INPUT, _INPUT, width)
        asm.adds(_WEIGHTS, _WEIGHTS, round_up(geometry.taps, 4))
    return asm.finish()
