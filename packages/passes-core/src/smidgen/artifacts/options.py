"""The options of a compile, in one record that every backend reads. It needs no torch."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias, get_args

from smidgen.artifacts.accuracy import BEST_SNR_DB, POOR_SNR_DB
from smidgen.errors import SmidgenError

Optimize: TypeAlias = Literal["speed", "size", "ram"]
Precision: TypeAlias = Literal["int8", "int16", "float32", "auto"]
InputRange: TypeAlias = tuple[float, float] | tuple[Sequence[float], Sequence[float]]
"""The real values of the bytes 0 and 255: two numbers, or two for each channel."""

MAX_BUDGET = 1 << 32
"""The whole address space of these cores."""

_LARGEST = 1e38
"""About the most that a float32 holds."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `compile` that are plain values. Bad ones are refused here, at once."""

    name: str = "model"
    channels_last: bool = False
    input_dtype: str = "int8"
    input_range: InputRange | None = None
    input_by_rows: bool = False
    state: Mapping[int | str, int | str] | None = None
    stream_axis: int | None = None
    stream_step: int = 1
    check: bool = True
    precision: Precision = "int8"
    min_snr_db: float = POOR_SNR_DB
    refine: bool = True
    optimize: Optimize = "speed"
    ram_budget: int | None = None
    flash_budget: int | None = None
    clock_mhz: float | None = None
    self_test: bool = False
    remove_constant_channels: bool = True
    dump_passes: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.optimize not in get_args(Optimize):
            raise SmidgenError(
                f"optimize is {self.optimize!r}", "choose 'speed' or 'size', or 'ram'"
            )
        if self.precision not in get_args(Precision):
            raise SmidgenError(
                f"the precision is {self.precision!r}", "choose int8, int16, float32 or auto"
            )
        least = self.min_snr_db
        if not (isinstance(least, Real) and -BEST_SNR_DB <= least <= BEST_SNR_DB):
            raise SmidgenError(f"min_snr_db is {least!r}", "give a number of decibels, such as 20")
        if self.input_range is not None:
            ends_of(self.input_range)
        self._check_streaming()
        _check_budget("RAM", self.ram_budget)
        _check_budget("flash", self.flash_budget)
        clock = self.clock_mhz
        if clock is not None and not (isinstance(clock, Real) and 0 < clock < math.inf):
            raise SmidgenError(f"the clock is {clock!r}", "give a positive number of MHz")

    def _check_streaming(self) -> None:
        state, axis, step = self.state, self.stream_axis, self.stream_step
        ports = [*state, *state.values()] if isinstance(state, Mapping) else [state]
        if state is not None and not (
            isinstance(state, Mapping) and all(type(port) in (int, str) for port in ports)
        ):
            raise SmidgenError(
                f"the state is {state!r}", "give {input: output}, each by its index or its name"
            )
        if axis is not None and type(axis) is not int:
            raise SmidgenError(f"stream_axis is {axis!r}", "give the first input's axis of time")
        if type(step) is not int or step < 1:
            raise SmidgenError(f"stream_step is {step!r}", "give a whole number of frames")
        if step != 1 and axis is None:
            raise SmidgenError("stream_step is only for streams", "give stream_axis too")


def ends_of(input_range: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The values of byte 0 and of byte 255: one of each, or one for each channel."""
    remedy = "give what the bytes 0 and 255 mean: (0, 1), or two lists with a number per channel"
    try:
        lows, highs = map(_numbers, input_range)
    except (TypeError, ValueError, OverflowError):
        raise SmidgenError(f"the input range is {input_range!r}", remedy) from None
    if len(lows) == 1:
        lows *= len(highs)
    if len(highs) == 1:
        highs *= len(lows)
    if len(lows) != len(highs) or not lows:
        raise SmidgenError(
            f"the input range has {len(lows)} values for byte 0 and {len(highs)} for byte 255",
            remedy,
        )
    if not all(-_LARGEST < low < high < _LARGEST for low, high in zip(lows, highs, strict=True)):
        raise SmidgenError(
            f"the input range {input_range!r} does not rise between finite numbers", remedy
        )
    return lows, highs


def _numbers(end: Any) -> tuple[float, ...]:
    end = end.flatten().tolist() if hasattr(end, "flatten") else end  # an array or a tensor
    values = end if isinstance(end, Sequence) else [end]
    if isinstance(end, str | bytes) or any(isinstance(value, str) for value in values):
        raise TypeError
    return tuple(map(float, values))


def _check_budget(kind: str, budget: object) -> None:
    remedy = "give a whole, positive number of bytes, such as 64 * 1024"
    if budget is None:
        return
    if isinstance(budget, Integral) and abs(int(budget)) > MAX_BUDGET:
        raise SmidgenError(f"the {kind} budget is beyond the 4 GB that a core can address", remedy)
    if isinstance(budget, bool) or not isinstance(budget, Integral) or int(budget) <= 0:
        raise SmidgenError(f"the {kind} budget is {budget!r}", remedy)
