"""Elementwise float routines on Helium. Their loops end on as many lanes as are left."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from smidgen.cortex_m.assembler import LR, Q0, Q1, R0, R1, R2, R3, QReg, Reg, Routine
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.fpu.isa import FLOAT, LANES, VectorAssembler
from smidgen.cortex_m.kernels.fpu.vector_functions import FUNCTIONS, LoopConstants, X
from smidgen.cortex_m.kernels.helium.isa import VECTOR_BYTES, WORDS, Access
from smidgen.cortex_m.kernels.strides import Stride
from smidgen.ir import TensorType, ops

_INPUT, _OUTPUT = Reg(0, "input"), Reg(1, "output")


@contextmanager
def _elements(asm: VectorAssembler, count: int) -> Iterator[None]:
    asm.constant(LR, count)
    with asm.element_loop(FLOAT, LR, turns=ceil_div(count, LANES)):
        yield


def combine_row(asm: VectorAssembler, mnemonic: str, row: Stride) -> list[int]:
    """One row from r0 and r1 to r2. Returns how far the three have moved."""
    operands = list(zip((Q0, Q1), (R0, R1), row.steps, strict=True))
    for vector, pointer, step in operands:
        if not step:
            asm.ldr(R3, pointer[0])
            asm.vdup_32(vector, R3)
    result = Q0 if row.steps[0] else Q1
    with _elements(asm, row.size):
        for vector, pointer, step in operands:
            if step:
                asm.load(WORDS, vector, pointer.post(VECTOR_BYTES))
        asm.emit(mnemonic, result, Q0, Q1)
        asm.store(WORDS, result, R2.post(VECTOR_BYTES))
    moved = ceil_div(row.size, LANES) * VECTOR_BYTES
    return [*(moved * step for step in row.steps), moved]


def _mapping(
    name: str,
    count: int,
    body: Callable[[VectorAssembler, LoopConstants], QReg],
    source: Access = WORDS,
    target: Access = WORDS,
) -> Routine:
    """`routine(input, output)`, whose `body` makes a vector of results from `X`."""
    asm, constants = VectorAssembler(name, f"{name} of {count} elements."), LoopConstants()
    with asm.recording() as recorded:
        result = body(asm, constants)
    constants.load(asm)
    with _elements(asm, count):
        asm.load(source, X, _INPUT.post(LANES * source.size))
        asm.replay(recorded)
        asm.store(target, result, _OUTPUT.post(LANES * target.size))
    return asm.finish()


def function(step: ops.Step, count: int) -> Routine | None:
    if step.function not in FUNCTIONS:
        return None
    body = FUNCTIONS[step.function]
    return _mapping(step.function, count, lambda asm, k: body(asm, k, *step.arguments))


def quantize(op: ops.Quantize, count: int) -> Routine:
    def body(asm: VectorAssembler, k: LoopConstants) -> QReg:
        low, high = op.quant.limits
        asm.vmul_f32(X, X, k(op.factor))
        asm.vcvtn_s32_f32(X, X)  # it saturates, and NaN gives 0
        asm.vqadd_s32(X, X, k.word(op.quant.zero_point))
        asm.vmax_s32(X, X, k.vector(low))
        asm.vmin_s32(X, X, k.vector(high))
        return X

    return _mapping("quantize", count, body, target=Access(op.quant.dtype.itemsize, FLOAT))


def dequantize(op: ops.Dequantize, x: TensorType) -> Routine:
    def body(asm: VectorAssembler, k: LoopConstants) -> QReg:
        if x.quant and x.quant.zero_point:
            asm.vsub_i32(X, X, k.word(x.quant.zero_point))
        asm.vcvt_f32_s32(X, X)
        asm.vmul_f32(X, X, k(op.factor(x)))
        return X

    source = Access(x.dtype.itemsize, FLOAT, signed=x.dtype.is_signed)
    return _mapping("dequantize", x.numel, body, source=source)
