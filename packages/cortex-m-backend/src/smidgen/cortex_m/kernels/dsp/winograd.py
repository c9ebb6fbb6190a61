"""Convolutions three taps wide, with four products for two neighbouring outputs instead of six.

This is Winograd's F(2, 3) along the rows, in whole numbers and so exact. For inputs a b c d and
taps x y z, each summed over the window's rows and the input's channels:

    p = (b + c)(x + y + z)      first output  = (p + q) / 2 + (a - c) x
    q = (c - b)(x - y + z)      second output = (p - q) / 2 + (d - b) z

The weights of p and q need int16, so the layer's weights take twice the flash. To the rest of a
convolution, two outputs are one pixel with twice the channels, whose window is four taps wide.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import LR, R2, Label, Mem, Reg
from smidgen.cortex_m.kernels.dsp.instructions import MAX_OFFSET, Cursor, DspAssembler, registers
from smidgen.cortex_m.kernels.dsp.pairs import Pairing
from smidgen.cortex_m.kernels.dsp.tile import WEIGHTS, WIDENED, Tile, TileFrame, TileWriter
from smidgen.cortex_m.kernels.dsp.walk import ROW_STEP, SOURCE
from smidgen.cortex_m.kernels.dsp.widening import SLOT, Widening
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Unpacked
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels, wrap32

_PIXELS, _TAPS, _PRODUCTS = 3, 4, 4
_LEAST_WORDS, _LEAST_CHANNELS = 8, 4
"""In a smaller layer, the sums and differences cost more than the products save."""

_WIDENING_POOL = registers("", 1, 2, 3, 4, 5, 7, 9)


def paired_outputs(shape: Geometry, pairing: Pairing) -> Geometry | None:
    """The layer with two outputs to a pixel, if the method applies to it."""
    columns, words = shape.columns, shape.rows.kernel * shape.depth // 2
    three_wide = (columns.kernel, columns.stride, columns.dilation) == (3, 1, 1)
    whole = columns.size % 2 == 0 and shape.depth % 4 == 0 and shape.input_width == 1
    large = words >= _LEAST_WORDS and shape.channels >= _LEAST_CHANNELS
    reachable = _TAPS * shape.depth <= MAX_OFFSET
    if not (three_wide and whole and large and reachable and pairing.mixed):
        return None
    pairs = replace(columns, size=columns.size // 2, kernel=_TAPS, stride=2)
    return replace(shape, columns=pairs, channels=2 * shape.channels)


def winograd_tile(
    paired: Geometry, pairing: Pairing, most_steps: int
) -> tuple[WinogradWidening, WinogradTile]:
    """For a layer that `paired_outputs` gave."""
    pixels, words = (
        min(_PIXELS, replace(paired, batch=1).pixels),
        paired.rows.kernel * paired.depth // 2,
    )
    steps = max(size for size in range(1, most_steps + 1) if words % size == 0)
    widening = WinogradWidening(paired.rows.kernel, 1, paired.depth, 1, True, pixels, _TAPS)
    channels, pixel_bytes = paired.channels // 2, paired.output_pixel_bytes
    return widening, WinogradTile(pixels, 1, words, channels, pixel_bytes, pairing, steps)


class WinogradWidening(Widening):
    """Widens b + c, c - b, a - c and d - b, one after the other. A run is one tap's channels."""

    @property
    def _unrolled(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        return _PRODUCTS * super().nbytes

    def widen_window(self, asm: DspAssembler) -> None:
        product_bytes = super().nbytes
        with asm.loop(asm.local(), self.rows, spare=R2):
            with asm.loop(LR.named("words left"), self.length // 4), asm.straight(_WIDENING_POOL):
                self._combine_word(asm, product_bytes)
                asm.add_constant(SOURCE, SOURCE, 4)
            if self.rows > 1:
                asm.add_constant(SOURCE, SOURCE, -self.length)
                asm.add(SOURCE, SOURCE, ROW_STEP)
        asm.add_constant(SLOT, SLOT, 4 - product_bytes)

    def _combine_word(self, asm: DspAssembler, product_bytes: int) -> None:
        """Four channels of each of the four taps. Moves `SLOT` on."""
        slot = Cursor(asm, SLOT)
        words = [asm.fetch(SOURCE[tap * self.length], "inputs") for tap in range(_TAPS)]

        def half(tap: int, odd: int) -> Reg:
            value = asm.value("inputs")
            asm.sxtb16(value, words[tap].ror(8 * odd))
            return value

        def store(product: int, odd: int, combine: Callable[..., None], *terms: Reg) -> None:
            value = asm.value("combined")
            combine(value, *terms)
            asm.str_(value, slot.at(product * product_bytes + 4 * odd * self.pixels))

        for odd in 0, 1:
            b, c = half(1, odd), half(2, odd)
            store(0, odd, asm.sadd16, b, c)
            store(1, odd, asm.ssub16, c, b)
            store(2, odd, asm.ssub16, half(0, odd), c)
            store(3, odd, asm.ssub16, half(3, odd), b)
        slot.move_to(8 * self.pixels)


@dataclass(frozen=True)
class WinogradTile(Tile):
    """`words` are those of one of the four products, and `unroll` divides them."""

    @property
    def name(self) -> str:
        return "Winograd"

    @property
    def group_bytes(self) -> int:
        """Two biases; p and q with a word for each channel; twice mixed words and multipliers."""
        return 4 * (2 + 4 * self.words + 2 * (self.words + 2))

    def loop_end(self) -> int:
        return 4 * self.pixels * self.words

    def emit(self, asm: DspAssembler, frame: TileFrame) -> None:
        _WinogradWriter(asm, self, frame).channels()

    def packed_weights(self, groups: Sequence[Channels], order: Tensor) -> Unpacked:
        (channels,), pairing, pairs = groups, self.pairing, Tiling(self.channels, 2)

        def pack() -> Tensor:
            picks = pairs.starts()[:, None] + torch.arange(2)
            taps = channels.values.short().reshape(self.channels, -1, 3, channels.values.shape[-1])
            x, y, z = (tap.flatten(1)[:, order][picks] for tap in taps.unbind(2))
            multipliers = torch.tensor([pairing.scaling.multiplier(r) for r in channels.rescales])
            parts = [wrap32(2 * channels.bias[picks])]
            for weights in x + y + z, x - y + z:
                parts.append(weights.contiguous().view(torch.int32).mT.flatten(1))
            for weights in x, z:
                mixed = 256 * weights[:, 1] + weights[:, 0]
                parts += [mixed.contiguous().view(torch.int32), multipliers[picks].int()]
            return torch.cat([pairing.addends(channels.zero_point), torch.cat(parts, 1).flatten()])

        return Unpacked(8 + pairs.tiles * self.group_bytes, pack)


class _WinogradWriter(TileWriter):
    """Each half runs its code twice: for p and q, and for the first and the second outputs."""

    def __init__(self, asm: DspAssembler, tile: Tile, frame: TileFrame) -> None:
        super().__init__(asm, tile, frame)
        if isinstance(self._output, Reg):
            self._pool.append(self._output)
        self._output, self._turns_left = frame.output, self._pool.pop().named("turns left")
        self._pairs = [pair for (pair,) in self._sums]
        self._kept = {total: asm.local() for pair in self._pairs for total in pair}

    def _group(self) -> None:
        asm, tile = self._asm, self._tile
        self._shared_products()
        self._own_products()
        with asm.straight(self._pool):
            output = asm.fetch(self._frame.output, "output")
            end = asm.fetch(self._frame.weights_end, "end")
            asm.add_constant(output, output, 2 * tile.pairing.scaling.width - tile.pixel_bytes)
            asm.str_(output, self._frame.output)
            asm.add_constant(WIDENED, WIDENED, -_PRODUCTS * tile.loop_end())
            asm.cmp(WEIGHTS, end)

    def _shared_products(self) -> None:
        """Leaves (p + q) / 2 in the sums and (p - q) / 2 in the frame, each with the bias."""
        asm = self._asm
        asm.comment("sum p onto twice the biases, keep that, and add q")
        for pair in self._pairs:
            asm.ldr(pair.low, WEIGHTS[0])
            asm.ldr(pair.high, WEIGHTS[4])
        asm.add_constant(WEIGHTS, WEIGHTS, 8)
        top = asm.place("shared")
        self._loop(self._shared_step, 8)
        done = self._leave_unless_after(0, "both_shared")
        for total, place in self._kept.items():
            asm.str_(total, place)
        asm.branch(top)
        asm.place(done)
        asm.comment("halve p + q, and keep half of p - q")
        with asm.straight(self._pool):
            for total, place in self._kept.items():
                kept = asm.fetch(place, "kept sum")
                asm.asr(total, total, 1)
                asm.sub(kept, kept, total)
                asm.str_(kept, place)

    def _own_products(self) -> None:
        asm, tile = self._asm, self._tile
        top = asm.place("own")
        asm.comment("add the first outputs' own products, and then the second's")
        for pair in self._pairs:
            asm.add(pair.high, pair.low, pair.high.lsl(8))
        self._loop(self._own_step, 4)
        with asm.straight(self._pool):
            self._store(0, tile.pixel_bytes // 2)
            asm.add_constant(WEIGHTS, WEIGHTS, 8)
        done = self._leave_unless_after(2, "both_outputs")
        for total, place in self._kept.items():
            asm.ldr(total, place)
        asm.branch(top)
        asm.place(done)

    def _leave_unless_after(self, product: int, name: str) -> Label:
        """Branch to a new label, unless that product is the one that has just been summed."""
        asm, done, end = self._asm, self._asm.label(name), self._pool[0]
        asm.ldr(end, self._frame.loop_end)
        asm.add_constant(end, end, product * self._tile.loop_end())
        asm.cmp(WIDENED, end)
        asm.branch(done, "ne", taken=0.5)
        return done

    def _loop(self, step: Callable[[list[Mem], Mem], None], weight_bytes: int) -> None:
        """Sum one product, with so many bytes of weights for each step."""
        asm, tile = self._asm, self._tile
        with asm.loop(self._turns_left, tile.words // tile.unroll), asm.straight(self._pool):
            for word in range(tile.unroll):
                step(self._inputs(word), WEIGHTS[word * weight_bytes])
            asm.add_constant(WEIGHTS, WEIGHTS, tile.unroll * weight_bytes)
            asm.add_constant(WIDENED, WIDENED, 4 * tile.pixels * tile.unroll)

    def _shared_step(self, inputs: list[Mem], weights: Mem) -> None:
        asm = self._asm
        low, high = asm.fetch(weights, "weights"), asm.fetch(weights + 4, "weights")
        for place, pair in zip(inputs, self._pairs, strict=True):
            word = asm.fetch(place, "inputs")
            asm.smlad(pair.low, word, low, pair.low)
            asm.smlad(pair.high, word, high, pair.high)

    def _own_step(self, inputs: list[Mem], weights: Mem) -> None:
        asm = self._asm
        self._tile.pairing.multiply(asm, asm.fetch(weights, "weights"), inputs, self._pairs)
