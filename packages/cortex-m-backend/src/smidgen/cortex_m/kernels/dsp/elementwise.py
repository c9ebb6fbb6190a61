"""Elementwise ops on int8, a word at a time, with any broadcast.

r0  first input     r2  output     r4, r5  a word of each input    r8-r11  constants
r1  second input    r3  counter    r6, r7, r12  results
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, R6, R7, R12, Reg, Routine
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler, registers
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Optimize, Output
from smidgen.cortex_m.kernels.strides import Stride, broadcast_walk, elementwise_leads
from smidgen.cortex_m.kernels.weights import wrap32
from smidgen.ir import Rescale, ops
from smidgen.ir.types import Pair

_SOURCES = R0.named("first input"), R1.named("second input")
_OUTPUT, _COUNTER = R2.named("output"), R3.named("words left")
_A, _B = R4.named("first word"), R5.named("second word")
_W, _X, _Y = (register.named("result") for register in (R6, R7, R12))
_CONSTANTS = registers("constant", 8, 9, 10, 11)
_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001
_UNROLL = {"speed": 4, "size": 1}


class _Step(Protocol):
    """The arithmetic of an op. It is hashable, and its layer's numbers are in `_CONSTANTS`."""

    @property
    def name(self) -> str: ...

    def emit(self, asm: DspAssembler, count: int) -> None:
        """Store the results of the first `count` bytes of `_A` and `_B`, and keep both."""


@dataclass(frozen=True)
class _Add:
    """Constants: both multipliers as halfwords; everything that does not depend on the inputs."""

    shift: int
    name: str = "add"

    def emit(self, asm: DspAssembler, count: int) -> None:
        for first in range(0, count, 2):
            if first:
                asm.pkhtb(_W, _B, _A.asr(16))
            else:
                asm.pkhbt(_W, _A, _B.lsl(16))
            asm.widen(_W, _X, _W)
            for both in (_W, _X)[: count - first]:
                asm.smlad(both, both, _CONSTANTS[0], _CONSTANTS[1])
                asm.ssat(both, 8, both.asr(self.shift))
                asm.strb(both, _OUTPUT.post(1))


@dataclass(frozen=True)
class _Multiply:
    """Constants: each input's negated zero point in both halfwords; the multiplier; the addend."""

    scaling: Scaling
    name: str = "multiply"

    def emit(self, asm: DspAssembler, count: int) -> None:
        for odd in range(min(2, count)):
            asm.sxtab16(_W, _CONSTANTS[0], _A.ror(8 * odd))
            asm.sxtab16(_X, _CONSTANTS[1], _B.ror(8 * odd))
            for index in range(odd, count, 2):
                (asm.smulbb if index == odd else asm.smultt)(_Y, _W, _X)
                self.scaling.apply(asm, _Y, _CONSTANTS[2], _CONSTANTS[3])
                self.scaling.store(asm, _Y, _OUTPUT[index * self.scaling.width])
        asm.adds(_OUTPUT, _OUTPUT, count * self.scaling.width)


@dataclass(frozen=True)
class _Extremum:
    largest: bool
    name: str = "extremum"

    def emit(self, asm: DspAssembler, count: int) -> None:
        asm.ssub8(_W, _A, _B)
        asm.sel(_W, *((_A, _B) if self.largest else (_B, _A)))
        _store_bytes(asm, _W, count)


@dataclass(frozen=True)
class _Clamp:
    """Constants: the lowest and the highest code in every byte. `unsigned` input loses 128."""

    unsigned: bool
    low: bool
    high: bool
    name: str = "clamp"

    def emit(self, asm: DspAssembler, count: int) -> None:
        if self.unsigned:
            asm.eor(_A, _A, 0x80 * _EACH_BYTE)
        if self.low:
            asm.pick_bytes(_A, _CONSTANTS[0], _W, largest=True)
        if self.high:
            asm.pick_bytes(_A, _CONSTANTS[1], _W, largest=False)
        _store_bytes(asm, _A, count)


def _store_bytes(asm: DspAssembler, word: Reg, count: int) -> None:
    if count == 4:
        asm.str_(word, _OUTPUT.post(4))
        return
    for index in range(count):
        if index:
            asm.lsrs(word, word, 8)
        asm.strb(word, _OUTPUT.post(1))


def add(layer: Layer, op: ops.Add) -> Kernel | None:
    a, b = layer.inputs
    plan = op.plan(a, b)
    centering = a.q.zero_point * plan.a_multiplier + b.q.zero_point * plan.b_multiplier
    offset = (2 * op.q.zero_point + 1 << plan.shift - 1) - centering
    if layer.output.dtype != torch.int8 or abs(offset) + 2**23 >= 2**31 or plan.shift > 31:
        return None
    multipliers = plan.a_multiplier & 0xFFFF | plan.b_multiplier << 16
    return _kernel(layer, _Add(plan.shift), [multipliers, offset])


def multiply(layer: Layer, op: ops.Mul) -> Kernel | None:
    a, b = layer.inputs
    rescale = op.rescale(a, b)
    scaling = Scaling.of([rescale], a.q.span * b.q.span, layer.output.dtype.itemsize)
    if scaling is None:
        return None
    constants = [(-x.q.zero_point & 0xFFFF) * _EACH_HALF for x in (a, b)]
    constants += [scaling.multiplier(rescale), scaling.addend(op.q.zero_point)]
    return _kernel(layer, _Multiply(scaling), constants)


def extremum(layer: Layer, op: ops.Extremum) -> Kernel | None:
    return _kernel(layer, _Extremum(op.largest), [])


def requantize(layer: Layer, op: ops.Requantize) -> Kernel | None:
    """Only what keeps the scale: a clamp, or camera bytes to int8. A table does the rest faster."""
    x = layer.inputs[0]
    unsigned = x.dtype == torch.uint8
    same_codes = x.q.zero_point - 128 * unsigned == op.q.zero_point
    if not same_codes or op.rescale(x) != Rescale.of(1.0) or layer.output.dtype != torch.int8:
        return None
    return _kernel(layer, *_clamping(op.limits, unsigned=unsigned))


def clamp_output(nbytes: int, limits: Pair, optimize: Optimize) -> Call:
    """A call that clamps a kernel's int8 output in place."""
    step, constants = _clamping(limits, unsigned=False)
    routine = _routine(step, (Stride(nbytes, (1,)),), len(constants), _UNROLL[optimize])
    return Call(routine, (Output(), 0, Output(), _data(constants)))


def _clamping(limits: Pair, *, unsigned: bool) -> tuple[_Step, list[int]]:
    step = _Clamp(unsigned, limits[0] > -128, limits[1] < 127)
    return step, [(limit & 0xFF) * _EACH_BYTE for limit in limits]


def _data(constants: Sequence[int]) -> Data:
    return Data.of(wrap32(torch.tensor(constants)), "parameters")


def _kernel(layer: Layer, step: _Step, constants: Sequence[int]) -> Kernel | None:
    if layer.inputs[0].dtype.itemsize > 1:
        return None
    walk = tuple(broadcast_walk(layer))
    routine = _routine(step, walk, len(constants), _UNROLL[layer.optimize])
    second = Input(1) if len(layer.inputs) > 1 else 0
    call = Call(routine, (Input(0), second, Output(), _data(constants) if constants else 0))
    leads = elementwise_leads(layer)
    return Kernel(f"dsp {step.name}", (call,), leads=leads, overread=-walk[-1].size % 4)


@lru_cache(maxsize=256)
def _routine(step: _Step, walk: tuple[Stride, ...], constants: int, unroll: int) -> Routine:
    """`(first, second, output, constants)`."""
    asm = DspAssembler(step.name, " x ".join(str(axis.size) for axis in walk) + " elements")
    if constants:
        asm.ldm(R3, _CONSTANTS[:constants])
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
            asm.add_constant(source, source, wanted - moved * inner[0].size)


def _row(asm: DspAssembler, step: _Step, row: Stride, unroll: int) -> None:
    moving = []
    for source, word, moves in zip(_SOURCES, (_A, _B), row.steps, strict=False):
        if moves:
            moving.append((source, word))
        else:
            asm.ldrb(word, source[0])
            asm.constant(_W, _EACH_BYTE)
            asm.mul(word, word, _W)

    def elements(count: int) -> None:
        for done in range(0, count, 4):
            for source, word in moving:
                asm.ldr(word, source.post(min(4, count - done)))
            step.emit(asm, min(4, count - done))

    asm.repeat(row.size, 4 * unroll, _COUNTER, elements)
