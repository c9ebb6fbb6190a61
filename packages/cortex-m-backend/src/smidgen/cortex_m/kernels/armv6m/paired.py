"""The routine of a paired convolution: each multiply serves two pixels.

It knows only how many pairs make a tile, so a whole model usually shares one copy. For each tile
it packs the windows into scratch, one word per tap and pair, and then runs every output channel
over them:

    scratch    | tap 0: pair 0, pair 1, ... | tap 1: ... | ... | each span's sums, or two windows |

    a span     ldrsb weight; ldm words; muls each word; add each to its sum     (11 for 8 pixels)
    its end    stm the sums, whose halves are about to overflow (see `spans`)
    a channel  total += sum; upper += sum >> 16, rounded; lower = total - (upper << 16)

Spans differ in length, so their taps stand unrolled in a *ladder* that a jump table enters at the
right rung. There are three: for the first and the second span of a control byte, and for the last.

    r0-r3   words, then products; after the ladders each pair's upper total
    r4      weight                r5   packed words
    r6      weights - r5, so that ldrsb, which has no immediate form, needs no index of its own
    r7      where the next sums go
    r8-r11  sums; after the ladders each pair's lower total
    r12     control byte
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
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
    R8,
    R9,
    R11,
    R12,
    Assembler,
    Label,
    Mem,
    Reg,
    Routine,
    registers,
)
from smidgen.cortex_m.kernels.armv6m import thresholds
from smidgen.cortex_m.kernels.armv6m.access import (
    HIGH,
    Word,
    add_word,
    compare_word,
    copy_word,
    keep,
    read_parameters,
)
from smidgen.cortex_m.kernels.armv6m.cursor import (
    RUN_STRIDE,
    WINDOW,
    CursorParameters,
    WindowCursor,
)
from smidgen.cortex_m.kernels.armv6m.spans import CONTROLS, LONGEST, Control
from smidgen.cortex_m.kernels.counts import ceil_div, round_up

WEIGHT = Reg(4, "weight")
PACKED = Reg(5, "packed words")
NEXT_WEIGHTS = Reg(6, "packed weights")
SAVED = Reg(7, "saved sums")
CONTROL = Reg(12, "control byte")

_PACK_UNROLL = 4
_PACK_STEP_BYTES = 12
"""The code that packs one word."""


class PairedParameters(NamedTuple, Generic[Word]):
    """The parameters that follow the cursor's."""

    tiles: Word
    first_tile: Word  # its pixels that the second tile does not compute again
    packed_bytes: Word
    staged_bytes: Word
    record_bytes: Word
    pixel_bytes: Word  # of the output
    zero_point: Word
    low: Word
    high: Word


def span_counts(controls: Sequence[Control], channels: int) -> dict[str, float]:
    """The counts that the ladders name, for so many channels with these control bytes."""
    tally, counts = Counter(controls), dict.fromkeys(_JUMP_NAMES, 0.0)
    twos = sum(times for control, times in tally.items() if control.kind == "two")
    for control, times in tally.items():
        counts[_first_jump(control)] += times / len(controls)
        if control.kind == "two":
            counts[_second_jump(control)] += times / twos
    # A channel with an odd number of saved sums has one control byte for a single span.
    odd = sum(times for control, times in tally.items() if control.kind == "one")
    saving = sum(a.kind != "last" and b.kind == "last" for a, b in pairwise(controls))
    return counts | {
        "nothing saved": 1 - saving / channels,
        "odd saved": odd / max(saving, 1),
        "turns of saved": (twos + odd) / max(saving, 1),
    }


def packing_counts(run_bytes: int, window_bytes: int) -> dict[str, float]:
    """The counts that the packing of windows names."""
    skipped = round_up(run_bytes, _PACK_UNROLL) - run_bytes
    return {
        **{f"enter at {step}": float(step == skipped) for step in range(_PACK_UNROLL)},
        "turns of a run": ceil_div(run_bytes, _PACK_UNROLL),
        "runs": window_bytes // run_bytes,
    }


def _first_jump(control: Control) -> str:
    return f"{control.kind}, first of {control.lengths[0]}"


def _second_jump(control: Control) -> str:
    return f"second of {control.lengths[1]}"


_TWOS = [control for control in CONTROLS if control.kind == "two"]
_JUMP_NAMES = [*map(_first_jump, CONTROLS), *map(_second_jump, _TWOS)]


@cache
def paired_routine(pairs: int, width: int) -> Routine:
    """For tiles of `pairs` and outputs of `width` bytes."""
    return _Generator(pairs, width).finish()


class _Generator:
    def __init__(self, pairs: int, width: int) -> None:
        self.asm = asm = Assembler(
            f"paired_convolution_{2 * pairs}",
            f"Convolution over tiles of {2 * pairs} pixels, two to a multiply. "
            "Arguments: input, output, scratch, parameters, records and weights.",
        )
        self.pairs, self.width, self.tap_bytes = pairs, width, 4 * pairs
        self.words = registers("products", *range(pairs))
        self.sums = [register.named("sums") for register in HIGH[:pairs]]

        self.input, self.output, self.packed = keep(asm, R0, R1, R2)
        self.windows: CursorParameters[Mem] = read_parameters(asm, CursorParameters, R3)
        self.parameters: PairedParameters[Mem] = read_parameters(asm, PairedParameters, R3)
        self.cursor = WindowCursor(asm, self.windows)
        add_word(asm, R2, self.parameters.packed_bytes, R0)
        (self.saved,), self.records = keep(asm, R2), asm.argument(4)
        self.record, self.next_weights, self.target = asm.local(), asm.local(), asm.local()
        asm.ldr(R0, self.parameters.staged_bytes)
        asm.adds(R0, R0, R2)
        self.cursor.stage_at(R2, R0)

    def finish(self) -> Routine:
        asm = self.asm
        self.cursor.rewind(self.input)
        tile, tile_done = asm.place("tile"), asm.label("tile_done")
        self._pack_tile()
        copy_word(asm, self.target, self.output, R0)
        copy_word(asm, self.record, self.records, NEXT_WEIGHTS)
        add_word(asm, NEXT_WEIGHTS, self.parameters.record_bytes, R0)
        top = asm.label("span")
        self._start_channel(top)
        self._ladders(top)
        self._separate_pixels()
        parameters = self.parameters
        thresholds.store_outputs(
            asm,
            [total for pair in zip(self.words, self.sums, strict=True) for total in pair],
            thresholds.Destination(
                parameters.pixel_bytes,
                parameters.zero_point,
                parameters.low,
                parameters.high,
                self.width,
            ),
        )
        thresholds.test_last(asm)
        asm.branch(tile_done, "mi", taken="last channels")
        asm.ldr(NEXT_WEIGHTS, self.next_weights)
        self._start_channel(top)
        asm.place(tile_done)
        self._next_tile(tile)
        return asm.finish()

    def _pack_tile(self) -> None:
        """Pack each pair's windows. Within a run the taps come out last first."""
        asm = self.asm
        last, entry, lead_in = Reg(10, "run's last byte"), R11, R12
        upper, upper_stride, index, to, word, spare = R2, R7, R3, R4, R5, R6
        asm.comment("A run enters the unrolled loop so far down that it ends with a whole turn.")
        asm.ldr(R0, self.windows.run_bytes)
        asm.subs(R1, R0, 1)
        asm.mov(last, R1)
        asm.movs(R0, _PACK_UNROLL - 1)
        asm.bics(R0, R0, R1)
        asm.movs(R1, _PACK_STEP_BYTES)
        asm.muls(R1, R1, R0)
        asm.subs(R1, R1, 2)  # pc reads one instruction past the loop's start
        asm.mov(entry, R1)
        asm.movs(R1, self.tap_bytes)
        asm.muls(R1, R1, R0)
        asm.rsbs(R1, R1, 0)
        asm.mov(lead_in, R1)

        column = asm.local()
        asm.movs(to, 0)
        pair = asm.place("pair")
        asm.str_(to, column)
        self.cursor.advance()
        asm.mov(R8, WINDOW)
        asm.mov(R9, RUN_STRIDE)
        self.cursor.advance()
        asm.mov(upper, R8)
        asm.mov(upper_stride, R9)
        asm.ldr(to, column)
        add_word(asm, to, self.packed, spare)
        run = asm.place("run")
        asm.mov(index, last)
        asm.add(to, to, lead_in)
        steps = [asm.label("pack") for _ in range(_PACK_UNROLL)]
        asm.jump_by(entry, {label: f"enter at {step}" for step, label in enumerate(steps)})
        for step, label in enumerate(steps):
            asm.place(label)
            asm.ldrsb(word, upper[index])
            asm.ldrsb(spare, WINDOW[index])
            asm.lsls(word, word, 16)
            asm.adds(word, word, spare)
            asm.str_(word, to[step * self.tap_bytes])
            if step == _PACK_UNROLL - 1:
                asm.adds(to, to, _PACK_UNROLL * self.tap_bytes)
            asm.subs(index, index, 1)
        asm.branch(steps[0], "pl", turns="turns of a run")
        asm.adds(upper, upper, upper_stride)
        asm.adds(WINDOW, WINDOW, RUN_STRIDE)
        compare_word(asm, to, self.saved, spare)
        asm.branch(run, "lo", turns="runs")
        asm.subs(to, to, spare)
        asm.adds(to, to, 4)
        asm.cmp(to, self.tap_bytes)
        asm.branch(pair, "ne", turns=self.pairs)

    def _start_channel(self, top: Label) -> None:
        asm = self.asm
        asm.ldr(PACKED, self.packed)
        asm.ldr(SAVED, self.saved)
        asm.subs(NEXT_WEIGHTS, NEXT_WEIGHTS, PACKED)
        asm.branch(top)

    def _tap(self, combine: Callable[[Reg, Reg], None]) -> None:
        asm = self.asm
        asm.ldrsb(WEIGHT, NEXT_WEIGHTS[PACKED])
        asm.ldm(PACKED.updated, self.words)
        asm.subs(NEXT_WEIGHTS, NEXT_WEIGHTS, self.tap_bytes - 1)
        for word, total in zip(self.words, self.sums, strict=True):
            asm.muls(word, word, WEIGHT)
            combine(word, total)

    def _first_tap(self) -> None:
        self._tap(lambda product, total: self.asm.mov(total, product))

    def _ladder(self, rungs: dict[int, Label]) -> None:
        """The rest of a span, which leaves its sums in the low registers."""
        asm = self.asm
        for length in range(LONGEST, 2, -1):
            asm.place(rungs[length])
            self._tap(lambda product, total: asm.add(total, total, product))
        asm.place(rungs[2])
        self._tap(lambda product, total: asm.add(product, product, total))
        asm.place(rungs[1])

    def _jump(self, targets: Sequence[tuple[str, Label]]) -> None:
        """A jump table for `CONTROL`. Entries with one target have one count, under its name."""
        asm = self.asm
        entries = {name: asm.label("entry") for name in dict(targets)}
        asm.jump_by(CONTROL, {label: name for name, label in entries.items()})
        asm.mov(R8, R8)  # pc reads past this
        for name, target in targets:
            if name in entries:
                asm.place(entries.pop(name))
            asm.branch(target)

    def _ladders(self, top: Label) -> None:
        asm = self.asm
        first, second, last = (
            {length: asm.label(f"{name}_of_{length}") for length in range(1, LONGEST + 1)}
            for name in ("first", "second", "last")
        )
        self._ladder(second)
        asm.stm(SAVED.updated, self.words)

        asm.place(top)
        self._first_tap()
        asm.ldrb(WEIGHT, NEXT_WEIGHTS[PACKED])
        asm.adds(NEXT_WEIGHTS, NEXT_WEIGHTS, 1)
        asm.mov(CONTROL, WEIGHT)
        ladders = {"two": first, "one": second, "last": last}
        self._jump([(_first_jump(each), ladders[each.kind][each.lengths[0]]) for each in CONTROLS])

        self._ladder(first)
        asm.stm(SAVED.updated, self.words)
        self._first_tap()
        self._jump([(_second_jump(each), second[each.lengths[1]]) for each in _TWOS])

        self._ladder(last)
        asm.adds(NEXT_WEIGHTS, NEXT_WEIGHTS, PACKED)
        asm.str_(NEXT_WEIGHTS, self.next_weights)

    def _separate_pixels(self) -> None:
        """From the sums of all spans to each pixel's accumulator, and the channel's record."""
        asm, bias, record = self.asm, R4, R7
        pairs = list(zip(self.words, self.sums, strict=True))
        asm.ldr(bias, self.record)
        asm.ldr(bias, bias[0])
        for upper, total in pairs:
            asm.mov(total, upper)
            asm.asrs(upper, upper, 16)
            asm.adcs(upper, upper, bias)
        self._add_saved_sums()

        asm.ldr(record, self.record)
        thresholds.read_record(asm, record, bias, R6)
        asm.str_(record, self.record)
        asm.comment("The upper totals hold the bias, so the lower ones get it back with their own.")
        asm.lsls(R6, bias, 16)
        asm.adds(bias, bias, R6)
        for upper, total in pairs:
            asm.lsls(R6, upper, 16)
            asm.subs(R6, bias, R6)
            asm.add(total, total, R6)
        asm.ldr(thresholds.OUTPUT, self.target)
        asm.adds(R7, thresholds.OUTPUT, self.width)
        asm.str_(R7, self.target)

    def _add_saved_sums(self) -> None:
        """The saved sums start where the packed words end. The loop takes two spans a turn."""
        asm, carriers = self.asm, (R4, R6)
        turn, half, done = map(asm.label, ("two_spans", "one_span", "spans_added"))
        asm.subs(R4, SAVED, PACKED)
        asm.branch(done, "eq", taken="nothing saved")
        # The lowest bit of one span's bytes is set in those of any odd number of spans.
        lowest_bit = self.tap_bytes & -self.tap_bytes
        asm.lsls(R4, R4, 32 - lowest_bit.bit_length())
        asm.branch(half, "mi", taken="odd saved")
        for label in (turn, half):
            asm.place(label)
            for start in range(0, self.pairs, 2):
                pairs = list(zip(carriers, self.words[start:], self.sums[start:], strict=False))
                asm.ldm(PACKED.updated, carriers[: len(pairs)])
                for saved, upper, total in pairs:
                    asm.add(total, total, saved)
                    asm.asrs(saved, saved, 16)  # the carry undoes a negative lower half's borrow
                    asm.adcs(upper, upper, saved)
        asm.cmp(PACKED, SAVED)
        asm.branch(turn, "ne", turns="turns of saved")
        asm.place(done)

    def _next_tile(self, tile: Label) -> None:
        """The second tile starts early, so that the last one ends with the last pixel."""
        asm, parameters = self.asm, self.parameters
        pixels, skipped = R8, R9
        asm.movs(R0, 2 * self.pairs)
        asm.mov(pixels, R0)
        asm.ldr(R0, parameters.first_tile)
        asm.cmp(R0, 0)
        with asm.skip_if("eq", times="whole tiles"):
            asm.mov(pixels, R0)
            asm.mov(skipped, R0)
            self.cursor.rewind(self.input)
            with asm.loop(skipped, spare=R0, turns="short tile"):
                self.cursor.advance()
            asm.str_(R0, parameters.first_tile)
        asm.ldr(R0, parameters.pixel_bytes)
        asm.mov(R1, pixels)
        asm.muls(R0, R0, R1)
        add_word(asm, R0, self.output, R1)
        asm.str_(R0, self.output)
        asm.ldr(R0, parameters.tiles)
        asm.subs(R0, R0, 1)
        asm.str_(R0, parameters.tiles)
        asm.branch(tile, "ne", turns="tiles")
