"""Two output channels whose weights share a word, which halves the work of unpacking them.

Each halfword of a weight word is `256 * high + low`, for the weights of two channels. `smlad` on
the word as it stands sums `256 * high channel + low channel`; `smlad` after one `sxtb16` in place
sums the low channel. One subtraction at the end leaves the high channel times 256, and rescaling
absorbs that factor. So four weights cost one register and one extra instruction.

That needs the high channel's sum to fit 24 bits. Other layers unpack both channels. Where a sum
on int16 may pass 32 bits, it is *wide*: it has two registers, and `smlald` adds to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import Mem, Reg
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.kernel import Data, Unpacked
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.ir.weight_formats import INT8, format_of


class PairRegisters(NamedTuple):
    """A register for each of two neighbouring channels, and for the upper words of wide sums."""

    low: Reg
    high: Reg
    upper: tuple[Reg, ...] = ()

    @property
    def words(self) -> tuple[Reg, ...]:
        """In the order of the packed biases."""
        return self.low, self.high, *self.upper


@dataclass(frozen=True)
class Pairing:
    """How a layer's channels are multiplied and rescaled two at a time.

    Attributes:
        mixed: Whether the high accumulator holds `256 * high + low`, as described above.
    """

    mixed: bool
    scaling: Scaling
    wide: bool = False

    @classmethod
    def of(cls, channels: Channels, output_width: int) -> Pairing | None:
        if not channels.sums_fit:
            scaling = Scaling.of_wide(channels, output_width)
            return cls(False, scaling, wide=True) if scaling else None
        scaling = Scaling.of_channels(channels, output_width)
        mixed = can_share_halfwords(channels) and can_store_borrows(channels)
        return cls(mixed, scaling) if scaling else None

    @property
    def registers(self) -> int:
        """Of a pair's sums."""
        return 4 if self.wide else 2

    @property
    def _extra_bits(self) -> int:
        return 8 if self.mixed else 0

    def record(self, pairs: int, words: int) -> Record:
        """Of so many pairs, for so many words of widened input."""
        return Record(
            biases=Words(self.registers * pairs),
            weights=Codes(4 * pairs * words),
            multipliers=Words(2 * pairs),
        )

    def packed(self, channels: Channels, order: Tensor, pairs: int, groups: int = 1) -> Data:
        """The addends of the low and the high channels, and then each group's records.

        Args:
            order: For each halfword of widened input, the index of its weight, or -1 for none.
            pairs: Of a record. A group's last record overlaps the one before, as in `covering`.
        """
        size, record = len(channels) // groups, self.record(pairs, len(order) // 2)
        records = Tiling(size, 2 * pairs)
        addends = [self.scaling.addend(channels.zero_point, bits) for bits in (0, self._extra_bits)]

        def contents(first: int) -> dict[str, Tensor]:
            picks = first + records.members().unflatten(1, (pairs, 2))
            values = channels.values.flatten(1)[picks][..., order] * (order >= 0)
            biases, signs = channels.bias[picks], torch.ones_like(picks)
            if self.mixed:
                signs = fitting_signs(values)
                values, biases = values * signs[..., None].short(), biases * signs
                # With this borrow, a halfword is `256 * high + low` as it stands.
                values[:, :, 1] -= (values[:, :, 0] < 0).short()
                biases[..., 1] = 256 * biases[..., 1] + biases[..., 0]
            return {
                "biases": torch.cat([biases, biases >> 32], 2) if self.wide else biases,
                "weights": values.unflatten(3, (-1, 2)).permute(0, 3, 1, 4, 2),
                "multipliers": self.scaling.signed(
                    self.scaling.multipliers(channels)[picks], signs
                ),
            }

        firsts = range(0, len(channels), size)
        parts = [record.data(records.tiles, partial(contents, at), addends) for at in firsts]
        nbytes = len(parts[0].content)
        content = Unpacked(groups * nbytes, lambda: b"".join(bytes(p.content) for p in parts))
        return Data(content, "weights", stride=nbytes if groups > 1 else 0)

    def multiply(
        self,
        asm: DspAssembler,
        weights: Reg,
        inputs: Sequence[Reg | Mem],
        sums: Sequence[PairRegisters],
        start: PairRegisters | None = None,
    ) -> None:
        """Add one weight word times each pixel's word of `inputs` to its `sums`, or to `start`.

        It is for `scheduled` code. Inputs that are still in memory take a register one at a time.
        """
        high, low = weights, asm.value("weights")
        if not self.mixed:
            high = asm.value("weights")
            asm.sxtb16(high, weights.ror(8))

        def add(pair: PairRegisters, word: Reg, channel: int) -> None:
            factors = word, (low, high)[channel]
            if self.wide:
                asm.smlald(pair.words[channel], pair.upper[channel], *factors)
            else:
                asm.smlad(pair.words[channel], *factors, (start or pair).words[channel])

        held = [word for word in inputs if isinstance(word, Reg)]
        if held and not asm.dual_issue:  # the low weights can then take the register of the high
            for word, pair in zip(held, sums, strict=True):
                add(pair, word, 1)
            asm.sxtb16(low, weights)
            for word, pair in zip(held, sums, strict=True):
                add(pair, word, 0)
            return
        first = _in_register(asm, inputs[0])
        asm.sxtb16(low, weights)
        for place, pair in zip([first, *inputs[1:]], sums, strict=True):
            word = _in_register(asm, place)
            add(pair, word, 1)
            add(pair, word, 0)

    def finish(
        self, asm: DspAssembler, sums: PairRegisters, multiplier: Reg, addend: Reg, *, high: bool
    ) -> Reg:
        """Turn one of the sums into an output code, the high one first, and return its register."""
        if high and self.mixed:
            asm.sub(sums.high, sums.high, sums.low)
        total = sums.high if high else sums.low
        if self.wide:
            self.scaling.apply_wide(asm, total, sums.upper[high], multiplier, addend)
        else:
            self.scaling.apply(asm, total, multiplier, addend, self._extra_bits if high else 0)
        return total


def can_share_halfwords(channels: Channels) -> bool:
    """Whether sums fit 24 bits, and any two neighbours' weights a halfword."""
    return int(channels.peaks.max()) < 2**23 and has_fitting_signs(channels)


def can_store_borrows(channels: Channels) -> bool:
    """Whether narrow codes stay within their format when a neighbour borrows one from them."""
    stored = format_of(channels.values)
    return stored is INT8 or int(channels.values.min()) > stored.limits[0]


def has_fitting_signs(channels: Channels) -> bool:
    """Whether `fitting_signs` is sure to find room for each -128."""
    return int((channels.values.flatten(1) == -128).sum(1).max()) <= 1


def fitting_signs(weights: Tensor) -> Tensor:
    """A sign for each channel, with which `256 * high + low` fits int16 for any two neighbours.

    PyTorch's own quantizers give many a channel one weight of -128. As the high one it has no room
    for a negative low one, but then +128 has. So that channel is negated, with its bias and its
    multiplier.

    Args:
        weights: The last two axes are the channels, from the lowest up, and their weights.
    """
    signs = torch.ones(weights.shape[:-1], dtype=torch.long)
    for high in range(1, weights.shape[-2]):
        negative = signs[..., high - 1, None] * weights[..., high - 1, :] < 0
        overflows = (negative & (weights[..., high, :] == -128)).any(-1)
        signs[..., high] = 1 - 2 * overflows
    return signs


def _in_register(asm: DspAssembler, inputs: Reg | Mem) -> Reg:
    return inputs if isinstance(inputs, Reg) else asm.fetch(inputs, "inputs")
