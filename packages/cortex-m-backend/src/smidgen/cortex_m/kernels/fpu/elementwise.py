"""Elementwise float kernels: the portable ones, with routines in the place of their calls."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from smidgen.cortex_m.assembler import R3, R4, R5, R6, Reg, Routine
from smidgen.cortex_m.kernels.fpu import scalar_elementwise, vector_elementwise
from smidgen.cortex_m.kernels.fpu.isa import (
    FLOAT,
    FpuAssembler,
    VectorAssembler,
    family_name,
    has_vectors,
    in_place_of,
)
from smidgen.cortex_m.kernels.kernel import Kernel, Layer
from smidgen.cortex_m.kernels.loop_nest import loop_nest
from smidgen.cortex_m.kernels.portable import float_elementwise
from smidgen.cortex_m.kernels.strides import Stride, broadcast_walk, dense_steps
from smidgen.ir import ops

_MNEMONICS = {"add": "vadd.f32", "subtract": "vsub.f32", "multiply": "vmul.f32"}


def _tuned(layer: Layer, portable: Kernel, routines: Sequence[Routine | None]) -> Kernel:
    """The portable kernel, with a routine for each of its calls that has one."""
    calls = (
        in_place_of(call, routine) if routine else call
        for call, routine in zip(portable.flat_calls, routines, strict=True)
    )
    what = portable.name.removeprefix("portable ").removeprefix("float ")
    return replace(portable, name=f"{family_name(layer)} {what}", calls=tuple(calls))


def combine(layer: Layer, op: ops.Add | ops.Mul) -> Iterator[Kernel]:
    kind = float_elementwise.combination_of(op)
    if kind not in _MNEMONICS:
        return
    *outer, row = axes = broadcast_walk(layer)
    output_steps = dense_steps(tuple(axis.size for axis in axes))
    loops = [
        Stride(axis.size, (*axis.steps, step)).in_bytes(FLOAT)
        for axis, step in zip(outer, output_steps, strict=False)
    ]
    asm: FpuAssembler | VectorAssembler
    summary = f"Float {kind}, in rows of {row.size}."
    if has_vectors(layer):
        asm = VectorAssembler(f"float_{kind}", summary)
        body = partial(vector_elementwise.combine_row, asm, _MNEMONICS[kind], row)
    else:
        asm = FpuAssembler(f"float_{kind}", summary)
        body = partial(scalar_elementwise.combine_row, asm, _MNEMONICS[kind], row)
    pointers = Reg(0, "a"), Reg(1, "b"), Reg(2, "output")
    loop_nest(asm, loops, pointers, body, counters=(R4, R5, R6), spare=R3)
    yield _tuned(layer, float_elementwise.combine(layer, op), [asm.finish()])


def functions(layer: Layer, op: ops.Table | ops.Clamp) -> Iterator[Kernel]:
    unit = vector_elementwise if has_vectors(layer) else scalar_elementwise
    routines = [unit.function(step, layer.output.numel) for step in float_elementwise.passes_of(op)]
    if any(routines):
        yield _tuned(layer, float_elementwise.functions(layer, op), routines)


def quantize(layer: Layer, op: ops.Quantize) -> Iterator[Kernel]:
    unit = vector_elementwise if has_vectors(layer) else scalar_elementwise
    routine = unit.quantize(op, layer.output.numel)
    yield _tuned(layer, float_elementwise.quantize(layer, op), [routine])


def dequantize(layer: Layer, op: ops.Dequantize) -> Iterator[Kernel]:
    unit = vector_elementwise if has_vectors(layer) else scalar_elementwise
    routine = unit.dequantize(op, layer.inputs[0])
    yield _tuned(layer, float_elementwise.dequantize(layer, op), [routine])
