"""The cores that the backend compiles for. Importing this module does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum


class Isa(IntEnum):
    """The kernel families. A core runs its own and all lower ones."""

    PORTABLE = 0
    ARMV6M = 1
    DSP = 2
    HELIUM = 3


@dataclass(frozen=True)
class Target:
    """What kernels need to know about a core.

    Attributes:
        thumb2: Whether it has all of Thumb-2 (long multiplies, `ssat`) and unaligned loads.
    """

    name: str
    isa: Isa
    thumb2: bool


TARGETS = {
    target.name: target
    for target in (
        Target("cortex-m0", Isa.ARMV6M, thumb2=False),
        Target("cortex-m0plus", Isa.ARMV6M, thumb2=False),
        Target("cortex-m23", Isa.ARMV6M, thumb2=False),
        Target("cortex-m3", Isa.ARMV6M, thumb2=True),
        Target("cortex-m4", Isa.DSP, thumb2=True),
        Target("cortex-m7", Isa.DSP, thumb2=True),
        Target("cortex-m33", Isa.DSP, thumb2=True),
        Target("cortex-m55", Isa.HELIUM, thumb2=True),
        Target("cortex-m85", Isa.HELIUM, thumb2=True),
    )
}
