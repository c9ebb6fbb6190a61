"""Bilinear resizing, one axis at a time.

For each output row, its two input rows are blended into a row of words in scratch. Each output
pixel then blends two pixels of that row. Both passes take their places and weights from a table.

    r0 r1   the two sources     r2 r3   their weights     r4 r5   values     r6   where results go
    r7      multiplier, or an index      r8   the loop's end      r9   the next column's taps
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext

import torch

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    Mem,
    Reg,
    Routine,
    Thumb2Assembler,
)
from smidgen.cortex_m.kernels.access import set_constant, store_code
from smidgen.cortex_m.kernels.armv6m.access import assembler_for, copy_word, keep, load_code
from smidgen.cortex_m.kernels.armv6m.rescaling import TOO_FINE, Requantizer, centered_limits
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Data,
    Declined,
    Input,
    Kernel,
    Layer,
    Loop,
    Offer,
    Output,
    Scratch,
)
from smidgen.ir import ops

_SOURCES = Reg(0, "first source"), Reg(1, "second source")
_WEIGHTS = Reg(2, "first weight"), Reg(3, "second weight")
_TARGET, _MULTIPLIER, _LOOP_END = Reg(6, "target"), Reg(7, "multiplier"), Reg(8, "loop's end")
_TAPS, _OFFSET = Reg(9, "taps"), Reg(7, "what the zero point takes away")

_UNROLL = 4
_MOST_SHRINKING = 8
"""A row that shrinks more has so many unused columns that blending them all is too dear."""


def resize(layer: Layer, op: ops.ResizeBilinear) -> Iterator[Offer]:
    (x,) = layer.inputs
    batch, height, width, depth = x.shape
    sums = centered_limits(x, op.rows.unit * op.columns.unit)
    requantizer = Requantizer(sums, op.rescale(x), op.q.zero_point, op.limits)
    if not requantizer.possible:
        yield TOO_FINE
    elif width > _MOST_SHRINKING * op.columns.size:
        yield Declined(f"it shrinks rows more than {_MOST_SHRINKING} times")
    else:
        arguments = (
            Input(stride=x.nbytes // batch),
            Output(stride=layer.output.nbytes // batch),
            Scratch(),
            _taps(op.rows, height, width * depth * x.dtype.itemsize),
            _taps(op.columns, width, 4 * depth),
        )
        for unroll in _UNROLL, 1:
            call = Call(_Generator(layer, op, requantizer, unroll).finish(), arguments)
            yield Kernel("armv6m resize", (Loop(batch, (call,)),), 4 * width * depth)


def _taps(sampling: ops.Sampling, extent: int, step: int) -> Data:
    """For each output, the offsets of its two inputs and then their weights."""
    before, after, weight = sampling.taps(extent)
    words = before * step, after * step, sampling.unit - weight, weight
    return Data.of(torch.stack(words, 1).int(), "taps")


class _Generator:
    def __init__(
        self, layer: Layer, op: ops.ResizeBilinear, requantizer: Requantizer, unroll: int
    ) -> None:
        summary = "Bilinear resizing. Arguments: image, output, scratch, row taps, column taps."
        self.asm = asm = assembler_for(layer.target, "resize", summary)
        self.x, self.op, self.requantizer, self.unroll = layer.inputs[0], op, requantizer, unroll
        self.output_width = layer.output.dtype.itemsize
        # Two pairs of values let four loads follow each other.
        more = [LR, *requantizer.unused_registers(asm)] if asm.wide else []
        self.values = [(R4, R5), (more[0], more[1])] if len(more) > 1 else [(R4, R5)]

    def finish(self) -> Routine:
        asm, op, (_, _, width, depth) = self.asm, self.op, self.x.shape
        image, output, scratch, row_taps = keep(asm, R0, R1, R2, R3)
        with asm.loop(asm.local(), op.rows.size, spare=R4):
            asm.comment("Blend two rows of the input.")
            asm.ldr(R5, row_taps)
            self._read_taps(R5, image)
            asm.str_(R5, row_taps)
            asm.ldr(_TARGET, scratch)
            set_constant(asm, _OFFSET, -self.x.q.zero_point * op.rows.unit, R4)
            self._blend_run(width * depth, to_words=True)

            asm.comment("Blend two of that row's pixels for each output pixel.")
            self.requantizer.prepare(asm, _MULTIPLIER, R4)
            asm.ldr(_TARGET, output)
            copy_word(asm, _TAPS, asm.argument(4), R4)
            with asm.loop(asm.local(), op.columns.size, spare=R4):
                taps = _TAPS if asm.wide else R5
                asm.move(taps, _TAPS)
                self._read_taps(taps, scratch)
                asm.move(_TAPS, taps)
                self._blend_run(depth, to_words=False)
            asm.str_(_TARGET, output)
        return asm.finish()

    def _read_taps(self, taps: Reg, start: Mem) -> None:
        self.asm.ldr(R4, start)
        self.asm.ldm(taps.updated, [*_SOURCES, *_WEIGHTS])
        for source in _SOURCES:
            self.asm.adds(source, source, R4)

    def _blend_run(self, count: int, *, to_words: bool) -> None:
        """Blend so many neighbours: codes into words, or words into codes."""
        asm, turns = self.asm, count // self.unroll
        widths = (self.x.dtype.itemsize, 4) if to_words else (4, self.output_width)
        looped = turns * self.unroll if turns > 1 else 0

        def straight(count: int) -> None:
            with asm.scheduled() if asm.wide else nullcontext():
                for first in range(0, count, len(self.values)):
                    self._blend(range(count)[first : first + len(self.values)], *widths)
                asm.add_constant(_TARGET, _TARGET, count * widths[1])

        if looped:
            asm.add_constant(R4, _TARGET, looped * widths[1])
            asm.mov(_LOOP_END, R4)
            top = asm.place("blend")
            straight(self.unroll)
            for source in _SOURCES:
                asm.adds(source, source, self.unroll * widths[0])
            asm.cmp(_TARGET, _LOOP_END)
            asm.branch(top, "ne", turns=turns)
        straight(count - looped)

    def _blend(self, indices: range, source_width: int, target_width: int) -> None:
        asm, pairs = self.asm, [*zip(indices, self.values, strict=False)]
        for index, values in pairs:
            for value, source in zip(values, _SOURCES, strict=True):
                if source_width == 4:
                    asm.ldr(value, source[4 * index])
                else:
                    load_code(asm, value, source[index * source_width], source_width)
        for index, (first, second) in pairs:
            if target_width == 4:
                self._weigh(first, second, _OFFSET)
                asm.str_(first, _TARGET[4 * index])
            else:
                self._weigh(first, second, None)
                self.requantizer.finish(asm, first, _MULTIPLIER, second)
                store_code(asm, first, _TARGET[index * target_width], target_width)

    def _weigh(self, first: Reg, second: Reg, addend: Reg | None) -> None:
        """Leave the weighted sum in `first`."""
        asm = self.asm
        if isinstance(asm, Thumb2Assembler):
            if addend:
                asm.mla(first, first, _WEIGHTS[0], addend)
            else:
                asm.mul(first, first, _WEIGHTS[0])
            asm.mla(first, second, _WEIGHTS[1], first)
            return
        asm.muls(first, first, _WEIGHTS[0])
        asm.muls(second, second, _WEIGHTS[1])
        for term in filter(None, (second, addend)):
            asm.adds(first, first, term)
