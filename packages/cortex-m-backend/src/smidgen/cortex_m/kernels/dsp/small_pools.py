"""Pools with a small window and no padding, whose taps all lie within a load's offset.

Nothing is looked up for a window, so on a Cortex-M4 a 2x2 maximum costs about 3.5 cycles an output.
An average is summed in the halves of two words, from which `smlawb` and `smlawt` rescale.

    r0  input    r1  output    r2-r8  words in passing    r9-r11  constants    r12, lr  counters
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from smidgen.cortex_m.assembler import LR, R2, Reg, Routine, registers
from smidgen.cortex_m.kernels.access import MAX_OFFSET, store_code
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import kernel_name
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Call, Input, Kernel, Output
from smidgen.cortex_m.kernels.loop_nest import loop_nest
from smidgen.cortex_m.kernels.packing import in_each_lane
from smidgen.cortex_m.kernels.rescales import rounding_addend
from smidgen.cortex_m.kernels.strides import Stride, merged
from smidgen.cortex_m.targets import Target
from smidgen.ir import Rescale

_INPUT, _OUTPUT = Reg(0, "input"), Reg(1, "output")
_START, _MULTIPLIER, _ADDEND = Reg(9, "start"), Reg(10, "multiplier"), Reg(11, "addend")
_LOW_BYTES = Reg(10, "low bytes")
_POOL = registers("", 2, 3, 4, 5, 6, 7, 8)

_MOST_TAPS, _LOADS_IN_A_TURN = 9, 16
_MOST_TAPS_IN_HALVES = 128
_LONGEST_HALVES_SHIFT = 22
"""With more, the zero point does not fit the addend."""


class Halves(NamedTuple):
    """`code = ((sum * multiplier >> 16) + addend) >> shift`, for sums that begin at `start`."""

    start: int
    multiplier: int
    addend: int
    shift: int

    @classmethod
    def of(cls, geometry: Geometry, start: int, rescale: Rescale, zero_point: int) -> Halves | None:
        shift = max(rescale.shift - 16, 1)
        if geometry.input_width > 1 or geometry.taps > _MOST_TAPS_IN_HALVES:
            return None
        if shift > _LONGEST_HALVES_SHIFT:
            return None
        multiplier = rescale.multiplier << (16 + shift - rescale.shift)
        return cls(start, multiplier, rounding_addend(zero_point, shift), shift)

    def store(
        self, asm: DspAssembler, sums: Sequence[Reg], constants: Sequence[Reg], to: Reg, width: int
    ) -> None:
        """Four codes, from the sums of the even and of the odd channels, in `scheduled` code."""
        multiplier, addend = constants
        for lane in range(4):
            code = asm.value("code")
            asm.emit("smlawb" if lane < 2 else "smlawt", code, multiplier, sums[lane % 2], addend)
            asm.ssat(code, 8 * width, code.asr(self.shift))
            store_code(asm, code, to.post(width), width)


@dataclass(frozen=True)
class _SmallPool:
    """Without `halves` it is a max pool."""

    geometry: Geometry
    halves: Halves | None

    @property
    def loops(self) -> list[Stride]:
        """Over the output's words, with steps through the input."""
        words = Stride(self.geometry.input_pixel_bytes // 4, (4,))
        return merged([*self.geometry.pixel_loops, words]) or [words]

    @property
    def turn(self) -> tuple[list[Stride], list[int], int]:
        """The loops around the innermost, the words of a step of that, and its steps in a turn."""
        *outer, inner = loops = self.loops
        most = _LOADS_IN_A_TURN // self.geometry.taps
        if not outer or inner.size > most:
            return loops, [0], most
        return outer, [index * inner.steps[0] for index in range(inner.size)], most // inner.size

    @property
    def reachable(self) -> bool:
        loops, words, steps = self.turn
        last_word = (steps - 1) * loops[-1].steps[0] + words[-1]
        return last_word + self.geometry.tap_offsets[-1] <= MAX_OFFSET

    @property
    def only_shifts(self) -> bool:
        """Whether the mean of a power of two of codes is a code of the output already."""
        halves, taps = self.halves, self.geometry.taps
        if halves is None or self.geometry.output_width > 1 or taps & (taps - 1):
            return False
        zero_point = halves.addend >> halves.shift
        same_scale = halves.multiplier * taps == 1 << (16 + halves.shift)
        return same_scale and halves.start == -taps * zero_point


def small_pool(geometry: Geometry, halves: Halves | None, target: Target) -> Iterator[Kernel]:
    """The kernel for a maximum, or with `halves` for an average, if the layer suits it."""
    if geometry.padded or not 1 < geometry.taps <= _MOST_TAPS or geometry.input_pixel_bytes % 4:
        return
    if (pool := _SmallPool(geometry, halves)).reachable:
        name = kernel_name(f"small {'average' if halves else 'max'} pool")
        call = Call(_routine(pool, target), (Input(), Output()))
        yield Kernel(name, (call,), leads=(geometry.channelwise_lead(),))


@lru_cache(maxsize=256)
def _routine(pool: _SmallPool, target: Target) -> Routine:
    """`(input, output)`."""
    geometry, halves = pool.geometry, pool.halves
    summary = f"{geometry.window_text} pool of {geometry.depth} channels"
    asm = DspAssembler("average_pool" if halves else "max_pool", summary, target)
    (*outer, (size, (step,))), words, unroll = pool.turn

    def steps(count: int) -> None:
        with asm.scheduled(_POOL):
            for index, word in product(range(count), words):
                first = index * step + word
                taps = (asm.fetch(_INPUT[first + tap], "inputs") for tap in geometry.tap_offsets)
                if halves:
                    _average(asm, pool, halves, taps)
                else:
                    _maximum(asm, taps, geometry.input_width)
            asm.add_constant(_INPUT, _INPUT, count * step)

    def innermost() -> list[int]:
        asm.repeat(size, unroll, LR.named("turns"), steps)
        return [size * step]

    if pool.only_shifts:
        asm.constant(_START, in_each_lane(geometry.taps // 2, 2))
        asm.constant(_LOW_BYTES, in_each_lane(0xFF, 2))
    elif halves:
        asm.constant(_START, in_each_lane(halves.start, 2))
        asm.constant(_MULTIPLIER, halves.multiplier)
        asm.constant(_ADDEND, halves.addend)

    def around_innermost() -> Sequence[int]:
        return loop_nest(asm, outer[-1:], [_INPUT], innermost, counters=[Reg(12, "outer turns")])

    loop_nest(asm, outer[:-1], [_INPUT], around_innermost, spare=R2)
    return asm.finish()


def _maximum(asm: DspAssembler, taps: Iterator[Reg], width: int) -> None:
    best = next(taps)
    for word in taps:
        asm.pick_lanes(best, best, word, asm.value("differences"), width, largest=True)
    asm.str_(best, _OUTPUT.post(4))


def _average(asm: DspAssembler, pool: _SmallPool, halves: Halves, taps: Iterator[Reg]) -> None:
    sums = asm.value("even sums"), asm.value("odd sums")
    for index, word in enumerate(taps):
        for odd, total in enumerate(sums):
            asm.sxtab16(total, total if index else _START, word.ror(8 * odd))
    if not pool.only_shifts:
        halves.store(asm, sums, (_MULTIPLIER, _ADDEND), _OUTPUT, pool.geometry.output_width)
        return
    for total in sums:
        asm.and_(total, _LOW_BYTES, total.lsr(pool.geometry.taps.bit_length() - 1))
    asm.add(sums[0], sums[0], sums[1].lsl(8))
    asm.str_(sums[0], _OUTPUT.post(4))
