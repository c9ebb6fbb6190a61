"""The inner loops of a convolution: a few widened pixels times all output channels.

Scratch holds a word, which is two int16 inputs, of each pixel in turn. The packed weights hold all
about one group of channels in the order of use. A step multiplies one word of each pixel by one
word of each pair of channels, and on a Cortex-M4 costs:

    pixels x channels    smlad   sxtb16   loads, with their bursts   cycles for each product
    3 x 2                6       1        5                          1
    2 x 4                8       2        5                          0.94

On a Cortex-M7 all else of a 3 x 2 step issues beside the six `smlad`, which makes 0.5.

    r0  widened inputs    r1  weights    from r2 up  operands    from lr down  sums
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from smidgen.cortex_m.assembler import R2, R4, Mem, Reg
from smidgen.cortex_m.kernels.access import MovingPointer, add_to
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import FREE_REGISTERS, DspAssembler
from smidgen.cortex_m.kernels.dsp.pairs import Pairing, PairRegisters
from smidgen.cortex_m.kernels.outer_products import split_steps
from smidgen.cortex_m.kernels.packing import Record

WIDENED, WEIGHTS = Reg(0, "widened"), Reg(1, "weights")


class TileFrame:
    """What a tile keeps on the stack."""

    def __init__(self, asm: DspAssembler) -> None:
        self.addends = asm.local(8)
        self.widened = asm.local()
        self.loop_end = asm.local()
        self.weights_end = asm.local()
        self.output = asm.local()


@dataclass(frozen=True)
class Tile:
    """The shape of the inner loops.

    Attributes:
        pairs: Of channels, in one group.
        words: In one pixel's widened window.
        pixel_bytes: From one pixel's outputs to the next's.
        unroll: The most steps that are written out.
    """

    pixels: int
    pairs: int
    words: int
    channels: int
    pixel_bytes: int
    pairing: Pairing
    unroll: int

    @property
    def name(self) -> str:
        return f"{self.pixels}x{self.group}"

    @property
    def group(self) -> int:
        """The channels that are computed together."""
        return 2 * self.pairs

    @property
    def step_bytes(self) -> int:
        """About the code of one step."""
        unpacking = self.pairs * (1 if self.pairing.mixed else 2)
        loads = self.pixels + self.pairs  # about one in four needs a long encoding
        return 4 * (self.pixels * self.group + unpacking) + ceil_div(5 * loads, 2)

    @cached_property
    def record(self) -> Record:
        """The packed weights of a group."""
        return self.pairing.record(self.pairs, self.words)

    def with_steps(self, most: int) -> Tile:
        """With at most so many steps written out. Limits that give the same code compare equal."""
        head, size, _ = replace(self, unroll=most).split()
        return replace(self, unroll=head + size)

    def split(self) -> tuple[int, int, int]:
        """The steps before the loop, which start the sums, those of a turn, and the turns."""
        return split_steps(self.words, self.unroll)

    def loop_end(self) -> int:
        """How far the innermost loop moves `WIDENED`."""
        _, size, turns = self.split()
        return 4 * self.pixels * size * turns

    def prepare(self, asm: DspAssembler, frame: TileFrame, weights: Reg, widened: Reg) -> None:
        """Fill in the frame, for all tiles of a call. Uses r4."""
        spare = R4
        asm.str_(widened, frame.widened)
        if self.loop_end():
            asm.add_constant(spare, widened, self.loop_end())
            asm.str_(spare, frame.loop_end)
        if self.channels > self.group:
            asm.add_constant(spare, weights, self.channels // self.group * self.record.nbytes)
            asm.str_(spare, frame.weights_end)

    def emit(self, asm: DspAssembler, frame: TileFrame) -> None:
        """Compute the tile from `WIDENED` and `WEIGHTS`, into the address in r2."""
        TileWriter(asm, self, frame).channels()


class TileWriter:
    """Emits a tile's loops, and shares out the registers."""

    def __init__(self, asm: DspAssembler, tile: Tile, frame: TileFrame) -> None:
        self._asm, self._tile, self._frame = asm, tile, frame
        free = list(FREE_REGISTERS)

        def pair() -> PairRegisters:
            high, low, *upper = (free.pop().named("sum") for _ in range(tile.pairing.registers))
            return PairRegisters(low, high, tuple(upper))

        self._sums = [[pair() for _ in range(tile.pairs)] for _ in range(tile.pixels)]
        operands = tile.pixels + tile.pairs + (not tile.pairing.mixed)
        has_spare = len(free) > operands and not asm.dual_issue
        self._output: Reg | Mem = free.pop().named("output") if has_spare else frame.output
        self._pool = free
        self._holds_inputs = tile.pairs > 1 or (len(free) >= operands and not asm.dual_issue)

    def channels(self) -> None:
        """The loop over the groups. A last, partial group overlaps the one before."""
        asm, tile = self._asm, self._tile
        whole, rest = divmod(tile.channels, tile.group)
        asm.move(self._output, R2)
        top = asm.place("channels")
        self._group()
        if tile.channels <= tile.group:
            return
        asm.branch(top, "lo", taken=(whole - 1) / ceil_div(tile.channels, tile.group))
        if rest:
            with asm.skip_if("hi", taken=0.5):
                add_to(asm, self._output, (rest - tile.group) * tile.pairing.scaling.width, R2)
                asm.branch(top)

    def _group(self) -> None:
        asm, tile = self._asm, self._tile
        head, size, turns = tile.split()
        if not turns:
            with asm.scheduled(self._pool, constants=[WEIGHTS]):
                self._start(head)
                self._finish(head)
            return
        with asm.scheduled(self._pool, constants=[WEIGHTS]):
            self._start(head)
        top = asm.place("depth")
        with asm.scheduled(self._pool, constants=[WEIGHTS]):
            for word in range(head, head + size):
                self._step(word)
            end = asm.fetch(self._frame.loop_end, "end")
            asm.add_constant(WEIGHTS, WEIGHTS, 4 * tile.pairs * size)
            asm.add_constant(WIDENED, WIDENED, 4 * tile.pixels * size)
            asm.cmp(WIDENED, end)
        asm.branch(top, "ne", turns=turns)
        with asm.scheduled(self._pool, constants=[WEIGHTS]):
            self._finish(head)

    def _start(self, steps: int) -> None:
        """The last pixel's sums start as the biases of all. Wide sums each need their own."""
        self._asm.comment("multiply, starting from the biases")
        for pairs in self._sums if self._tile.pairing.wide else self._sums[-1:]:
            for index, bias in enumerate(total for pair in pairs for total in pair.words):
                self._asm.ldr(bias, WEIGHTS[self._tile.record.offset("biases", index)])
        for word in range(steps):
            self._step(word)

    def _inputs(self, word: int) -> list[Mem]:
        pixels = self._tile.pixels
        return [WIDENED[4 * (word * pixels + pixel)] for pixel in range(pixels)]

    def _step(self, word: int) -> None:
        asm, tile = self._asm, self._tile
        inputs = self._inputs(word)
        held = [asm.fetch(each, "inputs") for each in inputs] if self._holds_inputs else None
        for pair in range(tile.pairs):
            offset = tile.record.offset("weights", 4 * (word * tile.pairs + pair))
            weights = asm.fetch(WEIGHTS[offset], "weights")
            sums = [each[pair] for each in self._sums]
            start = sums[-1] if word == 0 else None
            tile.pairing.multiply(asm, weights, held or inputs, sums, start)

    def _finish(self, head: int) -> None:
        """Store the group and move on to the next. The flags then tell what is left."""
        asm, tile = self._asm, self._tile
        multipliers = tile.record.offset("weights", 4 * head * tile.pairs)  # the loop has moved on
        self._store(multipliers, tile.group * tile.pairing.scaling.width)
        if tile.channels > tile.group:
            end = asm.fetch(self._frame.weights_end, "end")
            asm.add_constant(WIDENED, WIDENED, -tile.loop_end())
            asm.add_constant(WEIGHTS, WEIGHTS, multipliers + 4 * tile.group)
            asm.cmp(WEIGHTS, end)

    def _store(self, multipliers: int, step: int) -> None:
        """Rescale by the words at that offset in the weights, store, and move on by `step`."""
        asm, tile, frame = self._asm, self._tile, self._frame
        scaling = tile.pairing.scaling
        asm.comment("rescale and store")
        pointer = self._output
        if isinstance(pointer, Mem):
            pointer = asm.fetch(pointer, "output")
        output = MovingPointer(asm, pointer)
        for high in 1, 0:  # a high sum still needs its low one
            addend = asm.fetch(frame.addends + 4 * high, "addend")
            for pair in reversed(range(tile.pairs)):
                channel = 2 * pair + high
                if channel >= tile.channels:
                    continue
                multiplier = asm.fetch(WEIGHTS[multipliers + 4 * channel], "multiplier")
                for pixel in reversed(range(tile.pixels)):
                    sums = self._sums[pixel][pair]
                    code = tile.pairing.finish(asm, sums, multiplier, addend, high=bool(high))
                    offset = pixel * tile.pixel_bytes + channel * scaling.width
                    scaling.store(asm, code, output.at(offset, then=None if offset else step))
        output.move_to(step)
        asm.move(self._output, pointer)
