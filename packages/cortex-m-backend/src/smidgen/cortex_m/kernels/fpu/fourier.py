"""The complex FFT, with the stages of `complex_fft` in the portable float_fft.c.

In a stage, `run` neighbouring butterflies share their twiddles. A vector holds two of those. In the
first stage, whose runs have one butterfly, it holds two runs and is stored in halves.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, R6, R7, Mem, Reg, Routine
from smidgen.cortex_m.kernels.fpu.butterflies import BUTTERFLIES, FACTORS
from smidgen.cortex_m.kernels.fpu.complex_numbers import (
    COMPLEX,
    ComplexUnit,
    ScalarComplex,
    VectorComplex,
)
from smidgen.cortex_m.kernels.fpu.isa import (
    FpuAssembler,
    VectorAssembler,
    has_vectors,
    in_place_of,
    with_table,
)
from smidgen.cortex_m.kernels.kernel import Call, Data, Kernel, Layer
from smidgen.cortex_m.kernels.portable import fourier
from smidgen.ir import ops

_INPUT, _OUTPUT, _SPARE_BUFFER = R0.named("input"), R1.named("output"), R2.named("spare buffer")
_TWIDDLES = R3.named("twiddles")
_SOURCE, _TARGET, _RUNS = R4.named("source"), R5.named("target"), R6.named("runs")


class _Stage(NamedTuple):
    radix: int
    run: int
    runs: int


def transform(layer: Layer, op: ops.RealFft | ops.InverseRealFft) -> Iterator[Kernel]:
    points = fourier.points_of(layer)
    vectors = has_vectors(layer) and points % 4 == 0
    routine, twiddles = _assembled(points, vectors)

    def tuned(call: Call) -> Call:
        is_fft = call.function.name == "complex_fft"
        return in_place_of(with_table(call, twiddles), routine) if is_fft else call

    portable = fourier.transform(layer, op)
    name = portable.name.replace("portable", "helium float" if vectors else "fpu")
    yield replace(portable.with_calls(tuned), name=name)


def _stages(points: int, numbers: int) -> list[_Stage]:
    radices = fourier.radices_of(points)
    if points // radices[0] % numbers:  # the first stage needs whole vectors of runs
        radices[:1] = 2, 2
    runs = [math.prod(radices[:index]) for index in range(len(radices))]
    return [_Stage(r, run, points // (r * run)) for r, run in zip(radices, runs, strict=True)]


def _twiddles_of(stage: _Stage, numbers: int) -> Tensor:
    """For each turn of the outer loop, a register's worth for each result but the first."""
    runs = torch.arange(stage.runs)
    runs = (
        runs.view(-1, 1, numbers) if stage.run == 1 else runs.view(-1, 1, 1).expand(-1, 1, numbers)
    )
    steps = runs * torch.arange(1, stage.radix)[:, None]
    return fourier.roots_of_unity(steps, stage.runs * stage.radix).flatten()


@cache
def _assembled(points: int, vectors: bool) -> tuple[Routine, Data]:
    names = "complex_fft", f"The Fourier transform of {points} complex points."
    unit = (
        VectorComplex(VectorAssembler(*names)) if vectors else ScalarComplex(FpuAssembler(*names))
    )
    stages, source = _stages(points, unit.numbers), _INPUT
    for index, stage in enumerate(stages):
        target = _OUTPUT if (len(stages) - index) % 2 else _SPARE_BUFFER
        _write_stage(unit, stage, source, target)
        source = target
    tables = [_twiddles_of(stage, unit.numbers) for stage in stages[:-1]]  # the last one's are 1
    return unit.asm.finish(), Data.of(torch.cat([*tables, torch.zeros(1)]), "twiddles")


class _Legs:
    """A pointer to `count` places that lie `apart` bytes from each other.

    It stays in the middle of them. A place out of its reach is addressed through r7.
    """

    def __init__(self, unit: ComplexUnit, pointer: Reg, base: Reg, count: int, apart: int) -> None:
        self._unit, self._pointer, self._apart = unit, pointer, apart
        self._middle = (count - 1) * apart // (2 * COMPLEX) * COMPLEX
        unit.asm.add_constant(pointer, base, self._middle)

    def address(self, leg: int) -> Mem:
        offset = leg * self._apart - self._middle
        if abs(offset) <= self._unit.reach:
            return self._pointer[offset]
        self._unit.asm.add_constant(R7, self._pointer, offset)
        return R7[0]

    def advance(self, numbers: int) -> None:
        self._unit.asm.add_constant(self._pointer, self._pointer, numbers * COMPLEX)


def _write_stage(unit: ComplexUnit, stage: _Stage, source: Reg, target: Reg) -> None:
    asm, (radix, run, runs), width = unit.asm, stage, unit.numbers
    asm.comment(f"radix {radix}: {runs} runs of {run} butterflies")
    unit.set_factors(FACTORS[radix])
    sources = _Legs(unit, _SOURCE, source, radix, run * runs * COMPLEX)
    targets = _Legs(unit, _TARGET, target, radix, run * COMPLEX)
    runs_at_once = width if run == 1 else 1
    twiddled = range(1, radix) if runs > 1 else range(0)

    def twiddle(leg: int) -> int:
        return unit.load(_TWIDDLES[(leg - 1) * width * COMPLEX])

    with asm.loop(_RUNS, runs // runs_at_once):
        held = {} if isinstance(unit, VectorComplex) else {leg: twiddle(leg) for leg in twiddled}
        with asm.inner_loop(max(run // width, 1)):
            for leg, z in BUTTERFLIES[radix](unit, lambda leg: unit.load(sources.address(leg))):
                result = z
                if leg in twiddled:
                    factor = held[leg] if held else twiddle(leg)
                    result = unit.multiply(z, factor)
                    unit.release(z, *(() if held else (factor,)))
                if isinstance(unit, VectorComplex) and run == 1:
                    for which in range(width):
                        unit.store_one(result, which, targets.address(leg + which * radix))
                else:
                    unit.store(result, targets.address(leg))
                unit.release(result)
            sources.advance(width)
            targets.advance(width * radix if run == 1 else width)
        unit.release(*held.values())
        if twiddled:
            targets.advance(0 if run == 1 else (radix - 1) * run)
            asm.add_constant(_TWIDDLES, _TWIDDLES, (radix - 1) * width * COMPLEX)
