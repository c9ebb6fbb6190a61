"""The routine for convolutions and linear layers that skips the inputs at the zero point.

After a ReLU, about half of all inputs are zero. The others are *listed* in scratch, each as its
value and the offset of its row of weights. Every block of channels (see `blocks`) then runs over
the list alone:

    ldm list!, {value, offset};  ldr weights, [rows, offset] twice;  six multiplies

A window is listed column by column, and offsets count on from one column to the next. So the
windows of a *tile* of neighbouring pixels are stretches of one list, and each pixel adds only its
new columns. A *mark* notes the list's end and the sum of its values after each column. Padding is
never listed.

    scratch    | marks | list |

    listing    r0 value    r1 offset    r2 index of the input    r3 its address less that index
               r4 the list's end        r5 sum of the values     r6 zero point    r7 a run's end
    a block    r4 next entry    r5 the list's end    r6 r7 the rows' first and second words
"""

from __future__ import annotations

from functools import cache
from typing import Generic, NamedTuple

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R1,
    R2,
    R3,
    R5,
    R6,
    Assembler,
    Mem,
    Reg,
    Routine,
    Thumb2Assembler,
)
from smidgen.cortex_m.kernels.armv6m.access import (
    Word,
    add_word,
    address_of,
    compare_word,
    copy_word,
    keep,
    read_parameters,
)
from smidgen.cortex_m.kernels.armv6m.blocks import (
    RECORDS,
    VALUE,
    WEIGHTS,
    ChannelBlock,
    OutputParameters,
)
from smidgen.cortex_m.kernels.armv6m.ladders import Ladder

ENTRY_BYTES = MARK_BYTES = 8

LISTING = Ladder("listing", rung_bytes=14)

_OFFSET, _INDEX, _SOURCE = Reg(1, "offset"), Reg(2, "index"), Reg(3, "source")
_LIST, _SUM, _RUN_END = Reg(4, "list"), Reg(5, "sum of values"), Reg(7, "run's end")
_INPUT_ZERO_POINT = Reg(6, "input's zero point")


class ListParameters(NamedTuple, Generic[Word]):
    """The parameters that follow the output's."""

    repeats: Word  # the images, or the pixels if there are no windows
    repeat_bytes: Word  # of the input
    depth: Word  # the inputs of one tap
    listing_entry: Word
    input_zero_point: Word
    rows_bytes: Word  # the weights of one block


class WindowParameters(NamedTuple, Generic[Word]):
    """The parameters that follow the list's. `x` and `y` are as for the cursor."""

    x_first: Word
    x_step: Word
    x_end: Word
    x_tap: Word
    y_first: Word
    y_step: Word
    y_end: Word
    y_tap: Word
    row_bytes: Word
    column_inputs: Word
    window_marks_bytes: Word  # a mark for each column of a window
    new_marks_bytes: Word  # and for each that the next window adds
    marks_bytes: Word  # of a whole tile, with the mark ahead of its first column


def entries_ladder(block: ChannelBlock) -> Ladder:
    return Ladder("entries", rung_bytes=2 + 2 * block.words + block.multiply_bytes)


@cache
def sparse_routine(block: ChannelBlock, *, windows: bool) -> Routine:
    """Without `windows`, each pixel's inputs are one run, and the runs are evenly spaced."""
    generator = _Generator(block, windows=windows)
    if windows:
        generator.over_windows()
    else:
        generator.over_pixels()
    return generator.asm.finish()


class _Generator:
    def __init__(self, block: ChannelBlock, *, windows: bool) -> None:
        self.asm = asm = (Thumb2Assembler if block.thumb2 else Assembler)(
            "sparse_convolution" if windows else "sparse_pointwise",
            f"Lists the inputs that are not zero, and sums {block.channels} channels at a time "
            "over the list. Arguments: input, output, scratch, parameters, weights.",
        )
        self.block = block
        self.input, self.output, self.scratch = keep(asm, R0, R1, R2)
        self.outputs: OutputParameters[Mem] = read_parameters(asm, OutputParameters, R3)
        self.lists: ListParameters[Mem] = read_parameters(asm, ListParameters, R3)

    def over_pixels(self) -> None:
        asm, lists = self.asm, self.lists
        with asm.loop(lists.repeats, spare=R0, turns="repeats"):
            asm.ldr(_SOURCE, self.input)
            asm.ldr(R0, lists.repeat_bytes)
            asm.adds(R0, R0, _SOURCE)
            asm.str_(R0, self.input)
            asm.ldr(_LIST, self.scratch)
            asm.ldr(_INPUT_ZERO_POINT, lists.input_zero_point)
            asm.ldr(_RUN_END, lists.depth)
            asm.movs(_INDEX, 0)
            asm.movs(_SUM, 0)
            asm.ldr(R0, lists.listing_entry)
            for _ in LISTING.climb(asm, R0, _INDEX, _RUN_END):
                self._list_input()
            asm.ldr(R3, self.scratch)
            self._pixel()

    def over_windows(self) -> None:
        asm, lists = self.asm, self.lists
        self.windows: WindowParameters[Mem] = read_parameters(asm, WindowParameters, R3)
        windows = self.windows
        self.x, self.y, self.column = asm.local(), asm.local(), asm.local()
        self.last_mark, self.last_index = asm.local(), asm.local()
        marks_end = asm.local()
        asm.ldr(R0, self.scratch)
        add_word(asm, R0, windows.marks_bytes, R1)
        asm.str_(R0, marks_end)
        with asm.loop(lists.repeats, spare=R0, turns="repeats"):
            copy_word(asm, self.y, windows.y_first, R0)
            row, row_done = asm.place("row"), asm.label("row_done")
            asm.ldr(R0, windows.x_first)
            asm.str_(R0, self.x)

            tile = asm.place("tile")
            asm.comment("Start an empty list, and add a whole window.")
            asm.str_(R0, self.column)
            asm.ldr(R3, self.scratch)
            asm.ldr(_LIST, marks_end)
            asm.movs(_SUM, 0)
            asm.movs(_INDEX, 0)
            asm.stm(R3.updated, [_LIST, _SUM])
            asm.ldr(R1, windows.window_marks_bytes)

            pixel = asm.place("pixel")
            self._list_columns()
            self._pixel()
            self._step(self.x, windows.x_step, windows.x_end)
            asm.branch(row_done, "eq", taken="last pixels")
            asm.ldr(R3, self.last_mark)
            compare_word(asm, R3, marks_end, R2)
            asm.branch(tile, "eq", taken="full tiles")
            asm.comment("Carry on with the list, and add only the new columns.")
            asm.subs(R3, R3, MARK_BYTES)
            asm.ldm(R3.updated, [_LIST, _SUM])
            asm.ldr(_INDEX, self.last_index)
            asm.ldr(R1, windows.new_marks_bytes)
            asm.branch(pixel)

            asm.place(row_done)
            self._step(self.y, windows.y_step, windows.y_end)
            asm.branch(row, "ne", turns="rows of an image")
            asm.ldr(R0, self.input)
            add_word(asm, R0, lists.repeat_bytes, R1)
            asm.str_(R0, self.input)

    def _step(self, position: Mem, step: Mem, end: Mem) -> None:
        """Move a position on, leave it in r0, and compare it with its end."""
        asm = self.asm
        asm.ldr(R0, position)
        add_word(asm, R0, step, R1)
        asm.str_(R0, position)
        compare_word(asm, R0, end, R1)

    def _list_columns(self) -> None:
        """List columns, with their marks from r3 on for r1 bytes. Prepares for `_pixel`."""
        asm, lists, windows = self.asm, self.lists, self.windows
        y, column_start, column_end = Reg(8, "y"), Reg(9, "column"), Reg(10, "column's end")
        entry, marks_end, mark = Reg(11, "entry"), Reg(12, "marks' end"), LR.named("next mark")
        asm.mov(mark, R3)
        asm.adds(R3, R3, R1)
        asm.mov(marks_end, R3)
        asm.str_(R3, self.last_mark)
        copy_word(asm, entry, lists.listing_entry, R0)
        asm.ldr(_INPUT_ZERO_POINT, lists.input_zero_point)

        column, column_done = asm.place("column"), asm.label("column_done")
        asm.ldr(_RUN_END, windows.column_inputs)
        asm.adds(_RUN_END, _RUN_END, _INDEX)
        asm.mov(column_end, _RUN_END)
        asm.ldr(R0, self.column)
        asm.ldr(R1, windows.x_tap)
        asm.adds(R1, R1, R0)
        asm.str_(R1, self.column)
        compare_word(asm, R0, windows.row_bytes, R1)
        asm.branch(column_done, "hs", taken="padding columns")
        add_word(asm, R0, self.input, R1)
        asm.mov(column_start, R0)
        copy_word(asm, y, self.y, R0)

        tap, tap_done = asm.place("tap"), asm.label("tap_done")
        asm.ldr(_RUN_END, lists.depth)
        asm.adds(_RUN_END, _RUN_END, _INDEX)
        compare_word(asm, y, lists.repeat_bytes, R0)
        asm.branch(tap_done, "hs", taken="padding taps")
        asm.mov(_SOURCE, column_start)
        asm.add(_SOURCE, _SOURCE, y)
        asm.subs(_SOURCE, _SOURCE, _INDEX)
        for _ in LISTING.climb(asm, entry, _INDEX, _RUN_END):
            self._list_input()
        asm.place(tap_done)
        asm.movs(_INDEX, _RUN_END)
        add_word(asm, y, windows.y_tap, R0)
        asm.cmp(_INDEX, column_end)
        asm.branch(tap, "ne", turns="taps of a column")

        asm.place(column_done)
        asm.movs(_INDEX, _RUN_END)
        asm.mov(R3, mark)
        asm.stm(R3.updated, [_LIST, _SUM])
        asm.mov(mark, R3)
        asm.cmp(R3, marks_end)
        asm.branch(column, "ne", turns="columns of a pixel")

        asm.comment("The window starts at the mark ahead of its first column.")
        asm.str_(_INDEX, self.last_index)
        asm.ldr(R0, windows.window_marks_bytes)
        asm.subs(R3, R3, R0)
        asm.subs(R3, R3, MARK_BYTES)
        asm.ldm(R3, [R3, R6])
        asm.subs(_SUM, _SUM, R6)

    def _list_input(self) -> None:
        asm = self.asm
        asm.ldrsb(VALUE, _SOURCE[_INDEX])
        asm.subs(VALUE, VALUE, _INPUT_ZERO_POINT)
        with asm.skip_if("eq", taken="zeros"):
            asm.lsls(_OFFSET, _INDEX, self.block.row_bytes.bit_length() - 1)
            asm.adds(_SUM, _SUM, VALUE)
            asm.stm(_LIST.updated, [VALUE, _OFFSET])
        asm.adds(_INDEX, _INDEX, 1)

    def _pixel(self) -> None:
        """All outputs of the window from r3 to `_LIST`, with `_SUM`, which ends at `_INDEX`."""
        asm, block, ladder = self.asm, self.block, entries_ladder(self.block)
        whole, upper, entry, next_entry, end = R0, R1, R2, Reg(4, "next entry"), R5
        rows = Reg(6, "rows of weights"), Reg(7, "their second words")
        to_records, state = asm.local(), asm.local(6 * 4)
        asm.comment("Note what every block starts from. Offsets end where a block's rows do.")
        block.starting_values(asm, _SUM, whole, upper)
        asm.lsls(_INDEX, _INDEX, block.row_bytes.bit_length() - 1)
        asm.str_(_INDEX, to_records)
        asm.ldr(R6, self.lists.rows_bytes)
        asm.subs(R6, R6, _INDEX)
        asm.movs(end, _LIST)
        asm.movs(next_entry, R3)
        asm.subs(entry, end, next_entry)
        asm.lsrs(entry, entry, ENTRY_BYTES.bit_length() - 1)
        ladder.work_out_entry(asm, entry, R3)
        address_of(asm, R3, state)
        asm.stm(R3.updated, [whole, upper, entry, next_entry, end, R6])
        asm.ldr(RECORDS, asm.argument(4))

        top = asm.place("block")
        address_of(asm, R0, state)
        asm.ldm(R0, [whole, upper, entry, next_entry, end, R6])
        asm.adds(rows[0], R6, RECORDS)
        asm.adds(rows[1], rows[0], 4)
        block.start(asm, whole, upper)
        for _ in ladder.climb(asm, entry, next_entry, end):
            offset = WEIGHTS[block.words - 1]
            asm.ldm(next_entry.updated, [VALUE, offset])
            for weights, words in zip(WEIGHTS[: block.words], rows, strict=False):
                asm.ldr(weights, words[offset])
            block.multiply(asm)
        asm.ldr(RECORDS, to_records)
        asm.adds(RECORDS, RECORDS, rows[0])
        block.store(asm, self.outputs, self.output, top)
