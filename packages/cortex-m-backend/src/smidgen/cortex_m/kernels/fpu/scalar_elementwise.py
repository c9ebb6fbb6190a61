"""Elementwise float routines on the scalar FPU, where lists of registers beat what C gives."""

from __future__ import annotations

import math

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, Reg, Routine, SReg
from smidgen.cortex_m.kernels.fpu.isa import FLOAT, FpuAssembler, bits_of, singles
from smidgen.cortex_m.kernels.loop_nest import in_turns
from smidgen.cortex_m.kernels.strides import Stride
from smidgen.ir import TensorType, ops

_INPUT, _OUTPUT = Reg(0, "input"), Reg(1, "output")
_BATCH = 8
"""The floats in one turn of a loop."""


def combine_row(asm: FpuAssembler, mnemonic: str, row: Stride) -> list[int]:
    """One row from r0 and r1 to r2. Returns how far the three have moved."""
    operands = list(
        zip((singles(0, _BATCH), singles(_BATCH, _BATCH)), (R0, R1), row.steps, strict=True)
    )
    for floats, pointer, step in operands:
        if not step:
            asm.load_floats(floats[:1], pointer)
    for size in in_turns(row.size, _BATCH, asm.inner_loop):
        for floats, pointer, step in operands:
            if step:
                asm.load_floats(floats[:size], pointer, size * FLOAT)
        results = singles(0 if row.steps[0] else _BATCH, size)
        for index, result in enumerate(results):
            asm.emit(mnemonic, result, *(floats[index * step] for floats, _, step in operands))
        asm.store_floats(results, R2, size * FLOAT)
    return [row.size * FLOAT * step for step in (*row.steps, 1)]


def function(step: ops.Step, count: int) -> Routine | None:
    """The routine for one of `passes_of`, if it has one."""
    if step.function in ("at_least", "clamp") and step.arguments[0] == 0:
        return _relu(step, count)
    return _arithmetic(step, count) if step.function in ("affine", "square") else None


def _set(asm: FpuAssembler, target: SReg, value: float) -> SReg:
    asm.constant(R2, bits_of(value))
    asm.set_floats([target], [R2])
    return target


def _arithmetic(step: ops.Step, count: int) -> Routine:
    asm = FpuAssembler(f"float_{step.function}", f"{step.function} of {count} floats.")
    operations: list[tuple[str, SReg | None]] = [("vmul.f32", None)]  # None is the float itself
    if step.function == "affine":
        factor, offset = step.arguments
        operations = (
            [("vmul.f32", _set(asm, SReg(_BATCH, "factor"), factor))] if factor != 1 else []
        )
        if offset:
            operations.append(("vadd.f32", _set(asm, SReg(_BATCH + 1, "offset"), offset)))
    for size in in_turns(count, _BATCH, asm.inner_loop):
        floats = singles(0, size)
        asm.load_floats(floats, _INPUT, size * FLOAT)
        for mnemonic, operand in operations:
            for x in floats:
                asm.emit(mnemonic, x, x, operand or x)
        asm.store_floats(floats, _OUTPUT, size * FLOAT)
    return asm.finish()


def _relu(step: ops.Step, count: int) -> Routine:
    """ReLU and ReLU6 compare the floats' bits as integers, so they need not wait for the FPU."""
    asm = FpuAssembler("float_relu", f"ReLU of {count} floats. NaN stays as it is.")
    words, above = (R2, R3, R4, R5), Reg(6, "bits above the limit")
    negative_infinity, high, room = Reg(7, "-inf"), Reg(8, "limit"), Reg(9, "inf - limit")
    asm.constant(negative_infinity, bits_of(-math.inf))  # as an integer, the highest negative float
    limited = step.function == "clamp"
    if limited:
        limit = bits_of(abs(step.arguments[1]))
        asm.constant(high, limit)
        asm.constant(room, bits_of(math.inf) - limit)
    for size in in_turns(count, len(words), asm.inner_loop):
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
    code, zero_point = Reg(2, "code"), Reg(3, "zero point")
    factor = _set(asm, SReg(_BATCH, "1 / scale"), op.factor)
    asm.constant(zero_point, op.quant.zero_point)
    stores = {1: asm.strb, 2: asm.strh, 4: asm.str_}
    for size in in_turns(count, _BATCH // 2, asm.inner_loop):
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
            if dtype.itemsize < FLOAT:
                (asm.ssat if dtype.is_signed else asm.usat)(code, 8 * dtype.itemsize, code)
            stores[dtype.itemsize](code, _OUTPUT.post(dtype.itemsize))
    return asm.finish()


def dequantize(op: ops.Dequantize, x: TensorType) -> Routine:
    asm = FpuAssembler("dequantize", f"Dequantizes {x.numel} codes.")
    factor = _set(asm, SReg(_BATCH, "scale"), op.factor(x))
    pair, size_of_code = (Reg(2, "code"), Reg(3, "code")), x.dtype.itemsize
    loads = {1: asm.ldrsb if x.dtype.is_signed else asm.ldrb, 2: asm.ldrsh, 4: asm.ldr}
    for size in in_turns(x.numel, _BATCH, asm.inner_loop):
        floats = singles(0, size)
        for at in range(0, size, 2):
            codes = pair[: size - at]
            for code in codes:
                loads[size_of_code](code, _INPUT.post(size_of_code))
            for code in codes:
                asm.add_constant(code, code, -x.quant.zero_point if x.quant else 0)
            asm.set_floats(floats[at : at + 2], codes)
        for real in floats:
            asm.vcvt_f32_s32(real, real)
        for real in floats if op.factor(x) != 1 else ():
            asm.vmul_f32(real, real, factor)
        asm.store_floats(floats, _OUTPUT, size * FLOAT)
    return asm.finish()
