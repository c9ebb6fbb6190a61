"""What a kernel's generator needs to know of its target's timing, beyond the order of its code."""

from __future__ import annotations

from smidgen.cortex_m.kernels.kernel import Work
from smidgen.cortex_m.targets import Target

_LEAST_LOOP_BYTES, _MOST_LOOP_BYTES = 1024, 2048
"""Shorter loops lose more than any cache saves, and longer ones gain nothing worth their flash."""


def loop_bytes(target: Target) -> int:
    """The code that a hot loop should stay within, to be served by the cache before the flash."""
    flash = target.typical_chip.flash
    return min(max(flash.code_cache or flash.shared_cache, _LEAST_LOOP_BYTES), _MOST_LOOP_BYTES)


def unaligned(loads: float, step: int, target: Target, *, stores: float = 0) -> Work:
    """What so many loads and stores of words add if their addresses are any multiples of `step`.

    A routine's code does not tell that.
    """
    accesses = loads + stores if target.pipeline.unaligned_stores_wait else loads
    off_by_two, odd = target.pipeline.unaligned_load
    extra = 0, odd, off_by_two, odd
    return Work(cycles=accesses * sum(extra[turn * step % 4] for turn in range(4)) / 4)
