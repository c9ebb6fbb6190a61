"""Multiplies a quad of channels by each two pixels of a block, and stores the eight outputs.

The two pixels lie side by side or one above the other, whichever wastes less. One that is left
over is computed together with the one before it. On a Cortex-M4 a step of two inputs takes five
loads and six `smlad`: 12 cycles for 16 MACs, or 11 where the two windows share a word (`order`).

    r0  slab    r1  widened weights    from r2 up  operands, then sums    lr  output or counter
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from smidgen.cortex_m.assembler import R2, R3, R4, Label, Mem, Reg
from smidgen.cortex_m.assembler.program import Count
from smidgen.cortex_m.kernels.access import MAX_OFFSET, MovingPointer, add_to
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.blocked.order import WordOrder
from smidgen.cortex_m.kernels.dsp.blocked.slab import Slab
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.quads import QuadFrame, Quads
from smidgen.cortex_m.kernels.geometry import Axis
from smidgen.cortex_m.kernels.loop_nest import loop_nest
from smidgen.cortex_m.kernels.outer_products import (
    HELD,
    LEAD_IN,
    OperandAddresses,
    OuterProducts,
    split_steps,
)
from smidgen.cortex_m.kernels.timing import loop_bytes
from smidgen.cortex_m.targets import Target

_INPUTS, _WEIGHTS = Reg(0, "inputs"), Reg(1, "weights")

_STEP_CYCLES = 12
_REACH = MAX_OFFSET * 3 // 4
"""Of a tile's inputs, which leaves a load's offset room for the steps that are written out."""

_WORD_BYTES = 12
"""About the code that multiplies a word of weights."""

_TILE_BYTES, _QUAD_BYTES = 300, 590
"""About the other code in the loop over the tiles, and in the loop over the quads."""

_MANY_PIXELS = 56
"""In a block of so many, fetching the code again for each quad costs less than shorter loops do."""


@dataclass(frozen=True)
class Tiles:
    """All that the routine depends on.

    Attributes:
        rows: Of a tile, which has two pixels.
        unroll: The most steps that are written out.
    """

    slab: Slab
    quads: Quads
    target: Target
    rows: int
    unroll: int = 1

    @classmethod
    def of(cls, slab: Slab, quads: Quads, target: Target) -> Tiles | None:
        """None if the two pixels lie too far apart for a load's offset."""
        both = (cls(slab, quads, target, rows).for_blocks_of(_MANY_PIXELS) for rows in (1, HELD))
        usable = [each for each in both if each._along.size >= HELD and each.apart <= _REACH]
        return min(usable, key=lambda each: each._step_cycles, default=None)

    def for_blocks_of(self, pixels: int) -> Tiles:
        """With as many steps written out as suit the core's cache."""
        others = _TILE_BYTES if pixels >= _MANY_PIXELS else _QUAD_BYTES
        words = (loop_bytes(self.target) - others) // _WORD_BYTES
        return replace(self, unroll=min(words // self.quads.width, self.quads.steps))

    def in_parts(self, most_bytes: int) -> Tiles:
        """With the weights widened in parts of up to so many bytes, if the window allows."""
        size, quads = self.order.loops[0].size, self.quads
        fewest = ceil_div(quads.widened_bytes, most_bytes)
        divisors = [n for n in range(1, 3 * fewest) if size % n == 0]
        parts = next((n for n in divisors if n >= fewest), divisors[-1])
        return replace(self, quads=replace(quads, steps=quads.steps // parts, parts=parts))

    def partial_sum_bytes(self, rows: int) -> int:
        """What a block of so many rows keeps from one part of the windows to the next."""
        tiles = ceil_div(rows, self.rows) * ceil_div(self.slab.geometry.columns.size, self.columns)
        return tiles * 4 * HELD * self.quads.width if self.quads.parts > 1 else 0

    @property
    def columns(self) -> int:
        return HELD // self.rows

    @property
    def apart(self) -> int:
        """The bytes in the slab from one pixel's window to the other's."""
        return self.slab.row_step if self.rows > 1 else self.slab.column_step

    @cached_property
    def order(self) -> WordOrder:
        if self.target.pipeline.dual_issue:  # its loads run beside the multiplies
            return WordOrder(tuple(self.slab.window))
        return WordOrder.sharing(self.slab.window, self.apart, self.unroll, _REACH)

    @property
    def _along(self) -> Axis:
        return self.slab.geometry.rows if self.rows > 1 else self.slab.geometry.columns

    @property
    def _step_cycles(self) -> float:
        """About those for two pixels that are not computed twice."""
        size = self._along.size
        return (_STEP_CYCLES - self.order.shared(self.apart)) * (size + size % HELD) / size

    def counts(self, blocks: Sequence[range]) -> dict[str, float]:
        """What the branches of `QuadTileWriter` name, for these blocks of output rows."""
        whole = sum(len(block) // self.rows for block in blocks)
        odd = sum(len(block) % self.rows for block in blocks)
        return {
            "more rows": (whole - len(blocks)) / (whole + odd),
            "no odd row": len(blocks) / (len(blocks) + odd),
        }


class QuadTileWriter:
    """Emits the loops over a block's tiles and over their windows.

    Attributes:
        first_output: Where the routine keeps the address of the quad in the block's first pixel.
        partial_sums: Likewise that of the sums of the windows' earlier parts.
    """

    def __init__(self, asm: DspAssembler, tiles: Tiles, frame: QuadFrame, slab_start: Mem) -> None:
        self._asm, self._tiles, self._frame, self._slab_start = asm, tiles, frame, slab_start
        self._slab, self._geometry, self._quads = tiles.slab, tiles.slab.geometry, tiles.quads
        self._products = OuterProducts(asm, tiles.target, tiles.quads.width)
        self.first_output, self._last_row, self._last_column = (asm.local() for _ in range(3))
        if tiles.quads.parts > 1:
            self.partial_sums, self._next_sums, self._parts_left = (asm.local() for _ in range(3))
        self._looped = tiles.quads.steps > self._tiles.unroll
        free = None if self._looped else self._products.counter
        self._output: Reg | Mem = free.named("output") if free else asm.local()
        self._row_steps = self._slab.row_step, self._geometry.output_row_bytes
        self._column_steps = self._slab.column_step, self._geometry.output_pixel_bytes
        self._apart = self._row_steps if tiles.rows > 1 else self._column_steps

    def start_block(self, rows: Reg) -> None:
        """Note where the last tiles start in a block of so many rows. Uses r3 and r4."""
        asm, step = self._asm, self._slab.row_step
        asm.ldr(R3, self._slab_start)
        asm.constant(R4, step)
        asm.mla(R3, rows, R4, R3)
        asm.add_constant(R3, R3, -self._tiles.rows * step - LEAD_IN)
        asm.str_(R3, self._last_row)

    def compute_quad(self) -> None:
        """Widen the next quad's weights, and store its outputs for the whole block."""
        asm, quads = self._asm, self._quads
        if quads.parts == 1:
            quads.widen(asm, self._frame)
            self._multiply_block()
            return
        size, (step,) = self._tiles.order.loops[0]

        def move_windows(distance: int) -> None:
            for place in self._slab_start, self._last_row:
                add_to(asm, place, distance, R2)

        with asm.loop(self._parts_left, quads.parts, spare=R2):
            quads.widen(asm, self._frame)
            asm.ldr(R2, self.partial_sums)
            asm.str_(R2, self._next_sums)
            self._multiply_block()
            move_windows(size * step // quads.parts)
        move_windows(-size * step)

    def _multiply_block(self) -> None:
        asm, tiles, width = self._asm, self._tiles, self._geometry.columns.size
        asm.comment("multiply them by two pixels at a time")
        asm.ldr(_INPUTS, self._slab_start)
        asm.ldr(_WEIGHTS, self._frame.widened)
        asm.ldr(R2, self.first_output)
        asm.add_constant(_INPUTS, _INPUTS, -LEAD_IN)
        asm.add_constant(_WEIGHTS, _WEIGHTS, -LEAD_IN)
        asm.move(self._output, R2)
        down = [tiles.rows * step for step in self._row_steps]
        top = asm.place("rows")
        if width == tiles.columns:
            self._tile(down[0], down[1], self._last_row)
        else:
            self._along_row()
            self._move([a - width * b for a, b in zip(down, self._column_steps, strict=True)])
            asm.ldr(R2, self._last_row)
            asm.cmp(_INPUTS, R2)
        asm.branch(top, "ls", taken="more rows")
        if self._geometry.rows.size % tiles.rows:
            self._back_up_if_odd(top, self._last_row, self._row_steps, "no odd row")

    def _along_row(self) -> None:
        asm, width, columns = self._asm, self._geometry.columns.size, self._tiles.columns
        asm.add_constant(R2, _INPUTS, (width - columns) * self._slab.column_step)
        asm.str_(R2, self._last_column)
        top = asm.place("columns")
        input_step, output_step = (columns * step for step in self._column_steps)
        self._tile(input_step, output_step, self._last_column)
        asm.branch(top, "ls", taken=(width // columns - 1) / ceil_div(width, columns))
        if width % columns:
            self._back_up_if_odd(top, self._last_column, self._column_steps, 0.5)

    def _back_up_if_odd(self, top: Label, last: Mem, steps: Sequence[int], done: Count) -> None:
        """If one pixel is left, step back by one and run the loop once more."""
        asm = self._asm
        asm.ldr(R2, last)
        asm.add_constant(R2, R2, steps[0])
        asm.cmp(_INPUTS, R2)
        with asm.skip_if("ne", taken=done):
            self._move([-step for step in steps])
            asm.branch(top)

    def _move(self, steps: Sequence[int]) -> None:
        self._asm.add_constant(_INPUTS, _INPUTS, steps[0])
        add_to(self._asm, self._output, steps[1], R2)

    def _tile(self, input_step: int, output_step: int, last: Mem) -> None:
        """Compute a tile and move on. The flags then compare the next tile with `last`."""
        asm, products, quads = self._asm, self._products, self._quads
        # A loop's last load moves the pointer for free if it is of the first pixel.
        pixels = [1, 0] if self._looped else [0, 1]
        moved = self._multiply_window([pixel * self._apart[0] for pixel in pixels], input_step)

        def move_on() -> None:
            end = asm.fetch(last, "last tile")
            asm.add_constant(_INPUTS, _INPUTS, input_step - moved[0])
            asm.add_constant(_WEIGHTS, _WEIGHTS, -moved[1])
            asm.cmp(_INPUTS, end)

        if quads.parts == 1:
            with asm.scheduled(products.spare):
                self._store(pixels, output_step)
                move_on()
            return
        self._carry_sums()
        with asm.skip_if("ne", taken=1 - 1 / quads.parts), asm.scheduled(products.spare):
            self._store(pixels, output_step)
        with asm.scheduled(products.spare):
            move_on()

    def _carry_sums(self) -> None:
        """Add the earlier parts' sums and keep the result. The flags say "eq" in the last part."""
        asm, parts = self._asm, self._quads.parts
        sums = [total for pair in self._products.sums for total in pair]
        pointer, parts_left, *pool = self._products.spare
        asm.comment("add the sums of the windows' earlier parts")
        asm.ldr(pointer, self._next_sums)
        asm.ldr(parts_left, self._parts_left)
        asm.compare(parts_left, parts, pool[0])
        with asm.skip_if("eq", taken=1 / parts), asm.scheduled(pool):
            for index, total in enumerate(sums):
                asm.add(total, total, asm.fetch(pointer[4 * index], "earlier sum"))
        asm.write(pointer, sums)
        asm.str_(pointer, self._next_sums)
        asm.cmp(parts_left, 1)

    def _store(self, pixels: Sequence[int], output_step: int) -> None:
        """In `scheduled` code. `pixels` says which pixel each held operand was of."""
        asm, products, quads = self._asm, self._products, self._quads
        asm.comment("separate the sums, rescale and store")
        addend = asm.fetch(self._frame.addend, "addend")
        pointer = self._output
        if isinstance(pointer, Mem):
            pointer = asm.fetch(pointer, "output")
        multiplier = asm.fetch(self._frame.record + 4 * quads.width, "multiplier")
        sums = quads.separated(
            asm, [[pair[pixels.index(p)] for pair in products.sums] for p in range(HELD)]
        )
        output = MovingPointer(asm, pointer)
        for channel in range(quads.used):
            if channel:
                place = self._frame.record + 4 * (quads.width + channel)
                multiplier = asm.fetch(place, "multiplier")
            for pixel in range(HELD):
                total = sums[pixel][channel]
                quads.scaling.apply(asm, total, multiplier, addend, quads.extra_bits)
                offset = pixel * self._apart[1] + channel * quads.scaling.width
                quads.scaling.store(asm, total, output.at(offset, then=output_step))
        output.move_to(output_step)
        asm.move(self._output, pointer)

    def _multiply_window(self, pixels: Sequence[int], input_step: int) -> Sequence[int]:
        """Sum the windows at these offsets, and return how far that moves inputs and weights."""
        asm, products, step_bytes = self._asm, self._products, 4 * self._quads.width
        counter = products.counter or asm.local()

        def multiply(offsets: Sequence[int], moves: Sequence[int], *, first: bool = False) -> None:
            steps = [
                OperandAddresses(
                    [_INPUTS[LEAD_IN + pixel + offset] for pixel in pixels],
                    [_WEIGHTS[LEAD_IN + index * step_bytes + at] for at in range(0, step_bytes, 4)],
                )
                for index, offset in enumerate(offsets)
            ]
            pointers = dict(zip((_INPUTS, _WEIGHTS), moves, strict=True))
            products.emit(steps, pointers, "last sums" if first else None)

        order, unroll = self._tiles.order.part(self._quads.parts), self._tiles.unroll
        *outer, (count, (step,)) = order.loops
        # Starting from the last sums takes a head before the loop, which needs room of its own.
        from_last_sums = not self._looped or not (outer or 2 * len(order.taps) > unroll)
        for index, pair in enumerate(products.sums):
            for total in pair[-1:] if from_last_sums else pair:
                asm.ldr(total, self._frame.record + 4 * index)
        if not self._looped:
            multiply(order.offsets, (input_step, 0), first=True)
            return input_step, 0

        unit = list(order.taps)
        while outer and len(unit) * count <= unroll:  # whole runs are written out
            unit = [start + offset for start in range(0, count * step, step) for offset in unit]
            count, (step,) = outer.pop()
        most = unroll // len(unit)
        head, size, turns = split_steps(count, most) if from_last_sums else _split(count, most)

        def units(number: int, *, first: bool = False) -> None:
            offsets = [index * step + offset for index in range(number) for offset in unit]
            multiply(offsets, (number * step, len(offsets) * step_bytes), first=first)

        def run() -> list[int]:
            if head:
                units(head, first=from_last_sums)
            with asm.loop(counter, turns, spare=products.spare[0]):
                units(size)
            return [count * step]

        (moved,) = loop_nest(asm, outer, [_INPUTS], run, spare=products.spare[0])
        return moved, self._quads.widened_bytes


def _split(count: int, most: int) -> tuple[int, int, int]:
    """Like `split_steps`, for sums that are started already."""
    splits = ((count % size, size, count // size) for size in range(1, min(count, most) + 1))
    fitting = (split for split in splits if split[0] + split[1] <= most)
    return min(fitting, key=lambda split: (split[2], split[0] + split[1]))
