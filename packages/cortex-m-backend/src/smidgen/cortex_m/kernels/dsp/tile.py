"""The inner loops of a convolution: up to three widened pixels times all output channels.

The patch holds two int16 inputs of each pixel in turn, and the stream holds everything about a
pair of channels in the order of use, so both are read with `ldm` alone. Three pixels by two
channels cost 25 instructions for 36 products.

    r0      patch                 r4-r6   inputs; at the end multipliers and the output
    r1      stream                r7-r9   weights; at the end the channel count and addends
    r2-r3   the last pixel's sums, which start as the biases of all
    r10-lr  the other pixels' sums; in a narrower tile, more inputs and weights
"""

from __future__ import annotations

from dataclasses import dataclass

from smidgen.cortex_m.assembler import R0, R1, R6, R7, SP, Mem, Reg
from smidgen.cortex_m.kernels.dsp.instructions import Cursor, DspAssembler, registers
from smidgen.cortex_m.kernels.dsp.pairs import Pair, Pairing

MAX_PIXELS = 3

PATCH, STREAM, OUTPUT = R0.named("patch"), R1.named("stream"), R6.named("output")
_CHANNELS = R7.named("channels left")
_MULTIPLIERS = Pair(*registers("multiplier", 4, 5))
_ADDENDS = Pair(*registers("addend", 8, 9))
_SUMS = [Pair(*registers("sum", *numbers)) for numbers in ((10, 11), (12, 14), (2, 3))]


class TileFrame:
    """What a tile keeps on the stack. It must be the routine's first, for one `ldm sp`."""

    def __init__(self, asm: DspAssembler) -> None:
        self.patch = asm.local()
        self.output_and_channels = asm.local(8)
        self.addends = asm.local(8)
        self.loop_end = asm.local()


@dataclass(frozen=True)
class Tile:
    """The shape of the inner loops.

    Attributes:
        words: In one pixel's patch.
        pixel_bytes: From one pixel's outputs to the next's.
        unroll: The most words that one turn of the innermost loop multiplies.
    """

    pixels: int
    words: int
    channels: int
    pixel_bytes: int
    pairing: Pairing
    unroll: int

    @property
    def _sums(self) -> list[Pair]:
        return _SUMS[-self.pixels :]

    @property
    def _inputs(self) -> tuple[Reg, ...]:
        return registers("inputs", 4, 5, 6, *([7] if self.pixels == 2 else []))

    @property
    def _weights(self) -> tuple[Reg, ...]:
        """The last of them is the spare of a pair that is not mixed."""
        return registers("weights", *((8, 9, 10, 11) if self.pixels == 2 else (7, 8, 9)))

    @property
    def _group(self) -> int:
        """The weight words of one load."""
        return len(self._weights) - (not self.pairing.mixed)

    def emit(self, asm: DspAssembler, frame: TileFrame) -> None:
        """Compute the tile from `PATCH` and `STREAM` into `OUTPUT`."""
        width = self.pairing.scaling.width

        def back_up(channels: int) -> None:
            asm.add_constant(OUTPUT, OUTPUT, -channels * width)

        with asm.covering(_CHANNELS, self.channels, min(2, self.channels), back_up):
            asm.strd(OUTPUT, _CHANNELS, frame.output_and_channels)
            self._accumulate(asm, frame.loop_end)
            asm.comment("rescale and store")
            asm.read(STREAM, _MULTIPLIERS)
            asm.ldm(SP, [PATCH, OUTPUT, _CHANNELS, *_ADDENDS])
            self._store(asm)

    def prepare(self, asm: DspAssembler, frame: TileFrame, patch: Reg, spare: Reg) -> None:
        """Fill in the parts of the frame that depend on where the patch is."""
        asm.str_(patch, frame.patch)
        if self._split()[1] > 1:
            asm.add_constant(spare, patch, 4 * self.pixels * self.words)
            asm.str_(spare, frame.loop_end)

    def _split(self) -> tuple[int, int]:
        """The words of one turn and the turns; the words before them are not in the loop."""
        if self.words <= 2 * self.unroll:
            return 0, 0
        sizes = range(self._group, max(self._group, self.unroll) + 1, self._group)

        def cost(size: int) -> float:
            """The loop's own instructions, against the words of code."""
            turns = (self.words - 1) // size
            return 3 * turns + (self.words - (turns - 1) * size) / 2

        size = min(sizes, key=cost)
        return size, (self.words - 1) // size

    def _accumulate(self, asm: DspAssembler, loop_end: Mem) -> None:
        size, turns = self._split()
        self._multiply(asm, self.words - size * turns, start=_SUMS[-1])
        top = asm.place("depth")
        self._multiply(asm, size * min(turns, 1))
        if turns > 1:
            asm.ldr(self._inputs[0], loop_end)
            asm.cmp(PATCH, self._inputs[0])
            asm.branch(top, "ne", turns=turns)

    def _multiply(self, asm: DspAssembler, words: int, start: Pair | None = None) -> None:
        """Multiply so many words of each pixel; with `start`, onto the biases."""
        per_load = len(self._inputs) // self.pixels
        for done in range(0, words, self._group):
            weights = self._weights[: min(self._group, words - done)]
            asm.read(STREAM, [*(start or ()), *weights])
            for index, word in enumerate(weights):
                slot = index % per_load * self.pixels
                if slot == 0:
                    asm.read(PATCH, self._inputs[: (len(weights) - index) * self.pixels])
                inputs = self._inputs[slot : slot + self.pixels]
                self.pairing.multiply(asm, word, inputs, self._sums, self._weights[-1], start)
                start = None

    def _store(self, asm: DspAssembler) -> None:
        scaling, output = self.pairing.scaling, Cursor(asm, OUTPUT)
        step = 2 * scaling.width
        for pixel, sums in reversed(list(enumerate(self._sums))):
            self.pairing.finish(asm, sums, _MULTIPLIERS, _ADDENDS)
            offset = pixel * self.pixel_bytes
            if self.channels > 1:
                scaling.store(asm, sums.high, output.at(offset + scaling.width))
            scaling.store(asm, sums.low, output.at(offset, then=None if pixel else step))
        output.move_to(step)
