"""Convolutions with small windows on a Cortex-M3, such as first layers and narrow 1x1 layers.

With so few products to an output, all else weighs as much as they do. So the code is written for
one layer: the steps of `dual` are unrolled, the tile's windows lie in the frame, and the weights
are stored as the words that are multiplied.

A tile is three pixels by two channels. A block's packed weights are the two biases, two words for
each step, each channel's corrections with a zero word after them, and each channel's rescale.

    r0-r2   staged words      r3   product      r4 r5   weights      r6   output
    r7      the next weights                    r8-r12, lr   sums
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from smidgen.cortex_m.assembler import (
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R9,
    R10,
    R11,
    SP,
    Mem,
    Reg,
    Routine,
    Thumb2Assembler,
    registers,
)
from smidgen.cortex_m.kernels.access import MAX_OFFSET, set_constant
from smidgen.cortex_m.kernels.armv6m.access import (
    address_of,
    compare_word,
    keep,
    pack_words,
    read_parameters,
)
from smidgen.cortex_m.kernels.armv6m.cursor import (
    RUN_STRIDE,
    WINDOW,
    CursorParameters,
    WindowCursor,
)
from smidgen.cortex_m.kernels.armv6m.dual import BLOCK, RAISE, Method, StepWeights
from smidgen.cortex_m.kernels.armv6m.problem import Problem
from smidgen.cortex_m.kernels.armv6m.split_rescale import SplitRescale
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.kernel import Kernel
from smidgen.cortex_m.kernels.tiling import Tiling

_WORDS = registers("staged word", 0, 1, 2)
_PRODUCT, _WEIGHTS = Reg(3, "product"), (Reg(4, "weights"), Reg(5, "weights"))
_OUTPUT, _NEXT_WEIGHTS = Reg(6, "output"), Reg(7, "next weights")
_SUMS = registers("sum", 8, 9, 10), registers("sum", 11, 12, 14)

_PIXELS = len(_WORDS)
_STEP_BYTES = 4 * _PIXELS

_MOST_TAPS = 48
"""With more, the stack and the doubled weights grow, and the loops of `thumb2` cost little."""

_MOST_UNROLLED = 10
"""The steps with which a tile's code still fits a 1 KB flash cache."""

_LEAST_PIXELS = 32
"""Fewer save too little to pay for the code."""


@dataclass(frozen=True)
class _Shape:
    """All that the code depends on. Without `windows`, the pixels' inputs follow each other."""

    pixels: int
    taps: int
    run: int
    channels: int
    pixel_bytes: int
    weights_bytes: int
    rescale: SplitRescale
    windows: bool

    @property
    def steps(self) -> int:
        return ceil_div(self.taps, 2)


def shallow_kernels(problem: Problem) -> Iterator[Kernel]:
    geometry, channels = problem.geometry, problem.channels
    small = problem.taps <= _MOST_TAPS and _PIXELS * geometry.output_pixel_bytes <= MAX_OFFSET
    plain = problem.groups == geometry.output_width == 1 and len(channels) % BLOCK == 0
    if not (small and plain and geometry.pixels >= _LEAST_PIXELS):
        return
    if (rescale := SplitRescale.of(channels)) is None:
        return
    windows, tiling = problem.windows(several_runs=True), Tiling(geometry.pixels, _PIXELS, "first")
    weights = StepWeights(channels, Method.DUAL, problem.taps, ceil_div(problem.taps, 2))
    corrections = int(np.count_nonzero(weights.rests))
    shape = _Shape(
        geometry.pixels,
        problem.taps,
        windows.run_bytes,
        len(channels),
        geometry.output_pixel_bytes,
        4 * (len(channels) * (weights.steps + 4) + corrections),
        rescale,
        windows=not geometry.pointwise,
    )
    yield problem.kernel(
        "thumb2 shallow",
        _routine(shape),
        parameters=windows.parameters() if shape.windows else [0],
        group_bytes=shape.weights_bytes,
        pack=lambda _: _pack(weights, rescale),
        counts={"last corrections": 1 / (1 + corrections / len(channels)), **windows.counts()},
        scratch_bytes=windows.staged_bytes,
        lead=tiling.lead(geometry.first_reads(), geometry.output_pixel_bytes, buffered=True),
    )


def _pack(weights: StepWeights, rescale: SplitRescale) -> bytes:
    """A correction is its weight above its step's offset in the frame."""
    words: list[int] = []
    for first in range(0, len(weights.channels), BLOCK):
        block = slice(first, first + BLOCK)
        words += [*weights.biases[block].tolist(), *weights.words[block].T.flatten().tolist()]
        for rests in weights.rests[block].tolist():
            words += [rest << 16 | step * _STEP_BYTES for step, rest in enumerate(rests) if rest]
            words.append(0)
        words += [word for each in weights.channels.rescales[block] for word in rescale.words(each)]
    return pack_words(words)


@lru_cache(maxsize=256)
def _routine(shape: _Shape) -> Routine:
    return _Generator(shape).finish()


class _Generator:
    def __init__(self, shape: _Shape) -> None:
        self.shape = shape
        self.asm = asm = Thumb2Assembler(
            "shallow_convolution",
            f"Convolution from windows of {shape.taps} inputs to {shape.channels} channels. "
            "Arguments: input, output, scratch, parameters, weights.",
        )
        self.staged = asm.local(shape.steps * _STEP_BYTES)  # first, so that it lies at sp
        self.input, self.output = keep(asm, R0, R1)
        self.cursor = (
            WindowCursor(asm, read_parameters(asm, CursorParameters, R3)) if shape.windows else None
        )

    def finish(self) -> Routine:
        asm, shape = self.asm, self.shape
        tiling, tile_pixels = Tiling(shape.pixels, _PIXELS, "first"), asm.local()
        if self.cursor:
            self.cursor.start(self.input, R2)
        asm.ldr(R0, asm.argument(4))
        asm.add_constant(R0, R0, shape.weights_bytes)
        (weights_end,) = keep(asm, R0)
        asm.comment("The first tile may be short. The next one overwrites its other outputs.")
        set_constant(asm, tile_pixels, tiling.short_tile, R0)
        with asm.loop(asm.local(), tiling.tiles, spare=R0):
            pixels_left, column = Reg(8, "pixels left"), Reg(7, "staged column")
            asm.ldr(pixels_left, tile_pixels)
            asm.constant(R0, shape.pixel_bytes)
            asm.ldr(R1, self.output)
            asm.mla(R0, R0, pixels_left, R1)
            asm.str_(R0, self.output)
            (first_output,) = keep(asm, R1)
            set_constant(asm, tile_pixels, _PIXELS, R0)
            address_of(asm, column, self.staged)
            if not self.cursor:
                asm.ldr(WINDOW, self.input)
            with asm.loop(pixels_left, turns=shape.pixels / tiling.tiles):
                self._stage_window(column)
                asm.adds(column, column, 4)
            if not self.cursor:
                asm.str_(WINDOW, self.input)

            asm.ldr(_OUTPUT, first_output)
            asm.ldr(_NEXT_WEIGHTS, asm.argument(4))
            block = asm.place("block")
            self._accumulate()
            for sums in _SUMS:
                self._correct(sums)
            self._store()
            compare_word(asm, _NEXT_WEIGHTS, weights_end, R0)
            asm.branch(block, "ne", turns=shape.channels // BLOCK)
        return asm.finish()

    def _stage_window(self, column: Reg) -> None:
        """Loads come many in a row, since only the first of those takes two cycles."""
        asm, shape, carriers = self.asm, self.shape, (R2, R3, R4, R5, R6, R9, R10, R11)
        if self.cursor:
            asm.mov(R11, column)
            self.cursor.advance()
            asm.mov(column, R11)
        for first in range(0, shape.taps, len(carriers)):
            codes = carriers[: shape.taps - first]
            for tap, code in enumerate(codes, first):
                if tap and tap % shape.run == 0:
                    asm.add(WINDOW, WINDOW, RUN_STRIDE)
                asm.ldrsb(code, WINDOW[tap % shape.run])
            for index in range(0, len(codes), 2):
                word = codes[index]
                if index + 1 < len(codes):
                    asm.add(word, word, codes[index + 1].lsl(16))
                asm.add_constant(word, word, RAISE)
                asm.str_(word, column[(first + index) // 2 * _STEP_BYTES])
        if not self.cursor:
            asm.adds(WINDOW, WINDOW, shape.taps)

    def _accumulate(self) -> None:
        """A channel's bias waits in its last sum until the first step has added it to all."""
        asm, steps = self.asm, self.shape.steps
        looped = (steps - 1) // 2 if steps > _MOST_UNROLLED else 0
        asm.ldm(_NEXT_WEIGHTS.updated, [sums[-1] for sums in _SUMS])
        for step in range(steps - 2 * looped):
            self._step(self.staged + step * _STEP_BYTES, first=step == 0)
        if looped:
            asm.comment("The other steps are two turns of a loop, which borrows r6.")
            place, (output,) = _OUTPUT.named("next staged words"), keep(asm, _OUTPUT)
            address_of(asm, place, self.staged + (steps - 2 * looped) * _STEP_BYTES)
            top = asm.place("steps")
            for step in range(looped):
                self._step(place[step * _STEP_BYTES], first=False)
            asm.adds(place, place, looped * _STEP_BYTES)
            address_of(asm, _PRODUCT, self.staged + steps * _STEP_BYTES)
            asm.cmp(place, _PRODUCT)
            asm.branch(top, "ne", turns=2)
            asm.ldr(_OUTPUT, output)

    def _step(self, staged: Mem, *, first: bool) -> None:
        asm = self.asm
        asm.ldm(_NEXT_WEIGHTS.updated, _WEIGHTS)
        for pixel, word in enumerate(_WORDS):
            asm.ldr(word, staged + 4 * pixel)
        for weights, sums in zip(_WEIGHTS, _SUMS, strict=True):
            for word, total in zip(_WORDS, sums, strict=True):
                # A word's last product replaces it, which has a shorter encoding.
                product = word if sums is _SUMS[-1] else _PRODUCT
                (asm.muls if product == word else asm.mul)(product, word, weights)
                asm.add(total, sums[-1] if first else total, product.asr(16))

    def _correct(self, sums: Sequence[Reg]) -> None:
        asm, weight, place = self.asm, _WEIGHTS[0], _PRODUCT
        again, done = asm.place("correction"), asm.label("corrected")
        asm.ldr(weight, _NEXT_WEIGHTS.post(4))
        asm.branch_with("cbz", weight, done, taken="last corrections")
        asm.uxth(place, weight)
        asm.add(place, place, SP)
        asm.asrs(weight, weight, 16)
        for pixel, word in enumerate(_WORDS):
            asm.ldrh(word, place[4 * pixel])
        for word, total in zip(_WORDS, sums, strict=True):
            asm.mla(total, word, weight, total)
        asm.branch(again)
        asm.place(done)

    def _store(self) -> None:
        asm, rescale, addend = self.asm, self.shape.rescale, R2
        constants = (R0, R1), _WEIGHTS
        asm.ldm(_NEXT_WEIGHTS.updated, [*constants[0], *constants[1]])
        asm.constant(addend, rescale.addend)
        for channel, (sums, words) in enumerate(zip(_SUMS, constants, strict=True)):
            for pixel, total in enumerate(sums):
                rescale.apply(asm, total, words, addend, _PRODUCT)
                asm.strb(total, _OUTPUT[pixel * self.shape.pixel_bytes + channel])
        asm.adds(_OUTPUT, _OUTPUT, BLOCK)
