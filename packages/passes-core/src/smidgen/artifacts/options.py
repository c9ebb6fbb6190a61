"""The options of a compile, in one record that every backend reads. It needs no torch."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, TypeAlias, get_args

from smidgen.errors import SmidgenError

Optimize: TypeAlias = Literal["speed", "size", "ram"]

MAX_BUDGET = 1 << 32
"""The whole address space of these cores."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `compile` that are plain values. Bad ones are refused here, at once."""

    name: str = "model"
    channels_last: bool = False
    input_dtype: str = "int8"
    input_range: tuple[float, float] | None = None
    check: bool = True
    optimize: Optimize = "speed"
    ram_budget: int | None = None
    flash_budget: int | None = None
    clock_mhz: float | None = None
    self_test: bool = False
    remove_constant_channels: bool = True
    dump_passes: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.optimize not in get_args(Optimize):
            raise SmidgenError(f"optimize is {self.optimize!r}", "choose speed, size or ram")
        _check_budget("RAM", self.ram_budget)
        _check_budget("flash", self.flash_budget)
        clock = self.clock_mhz
        if clock is not None and not (isinstance(clock, Real) and 0 < clock < math.inf):
            raise SmidgenError(f"the clock is {clock!r}", "give a positive number of MHz")


def _check_budget(kind: str, budget: object) -> None:
    remedy = "give a whole, positive number of bytes, such as 64 * 1024"
    if budget is None:
        return
    if isinstance(budget, Integral) and abs(int(budget)) > MAX_BUDGET:
        raise SmidgenError(f"the {kind} budget is beyond the 4 GB that a core can address", remedy)
    if isinstance(budget, bool) or not isinstance(budget, Integral) or int(budget) <= 0:
        raise SmidgenError(f"the {kind} budget is {budget!r}", remedy)
