"""Linear layers with so few outputs that blocks of channels would mostly multiply filler.

Each output is one dot product. A channel's packed weights are its bias, its settings and its taps.

    r0   input      r1   output      r2   weights      r3   sum      r4   settings
    r5 r6   input and weight; with Thumb-2 also r7-r12         r7   index      lr   the loop's end
"""

from __future__ import annotations

from collections.abc import Iterator

from smidgen.cortex_m.assembler import (
    LR,
    R0,
    R5,
    R6,
    R7,
    Assembler,
    Reg,
    Routine,
    Thumb2Assembler,
    registers,
)
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.armv6m.access import assembler_for, keep, load_code
from smidgen.cortex_m.kernels.armv6m.problem import Problem
from smidgen.cortex_m.kernels.armv6m.rescaling import (
    channel_record,
    channel_records,
    clamp,
    rescale_by_settings,
    rescale_counts,
)
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Loop, Output

_INPUT, _OUTPUT, _WEIGHTS = Reg(0, "input"), Reg(1, "output"), Reg(2, "weights")
_SUM, _SETTINGS, _INDEX = Reg(3, "sum"), Reg(4, "settings"), Reg(7, "index")
_LOOP_END = LR.named("loop's end")

_MOST_CHANNELS = 3
_UNROLL = 8
_BURST = 4
"""With Thumb-2, so many inputs and then as many weights are loaded in a row."""


def dot_kernels(problem: Problem) -> Iterator[Kernel]:
    geometry, channels = problem.geometry, problem.channels
    few = len(channels) <= _MOST_CHANNELS and problem.groups == 1
    if not (few and geometry.pointwise):
        return
    arguments = (
        Input(stride=geometry.input_pixel_bytes),
        Output(stride=geometry.output_pixel_bytes),
        channel_records(channels),
    )
    call = Call(_routine(problem), arguments, counts=rescale_counts(channels.rescales))
    yield Kernel(
        problem.name("armv6m dot"),
        (Loop(geometry.pixels, (call,)),),
        leads=(geometry.lead(buffered=len(channels) == 1),),
    )


def _routine(problem: Problem) -> Routine:
    channels, taps, width = problem.channels, problem.taps, problem.geometry.output_width
    summary = f"Dot products of {taps} inputs. Arguments: input, output, weights."
    asm = assembler_for(problem.layer.target, "dot_products", summary)
    (vector,) = keep(asm, R0)
    turns = taps // _UNROLL
    with asm.loop(asm.local(), len(channels), spare=R5):
        asm.ldr(_INPUT, vector)
        asm.ldm(_WEIGHTS.updated, [_SUM, _SETTINGS])
        if turns:
            _sum_turns(asm, turns)
        for tap in range(taps % _UNROLL):
            load_code(asm, R5, _INPUT[tap], 1)
            load_code(asm, R6, _WEIGHTS[tap], 1)
            _multiply(asm, R5, R6)
        unread = channel_record(taps).nbytes - channel_record(taps).offset("taps") - turns * _UNROLL
        asm.add_constant(_WEIGHTS, _WEIGHTS, unread)
        asm.constant(R7, channels.zero_point)
        rescale_by_settings(asm, _SUM, _SETTINGS, R7, (R5, R6))
        for register, limit in zip((R5, R6), channels.limits, strict=True):
            asm.constant(register, limit)
        clamp(asm, _SUM, R5, R6)
        store_code(asm, _SUM, _OUTPUT[0], width)
        asm.adds(_OUTPUT, _OUTPUT, width)
    return asm.finish()


def _sum_turns(asm: Assembler, turns: int) -> None:
    """Add the products of whole turns, and move both pointers past them."""
    count = turns * _UNROLL
    if isinstance(asm, Thumb2Assembler):
        codes = registers("inputs", *range(5, 5 + _BURST))
        weights = registers("weights", *range(9, 9 + _BURST))
        asm.add_constant(_LOOP_END, _INPUT, count)
        top = asm.place("products")
        for first in range(0, _UNROLL, _BURST):
            for targets, pointer in (codes, _INPUT), (weights, _WEIGHTS):
                for tap, register in enumerate(targets, first):
                    asm.ldrsb(register, pointer[tap])
            for code, weight in zip(codes, weights, strict=True):
                asm.mla(_SUM, code, weight, _SUM)
        for pointer in _INPUT, _WEIGHTS:
            asm.adds(pointer, pointer, _UNROLL)
        asm.cmp(_INPUT, _LOOP_END)
    else:
        asm.constant(_INDEX, -count)
        for pointer in _INPUT, _WEIGHTS:
            asm.subs(pointer, pointer, _INDEX)
        top = asm.place("products")
        for _ in range(_UNROLL):
            asm.ldrsb(R5, _INPUT[_INDEX])
            asm.ldrsb(R6, _WEIGHTS[_INDEX])
            _multiply(asm, R5, R6)
            asm.adds(_INDEX, _INDEX, 1)
    asm.branch(top, "ne", turns=turns)


def _multiply(asm: Assembler, code: Reg, weight: Reg) -> None:
    asm.muls(code, code, weight)
    asm.adds(_SUM, _SUM, code)
