"""Requantizing that saturates first, so that one 32-bit multiply is enough.

The accumulators whose result needs no saturation form one interval. The bias is moved so that this
interval starts at 0; one unsigned comparison then finds both kinds of saturation. Inside it the
product is small, and with a shift of at most 24 the output's byte lies within its low word:

    excess = accumulator - first          from the bias
    code   = (excess * multiplier + addend) >> shift

A channel's record is its bias and a word of multiplier, flags and shift, and then the interval's
length and the addend. A *plain* record ends after the first two, and its channel is rescaled in the
general way, which takes about 12 instructions more per output. That serves larger shifts, and
models that are short of flash.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from smidgen.cortex_m.assembler import LR, R0, R1, R2, R3, R4, R7, R8, R12, Assembler, Mem, Reg
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.armv6m.access import address_of, copy_word, pack_words
from smidgen.cortex_m.kernels.armv6m.rescaling import (
    ABOVE_LIMIT,
    BELOW_LIMIT,
    LAST_BIT,
    clamp,
    rescale_by_settings,
    rescale_counts,
    settings_word,
)
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.rescales import rounding_addend
from smidgen.cortex_m.kernels.weights import Channels

_PLAIN_BIT = 14

FEW_PIXELS = 256
"""With more, thresholds save so much that no kernel goes without them."""

MULTIPLIER, SETTINGS = Reg(4, "multiplier"), Reg(5, "shift and flags")
OUTPUT, SPARE = Reg(6, "output"), R7
LENGTH, ADDEND = Reg(12, "unsaturated length"), LR.named("rounding addend")


class Records(NamedTuple):
    """One record per channel, and the counts that the code which reads them names."""

    words: list[int]
    counts: dict[str, float]

    @property
    def content(self) -> bytes:
        return pack_words(self.words)


def records_of(channels: Channels, output_width: int, *, plain: bool) -> Records:
    """For accumulators that fit 32 bits. With `plain`, no channel has thresholds."""
    records, general = [], []
    longest_shift = 32 - 8 * output_width
    low, high = channels.limits
    columns = channels.bias.tolist(), channels.lowest.tolist(), channels.highest.tolist()
    for rescale, bias, lowest, highest in zip(channels.rescales, *columns, strict=True):
        line = _Line(*rescale, rounding_addend(channels.zero_point, rescale.shift))
        line = line.shortened(lowest, highest, longest_shift)
        first = max(line.reaching(low), lowest)
        stop = max(first, min(line.reaching(high + 1), highest + 1))
        fits = line.shift <= longest_shift and max(first - lowest, highest + 1 - first) < 2**31
        if fits and not plain:
            addend = first * line.multiplier + line.addend
            records.append([bias - first, line.multiplier << 16 | line.shift, stop - first, addend])
        else:
            records.append([bias, settings_word(rescale) | 1 << _PLAIN_BIT])
            general.append(rescale)
    records[-1][1] |= 1 << LAST_BIT
    share = len(general) / len(records)
    counts = {"plain records": share, "full records": 1 - share, **rescale_counts(general)}
    return Records([word for record in records for word in record], counts)


def read_record(asm: Assembler, source: Reg, bias: Reg, spare: Reg) -> None:
    """Load `bias`, `SETTINGS`, `LENGTH` and `ADDEND`, and move `source` past the record."""
    asm.ldm(source.updated, [bias, SETTINGS])
    asm.lsls(spare, SETTINGS, 31 - _PLAIN_BIT)
    with asm.skip_if("mi", taken="plain records"):
        for register in (LENGTH, ADDEND):
            asm.ldm(source.updated, [spare])
            asm.mov(register, spare)


class _Line(NamedTuple):
    """`code = (accumulator * multiplier + addend) >> shift`, before saturation."""

    multiplier: int
    shift: int
    addend: int

    def code(self, accumulator: int) -> int:
        return (accumulator * self.multiplier + self.addend) >> self.shift

    def reaching(self, code: int) -> int:
        """The least accumulator that gives `code` or more."""
        return ceil_div((code << self.shift) - self.addend, self.multiplier)

    def shortened(self, lowest: int, highest: int, shift: int) -> _Line:
        """A line with this `shift` and the same codes in a range, if one is known; else itself."""
        surplus = self.shift - shift
        if surplus <= 0:
            return self
        if self.multiplier % (1 << surplus) == 0:
            return _Line(self.multiplier >> surplus, shift, self.addend >> surplus)
        top = self.code(highest)
        if top - self.code(lowest) == 1 and highest - lowest < 1 << shift:  # a single step
            return _Line(1, shift, (top << shift) - self.reaching(top))
        return self


class Destination(NamedTuple):
    """Where a run of outputs goes. The first four are words of the frame.

    Attributes:
        stride: The bytes from one output to the next.
        zero_point: The output's.
        low: The lowest code.
        high: The highest code.
        width: The bytes of one output.
    """

    stride: Mem
    zero_point: Mem
    low: Mem
    high: Mem
    width: int


def test_last(asm: Assembler) -> None:
    """Set the flags to "mi" if `SETTINGS` are those of the layer's last channel."""
    asm.lsls(SPARE, SETTINGS, 31 - LAST_BIT)


def store_outputs(asm: Assembler, values: Sequence[Reg], to: Destination) -> None:
    """Requantize and store `values`.

    They are in r0 to r3, the first in r0, or in r8 to r11. `SETTINGS`, `LENGTH` and `ADDEND` hold
    the channel's record. `OUTPUT` is the first output's address, and ends a stride past the last.
    Changes r8.
    """
    short, done = asm.label("short_shift"), asm.label("stored")
    steps = [
        (value, value if value.low else values[0], asm.label("saturate"), asm.label("store"))
        for value in values
    ]
    asm.lsls(SPARE, SETTINGS, 31 - _PLAIN_BIT)
    asm.branch(short, "pl", taken="full records")
    _store_plain(asm, values, to)
    asm.branch(done)
    for _, work, saturate, store in steps:
        asm.place(saturate)
        asm.ldr(work, to.low)
        asm.branch(store, "lt", typically=BELOW_LIMIT / (BELOW_LIMIT + ABOVE_LIMIT))
        asm.ldr(work, to.high)
        asm.branch(store)

    asm.place(short)
    stride = SPARE.named("output stride")
    asm.ldr(stride, to.stride)
    asm.lsrs(MULTIPLIER, SETTINGS, 16)
    for value, work, saturate, store in steps:
        asm.move(work, value)
        asm.cmp(work, LENGTH)
        asm.branch(saturate, "hs", typically=BELOW_LIMIT + ABOVE_LIMIT)
        asm.muls(work, work, MULTIPLIER)
        asm.add(work, work, ADDEND)
        asm.lsrs(work, work, SETTINGS)
        asm.place(store)
        store_code(asm, work, OUTPUT[0], to.width)
        asm.adds(OUTPUT, OUTPUT, stride)
    asm.place(done)


def _store_plain(asm: Assembler, values: Sequence[Reg], to: Destination) -> None:
    pending = asm.local(4 * len(values))
    for index, value in enumerate(values):
        work = value if value.low else SPARE
        asm.move(work, value)
        asm.str_(work, pending + 4 * index)
    value, source, zero_point, stride, end, low, high = R0, R1, R4, SPARE, R8, R12, LR
    address_of(asm, source, pending + 4 * len(values))
    asm.mov(end, source)
    address_of(asm, source, pending)
    copy_word(asm, low, to.low, value)
    copy_word(asm, high, to.high, value)
    asm.ldr(zero_point, to.zero_point)
    asm.ldr(stride, to.stride)
    top = asm.place("plain_output")
    asm.ldm(source.updated, [value])
    rescale_by_settings(asm, value, SETTINGS, zero_point, (R2, R3))
    clamp(asm, value, low, high)
    store_code(asm, value, OUTPUT[0], to.width)
    asm.adds(OUTPUT, OUTPUT, stride)
    asm.cmp(source, end)
    asm.branch(top, "ne", turns=len(values))
