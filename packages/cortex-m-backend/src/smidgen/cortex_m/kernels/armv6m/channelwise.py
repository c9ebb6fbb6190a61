"""Elementwise layers with constants for each channel: PReLU, and 1x1 depthwise convolutions.

Both are a line for each channel, with the second's weight folded into its slope:

    code = clamp((input * slope + addend) >> shift)

A PReLU centres its input, and has another slope below zero. The kernel takes one channel at a
time, so that its constants stay in registers.

    r0 r1   the channel in the first pixel of the input and of the output     r2   offset, down to 0
    r3      input      r4   slope      r5   addend      r6   shift      r7   spare
    r8      the next channel's constants       r9   the slope below zero       r11 r12   limits
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from smidgen.cortex_m.assembler import LR, R2, R7, Assembler, Reg, Routine, Thumb2Assembler
from smidgen.cortex_m.kernels.access import set_constant, store_code
from smidgen.cortex_m.kernels.armv6m.access import assembler_for, load_code
from smidgen.cortex_m.kernels.armv6m.rescaling import Saturation, centered_limits
from smidgen.cortex_m.kernels.counts import largest_divisor
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Output
from smidgen.cortex_m.kernels.rescales import rounding_addend
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.ir import ops

_INPUT, _OUTPUT, _OFFSET = Reg(0, "input"), Reg(1, "output"), Reg(2, "offset")
_CODE, _SLOPE, _ADDEND = Reg(3, "code"), Reg(4, "slope"), Reg(5, "addend")
_SHIFT, _SPARE, _CONSTANTS = Reg(6, "shift"), R7, Reg(8, "constants")
_SLOPE_BELOW, _STEP = Reg(9, "slope below zero"), LR.named("step")

_UNROLL = 4


class _Line(NamedTuple):
    """One channel's constants, in the order in which they are stored."""

    slope: int
    addend: int
    shift: int
    slope_below: int

    def fits(self, low: int, high: int) -> bool:
        """Whether 32 bits hold the line for the inputs from `low` to `high`."""
        values = 0, low * self.slope_below, high * self.slope
        return self.shift < 32 and all(abs(value + self.addend) < 2**31 for value in values)


def prelu(layer: Layer, op: ops.Prelu) -> Iterator[Kernel]:
    (x,) = layer.inputs
    above, below, shift = op.plan(x)
    addend = rounding_addend(op.q.zero_point, shift)
    lines = [_Line(above, addend, shift, slope) for slope in below.tolist()]
    if all(line.fits(*centered_limits(x)) for line in lines):
        yield from _kernels(layer, "prelu", lines, Saturation(op.limits), centre=x.q.zero_point)


def scale_and_shift(layer: Layer, channels: Channels) -> Iterator[Kernel]:
    (x,) = layer.inputs
    pointwise = Geometry.of_layer(layer).pointwise
    if not (pointwise and x.shape == layer.output.shape and x.dtype == layer.output.dtype):
        return
    columns = channels.sums.tolist(), channels.bias.tolist(), channels.rescales
    lines = []
    for weight, bias, (multiplier, shift) in zip(*columns, strict=True):
        addend = bias * multiplier + rounding_addend(channels.zero_point, shift)
        lines.append(_Line(weight * multiplier, addend, shift, weight * multiplier))
    if all(line.fits(*x.q.limits) for line in lines):
        yield from _kernels(
            layer, "scale and shift", lines, Saturation(channels.limits), centre=None
        )


def _kernels(
    layer: Layer, name: str, lines: list[_Line], saturation: Saturation, *, centre: int | None
) -> Iterator[Kernel]:
    """With a `centre`, inputs below it take the other slope."""
    words = torch.tensor(lines, dtype=torch.int32)
    constants = Data.of(words[:, :-1] if centre is None else words, "lines")
    pixels = layer.output.numel // len(lines)
    for unroll in dict.fromkeys([largest_divisor(pixels, _UNROLL), 1]):
        call = Call(
            _routine(layer, name, saturation, centre, unroll), (Input(), Output(), constants)
        )
        yield Kernel(f"armv6m {name}", (call,), in_place=True)


def _routine(
    layer: Layer, name: str, saturation: Saturation, centre: int | None, unroll: int
) -> Routine:
    summary = "Arguments: input, output, and each channel's constants."
    asm = assembler_for(layer.target, name.replace(" ", "_"), summary)
    depth, width = layer.output.shape[-1], layer.output.dtype.itemsize
    asm.mov(_CONSTANTS, R2)
    saturation.prepare(asm, _SPARE)
    set_constant(asm, _STEP, -depth * width, _SPARE)
    with asm.loop(asm.local(), depth, spare=_SPARE):
        asm.mov(_CODE, _CONSTANTS)
        asm.ldm(_CODE.updated, [_SLOPE, _ADDEND, _SHIFT, *([] if centre is None else [_SPARE])])
        asm.mov(_CONSTANTS, _CODE)
        if centre is not None:
            asm.mov(_SLOPE_BELOW, _SPARE)
        asm.constant(_OFFSET, layer.output.nbytes - depth * width)
        top = asm.place("pixels")
        for _ in range(unroll):
            load_code(asm, _CODE, _INPUT[_OFFSET], width)
            _apply_line(asm, centre)
            saturation.apply(asm, _CODE)
            store_code(asm, _CODE, _OUTPUT[_OFFSET], width)
            asm.add(_OFFSET, _OFFSET, _STEP)
        asm.cmp(_OFFSET, 0)
        asm.branch(top, "ge", turns=layer.output.numel // depth // unroll)
        asm.adds(_INPUT, _INPUT, width)
        asm.adds(_OUTPUT, _OUTPUT, width)
    return asm.finish()


def _apply_line(asm: Assembler, centre: int | None) -> None:
    slope = _SLOPE
    if centre is not None:
        slope = _SPARE
        asm.mov(slope, _SLOPE)
        (asm.adds if centre < 0 else asm.subs)(_CODE, _CODE, abs(centre))
        if isinstance(asm, Thumb2Assembler):
            asm.when("mi", "mov", slope, _SLOPE_BELOW)
        else:
            with asm.skip_if("pl", typically=(128 - centre) / 256):
                asm.mov(slope, _SLOPE_BELOW)
    asm.muls(_CODE, _CODE, slope)
    asm.adds(_CODE, _CODE, _ADDEND)
    asm.asrs(_CODE, _CODE, _SHIFT)
