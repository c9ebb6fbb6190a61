"""Walks through dense tensors: strides, broadcasting, and elementwise overlap."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from smidgen.cortex_m.kernels.kernel import Layer
from smidgen.ir.types import Shape


class Stride(NamedTuple):
    """One loop of a walk: its count, and how far each turn moves in each tensor."""

    size: int
    steps: tuple[int, ...]

    def in_bytes(self, width: int) -> Stride:
        """The same loop, if its steps count elements of `width` bytes."""
        return Stride(self.size, tuple(step * width for step in self.steps))


def dense_steps(shape: Shape, unit: int = 1) -> Shape:
    """Per axis, the distance between neighbours, where an element measures `unit`."""
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged(axes: Iterable[Stride]) -> list[Stride]:
    """The same walk with the fewest loops, outermost first. A single element needs none."""
    result: list[Stride] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and result[-1].steps == tuple(step * axis.size for step in axis.steps):
            result[-1] = Stride(result[-1].size * axis.size, axis.steps)
        else:
            result.append(axis)
    return result


def broadcast_axes(shape: Shape, *operands: Shape) -> list[Stride]:
    """Per axis of `shape`, the step in elements through each operand that broadcasts to it."""
    steps = [
        [step if size > 1 else 0 for size, step in zip(each, dense_steps(each), strict=True)]
        for each in operands
    ]
    return [Stride(size, tuple(each)) for size, *each in zip(shape, *steps, strict=True)]


def broadcast_walk(layer: Layer) -> list[Stride]:
    """The merged walk through a layer's inputs, in the order of its output. It has a loop."""
    axes = broadcast_axes(layer.output.shape, *(x.shape for x in layer.inputs))
    return merged(axes) or [Stride(1, (1,) * len(layer.inputs))]


def elementwise_leads(layer: Layer) -> tuple[int | None, ...]:
    """The leads of a kernel that goes forwards, and reads each element before it writes it."""
    output = layer.output
    return tuple(
        max(0, output.nbytes - x.nbytes) if x.shape == output.shape else None for x in layer.inputs
    )
