"""The complex FFT, with the stages of `complex_fft` in the portable float_fft.c.

In a stage, `run` neighbouring butterflies share their twiddles. A vector holds two of those. In the
first stage, whose runs have one butterfly, it holds two runs and is stored in halves.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import R7, Mem, Reg, Routine
from smidgen.cortex_m.kernels.fpu.butterflies import FACTORS, butterfly
from smidgen.cortex_m.kernels.fpu.complex_numbers import (
    COMPLEX,
    ComplexUnit,
    ScalarComplex,
    VectorComplex,
    Z,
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
from smidgen.cortex_m.targets import Target
from smidgen.ir import ops

_INPUT, _OUTPUT, _SPARE_BUFFER = Reg(0, "input"), Reg(1, "output"), Reg(2, "spare buffer")
_TWIDDLES = Reg(3, "twiddles")
_SOURCE, _TARGET, _RUNS = Reg(4, "source"), Reg(5, "target"), Reg(6, "runs")


class _Stage(NamedTuple):
    radix: int
    run: int
    runs: int


def transform(layer: Layer, op: ops.RealFft | ops.InverseRealFft) -> Iterator[Kernel]:
    points = fourier.points_of(layer)
    vectors = has_vectors(layer) and points % 4 == 0
    routine, twiddles = _assembled(points, vectors, layer.target)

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
def _assembled(points: int, vectors: bool, target: Target) -> tuple[Routine, Data]:
    names = "complex_fft", f"The Fourier transform of {points} complex points."
    unit: ComplexUnit[Any] = (
        VectorComplex(VectorAssembler(*names))
        if vectors
        else ScalarComplex(FpuAssembler(*names, target.pipeline))
    )
    stages, source = _stages(points, unit.numbers), _INPUT
    for index, stage in enumerate(stages):
        result = _OUTPUT if (len(stages) - index) % 2 else _SPARE_BUFFER
        _write_stage(unit, stage, source, result)
        source = result
    tables = [_twiddles_of(stage, unit.numbers) for stage in stages[:-1]]  # the last one's are 1
    return unit.asm.finish(), Data.of(torch.cat([*tables, torch.zeros(1)]), "twiddles")


class _Legs:
    """A pointer to `count` places that lie `apart` bytes from each other.

    It stays in the middle of them. A place out of its reach is addressed through r7.
    """

    def __init__(
        self, unit: ComplexUnit[Z], pointer: Reg, base: Reg, count: int, apart: int
    ) -> None:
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


def _write_stage(unit: ComplexUnit[Z], stage: _Stage, source: Reg, target: Reg) -> None:
    asm, (radix, run, runs), width = unit.asm, stage, unit.numbers
    asm.comment(f"radix {radix}: {runs} runs of {run} butterflies")
    unit.set_factors(FACTORS[radix])
    sources = _Legs(unit, _SOURCE, source, radix, run * runs * COMPLEX)
    targets = _Legs(unit, _TARGET, target, radix, run * COMPLEX)
    runs_at_once = width if run == 1 else 1
    twiddled = range(1, radix) if runs > 1 else range(0)

    twiddles = [_TWIDDLES[(leg - 1) * width * COMPLEX] for leg in twiddled]

    with asm.loop(_RUNS, runs // runs_at_once):
        held = unit.hold(twiddles)
        with asm.inner_loop(max(run // width, 1)), asm.scheduled(unit.pool):
            for leg, z in butterfly(unit, radix, lambda leg: unit.load(sources.address(leg))):
                result = z
                if leg in twiddled:
                    result = unit.multiply(
                        z, held[leg - 1] if held else unit.load(twiddles[leg - 1])
                    )
                places = range(leg, runs_at_once * radix, radix)
                unit.store(result, [*map(targets.address, places)])
            sources.advance(width)
            targets.advance(width * radix if run == 1 else width)
        if twiddled:
            targets.advance(0 if run == 1 else (radix - 1) * run)
            asm.add_constant(_TWIDDLES, _TWIDDLES, (radix - 1) * width * COMPLEX)
