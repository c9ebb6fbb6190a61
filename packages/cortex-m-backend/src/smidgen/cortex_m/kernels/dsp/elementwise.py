"""Elementwise ops, a word of each input at a time, with any broadcast.

r0  first input     r2  output     r4, r5  a word of each input    r8-r11  constants
r1  second input    r3  counter    r6, r7, r12  results
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, Reg, Routine
from smidgen.cortex_m.kernels.dsp.instructions import (
    DspAssembler,
    in_each_lane,
    registers,
    words_of,
)
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Layer, Output
from smidgen.cortex_m.kernels.strides import Stride, broadcast_walk, elementwise_leads
from smidgen.ir import Rescale, TensorType, ops
from smidgen.ir.types import Pair

_SOURCES = R0.named("first input"), R1.named("second input")
_OUTPUT, _COUNTER = R2.named("output"), R3.named("words left")
_A, _B = R4.named("first word"), R5.named("second word")
_X, _Y, _Z = registers("result", 6, 7, 12)
_CONSTANTS = registers("constant", 8, 9, 10, 11)
_UNROLL = {"speed": 4, "size": 1}


@dataclass(frozen=True)
class _Step:
    """An op's arithmetic on elements of `width` bytes. A layer's numbers are in `_CONSTANTS`."""

    name: ClassVar[str]
    width: int

    def emit(self, asm: DspAssembler, count: int) -> None:
        """Store the results of the first `count` elements of `_A` and `_B`.

        An op of two inputs keeps both, since one may be broadcast.
        """
        raise NotImplementedError

    def _store_lanes(self, asm: DspAssembler, word: Reg, count: int) -> None:
        if count * self.width == 4:
            asm.str_(word, _OUTPUT.post(4))
            return
        for index in range(count):
            if index:
                asm.lsrs(word, word, 8)
            asm.store_code(word, _OUTPUT.post(self.width), self.width)


@dataclass(frozen=True)
class _Add(_Step):
    """Constants: both multipliers as halfwords; everything that does not depend on the inputs."""

    name: ClassVar[str] = "add"
    shift: int
    output_width: int

    def emit(self, asm: DspAssembler, count: int) -> None:
        results = (_X, _Y)[: 2 // self.width]
        for first in range(0, count, len(results)):
            if first:
                asm.pkhtb(_X, _B, _A.asr(16))
            else:
                asm.pkhbt(_X, _A, _B.lsl(16))
            if self.width == 1:
                asm.widen(_X, _Y, _X)
            for both in results[: count - first]:
                asm.smlad(both, both, _CONSTANTS[0], _CONSTANTS[1])
                asm.ssat(both, 8 * self.output_width, both.asr(self.shift))
                asm.store_code(both, _OUTPUT.post(self.output_width), self.output_width)


@dataclass(frozen=True)
class _Multiply(_Step):
    """Constants: the multiplier; the addend; each input's negated zero point in both halfwords."""

    name: ClassVar[str] = "multiply"
    scaling: Scaling

    def emit(self, asm: DspAssembler, count: int) -> None:
        # An int8 word widens to its even elements, then to its odd ones.
        rounds, (a, b) = 2 // self.width, (_X, _Y) if self.width == 1 else (_A, _B)
        for first in range(min(rounds, count)):
            if self.width == 1:
                asm.sxtab16(a, _CONSTANTS[2], _A.ror(8 * first))
                asm.sxtab16(b, _CONSTANTS[3], _B.ror(8 * first))
            for index in range(first, count, rounds):
                (asm.smulbb if index == first else asm.smultt)(_Z, a, b)
                self.scaling.apply(asm, _Z, _CONSTANTS[0], _CONSTANTS[1])
                asm.store_code(_Z, _OUTPUT[index * self.scaling.width], self.scaling.width)
        asm.adds(_OUTPUT, _OUTPUT, count * self.scaling.width)


@dataclass(frozen=True)
class _Extremum(_Step):
    name: ClassVar[str] = "extremum"
    largest: bool

    def emit(self, asm: DspAssembler, count: int) -> None:
        asm.pick_lanes(_X, _A, _B, _X, self.width, largest=self.largest)
        self._store_lanes(asm, _X, count)


@dataclass(frozen=True)
class _Clamp(_Step):
    """Constants: the lowest and the highest code in every lane. `unsigned` input loses 128."""

    name: ClassVar[str] = "clamp"
    unsigned: bool
    low: bool
    high: bool

    def emit(self, asm: DspAssembler, count: int) -> None:
        if self.unsigned:
            asm.eor(_A, _A, in_each_lane(0x80, 1))
        if self.low:
            asm.pick_lanes(_A, _A, _CONSTANTS[0], _X, self.width, largest=True)
        if self.high:
            asm.pick_lanes(_A, _A, _CONSTANTS[1], _X, self.width, largest=False)
        self._store_lanes(asm, _A, count)


@dataclass(frozen=True)
class _Requantize(_Step):
    """Constants: the multiplier; the addend; the input's negated zero point."""

    name: ClassVar[str] = "requantize"
    scaling: Scaling

    def emit(self, asm: DspAssembler, count: int) -> None:
        extend = asm.sxtab if self.width == 1 else asm.sxtah
        for index in range(count):
            extend(_X, _CONSTANTS[2], _A.ror(8 * self.width * index))
            self.scaling.apply(asm, _X, _CONSTANTS[0], _CONSTANTS[1])
            asm.store_code(_X, _OUTPUT.post(self.scaling.width), self.scaling.width)


def add(layer: Layer, op: ops.Add) -> Kernel | None:
    a, b = layer.inputs
    a_multiplier, b_multiplier, shift = op.plan(a, b)
    centering = a.q.zero_point * a_multiplier + b.q.zero_point * b_multiplier
    offset = ((2 * op.q.zero_point + 1) << (shift - 1)) - centering
    if abs(offset) - a.q.limits[0] * (abs(a_multiplier) + abs(b_multiplier)) >= 2**31 or shift > 31:
        return None
    step = _Add(a.dtype.itemsize, shift, layer.output.dtype.itemsize)
    return _kernel(layer, step, [a_multiplier & 0xFFFF | b_multiplier << 16, offset])


def multiply(layer: Layer, op: ops.Mul) -> Kernel | None:
    a, b = layer.inputs
    rescale = op.rescale(a, b)
    scaling = Scaling.of([rescale], a.q.span * b.q.span, layer.output.dtype.itemsize)
    if scaling is None:
        return None
    constants = [scaling.multiplier(rescale), scaling.addend(op.q.zero_point)]
    constants += [in_each_lane(-x.q.zero_point, 2) for x in (a, b) if x.dtype == torch.int8]
    return _kernel(layer, _Multiply(a.dtype.itemsize, scaling), constants)


def extremum(layer: Layer, op: ops.Extremum) -> Kernel | None:
    return _kernel(layer, _Extremum(layer.output.dtype.itemsize, op.largest), [])


def clamp(layer: Layer, op: ops.Requantize) -> Kernel | None:
    """For what keeps the scale: a clamp, or a camera's bytes as int8."""
    x, output = layer.inputs[0], layer.output
    unsigned = x.dtype == torch.uint8
    same_codes = x.q.zero_point - 128 * unsigned == op.q.zero_point and x.nbytes == output.nbytes
    if not same_codes or op.rescale(x) != Rescale.of(1.0):
        return None
    return _kernel(layer, *_clamping(output, op.limits, unsigned=unsigned))


def requantize(layer: Layer, op: ops.Requantize) -> Kernel | None:
    """From or to int16. From one byte to another, a table is faster."""
    x, output = layer.inputs[0], layer.output
    scaling = Scaling.of([op.rescale(x)], x.q.span, output.dtype.itemsize)
    if scaling is None or torch.int16 not in (x.dtype, output.dtype) or x.dtype == torch.uint8:
        return None
    constants = [scaling.multiplier(op.rescale(x)), scaling.addend(op.q.zero_point)]
    return _kernel(layer, _Requantize(x.dtype.itemsize, scaling), [*constants, -x.q.zero_point])


def clamp_output(layer: Layer, limits: Pair) -> Call:
    """A call that clamps a layer's output in place. It reads to the end of the last word."""
    step, constants = _clamping(layer.output, limits, unsigned=False)
    walk = (Stride(layer.output.numel, (1,)),)
    routine = _routine(step, walk, len(constants), _UNROLL[layer.optimize])
    return Call(routine, (Output(), 0, Output(), words_of(constants)))


def _clamping(output: TensorType, limits: Pair, *, unsigned: bool) -> tuple[_Step, list[int]]:
    (low, high), width = output.q.limits, output.dtype.itemsize
    step = _Clamp(width, unsigned, limits[0] > low, limits[1] < high)
    return step, [in_each_lane(limit, width) for limit in limits]


def _kernel(layer: Layer, step: _Step, constants: Sequence[int]) -> Kernel:
    walk = tuple(broadcast_walk(layer))
    routine = _routine(step, walk, len(constants), _UNROLL[layer.optimize])
    second = Input(1) if len(layer.inputs) > 1 else 0
    call = Call(routine, (Input(0), second, Output(), words_of(constants) if constants else 0))
    overread = -walk[-1].size * step.width % 4
    return Kernel(f"dsp {step.name}", (call,), leads=elementwise_leads(layer), overread=overread)


@lru_cache(maxsize=256)
def _routine(step: _Step, walk: tuple[Stride, ...], constants: int, unroll: int) -> Routine:
    """`(first, second, output, constants)`."""
    asm = DspAssembler(step.name, " x ".join(str(axis.size) for axis in walk) + " elements")
    asm.read(R3, _CONSTANTS[:constants])
    _loops(asm, step, walk, unroll)
    return asm.finish()


def _loops(asm: DspAssembler, step: _Step, walk: Sequence[Stride], unroll: int) -> None:
    """Emit the walk, which moves each source by the size times the step of its first axis."""
    axis, *inner = walk
    if not inner:
        _row(asm, step, axis, unroll)
        return
    with asm.loop(asm.local(), axis.size, spare=_COUNTER):
        _loops(asm, step, inner, unroll)
        for source, wanted, moved in zip(_SOURCES, axis.steps, inner[0].steps, strict=False):
            asm.add_constant(source, source, (wanted - moved * inner[0].size) * step.width)


def _row(asm: DspAssembler, step: _Step, row: Stride, unroll: int) -> None:
    moving, per_word = [], 4 // step.width
    for source, word, moves in zip(_SOURCES, (_A, _B), row.steps, strict=False):
        if moves:
            moving.append((source, word))
        else:
            (asm.ldrb if step.width == 1 else asm.ldrh)(word, source[0])
            asm.constant(_X, in_each_lane(1, step.width))
            asm.mul(word, word, _X)

    def elements(count: int) -> None:
        for done in range(0, count, per_word):
            lanes = min(per_word, count - done)
            for source, word in moving:
                asm.ldr(word, source.post(lanes * step.width))
            step.emit(asm, lanes)

    asm.repeat(row.size, per_word * unroll, _COUNTER, elements)
