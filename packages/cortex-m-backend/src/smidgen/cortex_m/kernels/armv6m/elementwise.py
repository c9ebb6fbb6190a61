"""Elementwise arithmetic on one or two tensors, with any broadcast, in int8 and int16.

r0, r1   the ends of the inputs' rows       r2   the end of the output's row
r3       index, up to 0                     r4, r5   codes       r6, r7   constants
r10-r12  the requantizer's constants
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import product

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, Assembler, Reg
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.armv6m.access import assembler_for, load_code
from smidgen.cortex_m.kernels.armv6m.rescaling import TOO_FINE, Requantizer, centered_limits
from smidgen.cortex_m.kernels.counts import largest_divisor
from smidgen.cortex_m.kernels.kernel import Call, Declined, Input, Kernel, Layer, Offer, Output
from smidgen.cortex_m.kernels.loop_nest import loop_nest
from smidgen.cortex_m.kernels.strides import broadcast_walk, elementwise_leads
from smidgen.ir import Rescale, ops

A, B, INDEX = Reg(4, "first code"), Reg(5, "second code"), Reg(3, "index")

_Stage = Callable[[Assembler], None]

_UNROLL = 4


def add(layer: Layer, op: ops.Add) -> Iterator[Offer]:
    *multipliers, shift = op.plan(*layer.inputs)
    terms = list(zip(layer.inputs, multipliers, strict=True))
    ranges = [sorted(code * multiplier for code in x.q.limits) for x, multiplier in terms]
    requantizer = Requantizer(
        (ranges[0][0] + ranges[1][0], ranges[0][1] + ranges[1][1]),
        Rescale(1, shift),
        op.q.zero_point,
        op.limits,
        offset=-sum(x.q.zero_point * multiplier for x, multiplier in terms),
    )
    factors = Reg(6, "first multiplier"), Reg(7, "second multiplier")

    def prepare(asm: Assembler) -> None:
        for register, multiplier in zip(factors, multipliers, strict=True):
            asm.constant(register, multiplier)
        requantizer.prepare(asm, None, A)

    def combine(asm: Assembler) -> None:
        for code, factor in zip((A, B), factors, strict=True):
            asm.muls(code, code, factor)
        asm.adds(A, A, B)
        requantizer.finish(asm, A, None, B)

    return _kernels(layer, "add", combine, prepare)


def multiply(layer: Layer, op: ops.Mul | ops.Requantize) -> Iterator[Offer]:
    """The product of the centered inputs, rescaled. A `Requantize` has only one."""
    if layer.inputs[0].dtype == torch.uint8:
        yield Declined("its input is uint8")
        return
    corners = [math.prod(codes) for codes in product(*map(centered_limits, layer.inputs))]
    rescale = op.rescale(*layer.inputs)
    requantizer = Requantizer((min(corners), max(corners)), rescale, op.q.zero_point, op.limits)
    if not requantizer.possible:
        yield TOO_FINE
        return
    name = "multiply" if isinstance(op, ops.Mul) else "requantize"
    multiplier = Reg(6, "multiplier")

    def prepare(asm: Assembler) -> None:
        requantizer.prepare(asm, multiplier, A)

    def combine(asm: Assembler) -> None:
        for code, x in zip((A, B), layer.inputs, strict=False):
            asm.add_constant(code, code, -x.q.zero_point)
        if len(layer.inputs) == 2:
            asm.muls(A, A, B)
        requantizer.finish(asm, A, multiplier, B)

    yield from _kernels(layer, name, combine, prepare)


def extremum(layer: Layer, op: ops.Extremum) -> Iterator[Offer]:
    def combine(asm: Assembler) -> None:
        asm.cmp(A, B)
        with asm.skip_if("ge" if op.largest else "le", typically=0.5):
            asm.movs(A, B)

    return _kernels(layer, "maximum" if op.largest else "minimum", combine)


def _kernels(
    layer: Layer, name: str, combine: _Stage, prepare: _Stage | None = None
) -> Iterator[Kernel]:
    """Loop over the tensors; `combine` turns the codes in `A` and `B` into the output's in `A`."""
    row = broadcast_walk(layer)[-1]
    inputs = [Input(index) for index in range(len(layer.inputs))]
    for unroll in dict.fromkeys([largest_divisor(row.size, _UNROLL), 1]):
        asm = assembler_for(layer.target, name, "Arguments: each input, and the output.")
        if prepare:
            prepare(asm)
        _Loops(asm, layer, combine, unroll).emit()
        call = Call(asm.finish(), (*inputs, Output()))
        yield Kernel(f"armv6m {name}", (call,), leads=elementwise_leads(layer))


class _Loops:
    def __init__(self, asm: Assembler, layer: Layer, combine: _Stage, unroll: int) -> None:
        self.asm, self.combine = asm, combine
        *self.outer, self.row = broadcast_walk(layer)
        *self.sources, output = (R0, R1, R2)[: len(layer.inputs) + 1]
        self.output = output.named("output")
        self.width, self.output_width = layer.inputs[0].dtype.itemsize, layer.output.dtype.itemsize
        self.unroll = unroll

    def emit(self) -> None:
        for source, step in zip(self.sources, self.row.steps, strict=True):
            self.asm.add_constant(source, source, step * self.row.size * self.width, A)
        loops = [axis.in_bytes(self.width) for axis in self.outer]
        loop_nest(self.asm, loops, self.sources, self._row, spare=A)

    def _row(self) -> list[int]:
        """An output as wide as the inputs shares their index; another moves its own pointer."""
        asm, indexed = self.asm, self.width == self.output_width
        asm.constant(INDEX, -self.row.size * self.width)
        if indexed:
            asm.subs(self.output, self.output, INDEX)
        top = asm.place("element")
        for turn in range(self.unroll):
            for code, source, step in zip((A, B), self.sources, self.row.steps, strict=False):
                load_code(asm, code, source[INDEX if step else 0], self.width)
            self.combine(asm)
            place = INDEX if indexed else turn * self.output_width
            store_code(asm, A, self.output[place], self.output_width)
            if not indexed and turn == self.unroll - 1:
                asm.adds(self.output, self.output, self.unroll * self.output_width)
            asm.adds(INDEX, INDEX, self.width)
        asm.branch(top, "ne", turns=self.row.size // self.unroll)
        return [0] * len(self.sources)
