"""Functions of four floats at a time. Each takes `X`, and returns the vector with its result.

Limits are applied by comparing, since `vmaxnm` would turn NaN into a number.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from smidgen.cortex_m.assembler import Q4, QReg, Reg
from smidgen.cortex_m.kernels.fpu.isa import VectorAssembler, bits_of

X = QReg(0, "x")
_REST, _WHOLE, _Y, _WORK = QReg(1, "rest"), QReg(2, "doublings"), QReg(3, "y"), Q4

_EXPM1_SERIES = (1.3946723e-3, 8.366743e-3, 4.1666277e-2, 1.6666542e-1, 0.5, 1.0)
"""The polynomial of `expm1_near_zero` in the portable float_math.h, from its highest power."""

_LN_2_PARTS = 0.693359375, -2.12194440e-4

_RECIPROCAL_SEED = 0x7EF311C7
"""Less a float's bits, this gives the bits of its reciprocal to within about 5 %."""


class LoopConstants:
    """Numbers that a loop's body asks for, and that are loaded once ahead of the loop."""

    def __init__(self) -> None:
        self._words: dict[int, Reg] = {}
        self._vectors: dict[int, QReg] = {}

    def word(self, bits: int) -> Reg:
        """In one of r2 to r12."""
        assert bits in self._words or len(self._words) < 11
        return self._words.setdefault(bits, Reg(2 + len(self._words)))

    def vector(self, bits: int) -> QReg:
        """In every lane of one of q5 to q7."""
        assert bits in self._vectors or len(self._vectors) < 3
        return self._vectors.setdefault(bits, QReg(5 + len(self._vectors)))

    def __call__(self, value: float) -> Reg:
        return self.word(bits_of(value))

    def load(self, asm: VectorAssembler) -> None:
        for bits, vector in self._vectors.items():
            asm.broadcast(vector, 4, bits, Reg(2))
        for bits, register in self._words.items():
            asm.constant(register, bits)


def _at_least(asm: VectorAssembler, k: LoopConstants, low: float, x: QReg = X) -> QReg:
    limit = k.vector(bits_of(low))
    asm.where(limit, "gt", x, "vorr", x, limit, limit)
    return x


def _at_most(asm: VectorAssembler, k: LoopConstants, high: float, x: QReg = X) -> QReg:
    limit = k.vector(bits_of(high))
    asm.where(x, "gt", limit, "vorr", x, limit, limit)
    return x


def _clamp(asm: VectorAssembler, k: LoopConstants, low: float, high: float, x: QReg = X) -> QReg:
    return _at_most(asm, k, high, _at_least(asm, k, low, x))


def _abs(asm: VectorAssembler, k: LoopConstants) -> QReg:
    asm.vabs_f32(X, X)
    return X


def _square(asm: VectorAssembler, k: LoopConstants) -> QReg:
    asm.vmul_f32(X, X, X)
    return X


def _affine(asm: VectorAssembler, k: LoopConstants, factor: float, offset: float) -> QReg:
    asm.vfmas_f32(X, k.vector(bits_of(factor)), k(offset))
    return X


def _leaky_relu(asm: VectorAssembler, k: LoopConstants, slope: float) -> QReg:
    asm.where(X, "lt", None, "vmul.f32", X, X, k(slope))
    return X


def _hardsigmoid(asm: VectorAssembler, k: LoopConstants) -> QReg:
    asm.vadd_f32(_Y, X, k(3.0))
    asm.vmul_f32(_Y, _clamp(asm, k, 0.0, 6.0, _Y), k(1 / 6))
    return _Y


def _times_x(gate: Callable[[VectorAssembler, LoopConstants], QReg]) -> Callable[..., QReg]:
    def gated(asm: VectorAssembler, k: LoopConstants) -> QReg:
        asm.vmul_f32(X, X, gate(asm, k))
        return X

    return gated


def _split_exponential(asm: VectorAssembler, k: LoopConstants) -> None:
    """From `_REST`, make `exp(it) = 2 ** _WHOLE * (1 + _REST * _Y)`."""
    asm.vmul_f32(_WHOLE, _REST, k(1 / math.log(2)))
    asm.vcvtn_s32_f32(_WHOLE, _WHOLE)
    asm.vcvt_f32_s32(_WORK, _WHOLE)
    for part in _LN_2_PARTS:
        asm.vfma_f32(_REST, _WORK, k(-part))
    asm.vdup_32(_Y, k(_EXPM1_SERIES[0]))
    for coefficient in _EXPM1_SERIES[1:]:
        asm.vfmas_f32(_Y, _REST, k(coefficient))


def _power_of_two(asm: VectorAssembler, k: LoopConstants, exponents: QReg) -> QReg:
    """In place. An exponent of -127 gives 0."""
    asm.vshl_i32(exponents, exponents, 23)
    asm.vadd_i32(exponents, exponents, k(1.0))
    return exponents


def _reciprocal(asm: VectorAssembler, k: LoopConstants, negated: QReg) -> QReg:
    """`1 / d` from `-d`, by three of Newton's steps, each of which squares the error."""
    asm.vsub_i32(_REST, k.vector(_RECIPROCAL_SEED | 1 << 31), negated)
    for _ in range(3):
        asm.emit("vmov", _WORK, _REST)
        asm.vfmas_f32(_WORK, negated, k(1.0))
        asm.vfma_f32(_REST, _REST, _WORK)
    return _REST


def _exp(asm: VectorAssembler, k: LoopConstants) -> QReg:
    asm.emit("vmov", _REST, _clamp(asm, k, -104.0, 89.0))
    _split_exponential(asm, k)
    asm.vfmas_f32(_Y, _REST, k(1.0))
    asm.vshr_s32(_WORK, _WHOLE, 1)  # in two halves, since no float is 2 ** 128
    asm.vsub_i32(_WHOLE, _WHOLE, _WORK)
    for half in (_WORK, _WHOLE):
        asm.vmul_f32(_Y, _Y, _power_of_two(asm, k, half))
    return _Y


def _sigmoid(asm: VectorAssembler, k: LoopConstants) -> QReg:
    """With `e = exp(-abs(x))`, it is `1 / (1 + e)`, times `e` for a negative `x`."""
    asm.vabs_f32(_REST, X)
    asm.vneg_f32(_REST, _at_most(asm, k, 88.0, _REST))
    _split_exponential(asm, k)
    asm.vfmas_f32(_Y, _REST, k(1.0))
    asm.vmul_f32(_Y, _Y, _power_of_two(asm, k, _WHOLE))
    asm.vsub_f32(_WHOLE, k.vector(bits_of(-1.0)), _Y)
    result = _reciprocal(asm, k, _WHOLE)
    asm.where(X, "lt", None, "vmul.f32", result, result, _Y)
    return result


def _tanh(asm: VectorAssembler, k: LoopConstants) -> QReg:
    """With `g = exp(2 * abs(x)) - 1`, it is `g / (g + 2)` with the sign of `x`."""
    asm.vabs_f32(_REST, X)
    asm.vadd_f32(_REST, _at_most(asm, k, 10.0, _REST), _REST)
    _split_exponential(asm, k)
    asm.vmul_f32(_REST, _REST, _Y)
    asm.vsub_f32(_Y, _power_of_two(asm, k, _WHOLE), k(1.0))
    asm.vfma_f32(_Y, _WHOLE, _REST)
    asm.vsub_f32(_WHOLE, k.vector(bits_of(-2.0)), _Y)
    asm.vmul_f32(_Y, _Y, _reciprocal(asm, k, _WHOLE))
    asm.where(X, "lt", None, "vneg.f32", _Y, _Y)
    return _Y


FUNCTIONS: dict[str, Callable[..., QReg]] = {
    "abs": _abs,
    "affine": _affine,
    "at_least": _at_least,
    "at_most": _at_most,
    "clamp": _clamp,
    "exp": _exp,
    "hardsigmoid": _hardsigmoid,
    "hardswish": _times_x(_hardsigmoid),
    "leaky_relu": _leaky_relu,
    "sigmoid": _sigmoid,
    "silu": _times_x(_sigmoid),
    "square": _square,
    "tanh": _tanh,
}
"""Each takes the assembler, the `LoopConstants` and then the arguments of its pass."""
