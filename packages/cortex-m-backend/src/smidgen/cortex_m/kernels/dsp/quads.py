"""Four output channels from three `smlad`.

An int8 weight wastes half of its halfword. So for the weights w0..w3 of four channels, the three
halfwords in scratch are `w0 + 256 w1`, `w1 + 256 w2` and `w2 + 256 w3`. Their sums are *chained*:
`T[j] = S[j] + 256 S[j + 1]`. Now `T0 - 256 T1 + 65536 T2` is `S0 + 2**24 S3`, whose low 24 bits
give S0, and each other sum follows by one subtraction. All four come out times 256, which the
rescale absorbs.

That needs sums that fit 24 bits, and at most one weight of -128 in a channel. Other layers, such as
those on int16, widen each channel by itself and take four `smlad`.

    r0  packed weights    r1  widened weights    r12  a mask    lr  counter
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import LR, R4, R5, Reg, registers
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.pairs import can_share_halfwords, can_store_borrows, fitting_signs
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.kernel import Data
from smidgen.cortex_m.kernels.packing import Codes, Record, Words, in_each_lane
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels

QUAD = 4
HIGH_BYTES = 0xFF00FF00

_PACKED, _WIDENED = Reg(0, "packed weights"), Reg(1, "widened weights")
_MASK, _COUNTER = Reg(12, "high bytes"), LR.named("steps left")
_POOL = registers("", 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)

_PACKED_WORDS_IN_A_STEP = 2
_STEPS_IN_A_TURN = 4


def middle_word(asm: DspAssembler, first: Reg, second: Reg, high_bytes: Reg) -> Reg:
    """A `value` with `w1 + 256 w2`, from the two stored words."""
    middle = asm.value("weights")
    asm.and_(middle, high_bytes, second.lsl(8))
    asm.sxtab16(middle, middle, first.ror(8))
    return middle


def _chained_word(asm: DspAssembler, stored: Reg) -> Reg:
    """A `value` with `low + 256 high` for the two signed bytes of each halfword."""
    word = asm.value("weights")
    asm.and_(word, stored, _MASK)
    asm.sxtab16(word, word, stored)
    return word


class QuadFrame:
    """What the routine keeps on the stack about the weights.

    Attributes:
        padding: The input's zero point, in both halfwords.
        packed: The address of the next quad in flash.
        widened: The address of the quad's weights in scratch.
        record: The quad's starts, and then its multipliers.
    """

    def __init__(self, asm: DspAssembler) -> None:
        self._asm = asm
        self.addend, self.padding = asm.local(), asm.local()
        self.packed, self.widened = asm.local(), asm.local()
        self.record = asm.local(8 * QUAD)

    def read_header(self, weights: Reg) -> None:
        """Uses r4 and r5."""
        self._asm.read(weights, [R4, R5])
        self._asm.strd(R4, R5, self.addend)


@dataclass(frozen=True)
class Quads:
    """How a layer's channels are multiplied and rescaled, by windows of `steps` words.

    Attributes:
        patched: Whether a negated second channel can have a weight of +128. Its byte is widened as
            -128, so each record ends with a byte of scratch to mend, after that byte's offset.
        parts: A long window can be cut into several of `steps` words, each with its own record.
        used: Fewer than four if that is all that the layer has. Those are not chained.
        stores_borrow: Whether `packed` takes a negative w2's borrow from w3. Else `widen` does.
    """

    chained: bool
    scaling: Scaling
    steps: int
    patched: bool
    parts: int = 1
    used: int = QUAD
    stores_borrow: bool = True

    @classmethod
    def of(cls, channels: Channels, steps: int, output_width: int) -> Quads | None:
        scaling = Scaling.of_channels(channels, output_width)
        if scaling is None:
            return None
        used = min(len(channels), QUAD)
        chained = used == QUAD and can_share_halfwords(channels)
        patched = chained and int(channels.values.min()) == -128
        stores_borrow = not chained or can_store_borrows(channels)
        return cls(chained, scaling, steps, patched, used=used, stores_borrow=stores_borrow)

    @property
    def width(self) -> int:
        """The words of weights in a step, and so the sums of a pixel."""
        return QUAD - 1 if self.chained else self.used

    @property
    def extra_bits(self) -> int:
        """What `separated` leaves each accumulator shifted left by."""
        return 8 if self.chained else 0

    @property
    def widened_bytes(self) -> int:
        return 4 * self.width * self.steps

    @property
    def record(self) -> Record:
        """Of a quad. A step's two words are `(w0 w1 w0' w1')` and `(w2 w3 w2' w3')`."""
        weights = Codes(4 * _PACKED_WORDS_IN_A_STEP * self.steps)
        patch = {"patch": Words(1)} if self.patched else {}
        return Record(starts=Words(self.width), multipliers=Words(QUAD), weights=weights, **patch)

    def fields(
        self,
        channels: Channels,
        picks: Tensor,
        order: Tensor,
        *,
        unsigned_first: bool = False,
        with_borrow: bool = True,
    ) -> dict[str, Tensor]:
        """The contents of the records for each row of four `picks`.

        Beside them are the channels' own `biases`, for `vector` to add after separating its parts.

        Args:
            order: For each halfword of a window, the index of its weight, or -1 for none.
            unsigned_first: Store the first channel's weights plus 128, which needs no patch.
            with_borrow: Store the second word so that it is `w2 + 256 w3` as it stands.
        """
        # The axes are quad, channel and tap.
        weights = (channels.values.flatten(1)[:, order] * (order >= 0))[picks].short()
        biases, multipliers = channels.bias[picks], self.scaling.multipliers(channels)[picks]
        starts = biases[:, : self.used]
        if self.chained:
            weights[:, 0] += 128 * unsigned_first
            signs = fitting_signs(weights)
            weights, biases = weights * signs[..., None].short(), biases * signs
            multipliers = self.scaling.signed(multipliers, signs)
            starts = biases[:, :-1] + 256 * biases[:, 1:]
        # From here on the first axis counts records: each part of each quad.
        weights = weights.unflatten(2, (self.parts, -1)).transpose(1, 2).flatten(0, 1)
        is_first_part = torch.arange(self.parts)[:, None] == 0
        return {
            "starts": (starts[:, None] * is_first_part).flatten(0, 1),
            "multipliers": multipliers.repeat_interleave(self.parts, 0),
            "weights": self._stored(weights, with_borrow=with_borrow),
            "patch": self._patches(weights),
            "biases": biases,
        }

    def _stored(self, weights: Tensor, *, with_borrow: bool) -> Tensor:
        """By record, step, word, halfword and byte."""
        if self.chained and with_borrow:
            weights = weights.clone()
            weights[:, 3] -= (weights[:, 2] < 0).short()
        record, word, byte, step, halfword = range(5)
        split = weights.reshape(-1, _PACKED_WORDS_IN_A_STEP, 2, self.steps, 2)
        return split.permute(record, step, word, halfword, byte)

    def _patches(self, weights: Tensor) -> Tensor:
        """The high byte of `w1 + 256 w2` where w1 is largest. Only for 128 does it change."""
        tap = weights[:, 1].argmax(1, keepdim=True)
        w1, w2 = (weights[:, channel].gather(1, tap).long() for channel in (1, 2))
        high_byte = ((w1 + 256 * w2) >> 8) & 0xFF
        step, halfword = tap // 2, tap % 2
        middle = 4 * (self.width * step + 1)
        return ((middle + 2 * halfword + 1) << 8) | high_byte

    def packed(self, channels: Channels, order: Tensor) -> Data:
        """What `QuadFrame.read_header` and `widen` read. The last quad may overlap."""
        picks = Tiling(len(channels), QUAD).members()
        addend = self.scaling.addend(channels.zero_point, self.extra_bits)
        header = addend, in_each_lane(channels.input_zero_point, 2)
        records = len(picks) * self.parts
        contents = partial(self.fields, channels, picks, order, with_borrow=self.stores_borrow)
        return self.record.data(records, contents, header)

    def widen(self, asm: DspAssembler, frame: QuadFrame) -> None:
        """Move the next quad from flash into the frame and the scratch."""
        asm.comment("widen the weights of four channels")
        asm.ldrd(_PACKED, _WIDENED, frame.packed)
        record = _POOL[: self.width + QUAD]
        asm.read(_PACKED, record)
        for index, word in enumerate(record):
            asm.str_(word, frame.record + 4 * index)
        if self.chained:
            asm.constant(_MASK, HIGH_BYTES)
        asm.repeat(self.steps, _STEPS_IN_A_TURN, _COUNTER, lambda steps: self._widen(asm, steps))
        if self.patched:
            patch, offset = _POOL[:2]
            asm.ldr(patch, _PACKED.post(4))
            asm.ldr(_WIDENED, frame.widened)
            asm.lsr(offset, patch, 8)
            asm.strb(patch, _WIDENED[offset])
        asm.str_(_PACKED, frame.packed)

    def _widen(self, asm: DspAssembler, steps: int) -> None:
        loaded = _POOL[: _PACKED_WORDS_IN_A_STEP * steps]
        asm.read(_PACKED, loaded)
        with asm.scheduled(_POOL[len(loaded) :]):
            for step in reversed(range(steps)):
                first, second = loaded[2 * step : 2 * step + 2]
                for index, word in self._words(asm, first, second):
                    offset = 4 * (self.width * step + index)
                    last = _WIDENED.post(4 * self.width * steps)
                    asm.str_(word, _WIDENED[offset] if offset else last)

    def _words(self, asm: DspAssembler, first: Reg, second: Reg) -> Iterator[tuple[int, Reg]]:
        """A step's words with their positions, from the last to the first."""
        if not self.chained:
            for index in reversed(range(self.used)):
                asm.sxtb16(
                    word := asm.value("weights"), (first, second)[index // 2].ror(index % 2 * 8)
                )
                yield index, word
            return
        if not self.stores_borrow:
            yield 2, _chained_word(asm, second)
        middle, front = middle_word(asm, first, second, _MASK), _chained_word(asm, first)
        if self.stores_borrow:
            yield 2, second
        yield from ((1, middle), (0, front))

    def separated(self, asm: DspAssembler, quads: Sequence[Sequence[Reg]]) -> list[list[Reg]]:
        """The four accumulators of each of some quads' sums, in `scheduled` code."""
        if not self.chained:
            return [list(sums) for sums in quads]
        chains = [[asm.value("sum"), *sums] for sums in quads]
        for first, _, middle, last in chains:
            asm.sub(first, middle, last.lsl(8))
        for first, front, _, _ in chains:
            asm.sub(first, front, first.lsl(8))
        for first, *_ in chains:
            asm.lsl(first, first, 8)
        for channel in range(1, QUAD):
            for chain in chains:
                asm.sub(chain[channel], chain[channel], chain[channel - 1].asr(8))
        return chains
