"""Requantizing that saturates first, so that one 32-bit multiply is enough.

The accumulators whose result needs no saturation form one interval. The bias is moved so that this
interval starts at 0; one unsigned comparison then finds both kinds of saturation. Inside it the
product is small, and with a shift of at most 24 the output's byte lies within its low word:

    excess = accumulator - first          from the bias
    code   = (excess * multiplier + addend) >> shift

A channel with a larger shift takes a second multiply, in a compact loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from smidgen.cortex_m.assembler import LR, R0, R1, R2, R4, R5, R6, R7, R12, Assembler, Mem, Reg
from smidgen.cortex_m.kernels.armv6m.access import add_word, address_of, pack_words, store_code
from smidgen.cortex_m.kernels.weights import Channels

RECORD_BYTES = 16
"""The bias, the interval's length, the addend, and a word of multiplier, flags and shift."""

_LONG_BIT, _LAST_BIT = 15, 14

MULTIPLIER, SETTINGS = R4.named("multiplier"), R5.named("shift and flags")
OUTPUT, SPARE = R6.named("output"), R7
LENGTH, ADDEND = R12.named("unsaturated length"), LR.named("rounding addend")


def pack_records(channels: Channels, width: int) -> bytes | None:
    """One record per channel, for outputs of `width` bytes; None if 32 bits cannot hold one."""
    words: list[int] = []
    columns = channels.bias.tolist(), channels.lowest.tolist(), channels.highest.tolist()
    for rescale, bias, lowest, highest in zip(channels.rescales, *columns, strict=True):
        line = _Line(*rescale, (2 * channels.zero_point + 1) << (rescale.shift - 1))
        line = line.shortened(lowest, highest, 32 - 8 * width)
        long = line.shift > 32 - 8 * width
        low, high = channels.limits
        first = line.reaching(low) if long else max(line.reaching(low), lowest)
        stop = max(first, min(line.reaching(high + 1), highest + 1))
        if max(first - lowest, highest + 1 - first) >= 2**31:
            return None
        addend = first * line.multiplier + line.addend - (low << line.shift if long else 0)
        settings = line.multiplier << 16 | long << _LONG_BIT | line.shift - 16 * long
        words += bias - first, stop - first, addend, settings
    words[-1] |= 1 << _LAST_BIT
    return pack_words(words)


class _Line(NamedTuple):
    """`code = (accumulator * multiplier + addend) >> shift`, before saturation."""

    multiplier: int
    shift: int
    addend: int

    def code(self, accumulator: int) -> int:
        return (accumulator * self.multiplier + self.addend) >> self.shift

    def reaching(self, code: int) -> int:
        """The least accumulator that gives `code` or more."""
        return -((self.addend - (code << self.shift)) // self.multiplier)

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
    """Where a run of outputs goes. The first three are words of the frame.

    Attributes:
        stride: The bytes from one output to the next.
        low: The lowest code.
        high: The highest code.
        width: The bytes of one output.
    """

    stride: Mem
    low: Mem
    high: Mem
    width: int


def test_last(asm: Assembler) -> None:
    """Set the flags to "mi" if `SETTINGS` are those of the layer's last channel."""
    asm.lsls(SPARE, SETTINGS, 31 - _LAST_BIT)


def store_outputs(asm: Assembler, values: Sequence[Reg], to: Destination) -> None:
    """Requantize and store `values`.

    They are in r0 to r3, the first in r0, or in r8 to r11. `SETTINGS`, `LENGTH` and `ADDEND` hold
    the channel's record. `OUTPUT` is the first output's address, and ends a stride past the last.
    """
    short, done = asm.label("short_shift"), asm.label("stored")
    steps = [
        (value, value if value.low else values[0], asm.label("saturate"), asm.label("store"))
        for value in values
    ]
    asm.lsrs(MULTIPLIER, SETTINGS, _LONG_BIT + 1)
    asm.branch(short, "lo")
    _store_long(asm, values, to)
    asm.branch(done)
    for _, work, saturate, store in steps:
        asm.place(saturate)
        asm.ldr(work, to.low)
        asm.branch(store, "lt")
        asm.ldr(work, to.high)
        asm.branch(store)

    asm.place(short)
    stride = SPARE.named("output stride")
    asm.ldr(stride, to.stride)
    for value, work, saturate, store in steps:
        asm.move(work, value)
        asm.cmp(work, LENGTH)
        asm.branch(saturate, "hs")
        asm.muls(work, work, MULTIPLIER)
        asm.add(work, work, ADDEND)
        asm.lsrs(work, work, SETTINGS)
        asm.place(store)
        store_code(asm, work, OUTPUT[0], to.width)
        asm.adds(OUTPUT, OUTPUT, stride)
    asm.place(done)


def _store_long(asm: Assembler, values: Sequence[Reg], to: Destination) -> None:
    """The same with two multiplies: `code = low + ((excess * multiplier + addend) >> shift)`."""
    pending = asm.local(4 * len(values))
    for index, value in enumerate(values):
        work = value if value.low else SPARE
        asm.move(work, value)
        asm.str_(work, pending + 4 * index)
    work, source, count = R0, R1, R2.named("outputs left")
    address_of(asm, source, pending)
    with asm.loop(count, len(values)):
        saturate, store = asm.label("saturate"), asm.label("store")
        asm.ldm(source.updated, [work])
        asm.cmp(work, LENGTH)
        asm.branch(saturate, "hs")
        asm.uxth(SPARE, work)
        asm.lsrs(work, work, 16)
        asm.muls(SPARE, SPARE, MULTIPLIER)
        asm.muls(work, work, MULTIPLIER)
        asm.add(SPARE, SPARE, ADDEND)
        asm.lsrs(SPARE, SPARE, 16)
        asm.adds(work, work, SPARE)
        asm.lsrs(work, work, SETTINGS)
        add_word(asm, work, to.low, SPARE)
        asm.branch(store)
        asm.place(saturate)
        asm.ldr(work, to.low)
        asm.branch(store, "lt")
        asm.ldr(work, to.high)
        asm.place(store)
        store_code(asm, work, OUTPUT[0], to.width)
        add_word(asm, OUTPUT, to.stride, SPARE)
