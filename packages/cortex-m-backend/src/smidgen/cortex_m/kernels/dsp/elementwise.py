"""Elementwise ops with any broadcast: the loops around `lanes.py`.

r0  first input    r1  second input    r3  counter
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from smidgen.cortex_m.assembler import LR, R3, Reg, Routine, registers
from smidgen.cortex_m.kernels.dsp import lanes
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.dsp.scaling import Scaling
from smidgen.cortex_m.kernels.kernel import (
    OVERFLOW,
    Call,
    Input,
    Kernel,
    Layer,
    Offer,
    Output,
    Work,
)
from smidgen.cortex_m.kernels.loop_nest import loop_nest
from smidgen.cortex_m.kernels.packing import in_each_lane, parameter_words
from smidgen.cortex_m.kernels.rescales import rounding_addend
from smidgen.cortex_m.kernels.strides import Stride, broadcast_walk, elementwise_leads
from smidgen.cortex_m.kernels.timing import unaligned
from smidgen.cortex_m.targets import Target
from smidgen.ir import Quant, TensorType, ops
from smidgen.ir.ops.arithmetic import AddPlan
from smidgen.ir.types import Pair

SOURCES = Reg(0, "first input"), Reg(1, "second input")
_COUNTER = Reg(3, "words left")
_POOL = registers("", 4, 5, 6, 7, 12)
_UNROLL = 4


def add(layer: Layer, op: ops.Add) -> Iterator[Offer]:
    a, b = layer.inputs
    found = adding(op.plan(a, b), a.q, b.q, op.q)
    yield from _kernels(layer, *found) if found else [OVERFLOW]


def adding(
    plan: AddPlan, a: Quant, b: Quant, output: Quant
) -> tuple[lanes.Add, tuple[int, ...]] | None:
    """An addition's step and constants, unless the zero point leaves the sum no room."""
    a_multiplier, b_multiplier, shift = plan
    centering = a.zero_point * a_multiplier + b.zero_point * b_multiplier
    offset = rounding_addend(output.zero_point, shift) - centering
    largest_sum = abs(a.limits[0]) * (abs(a_multiplier) + abs(b_multiplier))
    if abs(offset) + largest_sum >= 2**31 or shift > 31:
        return None
    step = lanes.Add(a.dtype.itemsize, shift, output.dtype.itemsize)
    return step, (a_multiplier & 0xFFFF | b_multiplier << 16, offset)


def multiply(layer: Layer, op: ops.Mul) -> Iterator[Offer]:
    a, b = layer.inputs
    rescale = op.rescale(a, b)
    scaling = Scaling.of([rescale], a.q.span * b.q.span, layer.output.dtype.itemsize)
    if scaling is None:
        yield OVERFLOW
        return
    constants = [scaling.multiplier(rescale), scaling.addend(op.q.zero_point)]
    constants += [in_each_lane(-x.q.zero_point, 2) for x in (a, b) if x.dtype == torch.int8]
    yield from _kernels(layer, lanes.Multiply(a.dtype.itemsize, scaling), constants)


def extremum(layer: Layer, op: ops.Extremum) -> Iterator[Offer]:
    return _kernels(layer, lanes.Extremum(layer.output.dtype.itemsize, op.largest), [])


def clamp(layer: Layer, op: ops.Requantize) -> Iterator[Offer]:
    """For a layer that `keeps_codes`."""
    unsigned = layer.inputs[0].dtype == torch.uint8
    return _kernels(layer, *_clamping(layer.output, op.limits, unsigned=unsigned))


def requantize(layer: Layer, op: ops.Requantize) -> Iterator[Offer]:
    """From or to int16. From one byte to another, a table is faster."""
    x, output = layer.inputs[0], layer.output
    scaling = Scaling.of([op.rescale(x)], x.q.span, output.dtype.itemsize)
    if scaling is None or torch.int16 not in (x.dtype, output.dtype) or x.dtype == torch.uint8:
        return
    constants = [scaling.multiplier(op.rescale(x)), scaling.addend(op.q.zero_point)]
    yield from _kernels(
        layer, lanes.Requantize(x.dtype.itemsize, scaling), [*constants, -x.q.zero_point]
    )


def clamped(kernel: Kernel, layer: Layer, limits: Pair) -> Kernel:
    """The kernel, and after it a pass in place if `limits` are narrower than the output's type."""
    output = layer.output
    if limits == output.q.limits:
        return kernel
    step, constants = _clamping(output, limits, unsigned=False)
    routine = _routine(step, (Stride(output.numel, (1,)),), len(constants), _UNROLL, layer.target)
    call = Call(routine, (Output(), 0, Output(), parameter_words(constants)))
    overread = max(kernel.overread, -output.nbytes % 4)  # to the end of the last word
    return replace(kernel, calls=(*kernel.calls, call), overread=overread)


def _clamping(
    output: TensorType, limits: Pair, *, unsigned: bool
) -> tuple[lanes.LaneOp, list[int]]:
    (low, high), width = output.q.limits, output.dtype.itemsize
    step = lanes.Clamp(width, unsigned, limits[0] > low, limits[1] < high)
    return step, [in_each_lane(limit, width) for limit in limits]


def _kernels(layer: Layer, step: lanes.LaneOp, constants: Sequence[int]) -> Iterator[Kernel]:
    walk = tuple(broadcast_walk(layer))
    second = Input(1) if len(layer.inputs) > 1 else 0
    arguments = Input(0), second, Output(), parameter_words(constants) if constants else 0
    overread = -walk[-1].size * step.width % 4
    work = _unaligned_loads(layer, walk, step.width)
    for unroll in _UNROLL, 1:
        call = Call(
            _routine(step, walk, len(constants), unroll, layer.target), arguments, work=work
        )
        name = kernel_name(step.name, compact=unroll == 1)
        yield Kernel(name, (call,), leads=elementwise_leads(layer), overread=overread)


def _unaligned_loads(layer: Layer, walk: Sequence[Stride], width: int) -> Work:
    """A row's words all lie as its first does, so only an input's outer steps matter."""
    *outer, row = walk
    words, work = layer.output.numel * width / 4, Work()
    for index, moves in enumerate(row.steps):
        row_step = width * math.gcd(*(loop.steps[index] for loop in outer))
        work += unaligned(words * moves, row_step, layer.target)
    return work


@lru_cache(maxsize=256)
def _routine(
    step: lanes.LaneOp, walk: tuple[Stride, ...], constants: int, unroll: int, target: Target
) -> Routine:
    """`(first, second, output, constants)`."""
    asm = DspAssembler(step.name, " x ".join(str(axis.size) for axis in walk) + " elements", target)
    asm.read(R3, lanes.CONSTANTS[:constants])
    asm.comment(f"{step.name}, {4 // step.width} elements to a word")
    *outer, row = walk

    def emit_body() -> list[int]:
        emit_row(asm, step, row, unroll, spare=[LR] if asm.dual_issue else [])
        return [row.size * moves * step.width for moves in row.steps]

    loops = [axis.in_bytes(step.width) for axis in outer]
    loop_nest(asm, loops, SOURCES[: len(row.steps)], emit_body, spare=_COUNTER)
    return asm.finish()


def emit_row(
    asm: DspAssembler, step: lanes.LaneOp, row: Stride, unroll: int, spare: Sequence[Reg] = ()
) -> None:
    """Emit the innermost loop, in which each source moves by one element or stays."""
    per_word = 4 // step.width
    pool = [*_POOL, *lanes.CONSTANTS[step.constants :], *spare]
    broadcast: dict[Reg, Reg] = {}
    for source, moves in zip(SOURCES, row.steps, strict=False):
        if not moves:
            word = broadcast[source] = pool.pop().named("broadcast input")
            (asm.ldrb if step.width == 1 else asm.ldrh)(word, source[0])
            asm.constant(pool[0], in_each_lane(1, step.width))
            asm.mul(word, word, pool[0])

    def elements(count: int) -> None:
        with asm.scheduled(pool):
            for done in range(0, count, per_word):
                present = min(per_word, count - done)
                words = [
                    broadcast.get(source) or asm.fetch(source.post(present * step.width), "inputs")
                    for source in SOURCES[: len(row.steps)]
                ]
                step.emit(asm, words, present)

    asm.repeat(row.size, per_word * unroll, _COUNTER, elements)
