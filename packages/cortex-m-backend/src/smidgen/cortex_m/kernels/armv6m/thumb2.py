"""The routine for convolutions and linear layers on a core with Thumb-2 but no DSP extension.

A tile is three pixels by two channels. Its windows are first staged in scratch, a word for each
step and pixel, and then each block of channels runs over them. `dual` explains the arithmetic. The
shape comes as data, so layers share the code.

    r0-r2        staged words; then the output, its stride and its zero point
    r3           a product; then a channel's settings
    r4 r5        two channels' weights; then the multiplier and a sum's lower half
    r6           the next staged words          r7   the next weights
    r8-r12, lr   sums
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Generic, NamedTuple

from smidgen.cortex_m.assembler import (
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    Mem,
    Reg,
    Routine,
    Thumb2Assembler,
    registers,
)
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.armv6m.access import (
    HIGH,
    Word,
    add_word,
    compare_word,
    copy_word,
    keep,
    load_code,
    read_parameters,
)
from smidgen.cortex_m.kernels.armv6m.cursor import (
    RUN_STRIDE,
    WINDOW,
    CursorParameters,
    WindowCursor,
)
from smidgen.cortex_m.kernels.armv6m.dual import BLOCK, CORRECTED_BIT, RAISE, Method
from smidgen.cortex_m.kernels.armv6m.rescaling import rescale_by_settings
from smidgen.cortex_m.kernels.counts import ceil_div

_WORDS = registers("staged word", 0, 1, 2)
_PRODUCT, _WEIGHTS = Reg(3, "product"), (Reg(4, "weights"), Reg(5, "weights"))
_STAGED, _NEXT_WEIGHTS = Reg(6, "next staged words"), Reg(7, "next weights")
_OUTPUT, _STRIDE, _ZERO_POINT = Reg(0, "output"), Reg(1, "stride"), Reg(2, "zero point")
_SETTINGS, _MULTIPLIER, _LOWER = Reg(3, "settings"), Reg(4, "multiplier"), R5
_SUMS = registers("sum", 8, 9, 10), registers("sum", 11, 12, 14)

_EVEN_BYTES, _BYTE_OFFSETS = 0x00FF00FF, 0x00800080

PIXELS = len(_WORDS)
_STEP_BYTES = 4 * PIXELS

_MOST_STEPS = 8
"""The steps of a turn with which a block's code still fits a 1 KB flash cache."""


class Thumb2Parameters(NamedTuple, Generic[Word]):
    """The parameters that follow the cursor's."""

    tiles: Word
    tile_pixels: Word  # that the first tile adds; later ones overwrite the rest of its outputs
    unrolled_bytes: Word  # of a run, without a last tap that has no partner
    window_words_bytes: Word  # of a tile's staged words
    loop_words_bytes: Word  # the same, with the steps that only fill the loop's last turn
    channel_bytes: Word  # of one group in an output pixel
    pixel_bytes: Word
    zero_point: Word
    low: Word
    high: Word


@dataclass(frozen=True)
class Thumb2Variant:
    """All that the code depends on.

    Attributes:
        unroll: The steps in a turn of the inner loop.
        staging_unroll: The steps in a turn of the loop over a run; 0 if a run has one tap.
        odd_runs: Whether a run ends in a tap without a partner.
        ragged: Whether the channels can end within a block.
        clamps: Whether the output has narrower limits than its type.
        small_shifts: Whether a channel shifts by 16 or less, which takes a detour.
    """

    method: Method
    unroll: int
    staging_unroll: int
    odd_runs: bool
    ragged: bool
    clamps: bool
    small_shifts: bool
    input_width: int
    output_width: int


def best_unroll(steps: int) -> int:
    """A turn costs about a quarter of a step, and a last turn is filled with zero weights."""
    options = range(_MOST_STEPS, 0, -1)
    return min(options, key=lambda unroll: ceil_div(steps, unroll) * (unroll + 0.25))


@cache
def thumb2_routine(variant: Thumb2Variant) -> Routine:
    return _Generator(variant).finish()


class _Generator:
    def __init__(self, variant: Thumb2Variant) -> None:
        self.variant = variant
        self.asm = asm = Thumb2Assembler(
            f"{variant.method.value}_convolution",
            f"Convolution over tiles of {PIXELS} pixels by {BLOCK} channels. "
            "Arguments: input, output, scratch, parameters, weights.",
        )
        self.input, self.output, self.scratch = keep(asm, R0, R1, R2)
        self.windows: CursorParameters[Mem] = read_parameters(asm, CursorParameters, R3)
        self.parameters: Thumb2Parameters[Mem] = read_parameters(asm, Thumb2Parameters, R3)
        self.cursor = WindowCursor(asm, self.windows)
        add_word(asm, R2, self.parameters.loop_words_bytes, R0)
        (self.words_end,) = keep(asm, R2)
        self.cursor.stage_at(R2, R2)
        self.target, self.target_end = asm.local(), asm.local()

    def finish(self) -> Routine:
        asm, parameters = self.asm, self.parameters
        self.cursor.rewind(self.input)
        with asm.loop(parameters.tiles, spare=R0, turns="tiles"):
            self._stage_tile()
            copy_word(asm, self.target, self.output, R0)
            add_word(asm, R0, parameters.channel_bytes, R1)
            asm.str_(R0, self.target_end)
            asm.ldr(_NEXT_WEIGHTS, asm.argument(4))
            self._all_channels()
            asm.comment("Move the output past the tile.")
            asm.ldr(R0, parameters.tile_pixels)
            asm.ldr(R1, parameters.pixel_bytes)
            asm.ldr(R2, self.output)
            asm.mla(R2, R0, R1, R2)
            asm.str_(R2, self.output)
            asm.movs(R0, PIXELS)
            asm.str_(R0, parameters.tile_pixels)
        return asm.finish()

    def _stage_tile(self) -> None:
        asm, (pixels_left, column, window_end, run_end) = self.asm, HIGH[:4]
        place, to = R6, R7
        asm.comment("Stage each pixel's window as a column of words.")
        asm.ldr(pixels_left, self.parameters.tile_pixels)
        asm.ldr(column, self.scratch)
        with asm.loop(pixels_left, turns="pixels of a tile"):
            self.cursor.advance()
            asm.ldr(window_end, self.parameters.window_words_bytes)
            asm.add(window_end, window_end, column)
            asm.mov(to, column)
            run = asm.place("run")
            asm.mov(place, WINDOW)
            if self.variant.staging_unroll:
                asm.ldr(run_end, self.parameters.unrolled_bytes)
                asm.add(run_end, run_end, WINDOW)
                turn = asm.place("stage")
                self._stage_steps(place, to)
                asm.cmp(place, run_end)
                asm.branch(turn, "ne", turns="turns of a run")
            if self.variant.odd_runs:
                asm.ldrsb(R2, place[0])
                asm.adds(R2, R2, RAISE)
                asm.str_(R2, to.post(_STEP_BYTES))
            asm.adds(WINDOW, WINDOW, RUN_STRIDE)
            asm.cmp(to, window_end)
            asm.branch(run, "ne", turns="runs")
            asm.add(column, column, 4)

    def _stage_steps(self, place: Reg, to: Reg) -> None:
        """Loads come four in a row, since only the first of those takes two cycles."""
        asm, variant, codes = self.asm, self.variant, (R2, R3, R4, R5)
        per_step, width = variant.method.taps, variant.input_width
        taps = variant.staging_unroll * per_step
        for first in range(0, taps, len(codes)):
            loaded = codes[: taps - first]
            for index, code in enumerate(loaded):
                load_code(asm, code, place[(first + index) * width], width)
            for index in range(0, len(loaded), per_step):
                word = loaded[index]
                if per_step == 2:
                    asm.add(word, word, loaded[index + 1].lsl(16))
                    asm.adds(word, word, RAISE)
                asm.str_(word, to[(first + index) // per_step * _STEP_BYTES])
        asm.adds(place, place, taps * width)
        asm.adds(to, to, variant.staging_unroll * _STEP_BYTES)

    def _all_channels(self) -> None:
        asm, variant = self.asm, self.variant
        top, done = asm.place("block"), asm.label("tile_done")
        self._accumulate()
        asm.comment("Correct, rescale and store each channel.")
        asm.ldr(_OUTPUT, self.target)
        asm.ldr(_ZERO_POINT, self.parameters.zero_point)
        asm.ldr(_STRIDE, self.parameters.pixel_bytes)
        self._store_channel(_SUMS[0])
        if variant.ragged:
            compare_word(asm, _OUTPUT, self.target_end, _LOWER)
            asm.branch(done, "eq", times="ragged blocks")
        self._store_channel(_SUMS[1])
        asm.str_(_OUTPUT, self.target)
        compare_word(asm, _OUTPUT, self.target_end, _LOWER)
        asm.branch(top, "ne", times="later blocks")
        asm.place(done)

    def _accumulate(self) -> None:
        asm, variant = self.asm, self.variant
        asm.comment("Start from the biases, and sum a block of channels.")
        asm.ldr(_STAGED, self.scratch)
        for sums in _SUMS:
            asm.ldr(sums[0], _NEXT_WEIGHTS.post(4))
        for first, *others in _SUMS:
            for other in others:
                asm.mov(other, first)
        turn = asm.place("steps")
        for step in range(variant.unroll):
            for pixel, word in enumerate(_WORDS):
                asm.ldr(word, _STAGED[step * _STEP_BYTES + 4 * pixel])
            self._load_weights(step)
            self._multiply()
        asm.adds(_STAGED, _STAGED, variant.unroll * _STEP_BYTES)
        if variant.method is Method.SINGLE:
            asm.adds(_NEXT_WEIGHTS, _NEXT_WEIGHTS, variant.unroll * BLOCK)
        compare_word(asm, _STAGED, self.words_end, _PRODUCT)
        asm.branch(turn, "ne", turns="turns of a block")
        if variant.unroll * variant.method.step_bytes % 4:
            self._align_weights()

    def _load_weights(self, step: int) -> None:
        asm, (first, second) = self.asm, _WEIGHTS
        match self.variant.method:
            case Method.SINGLE:  # a load that moved the pointer could not overlap the one before
                asm.ldrsb(first, _NEXT_WEIGHTS[BLOCK * step])
                asm.ldrsb(second, _NEXT_WEIGHTS[BLOCK * step + 1])
            case Method.WIDE:
                asm.ldm(_NEXT_WEIGHTS.updated, _WEIGHTS)
            case Method.DUAL:
                asm.ldr(second, _NEXT_WEIGHTS.post(4))
                asm.and_(first, second, _EVEN_BYTES)
                asm.subs(second, second, first)
                asm.sub(first, first, _BYTE_OFFSETS)
                asm.asrs(second, second, 8)
                asm.subs(second, second, 128)

    def _multiply(self) -> None:
        for weights, sums in zip(_WEIGHTS, _SUMS, strict=True):
            for word, total in zip(_WORDS, sums, strict=True):
                if self.variant.method is Method.SINGLE:
                    self.asm.mla(total, word, weights, total)
                else:
                    self.asm.mul(_PRODUCT, word, weights)
                    self.asm.add(total, total, _PRODUCT.asr(16))

    def _align_weights(self) -> None:
        self.asm.adds(_NEXT_WEIGHTS, _NEXT_WEIGHTS, 3)
        self.asm.bic(_NEXT_WEIGHTS, _NEXT_WEIGHTS, 3)

    def _store_channel(self, sums: Sequence[Reg]) -> None:
        asm, width = self.asm, self.variant.output_width
        asm.ldr(_SETTINGS, _NEXT_WEIGHTS.post(4))
        if self.variant.method is not Method.SINGLE:
            asm.lsls(_LOWER, _SETTINGS, 31 - CORRECTED_BIT)
            with asm.skip_if("pl", taken="uncorrected channels"):
                self._correct(sums)
        asm.lsrs(_MULTIPLIER, _SETTINGS, 16)
        places = _OUTPUT[0], _OUTPUT[_STRIDE], _OUTPUT[_STRIDE.lsl(1)]
        for total, place in zip(sums, places, strict=True):
            store_code(asm, self._rescale(total), place, width)
        asm.adds(_OUTPUT, _OUTPUT, width)

    def _correct(self, sums: Sequence[Reg]) -> None:
        asm, weight, value = self.asm, _MULTIPLIER, _LOWER
        asm.ldr(_STAGED, self.scratch)
        again = asm.place("correction")
        asm.ldrsb(weight, _NEXT_WEIGHTS[1])
        asm.ldrb(value, _NEXT_WEIGHTS.post(2))
        asm.lsrs(value, value, 1)  # the carry says whether more follow
        asm.add(value, value, value.lsl(1))  # three words to a step
        asm.add(_STAGED, _STAGED, value.lsl(2))
        for pixel, total in enumerate(sums):
            asm.ldrh(value, _STAGED[4 * pixel])
            asm.mla(total, value, weight, total)
        asm.branch(again, "hs", turns="corrections of a channel")
        self._align_weights()

    def _rescale(self, total: Reg) -> Reg:
        """The output code. Two short multiplies cost about as much as a long one here."""
        asm, code = self.asm, _STAGED
        if self.variant.small_shifts:
            asm.mov(code, total)
            rescale_by_settings(asm, code, _SETTINGS, _ZERO_POINT, (_MULTIPLIER, _LOWER))
        else:
            asm.uxth(_LOWER, total)
            asm.asr(code, total, 16)
            asm.muls(_LOWER, _LOWER, _MULTIPLIER)
            asm.muls(code, code, _MULTIPLIER)
            asm.add(code, code, _LOWER.lsr(16))
            asm.asrs(code, code, _SETTINGS)
            asm.adcs(code, code, _ZERO_POINT)  # the last bit shifted out rounds
        if self.variant.clamps:
            compare_word(asm, code, self.parameters.low, _LOWER)
            asm.when("lt", "mov", code, _LOWER)
            compare_word(asm, code, self.parameters.high, _LOWER)
            asm.when("gt", "mov", code, _LOWER)
        else:
            asm.ssat(code, 8 * self.variant.output_width, code)
        return code
