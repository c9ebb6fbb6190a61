"""What the Ethos-U core driver asks of a command stream's memory, and of the firmware."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from smidgen.arm.ethos_u.vela import VelaResult

ALIGNMENT = 32
"""The NPU needs 16. Whole cache lines keep the driver's cache maintenance off other data."""

INVOKE_SOURCE = Path(__file__).with_name("invoke.c")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Memory:
    """The part of the arena that one command stream uses: its scratch, then its fast scratch."""

    stream: VelaResult

    @property
    def size(self) -> int:
        return aligned(self.stream.scratch_bytes) + aligned(self.stream.fast_scratch_bytes)

    @property
    def fast_offset(self) -> int:
        """Without a fast scratch the driver still wants a valid base, and gets the scratch's."""
        return aligned(self.stream.scratch_bytes) if self.stream.fast_scratch_bytes else 0

    @property
    def arguments(self) -> tuple[int, int, int]:
        """The last arguments of `invoke_npu`."""
        return self.stream.scratch_bytes, self.fast_offset, self.stream.fast_scratch_bytes


def header_notes(name: str, streams: Sequence[VelaResult]) -> str:
    """What the header adds to the common interface. The statuses are those of `invoke.c`."""
    if not streams:
        return ""
    prefix = name.upper()
    return f"""\
/* Link the Ethos-U core driver, and call ethosu_init before the first run. The NPU must be able to
 * read the model's constants, and to read and write the arena. A run's statuses: */
#define {prefix}_ERROR_NPU (-2)       /* the driver or the NPU reported a failure */
#define {prefix}_ERROR_NO_DRIVER (-3) /* no NPU could be reserved */
#define {prefix}_ERROR_ALIGNMENT (-4) /* the arena is not aligned */

/* The least fast memory to give to ethosu_init. If you give none, part of the arena serves. */
#define {prefix}_FAST_SCRATCH_BYTES {max(stream.fast_scratch_bytes for stream in streams)}
"""
