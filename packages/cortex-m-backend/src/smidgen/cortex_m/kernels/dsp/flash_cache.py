"""Whether a routine's loops stay in the cache that hides a microcontroller's slow flash.

Estimated cycles have no wait states, so by them a longer loop is always better. On a part, a loop
that exceeds the cache by a single line is fetched anew at every turn.
"""

from __future__ import annotations

from smidgen.cortex_m.assembler import Routine

CACHE_BYTES = 1024
"""Of common Cortex-M4 and M33 parts."""

_WAITS_PER_BYTE = 5 / 8
"""Five wait states for a line of eight bytes, as at 120 MHz."""

_TOLERATED = 0.08


def looped_bytes(routine: Routine) -> int:
    """The code that can run more than once in a call: all but its first block."""
    blocks = routine.flow.blocks
    return routine.size - blocks[1].address if len(blocks) > 1 else 0


def hot_loops_fit(routine: Routine, cache_bytes: int) -> bool:
    """Whether any loop that is beyond the cache turns too seldom to matter."""
    if looped_bytes(routine) <= cache_bytes:
        return True
    waits = instructions = 0.0
    for edge in routine.flow.edges({}):
        code = edge.source.instructions
        instructions += edge.runs * len(code)
        if edge.taken and edge.target:
            span = edge.source.address + sum(each.size for each in code) - edge.target.address
            waits += edge.runs * span * _WAITS_PER_BYTE if span > cache_bytes else 0
    return waits <= _TOLERATED * instructions
