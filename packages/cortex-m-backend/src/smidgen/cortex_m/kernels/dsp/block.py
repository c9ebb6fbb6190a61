"""One channel of a depthwise convolution, over a staged block of pixels.

The window slides along a line of outputs with the weights in registers, so an input is loaded once
for all taps along the line. Two neighbouring rows of taps share an `smlad`. A 3x3 window costs 4
instructions of loading, 6 of multiplying and 3 of rescaling per output.

A small window stays in registers whole, and a sum's register is free again once it is stored, so
a block can be long. A larger one takes several passes, with all of the block's sums live.

    r0  staged input    r2-r3  inputs; between passes r2 is the stream
    r1  output          r4-lr  as they come free: bias, weights, multiplier, addend, sums
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R0, R1, R2, R3, Reg
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.dsp.instructions import Cursor, DspAssembler, registers
from smidgen.cortex_m.kernels.dsp.scaling import Scaling

INPUT, OUTPUT, STREAM = R0.named("staged"), R1.named("output"), R2.named("stream")
_OPERANDS = R2.named("inputs"), R3.named("inputs")
_POOL = registers("", 4, 5, 6, 7, 8, 9, 10, 11, 12, 14)
_RESCALING_REGISTERS = 2


class Direction(NamedTuple):
    """A block along its lines, or across them. Positions count staged cells.

    Attributes:
        cells: The positions that are staged; any other is padding.
        cell_bytes: From one staged position to the next.
        output_bytes: From one output to the next.
    """

    outputs: int
    taps: int
    stride: int
    dilation: int
    cells: range
    cell_bytes: int
    output_bytes: int

    def position(self, output: int, tap: int) -> int:
        return output * self.stride + tap * self.dilation


class _Strand(NamedTuple):
    """Some taps along the line, in one row of the window or in two."""

    rows: range
    taps: range

    @property
    def weight_registers(self) -> int:
        return ceil_div(len(self.rows) * len(self.taps), 2)


_Pass = tuple[_Strand, ...]


class BlockFrame:
    """What a block keeps on the stack."""

    def __init__(self, asm: DspAssembler) -> None:
        self.stream = asm.local()
        self.stream_end = asm.local()
        self.addend = asm.local()
        self.zero_points = asm.local()


@dataclass(frozen=True)
class Block:
    """Lines of outputs, which may run along the image's rows or its columns.

    Attributes:
        width: The bytes of an input element.
    """

    along: Direction
    across: Direction
    width: int

    @cached_property
    def _streaming(self) -> bool:
        """Whether the whole window fits in registers beside the sums that it overlaps."""
        weights = sum(strand.weight_registers for strand in self._strands(self.along.taps))
        live = max(1, ceil_div(self.along.position(0, self.along.taps - 1), self.along.stride))
        fits = 1 + weights + _RESCALING_REGISTERS + live <= len(_POOL)
        return fits and self.across.taps < 2 * len(_OPERANDS)

    def _strands(self, longest: int) -> list[_Strand]:
        rows, taps = range(self.across.taps), range(self.along.taps)
        length = ceil_div(len(taps), ceil_div(len(taps), longest))
        return [
            _Strand(rows[row : row + 2], taps[tap : tap + length])
            for row in rows[::2]
            for tap in taps[::length]
        ]

    @cached_property
    def _passes(self) -> list[_Pass]:
        if self._streaming:
            return [tuple(self._strands(self.along.taps))]
        # The last pass also holds what rescaling needs, so it should have three weights at most.
        longest = 6 if self.across.taps == 1 else 5 if self.across.taps % 2 else 3
        return [(strand,) for strand in self._strands(longest)]

    @property
    def feasible(self) -> bool:
        """Whether the registers suffice."""
        needs = [_weight_registers(each) for each in self._passes]
        needs[-1] += _RESCALING_REGISTERS
        return self._streaming or self.along.outputs * self.across.outputs + max(needs) <= len(
            _POOL
        )

    @cached_property
    def instructions(self) -> int:
        """About how many one channel takes."""
        count = 3 * self.along.outputs * self.across.outputs + 6
        for strands in self._passes:
            count += 3 + _weight_registers(strands)
            for strand in strands:
                loads = sum(
                    2 * len(strand.rows) - 1 if position in self.along.cells else 1
                    for position in self._positions([strand])
                )
                count += self.across.outputs * (loads + self.along.outputs * len(strand.taps))
        return count

    def _positions(self, strands: Sequence[_Strand]) -> list[int]:
        outputs = range(self.along.outputs)
        return sorted({self.along.position(o, t) for s in strands for t in s.taps for o in outputs})

    def pack(self, weights: Tensor, biases: Tensor, multipliers: Tensor) -> Tensor:
        """Each channel's words in the order of use. `weights` is `[channel, across, along]`."""
        parts = [biases[:, None]]
        for strands in self._passes:
            halves = [
                _padded(weights[:, rows.start : rows.stop, taps.start : taps.stop].mT.flatten(1), 2)
                for rows, taps in strands
            ]
            quads = _padded(torch.cat(halves, 1), 4).unflatten(1, (-1, 2, 2))
            parts.append(quads.mT.contiguous().view(torch.uint8).flatten(1).view(torch.int32))
        return torch.cat([*parts, multipliers[:, None]], 1)

    @property
    def channel_bytes(self) -> int:
        """Of the stream."""
        return 8 + 4 * sum(ceil_div(_weight_registers(strands), 2) for strands in self._passes)

    def emit(self, asm: DspAssembler, frame: BlockFrame, scaling: Scaling, output: Cursor) -> None:
        """Compute one channel from `INPUT` and `STREAM`, which it leaves in the frame."""
        writer = _ChannelWriter(asm, self, frame, scaling, output)
        for index, strands in enumerate(self._passes):
            writer.start_pass(strands, first=index == 0, last=index == len(self._passes) - 1)
            for line, position in product(range(self.across.outputs), self._positions(strands)):
                writer.step(strands, line, position)


def _weight_registers(strands: _Pass) -> int:
    return sum(strand.weight_registers for strand in strands)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % multiple))


class _ChannelWriter:
    """Emits the passes over a block, and hands out the registers."""

    def __init__(
        self, asm: DspAssembler, block: Block, frame: BlockFrame, scaling: Scaling, output: Cursor
    ) -> None:
        self._asm, self._frame, self._scaling, self._output = asm, frame, scaling, output
        self._along, self._across = block.along, block.across
        self._load_element = asm.ldrsb if block.width == 1 else asm.ldrh
        self._free = set(_POOL)
        self._unstarted = block.along.outputs * block.across.outputs
        self._sums: dict[tuple[int, int], Reg] = {}
        self._weights: list[Reg] = []
        self._rescaling: list[Reg] = []
        self._bias = self._take("bias")

    def _take(self, role: str) -> Reg:
        register = min(self._free, key=lambda free: free.number)
        self._free.remove(register)
        return register.named(role)

    def start_pass(self, strands: _Pass, *, first: bool, last: bool) -> None:
        """Load and widen the weights of a pass, and the other parameters when they are due."""
        asm = self._asm
        self._free.update(self._weights)
        self._weights = [self._take("weights") for _ in range(_weight_registers(strands))]
        if last:
            self._rescaling = [self._take("multiplier"), self._take("addend")]
            asm.ldr(self._rescaling[1], self._frame.addend)
        if not first:
            asm.ldr(STREAM, self._frame.stream)
        asm.read(STREAM, [*([self._bias] * first), *self._weights[::2], *self._rescaling[:1]])
        asm.str_(STREAM, self._frame.stream)
        for even, odd in zip(self._weights[::2], self._weights[1::2], strict=False):
            asm.widen(even, odd, even)
        if len(self._weights) % 2:
            asm.sxtb16(self._weights[-1], self._weights[-1])

    def step(self, strands: _Pass, line: int, position: int) -> None:
        """Load the inputs at one position of a line, and add them to every sum that sees them."""
        for strand, operand in zip(strands, _OPERANDS, strict=False):
            self._load(operand, [self._offset(line, row, position) for row in strand.rows])
        for output, tap in self._windows_at(strands[0], position):
            total, start = self._sum_of(line, output)
            weights = self._weights
            for strand, operand in zip(strands, _OPERANDS, strict=False):
                if len(strand.rows) > 1:
                    self._asm.smlad(total, operand, weights[tap], start)
                else:
                    multiply = self._asm.smlabt if tap % 2 else self._asm.smlabb
                    multiply(total, operand, weights[tap // 2], start)
                start, weights = total, weights[strand.weight_registers :]
            if self._rescaling and tap == len(strands[0].taps) - 1:
                self._store(total, line, output)

    def _windows_at(self, strand: _Strand, position: int) -> Iterator[tuple[int, int]]:
        """The outputs that see `position`, oldest first, each with the strand's tap that does."""
        for index, tap in reversed(list(enumerate(strand.taps))):
            output, between = divmod(position - tap * self._along.dilation, self._along.stride)
            if not between and 0 <= output < self._along.outputs:
                yield output, index

    def _offset(self, line: int, row: int, position: int) -> int | None:
        """Where an input is staged, or None if it is padding."""
        places = (self._along, position), (self._across, self._across.position(line, row))
        if any(place not in direction.cells for direction, place in places):
            return None
        return sum((place - each.cells.start) * each.cell_bytes for each, place in places)

    def _load(self, operand: Reg, offsets: Sequence[int | None]) -> None:
        """Load one input, or two as halfwords. Two need both of `_OPERANDS`."""
        if all(offset is None for offset in offsets):
            offsets = offsets[:1]
        for register, offset in zip((operand, _OPERANDS[1]), offsets, strict=False):
            if offset is None:
                self._asm.ldr(register, self._frame.zero_points)
            else:
                self._load_element(register, INPUT[offset])
        if len(offsets) > 1:
            self._asm.pkhbt(operand, operand, _OPERANDS[1].lsl(16))

    def _sum_of(self, line: int, output: int) -> tuple[Reg, Reg]:
        """An output's register, and the one that holds its value so far."""
        if total := self._sums.get((line, output)):
            return total, total
        self._unstarted -= 1
        total = self._sums[line, output] = self._take("sum") if self._unstarted else self._bias
        return total, self._bias

    def _store(self, total: Reg, line: int, output: int) -> None:
        self._scaling.apply(self._asm, total, self._rescaling[0], self._rescaling[1])
        offset = line * self._across.output_bytes + output * self._along.output_bytes
        self._scaling.store(self._asm, total, self._output.at(offset))
        self._free.add(total)
