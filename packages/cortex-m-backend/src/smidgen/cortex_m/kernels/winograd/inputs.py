"""Visits the tiles, and transforms their inputs: first along the rows, then down the columns.

Two channels share a word and are transformed by plain 32-bit additions, which can shift an
operand for free. Such a word is `65536 * high + low`, and its halves are the two values only if
`low` is not negative. So the codes are made unsigned, and the low halves of the four inputs in the
bottom right corner get `LIFT` added, which raises all 36 results by just that. The biases of the
four outputs that see those inputs make up for it.

Until the weights are transformed their place in scratch is free. It holds the rows between the two
passes, and behind them a copy of any tile that reaches into the padding.

    r0  source    r1  target    r12  a mask or an offset    lr  counter
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R2,
    R4,
    R5,
    R6,
    R12,
    Label,
    Mem,
    Reg,
    Shifted,
    registers,
)
from smidgen.cortex_m.kernels.access import MovingPointer, set_constant
from smidgen.cortex_m.kernels.dsp import staging
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.geometry import Axis
from smidgen.cortex_m.kernels.packing import in_each_lane
from smidgen.cortex_m.kernels.winograd.plan import (
    LIFT,
    POSITIONS,
    TILE,
    WINDOW,
    Frame,
    WinogradPlan,
)

_SOURCE, _TARGET = Reg(0, "source"), Reg(1, "transformed")
_UNSIGNED, _COUNTER = Reg(12, "to unsigned"), LR.named("lines left")
_POOL = registers("", 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)

_HALVES = 2
"""A word of four codes makes two words: its even and its odd channels."""

_ROW_BYTES = 4 * _HALVES * WINDOW
_HALFWAY_BYTES = WINDOW * _ROW_BYTES
"""Of one row, and of all rows, between the passes."""


def border(plan: WinogradPlan) -> staging.Rectangle:
    """The copy of a tile's inputs with their padding."""
    geometry = plan.geometry
    rows = staging.Side(WINDOW, geometry.input_row_bytes, geometry.input_image_bytes)
    columns = staging.Side(WINDOW, geometry.depth, geometry.input_row_bytes)
    return staging.Rectangle(rows, columns, geometry.depth, geometry.depth % 4 == 0)


class TileWalk:
    """Emits the visit of the tiles in the order of `WinogradPlan.tiles`."""

    def __init__(self, asm: DspAssembler, plan: WinogradPlan, frame: Frame) -> None:
        self._asm, self._plan, self._frame = asm, plan, frame
        self._corner = staging.Corner(asm)
        self._output, self._row, self._column = asm.local(), asm.local(), asm.local()
        self._slot, self._source, self._target, self._row_step = (asm.local() for _ in range(4))

    def start(self, image: Reg, output: Reg) -> None:
        """Stand at the first tile. Uses r4."""
        self._asm.str_(image, self._corner.image)
        self._asm.str_(output, self._output)
        set_constant(self._asm, self._row, 0, R4)
        self._asm.str_(R4, self._column)

    def transform_group(self) -> None:
        """Fill the frame's group from the next tiles."""
        asm, plan = self._asm, self._plan
        asm.ldr(R0, self._frame.group)
        asm.str_(R0, self._slot)
        with asm.loop(asm.local(), plan.group, spare=R0):
            self._locate()
            with asm.loop(asm.local(), plan.words // _HALVES, spare=R2):
                self._along_rows()
                self._down_columns()
            self._advance()

    def _locate(self) -> None:
        """Note the tile's output in its slot, and find its inputs and their place in the group."""
        asm, plan, geometry = self._asm, self._plan, self._plan.geometry
        row, column, address, spare = Reg(2, "row"), Reg(3, "column"), R4, R5
        asm.comment("find the tile's outputs and inputs")
        asm.ldrd(row, column, self._row)
        asm.ldr(address, self._output)
        down, across = geometry.output_row_bytes, geometry.output_pixel_bytes
        for position, step in (row, down), (column, across):
            asm.constant(spare, step)
            asm.mla(address, position, spare, address)
        asm.ldr(_TARGET, self._slot)
        asm.str_(address, _TARGET.post(4))
        asm.str_(_TARGET, self._slot)
        asm.add_constant(_TARGET, _TARGET, plan.address_bytes - 4)
        asm.str_(_TARGET, self._target)
        axes = (
            (row, geometry.rows, geometry.input_row_bytes),
            (column, geometry.columns, geometry.depth),
        )
        for position, axis, step in axes:
            asm.add_constant(position, position, -axis.before)
            asm.constant(spare, step)
            asm.mul(position, position, spare)
        copied, located = asm.label("border"), asm.label("located")
        self._branch_if_outside(copied, axes)
        asm.ldr(_SOURCE, self._corner.image)
        asm.add(_SOURCE, _SOURCE, row)
        asm.add(_SOURCE, _SOURCE, column)
        asm.constant(spare, geometry.input_row_bytes)
        asm.place(located)
        asm.str_(_SOURCE, self._source)
        asm.str_(spare, self._row_step)
        if plan.has_borders:
            with asm.subroutine(copied, returns=False):
                asm.strd(column, row, self._corner.column)
                self._scratch_at(staging.TARGET, _HALFWAY_BYTES)
                border(plan).emit(asm, self._corner, plan.padding_share)
                self._scratch_at(_SOURCE, _HALFWAY_BYTES)
                asm.constant(spare, WINDOW * geometry.depth)
                asm.branch(located)

    def _branch_if_outside(self, target: Label, axes: Sequence[tuple[Reg, Axis, int]]) -> None:
        """The comparisons are unsigned, so each catches both ends of its axis."""
        asm, plan = self._asm, self._plan
        if any(axis.extent < WINDOW for _, axis, _ in axes):
            asm.branch(target)
        elif plan.has_borders:
            for position, axis, step in axes:
                asm.compare(position, (axis.extent - WINDOW) * step, R6)
                asm.branch(target, "hi", taken=1 - (1 - plan.border_share) ** (1 / len(axes)))

    def _scratch_at(self, pointer: Reg, offset: int) -> None:
        self._asm.ldr(pointer, self._frame.scratch)
        self._asm.add_constant(pointer, pointer, offset)

    def _advance(self) -> None:
        """The last tile of a row, and the last row, overlap the one before. The last tile stays."""
        asm, geometry = self._asm, self._plan.geometry
        row, column, last = Reg(2, "row"), Reg(3, "column"), R4
        done, tiles = asm.label("advanced"), self._plan.tiles

        def step_unless_last(position: Reg, axis: Axis, otherwise: Label, share: float) -> None:
            asm.constant(last, max(0, axis.size - TILE))
            asm.cmp(position, last)
            asm.branch(otherwise, "eq", taken=share)
            asm.adds(position, position, TILE)
            asm.cmp(position, last)
            asm.when("hi", "mov", position, last)

        row_ends = sum(tile[1] == tiles[-1][1] for tile in tiles)
        asm.comment("on to the next tile")
        asm.ldrd(row, column, self._row)
        next_row = asm.label("next_row")
        step_unless_last(column, geometry.columns, next_row, row_ends / len(tiles))
        asm.branch(done)
        asm.place(next_row)
        step_unless_last(row, geometry.rows, done, tiles.count(tiles[-1]) / row_ends)
        asm.movs(column, 0)
        asm.place(done)
        asm.strd(row, column, self._row)

    def _along_rows(self) -> None:
        asm, plan = self._asm, self._plan
        asm.comment("transform four channels along the rows")
        asm.ldr(_SOURCE, self._source)
        asm.ldr(_TARGET, self._frame.scratch)
        asm.adds(R2, _SOURCE, 4)
        asm.str_(R2, self._source)
        asm.constant(_UNSIGNED, in_each_lane(0x80 if plan.dsp else 0xFF, 2))
        with asm.loop(_COUNTER, WINDOW), asm.scheduled(_POOL):
            words: dict[int, Reg] = {}

            def codes(column: int, odd: int) -> Reg:
                # Registers are short, so the two words that are used once are loaded twice.
                if column not in words or column in (0, WINDOW - 1):
                    words[column] = asm.fetch(_SOURCE[column * plan.geometry.depth], "codes")
                    if not plan.dsp:
                        asm.eor(words[column], words[column], in_each_lane(0x80, 1))
                value, word = asm.value("inputs"), words[column].ror(8 * odd)
                (asm.sxtab16 if plan.dsp else asm.and_)(value, _UNSIGNED, word)
                return value

            _transform_halves(asm, codes, lambda column, odd: _TARGET[4 * (_HALVES * column + odd)])
            asm.add(_SOURCE, _SOURCE, asm.fetch(self._row_step, "row step"))
            asm.add_constant(_TARGET, _TARGET, _ROW_BYTES)

    def _down_columns(self) -> None:
        asm, plan = self._asm, self._plan
        half_bytes = 4 * plan.group
        asm.comment("transform them down the columns")
        asm.ldr(_SOURCE, self._frame.scratch)
        asm.ldr(_TARGET, self._target)
        with asm.loop(_COUNTER, WINDOW), asm.scheduled([*_POOL, R12]):
            target = MovingPointer(asm, _TARGET)

            def lifted(row: int, odd: int) -> Reg:
                value = asm.fetch(_SOURCE[row * _ROW_BYTES + 4 * odd], "inputs")
                if row >= TILE:  # along the row, the lift of the last two columns is on all six
                    asm.add(value, value, LIFT)
                return value

            _transform_halves(
                asm, lifted, lambda row, odd: target.at(row * plan.input_bytes + odd * half_bytes)
            )
            target.move_to(WINDOW * plan.input_bytes)
            asm.add_constant(_SOURCE, _SOURCE, 4 * _HALVES)
        asm.add_constant(_TARGET, _TARGET, _HALVES * half_bytes - POSITIONS * plan.input_bytes)
        asm.str_(_TARGET, self._target)


def _transform_halves(
    asm: DspAssembler, inputs: Callable[[int, int], Reg], places: Callable[[int, int], Mem]
) -> None:
    """The even channels and then the odd ones. The functions take a position and 0 or 1."""
    for odd in range(_HALVES):
        _transform(asm, inputs, places, odd)


def _transform(
    asm: DspAssembler,
    inputs: Callable[[int, int], Reg],
    places: Callable[[int, int], Mem],
    odd: int,
) -> None:
    """Six inputs to six results, in `scheduled` code. At most five values are alive at once."""

    def plus(left: Reg, right: Reg | Shifted) -> Reg:
        asm.add(result := asm.value("inputs"), left, right)
        return result

    def minus(left: Reg, right: Reg | Shifted) -> Reg:
        asm.sub(result := asm.value("inputs"), left, right)
        return result

    def store(index: int, value: Reg) -> None:
        asm.str_(value, places(index, odd))

    d2, d4 = inputs(2, odd), inputs(4, odd)
    c, a = minus(d4, d2), minus(d4, d2.lsl(2))
    store(0, plus(c, minus(inputs(0, odd), d2).lsl(2)))
    d1, d3 = inputs(1, odd), inputs(3, odd)
    e, b = minus(d3, d1), minus(d3, d1.lsl(2))
    store(1, plus(a, b))
    store(2, minus(a, b))
    store(3, plus(c, e.lsl(1)))
    store(4, minus(c, e.lsl(1)))
    store(5, minus(minus(inputs(5, odd), d3), e.lsl(2)))
