"""Elementwise float routines on the scalar FPU, where lists of registers beat what C gives."""

from __future__ import annotations

import math
from collections.abc import Iterator

from smidgen.cortex_m.assembler import LR, R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, Routine, SReg
from smidgen.cortex_m.kernels.fpu.isa import FLOAT, FpuAssembler, bits_of, singles
from smidgen.cortex_m.kernels.strides import Stride
from smidgen.ir import ops

_INPUT, _OUTPUT = R0.named("input"), R1.named("output")


def _batches(asm: FpuAssembler, count: int, size: int) -> Iterator[int]:
    """Yields how many of `count` elements to handle: `size` inside a loop, then the rest."""
    turns, rest = divmod(count, size)
    if turns:
        with asm.loop(LR, turns):
            yield size
    if rest:
        yield rest


def combine_row(asm: FpuAssembler, mnemonic: str, row: Stride) -> list[int]:
    """One row from r0 and r1 to r2. Returns how far the three have moved."""
    most = 8
    operands = list(zip((singles(0, most), singles(most, most)), (R0, R1), row.steps, strict=True))
    for floats, pointer, step in operands:
        if not step:
            asm.load_floats(floats[:1], pointer)
    for size in _batches(asm, row.size, most):
        for floats, pointer, step in operands:
            if step:
                asm.load_floats(floats[:size], pointer, size * FLOAT)
        results = singles(0 if row.steps[0] else most, size)
        for index, result in enumerate(results):
            asm.emit(mnemonic, result, *(floats[index * step] for floats, _, step in operands))
        asm.store_floats(results, R2, size * FLOAT)
    return [row.size * FLOAT * step for step in (*row.steps, 1)]


def function(step: ops.Step, count: int) -> Routine | None:
    """ReLU and ReLU6 compare the floats' bits as integers, so they need not wait for the FPU."""
    if step.function not in ("at_least", "clamp") or step.arguments[0] != 0:
        return None
    asm = FpuAssembler("float_relu", f"ReLU of {count} floats. NaN stays as it is.")
    words, above = (R2, R3, R4, R5), R6.named("bits above the limit")
    negative_infinity, high, room = R7.named("-inf"), R8.named("limit"), R9.named("inf - limit")
    asm.constant(negative_infinity, bits_of(-math.inf))  # as an integer, the highest negative float
    limited = step.function == "clamp"
    if limited:
        limit = bits_of(abs(step.arguments[1]))
        asm.constant(high, limit)
        asm.constant(room, bits_of(math.inf) - limit)
    for size in _batches(asm, count, len(words)):
        asm.ldm(_INPUT.updated, words[:size])
        for word in words[:size]:
            asm.cmp(word, negative_infinity)
            asm.when("le", "mov", word, 0)
            if limited:
                asm.sub(above, word, high)
                asm.cmp(above, room)
                asm.when("ls", "mov", word, high)
        asm.stm(_OUTPUT.updated, words[:size])
    return asm.finish()


def quantize(op: ops.Quantize, count: int) -> Routine:
    asm, dtype = FpuAssembler("quantize", f"Quantizes {count} floats."), op.quant.dtype
    code, zero_point, factor = R2.named("code"), R3.named("zero point"), SReg(4, "1 / scale")
    asm.constant(code, bits_of(op.factor))
    asm.set_floats([factor], [code])
    asm.constant(zero_point, op.quant.zero_point)
    for size in _batches(asm, count, factor.number):
        floats = singles(0, size)
        asm.load_floats(floats, _INPUT, size * FLOAT)
        for x in floats:
            asm.vmul_f32(x, x, factor)
        for x in floats:
            asm.vcvtr_s32_f32(x, x)  # it saturates, and NaN gives 0
        for x in floats:
            asm.emit("vmov", code, x)
            if op.quant.zero_point:
                asm.qadd(code, code, zero_point)
            (asm.ssat if dtype.is_signed else asm.usat)(code, 8 * dtype.itemsize, code)
            (asm.strb if dtype.itemsize == 1 else asm.strh)(code, _OUTPUT.post(dtype.itemsize))
    return asm.finish()
