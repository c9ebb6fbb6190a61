"""Computes one channel of a depthwise convolution from its plane, in blocks along each line.

r0  plane    r1  widened weights    from r2 up  operands    from lr down  sums, then counters
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

from smidgen.cortex_m.assembler import R2, Mem, Reg
from smidgen.cortex_m.kernels.access import MAX_OFFSET, MovingPointer, add_to
from smidgen.cortex_m.kernels.dsp.depthwise.plane import Plane
from smidgen.cortex_m.kernels.dsp.depthwise.sliding import OutputBlock, WindowRow
from smidgen.cortex_m.kernels.dsp.instructions import FREE_REGISTERS, DspAssembler
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.geometry import Axis

PLANE, WEIGHTS = Reg(0, "plane"), Reg(1, "widened weights")

_LEAST_OPERANDS = 4
_RESCALE_BYTES, _LOOP_BYTES = 12, 28
_BLOCK_CYCLES, _ROW_LOOP_CYCLES = 12, 7
_BLOCK_OVERHEAD = 4
"""About what a block costs beside its multiplies and loads, for each row of the window."""


@dataclass(frozen=True)
class Lines:
    """How a plane's outputs divide into lines and blocks.

    Attributes:
        longest: The most outputs of a block.
        unrolled: For how many of a line's `blocks` the window's rows are written out, not looped.
    """

    plane: Plane
    longest: int
    unrolled: int = 0

    @property
    def along(self) -> Axis:
        return self.plane.geometry.rows if self.plane.upright else self.plane.geometry.columns

    @property
    def across(self) -> Axis:
        return self.plane.geometry.columns if self.plane.upright else self.plane.geometry.rows

    @property
    def length(self) -> int:
        """The outputs of a line."""
        return self.plane.band if self.plane.upright else self.along.size

    @property
    def count(self) -> int:
        return self.across.size if self.plane.upright else self.plane.band

    @cached_property
    def row(self) -> WindowRow:
        return WindowRow(self.along.kernel, self.along.stride, self.along.dilation)

    @property
    def row_bytes(self) -> int:
        """Of the widened weights of one row of the window."""
        return 4 * len(self.row.words)

    @property
    def weight_bytes(self) -> int:
        return self.across.kernel * self.row_bytes

    @property
    def row_step(self) -> int:
        """In the plane, from one row of the window to the next."""
        return self.across.dilation * self.plane.line_bytes

    @property
    def reachable(self) -> bool:
        """Whether a block's loads can hold their offsets."""
        rows = self.across.kernel if self.unrolled else 1
        inputs = (rows - 1) * self.row_step + 2 * (
            self.longest * self.along.stride + self.along.reach
        )
        return max(inputs, rows * self.row_bytes) <= MAX_OFFSET

    @property
    def blocks(self) -> list[tuple[OutputBlock, int]]:
        """A line's blocks, each with how often it repeats."""
        return _blocks(self.row, self.length, self.longest)

    @property
    def code_bytes(self) -> int:
        """About those of the loops over the lines."""
        total = 0
        for index, (block, _) in enumerate(self.blocks):
            rows = self.across.kernel if index < self.unrolled else 1
            multiplying = 4 * block.instructions - 3 * block.loads // 2  # most loads are short
            total += rows * multiplying + _RESCALE_BYTES * block.outputs + _LOOP_BYTES
        return total

    @property
    def rough_cost(self) -> float:
        """About the cycles of an output, to choose between directions and between forms."""
        total, rows = 0.0, self.across.kernel
        for index, (block, turns) in enumerate(self.blocks):
            looped = index >= self.unrolled and rows > 1
            looping = rows * _ROW_LOOP_CYCLES + block.outputs if looped else 0
            total += turns * (rows * _row_cycles(block) + looping + _BLOCK_CYCLES)
        return total / self.length


@cache
def _block(row: WindowRow, outputs: int) -> OutputBlock:
    return OutputBlock(row, outputs)


@cache
def _blocks(row: WindowRow, length: int, longest: int) -> list[tuple[OutputBlock, int]]:
    """Equal blocks and a shorter last one. Each must start on a word of the line."""
    options = []
    for size in range(1, min(length, longest) + 1):
        turns, rest = divmod(length, size)
        blocks = [(_block(row, size), turns), *([(_block(row, rest), 1)] if rest else [])]
        fits = all(block.outputs + block.registers <= len(FREE_REGISTERS) for block, _ in blocks)
        if fits and (size == length or size * row.stride % 2 == 0):
            options.append(blocks)
    return min(options, key=_cost, default=[])


def _cost(blocks: list[tuple[OutputBlock, int]]) -> float:
    return sum(turns * (_row_cycles(block) + _BLOCK_OVERHEAD) for block, turns in blocks)


def _row_cycles(block: OutputBlock) -> float:
    """Where the words hardly fit the registers, nearly each load is a burst of its own."""
    spare = len(FREE_REGISTERS) - block.outputs - block.registers
    return block.instructions + block.loads / (2 + spare)


class ChannelFrame:
    """What the routine keeps on the stack about the channel."""

    def __init__(self, asm: DspAssembler) -> None:
        self.bias, self.multiplier, self.addend = asm.local(), asm.local(), asm.local()


class LineWriter:
    """Emits the loops over a plane's lines, their blocks and the window's rows."""

    def __init__(
        self, asm: DspAssembler, lines: Lines, frame: ChannelFrame, scaling: Scaling
    ) -> None:
        self._asm, self._lines, self._frame, self._scaling = asm, lines, frame, scaling
        geometry, (block, turns) = lines.plane.geometry, lines.blocks[0]
        steps = geometry.output_pixel_bytes, geometry.output_row_bytes
        self._output_step, self._line_step = steps[::-1] if lines.plane.upright else steps
        free = list(FREE_REGISTERS)
        self._sums = [free.pop().named("sum") for _ in range(block.outputs)]
        operands = max(_LEAST_OPERANDS, *(each.registers + 1 for each, _ in lines.blocks))

        def place(role: str, *, needed: bool = True) -> Reg | Mem:
            """The innermost are asked for first, and get the registers that are left."""
            spare = len(free) > operands + asm.dual_issue
            return free.pop().named(role) if needed and spare else asm.local()

        self._rows_left = place("rows left", needed=lines.across.kernel > 1 and not lines.unrolled)
        self._output = place("output")
        self._blocks_left = place("blocks left", needed=turns > 1)
        self._lines_left = place("lines left", needed=lines.count > 1)
        self._pool = free

    def emit(self) -> None:
        """Compute from `PLANE` and `WEIGHTS`, into the address in r2."""
        asm, lines = self._asm, self._lines
        asm.move(self._output, R2)
        one_row = lines.across.kernel == 1
        line_steps = lines.across.stride * lines.plane.line_bytes, self._line_step
        with asm.loop(self._lines_left, lines.count, spare=R2):
            moved = 0, 0
            for index, (block, turns) in enumerate(lines.blocks):
                steps = 2 * block.outputs * lines.along.stride, block.outputs * self._output_step
                if index == len(lines.blocks) - 1 and turns == 1:  # on to the next line at once
                    steps = line_steps[0] - moved[0], line_steps[1] - moved[1]
                with asm.loop(self._blocks_left, turns, spare=R2):
                    self._block(block, *steps, unrolled=index < lines.unrolled or one_row)
                moved = moved[0] + turns * steps[0], moved[1] + turns * steps[1]
            if moved != line_steps and lines.count > 1:
                asm.add_constant(PLANE, PLANE, line_steps[0] - moved[0])
                add_to(asm, self._output, line_steps[1] - moved[1], R2)

    def _block(
        self, block: OutputBlock, plane_step: int, output_step: int, *, unrolled: bool
    ) -> None:
        asm, lines, sums = self._asm, self._lines, self._sums[: block.outputs]
        rows, rows_left = lines.across.kernel, self._rows_left
        pool = [*self._pool, *self._sums[block.outputs :]]  # a shorter block has more registers
        if isinstance(rows_left, Mem) and not unrolled and len(pool) > len(self._pool):
            rows_left = pool.pop().named("rows left")
        asm.comment(f"multiply a block of {block.outputs}, starting from the bias")
        if unrolled:
            with asm.scheduled(pool):
                asm.ldr(sums[-1], self._frame.bias)
                for row in range(rows):
                    line, weights = (PLANE, row * lines.row_step), (WEIGHTS, row * lines.row_bytes)
                    block.multiply(asm, line, weights, sums, None if row else sums[-1])
                self._store(sums, plane_step, output_step)
            return
        asm.ldr(sums[0], self._frame.bias)
        for total in sums[1:]:
            asm.mov(total, sums[0])
        with asm.loop(rows_left, rows, spare=R2), asm.scheduled(pool):
            block.multiply(asm, (PLANE, 0), (WEIGHTS, 0), sums)
            asm.add_constant(PLANE, PLANE, lines.row_step)
            asm.add_constant(WEIGHTS, WEIGHTS, lines.row_bytes)
        with asm.scheduled(pool):
            self._store(sums, plane_step - rows * lines.row_step, output_step)
            asm.add_constant(WEIGHTS, WEIGHTS, -lines.weight_bytes)

    def _store(self, sums: list[Reg], plane_step: int, output_step: int) -> None:
        asm, scaling, pointer = self._asm, self._scaling, self._output
        asm.comment("rescale and store")
        multiplier = asm.fetch(self._frame.multiplier, "multiplier")
        addend = asm.fetch(self._frame.addend, "addend")
        if isinstance(pointer, Mem):
            pointer = asm.fetch(pointer, "output")
        output = MovingPointer(asm, pointer)
        for index, total in enumerate(sums):
            scaling.apply(asm, total, multiplier, addend)
            scaling.store(asm, total, output.at(index * self._output_step))
        output.move_to(output_step)
        asm.move(self._output, pointer)
        asm.add_constant(PLANE, PLANE, plane_step)
