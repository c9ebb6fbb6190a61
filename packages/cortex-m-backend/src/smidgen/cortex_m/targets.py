"""The cores and chips that the backend compiles for. Importing this does not import torch."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from smidgen.cortex_m.assembler.pipelines import PIPELINES, Pipeline
from smidgen.cortex_m.chips import SHIPPED, Chip, is_chip_file, read_chip, shipped_chip
from smidgen.errors import SmidgenError
from smidgen.errors.suggestions import nearest_target
from smidgen.firmware import cores
from smidgen.firmware.cores import Isa


@dataclass(frozen=True)
class Target:
    """What kernels need to know about a core.

    Attributes:
        name: The core's.
        thumb2: Whether it has all of Thumb-2 (long multiplies, `ssat`) and unaligned loads.
        fpu: Whether it has an FPU, and with Helium also vectors of floats.
        chip: The memories that it waits for. A bare core has none, and never waits.
        wide_weights: Narrow weights may be stored in bytes, which need no scratch to be unpacked
            in. It is set only for a build that is short of RAM.
    """

    name: str
    isa: Isa
    thumb2: bool
    fpu: bool = False
    chip: Chip | None = None
    wide_weights: bool = False

    @property
    def typical_chip(self) -> Chip:
        """Its chip, or for a bare core one that such cores are often found in."""
        return self.chip or shipped_chip(self.pipeline.typical_chip)

    @property
    def cpu(self) -> str:
        """Its core's name without `+nofp`."""
        return self.core.cpu

    @property
    def plain_c(self) -> bool:
        """Whether it is no core, but C99 for any processor."""
        return self.isa is Isa.PORTABLE

    @property
    def core(self) -> cores.Core:
        """For plain C, the one on which its kernels are compared, sized and emulated."""
        return cores.find_core("cortex-m4" if self.plain_c else self.name)

    @property
    def pipeline(self) -> type[Pipeline]:
        """The model that prices its code, and for which its code is ordered."""
        return PIPELINES[self.core.timed_as or self.cpu]


TARGETS = {
    name: Target(name, core.isa, thumb2=core.unaligned, fpu=core.fpu)
    for name, core in cores.CORES.items()
}

PLAIN_C = Target("c", Isa.PORTABLE, thumb2=True, fpu=True)

DEFAULT_TARGET = "cortex-m55"


def find_target(name: str | os.PathLike[str] | Target) -> Target:
    """The core or chip of that name, or the chip in that file. A refusal suggests the nearest."""
    if isinstance(name, Target):
        return name
    if name in TARGETS or name == PLAIN_C.name:
        return TARGETS.get(str(name), PLAIN_C)
    if name in SHIPPED or is_chip_file(name):
        chip = shipped_chip(str(name)) if name in SHIPPED else read_chip(name)
        return replace(TARGETS[chip.core], chip=chip)
    known = [*TARGETS, *SHIPPED, PLAIN_C.name]
    choices = f"choose one of {', '.join(known)}, or give the path of a chip file"
    nearest = nearest_target(str(name), known)
    raise SmidgenError(
        f"there is no core or chip '{name}'",
        f"did you mean '{nearest}'? Otherwise {choices}" if nearest else choices,
    )
