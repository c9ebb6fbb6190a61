"""Fitting a sliding window to TOSA, which wants the windows to cover the padded input exactly."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from smidgen.arm.tosa import views
from smidgen.arm.tosa.program import Program, Variable, constant
from smidgen.ir import TensorType, ops


@dataclass(frozen=True)
class Sweep:
    """A window along one axis: tap `k` of output `i` reads `start + i * stride + k * dilation`."""

    start: int
    taps: int
    dilation: int
    outputs: int
    stride: int

    @classmethod
    def both(cls, window: ops.Window, x: TensorType) -> tuple[Sweep, Sweep]:
        """A window's sweeps along the height and the width of `x`."""
        size = window.output_size(x)
        rows, columns = (
            cls(
                -window.padding[2 * axis],
                window.kernel[axis],
                window.dilation[axis] if window.kernel[axis] > 1 else 1,
                size[axis],
                window.stride[axis] if size[axis] > 1 else 1,
            )
            for axis in (0, 1)
        )
        return rows, columns

    @classmethod
    def identity(cls, extent: int) -> Sweep:
        """The sweep that reads each position once."""
        return cls(0, 1, 1, extent, 1)

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def stop(self) -> int:
        return self.start + (self.outputs - 1) * self.stride + self.reach

    def part(self, taps: range) -> Sweep:
        """The sweep of some neighbouring taps."""
        start, dilation = self.start + taps.start * self.dilation, self.dilation
        return replace(self, start=start, taps=len(taps), dilation=dilation if len(taps) > 1 else 1)


def fit(
    p: Program, x: Variable, sweeps: tuple[Sweep, Sweep], fill: float
) -> tuple[Variable, list[int], list[int]]:
    """The part of NHWC `x` that the windows read, with the padding and the strides to give TOSA.

    Padding that is as wide as the window becomes data, since neither pools nor NPUs take it.
    """
    parts, explicit, padding = {}, {}, []
    for axis, sweep in enumerate(sweeps, 1):
        parts[axis] = range(max(sweep.start, 0), min(sweep.stop, x.shape[axis]))
        amounts = max(-sweep.start, 0), max(sweep.stop - x.shape[axis], 0)
        if max(amounts) >= sweep.reach:
            explicit[axis], amounts = amounts, (0, 0)
        padding += amounts
    strides = [sweep.stride for sweep in sweeps]
    if not all(parts.values()):  # every tap is in the padding
        shape = (x.shape[0], *(sweep.stop - sweep.start for sweep in sweeps), x.shape[3])
        return constant(np.full(shape, fill), x.dtype), [0, 0, 0, 0], strides
    x = views.pad(p, views.crop(p, x, parts), explicit, fill)
    for axis, sweep in enumerate(sweeps, 1):
        if sweep.stride > p.limits.stride:
            x = views.pad(p, x, {axis: (padding[2 * axis - 2], padding[2 * axis - 1])}, fill)
            firsts = range(0, sweep.outputs * sweep.stride, sweep.stride)
            x = views.take(p, x, axis, [at + k for at in firsts for k in range(sweep.reach)])
            padding[2 * axis - 2 : 2 * axis], strides[axis - 1] = (0, 0), sweep.reach
    return x, padding, strides
