"""Depthwise convolution in little flash: pixel by pixel, with its shape as data.

It takes about 10 instructions a tap. It also serves the shapes that `depthwise` has no
kernel for. The weights are laid out like a window, so one index walks both.

    r0   the channel's first input, then a run of its window      r1   run stride
    r2   weights        r3   total       r4   index, down to 0    r5, r6   input and weight
    r7   tap size       r8   the end of the channel's weights     r9   the channel's first input
    r10  lowest code    r11  highest code
"""

from __future__ import annotations

from functools import cache, partial
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, R6, R7, Assembler, Mem, Reg, Routine
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.armv6m.access import (
    Word,
    add_word,
    copy_word,
    keep,
    load_code,
    read_parameters,
)
from smidgen.cortex_m.kernels.armv6m.cursor import (
    RUN_STRIDE,
    WINDOW,
    CursorParameters,
    CursorWindows,
    WindowCursor,
)
from smidgen.cortex_m.kernels.armv6m.rescaling import (
    LAST_BIT,
    clamp,
    rescale_by_settings,
    rescale_counts,
    settings_words,
)
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Layer, Output, Scratch
from smidgen.cortex_m.kernels.packing import Codes, Record, Words, parameter_words
from smidgen.cortex_m.kernels.weights import Channels

_NEXT_INPUT_BIT = 14

WEIGHTS, TOTAL, INDEX = Reg(2, "weights"), Reg(3, "total"), Reg(4, "index")
CODE, WEIGHT, TAP = Reg(5, "input"), Reg(6, "weight"), Reg(7, "tap size")
WEIGHTS_END, CHANNEL = Reg(8, "weights' end"), Reg(9, "channel's input")
LOW, HIGH = Reg(10, "lowest code"), Reg(11, "highest code")


class CompactParameters(NamedTuple, Generic[Word]):
    """Follows the cursor's. The packed weights are two words a channel, then `[copy][tap][input]`.

    A *copy* is one of the outputs that a depth multiplier gives each input channel.
    """

    pixels: Word
    record_bytes: Word
    copy_weights: Word
    run_weights: Word
    zero_point: Word
    low: Word
    high: Word


def compact_depthwise(layer: Layer, channels: Channels) -> Kernel:
    (x,) = layer.inputs
    geometry = Geometry.of_layer(layer)
    windows = CursorWindows(geometry, geometry.input_pixel_bytes, x.q.zero_point, several_runs=True)
    copies = geometry.channels // geometry.depth
    record = Record(
        rescales=Words(2 * len(channels)), weights=Codes(channels.values.numel(), span=1)
    )
    parameters = CompactParameters(
        geometry.pixels,
        record.offset("weights"),
        geometry.taps * geometry.depth,
        windows.run_bytes // geometry.input_width,
        channels.zero_point,
        *channels.limits,
    )
    weights = record.data(1, partial(_contents, channels, geometry.depth))
    words = parameter_words((*windows.parameters(), *parameters))
    counts = {
        "pixels": geometry.pixels,
        "input channels": geometry.depth,
        "copies": copies,
        "runs": windows.nbytes // windows.run_bytes,
        "taps of a run": windows.run_bytes // windows.tap_bytes,
        **windows.counts(),
        **rescale_counts(channels.rescales),
    }
    call = Call(
        _routine(geometry.input_width, geometry.output_width),
        (Input(), Output(), Scratch(), words, weights),
        counts=counts,
    )
    leads = (geometry.channelwise_lead(),)
    return Kernel("armv6m compact depthwise", (call,), windows.staged_bytes, leads)


def _contents(channels: Channels, depth: int) -> dict[str, Tensor]:
    copies, settings = len(channels) // depth, settings_words(channels)
    settings[copies - 1 :: copies] |= 1 << _NEXT_INPUT_BIT
    settings[-1] |= 1 << LAST_BIT
    return {
        "rescales": torch.stack([channels.bias, settings], 1),
        "weights": channels.values.reshape(depth, copies, -1).permute(1, 2, 0),
    }


@cache
def _routine(input_width: int, output_width: int) -> Routine:
    return _Generator(input_width, output_width).finish()


class _Generator:
    def __init__(self, input_width: int, output_width: int) -> None:
        self.asm = asm = Assembler(
            "compact_depthwise",
            "Depthwise convolution. Arguments: input, output, scratch, parameters, weights.",
        )
        self.input_width, self.output_width = input_width, output_width
        self.input, self.output = keep(asm, R0, R1)
        self.windows: CursorParameters[Mem] = read_parameters(asm, CursorParameters, R3)
        self.parameters: CompactParameters[Mem] = read_parameters(asm, CompactParameters, R3)
        self.records = asm.argument(4)
        self.record, self.first_weight = asm.local(), asm.local()

    def finish(self) -> Routine:
        asm, parameters = self.asm, self.parameters
        cursor = WindowCursor(asm, self.windows)
        cursor.start(self.input, R2)
        copy_word(asm, LOW, parameters.low, R0)
        copy_word(asm, HIGH, parameters.high, R0)
        with asm.loop(parameters.pixels, spare=R0, turns="pixels"):
            cursor.advance()
            asm.mov(CHANNEL, WINDOW)
            copy_word(asm, self.record, self.records, WEIGHTS)
            add_word(asm, WEIGHTS, parameters.record_bytes, R0)
            next_input = asm.place("input_channel")
            asm.str_(WEIGHTS, self.first_weight)
            next_copy = asm.place("copy")
            self._accumulate()
            self._store()
            asm.lsls(R0, R4, 31 - _NEXT_INPUT_BIT)
            asm.branch(next_copy, "pl", turns="copies")
            asm.movs(R0, self.input_width)
            asm.add(CHANNEL, CHANNEL, R0)
            asm.ldr(WEIGHTS, self.first_weight)
            asm.adds(WEIGHTS, WEIGHTS, 1)
            asm.lsls(R0, R4, 31 - LAST_BIT)
            asm.branch(next_input, "pl", turns="input channels")
        return asm.finish()

    def _accumulate(self) -> None:
        """Leaves `WEIGHTS` at the channel's next copy."""
        asm = self.asm
        copy_word(asm, WEIGHTS_END, self.parameters.copy_weights, R0)
        asm.add(WEIGHTS_END, WEIGHTS_END, WEIGHTS)
        asm.ldr(TAP, self.windows.tap_bytes)
        asm.mov(WINDOW, CHANNEL)
        asm.movs(TOTAL, 0)
        run = asm.place("run")
        asm.ldr(INDEX, self.windows.run_bytes)
        asm.subs(INDEX, INDEX, TAP)
        tap = asm.place("tap")
        load_code(asm, CODE, WINDOW[INDEX], self.input_width)
        if self.input_width == 2:
            asm.lsrs(WEIGHT, INDEX, 1)
        asm.ldrsb(WEIGHT, WEIGHTS[WEIGHT if self.input_width == 2 else INDEX])
        asm.muls(CODE, CODE, WEIGHT)
        asm.adds(TOTAL, TOTAL, CODE)
        asm.subs(INDEX, INDEX, TAP)
        asm.branch(tap, "pl", turns="taps of a run")
        asm.adds(WINDOW, WINDOW, RUN_STRIDE)
        add_word(asm, WEIGHTS, self.parameters.run_weights, CODE)
        asm.cmp(WEIGHTS, WEIGHTS_END)
        asm.branch(run, "ne", turns="runs")

    def _store(self) -> None:
        """Leaves the channel's settings in r4."""
        asm, bias, settings, zero_point, pointer = self.asm, R0, R4, R5, R7
        asm.ldr(pointer, self.record)
        asm.ldm(pointer.updated, [bias, settings])
        asm.str_(pointer, self.record)
        asm.adds(TOTAL, TOTAL, bias)
        asm.ldr(zero_point, self.parameters.zero_point)
        rescale_by_settings(asm, TOTAL, settings, zero_point, (R6, R7))
        clamp(asm, TOTAL, LOW, HIGH)
        asm.ldr(pointer, self.output)
        store_code(asm, TOTAL, pointer[0], self.output_width)
        asm.adds(pointer, pointer, self.output_width)
        asm.str_(pointer, self.output)
