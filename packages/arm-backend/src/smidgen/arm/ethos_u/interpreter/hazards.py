"""Finding operations whose result depends on timing, which needs no model of time.

The NPU starts kernels and DMAs from two queues, and goes on to the next command while they work.
Only a wait, or a full queue, proves that one has finished. So a new operation must not touch what
an unfinished one writes, nor write what it reads. Between two kernels the register `BLOCKDEP`
keeps the order, which is not checked here.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smidgen.arm.ethos_u.interpreter.commands import Command
from smidgen.arm.ethos_u.interpreter.hardware import Hardware
from smidgen.arm.ethos_u.interpreter.registers import Operation

_KERNELS_UNDER_WAY = 2
_DMAS_UNDER_WAY = {"u55": 1, "u65": 2, "u85": 4}


@dataclass
class Accesses:
    """Views of the memory that one operation uses. `touched` includes what is `written`."""

    touched: list[NDArray[Any]] = field(default_factory=list)
    written: list[NDArray[Any]] = field(default_factory=list)

    def conflict_with(self, other: Accesses) -> bool:
        return _overlap(self.written, other.touched) or _overlap(other.written, self.touched)


def _overlap(some: list[NDArray[Any]], others: list[NDArray[Any]]) -> bool:
    """In the first sample's memory, since all samples have the same addresses."""
    return any(np.shares_memory(a[0], b[0]) for a in some for b in others)


class Started(NamedTuple):
    """An operation of a stream, and the memory that it used.

    Attributes:
        position: Its command's in the stream.
        chained: Whether it continues the last kernel, so that the two count as one.
    """

    position: int
    command: Command
    accesses: Accesses
    chained: bool


class MissingWait(NamedTuple):
    """All earlier operations must finish before the command at `position`."""

    position: int
    reason: str


def missing_waits(operations: Iterable[Started], hardware: Hardware) -> Iterator[MissingWait]:
    """Each is taken as added when the later ones are looked for."""
    kernels: deque[Started] = deque(maxlen=_KERNELS_UNDER_WAY)
    dmas: deque[Started] = deque(maxlen=_DMAS_UNDER_WAY[hardware.family])
    for new in operations:
        code, left = new.command
        if code in (Operation.KERNEL_WAIT, Operation.DMA_WAIT):
            queue = kernels if code == Operation.KERNEL_WAIT else dmas
            while len(queue) > left:
                queue.popleft()
            continue
        if reason := _conflict(new, kernels, dmas):
            # A wait inside a chain would break it, so that goes before the chain's first kernel.
            position = kernels[-1].position if new.chained else new.position
            yield MissingWait(position, f"{reason} may still use the same memory")
            for queue in (kernels, dmas):
                while queue and queue[0].position < position:
                    queue.popleft()
        if code == Operation.DMA_START:
            dmas.append(new)
        elif new.chained:
            kernels[-1].accesses.touched += new.accesses.touched
            kernels[-1].accesses.written += new.accesses.written
        else:
            kernels.append(new)


def _conflict(new: Started, kernels: Iterable[Started], dmas: Iterable[Started]) -> str | None:
    def meets(queue: Iterable[Started]) -> bool:
        return any(new.accesses.conflict_with(earlier.accesses) for earlier in queue)

    if new.command.code != Operation.DMA_START:
        return "a kernel starts while a DMA" if meets(dmas) else None
    if meets(kernels):
        return "a DMA starts while a kernel"
    return "a DMA starts while another DMA" if meets(dmas) else None
