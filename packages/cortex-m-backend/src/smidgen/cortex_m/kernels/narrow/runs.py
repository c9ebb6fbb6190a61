"""A kernel's packed weights with fewer bits for each code, whatever their layout.

Between its biases and multipliers, a kernel's record has stretches of bytes that are all codes of
a narrow format. Those are stored in its bits, and all else as it is. So the form is a list of runs:

    groups (16 bits)  words (16 bits) | 8 bytes of codes for each group | so many plain words

A code's byte is its stored bits plus the same byte of `Runs.base`, modulo 256.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from numpy.typing import NDArray

from smidgen.cortex_m.kernels.counts import round_up
from smidgen.cortex_m.kernels.packing import in_each_lane
from smidgen.ir.weight_formats import WeightFormat

GROUP_BYTES = 8
MOST_BYTES = 4 * 0xFFFF
"""The counts of a run hold no more."""

_WORD = 4


@dataclass(frozen=True)
class Runs:
    """The stored form of some bytes.

    Attributes:
        sizes: Each run's groups and plain words.
    """

    content: bytes
    base: int
    sizes: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, original: bytes, stored: WeightFormat, *, in_parts: bool) -> Runs:
        """The lowest bits of a stored word's bytes give one word, and the bits above the next.

        With `in_parts` the lowest bits give a run's first part instead, which suits vectors.
        """
        padded = original.ljust(round_up(len(original), _WORD), b"\0")
        words = np.frombuffer(padded, np.uint8).reshape(-1, _WORD)
        bases, per_byte = _bases(stored), 8 // stored.bits
        group_words = per_byte * GROUP_BYTES // _WORD
        # NumPy is slow to broadcast along rows of four.
        above = [words - np.tile(base, (len(words), 1)) for base in bases]
        spare_bits = in_each_lane(-1 << stored.bits, 1)
        fitting = [each.view(np.uint32)[:, 0] & spare_bits == 0 for each in above]
        best = int(np.argmax([fits.sum() for fits in fitting]))
        starts, groups = _stretches(fitting[best], group_words)
        codes = above[best].view("<u4")[:, 0]
        stored_words = np.array(groups) * (GROUP_BYTES // _WORD)
        packed = BytesIO(_packed(codes, starts, stored_words, stored.bits, in_parts=in_parts))
        parts, sizes = [], []
        for start, count, end in zip(starts, groups, [*starts[1:], len(words)], strict=True):
            middle = start + count * group_words
            sizes.append((count, end - middle))
            parts.append(struct.pack("<HH", *sizes[-1]))
            parts += [packed.read(count * GROUP_BYTES), padded[middle * _WORD : end * _WORD]]
        content = b"".join(parts)
        return cls(content, int.from_bytes(bases[best].tobytes(), "little"), tuple(sizes))


def _packed(
    codes: NDArray[np.uint32],
    starts: list[int],
    counts: NDArray[np.int64],
    bits: int,
    *,
    in_parts: bool,
) -> bytes:
    """The stored words of all runs, which start at these words of `codes` and have so many."""
    per_byte = 8 // bits
    # For each stored word: its run's start and length, and its own place in that run.
    start, length = np.repeat(starts, counts), np.repeat(counts, counts)
    place = np.arange(len(start)) - np.repeat(counts.cumsum() - counts, counts)
    first, apart = (start + place, length) if in_parts else (start + place * per_byte, 1)
    fields = [codes[first + field * apart] << (field * bits) for field in range(per_byte)]
    return bytes(np.bitwise_or.reduce(fields).astype("<u4"))


def _bases(stored: WeightFormat) -> NDArray[np.uint8]:
    """Words of the least code: for kernels that keep codes signed, that add 128, or do both."""
    signed, unsigned = 256 + stored.limits[0], 128 + stored.limits[0]
    return np.array([[signed] * 4, [unsigned] * 4, [unsigned, signed] * 2], np.uint8)


def _stretches(fits: NDArray[np.bool_], group_words: int) -> tuple[list[int], list[int]]:
    """The first word and the whole groups of each stretch that fits. The first starts at 0."""
    starts, stops = np.flatnonzero(np.diff(fits, prepend=False, append=False)).reshape(-1, 2).T
    groups = (stops - starts) // group_words
    starts, groups = starts[groups > 0].tolist(), groups[groups > 0].tolist()
    return (starts, groups) if starts[:1] == [0] else ([0, *starts], [0, *groups])
