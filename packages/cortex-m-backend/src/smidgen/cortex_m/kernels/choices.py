"""All the kernels that could run a layer, with a rough idea of how slow each is."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from smidgen.cortex_m.kernels.kernel import Kernel, Layer, Optimize
from smidgen.cortex_m.kernels.selection import portable_kernel, tuned_kernels
from smidgen.cortex_m.targets import Isa
from smidgen.ir import ops

_PER_PRODUCT = {Isa.HELIUM: 0.2, Isa.DSP: 0.9, Isa.ARMV6M: 2.3, Isa.PORTABLE: 8.0}
"""Typical instructions of each family's convolutions. The next three are multiples of that."""

_PER_DEPTHWISE_PRODUCT = 2.5
_PER_ELEMENT = 4
_FOR_SIZE = 1.7


class Choice(NamedTuple):
    """A kernel and where it came from. `instructions` may be off by a factor of two."""

    kernel: Kernel
    family: Isa
    optimize: Optimize
    instructions: int


def choices_for(layer: Layer) -> list[Choice]:
    """Every distinct kernel: the one that `speed` takes first, and the portable one last."""
    found: dict[Kernel, Choice] = {}
    modes: tuple[Optimize, ...] = ("speed", "size")
    for optimize in modes:
        for family, kernel in tuned_kernels(replace(layer, optimize=optimize)):
            estimate = _rough_instructions(layer, family, optimize)
            found.setdefault(kernel, Choice(kernel, family, optimize, estimate))
    estimate = _rough_instructions(layer, Isa.PORTABLE, "speed")
    return [*found.values(), Choice(portable_kernel(layer), Isa.PORTABLE, "speed", estimate)]


def _rough_instructions(layer: Layer, family: Isa, optimize: Optimize) -> int:
    """Good enough to tell which layers matter, and which kernels are much faster than others."""
    depthwise = isinstance(layer.op, ops.Conv2d) and layer.op.depthwise
    products = layer.op.macs(*layer.inputs) * (_PER_DEPTHWISE_PRODUCT if depthwise else 1)
    elements = (
        layer.output.numel if products else max(x.numel for x in (*layer.inputs, layer.output))
    )
    work = products + _PER_ELEMENT * elements
    return round(work * _PER_PRODUCT[family] * (_FOR_SIZE if optimize == "size" else 1))
