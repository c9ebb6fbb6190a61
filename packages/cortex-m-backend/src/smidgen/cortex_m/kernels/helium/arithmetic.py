"""Add, multiply, minimum, maximum and requantize."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from smidgen.cortex_m.assembler import QReg, Reg
from smidgen.cortex_m.kernels.helium.elementwise import SPARE, Lanes, elementwise
from smidgen.cortex_m.kernels.helium.isa import HeliumAssembler
from smidgen.cortex_m.kernels.helium.lookup import byte_lookup
from smidgen.cortex_m.kernels.helium.per_channel import gated
from smidgen.cortex_m.kernels.helium.rescaling import Narrowing, TensorRescaler
from smidgen.cortex_m.kernels.kernel import Declined, Layer, Offer
from smidgen.cortex_m.kernels.rescales import keeps_codes
from smidgen.ir import Quant, Rescale, ops
from smidgen.ir.op import Rescaling
from smidgen.ir.ops.arithmetic import AddPlan

_MULTIPLIER, _BOUNDS = QReg(4, "multiplier"), (QReg(5, "limit"), QReg(6, "limit"))
_OFFSET = Reg(3, "offset")
_ZERO_POINTS = Reg(4, "zero point"), Reg(5, "zero point")
_B_MULTIPLIER, _OUTPUT_ZERO_POINT = Reg(4, "multiplier"), Reg(5, "zero point")

_NARROWING_SHIFT = 16
"""The most that a shift which also narrows can shift by."""

_FOLDED_SHIFT = 23
"""Up to this shift, an int8 zero point fits in the sum before the shift."""


def add(layer: Layer, op: ops.Add) -> Iterator[Offer]:
    a, b = layer.inputs
    plan = op.plan(a, b)
    if plan.shift > _FOLDED_SHIFT:
        yield Declined("its inputs' scales are far finer than its output's")
        return
    offset = -a.q.zero_point * plan.a_multiplier - b.q.zero_point * plan.b_multiplier
    narrowing = Narrowing(op.q.dtype.itemsize, op.limits, short=True)
    lanes = _Add(narrowing, plan, offset, op.q.zero_point, a.dtype == torch.int8)
    yield from elementwise(layer, lanes)


def multiply(layer: Layer, op: ops.Mul) -> Iterator[Offer]:
    yield from elementwise(layer, _Product.of("multiply", layer, op.rescale(*layer.inputs), op))
    yield from gated(layer, op)


def extremum(layer: Layer, op: ops.Extremum) -> Iterator[Offer]:
    return elementwise(layer, _Extremum(op.largest, layer.output.dtype.itemsize))


def requantize(layer: Layer, op: ops.Requantize) -> Iterator[Offer]:
    (x,) = layer.inputs
    width, unsigned = op.q.dtype.itemsize, x.dtype == torch.uint8
    if keeps_codes(op, x):
        yield from elementwise(layer, _Clamp(Narrowing(width, op.limits), flip=unsigned))
        return
    if x.dtype.itemsize == width == 1:
        yield from byte_lookup(layer, op)
    yield from elementwise(layer, _Product.of("requantize", layer, op.rescale(x), op))


@dataclass
class _Limited(Lanes):
    """An operation whose limits stay in registers."""

    narrowing: Narrowing

    @property
    def constants(self) -> tuple[QReg, ...]:
        return _MULTIPLIER, *_BOUNDS[: len(self.narrowing.clamps)]

    def prepare(self, asm: HeliumAssembler) -> None:
        self.narrowing.load_bounds(asm, _BOUNDS, SPARE)

    def limit(self, asm: HeliumAssembler, vector: QReg) -> QReg:
        self.narrowing.clamp_to(asm, vector, _BOUNDS)
        return vector


@dataclass
class _Add(_Limited):
    """Two multiplies and one shift.

    Attributes:
        offset: What the inputs' zero points add to the sum.
        roomy: The sum has room for the output's zero point too.
    """

    plan: AddPlan
    offset: int
    zero_point: int
    roomy: bool
    name = "add"
    lane = 4

    def prepare(self, asm: HeliumAssembler) -> None:
        super().prepare(asm)
        asm.broadcast(_MULTIPLIER, 4, self.plan.a_multiplier, SPARE)
        asm.constant(_B_MULTIPLIER, self.plan.b_multiplier)
        if self.roomy:
            asm.constant(_OFFSET, self.offset + (self.zero_point << self.plan.shift))
        else:
            asm.constant(_OUTPUT_ZERO_POINT, self.zero_point)

    def compute(self, asm: HeliumAssembler, inputs: list[QReg]) -> QReg:
        (a, b), shift = inputs, self.plan.shift
        if self.roomy:
            asm.vmlas_s32(a, _MULTIPLIER, _OFFSET)
            asm.vmla_s32(a, b, _B_MULTIPLIER)
            (asm.vqrshrnb_s32 if shift <= _NARROWING_SHIFT else asm.vrshr_s32)(a, a, shift)
        else:
            asm.vmul_i32(a, a, _MULTIPLIER)
            asm.vmla_s32(a, b, _B_MULTIPLIER)
            asm.vrshr_s32(a, a, shift)
            if self.zero_point:
                asm.vadd_i32(a, a, _OUTPUT_ZERO_POINT)
            asm.vqmovnb_s32(a, a)
        self.narrowing.saturate(asm, a)
        return self.limit(asm, a)


@dataclass
class _Product(_Limited):
    """The rescaled product of two inputs, or just one rescaled input."""

    name: str
    inputs: tuple[Quant, ...]
    rescaler: TensorRescaler
    lane = 4

    @classmethod
    def of(cls, name: str, layer: Layer, rescale: Rescale, op: Rescaling) -> _Product:
        inputs = tuple(x.q for x in layer.inputs)
        rescaler = TensorRescaler(rescale, op.q.zero_point, _MULTIPLIER, _OFFSET)
        short = rescaler.is_short(math.prod(quant.span for quant in inputs))
        return cls(Narrowing(op.q.dtype.itemsize, op.limits, short), name, inputs, rescaler)

    def prepare(self, asm: HeliumAssembler) -> None:
        super().prepare(asm)
        self.rescaler.prepare(asm)
        for register, quant in zip(_ZERO_POINTS, self.inputs, strict=False):
            if quant.zero_point:
                asm.constant(register, quant.zero_point)

    def compute(self, asm: HeliumAssembler, inputs: list[QReg]) -> QReg:
        a, *others = inputs
        for vector, register, quant in zip(inputs, _ZERO_POINTS, self.inputs, strict=False):
            if quant.zero_point:
                asm.vsub_i32(vector, vector, register)
        for b in others:
            asm.vmul_i32(a, a, b)
        self.rescaler.apply(asm, a)
        self.narrowing.saturate(asm, a)
        return self.limit(asm, a)


@dataclass
class _Clamp(_Limited):
    """The same codes within limits. With `flip`, uint8 codes become int8 ones."""

    flip: bool
    name = "clamp"

    def __post_init__(self) -> None:
        self.lane = self.narrowing.width

    def prepare(self, asm: HeliumAssembler) -> None:
        super().prepare(asm)
        if self.flip:
            asm.constant(_OFFSET, 128)

    def compute(self, asm: HeliumAssembler, inputs: list[QReg]) -> QReg:
        (a,) = inputs
        if self.flip:
            asm.lanewise("vadd.i", 1, a, a, _OFFSET)
        return self.limit(asm, a)


@dataclass
class _Extremum(Lanes):
    largest: bool
    lane: int
    name = "extremum"

    def compute(self, asm: HeliumAssembler, inputs: list[QReg]) -> QReg:
        a, b = inputs
        asm.lanewise("vmax.s" if self.largest else "vmin.s", self.lane, a, a, b)
        return a
