"""Keeps `optimize="speed"` from buying speed with more flash than a general library needs.

Only the Armv6-M kernels have such a form of constants to give up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from smidgen.cortex_m.flash import Tally, bill_of
from smidgen.cortex_m.kernels.kernel import Kernel, Layer, Thrift
from smidgen.cortex_m.kernels.selection import select_kernel
from smidgen.cortex_m.targets import Isa
from smidgen.ir import ops

_BYTES_PER_CHANNEL, _BYTES_PER_LAYER, _LIBRARY_BYTES = 12, 128, 12 * 1024
"""What such a library needs beside the weights: a bias, a multiplier and a shift, and code."""

_SLOWED_SHARE = 1 / 3
"""At most this share of a model's products goes back to plain weights."""


def within_allowance(layers: Sequence[Layer], fastest: Sequence[Kernel]) -> list[Kernel]:
    """The fastest kernels, unless their constants take the weighted layers over the allowance.

    Then layers give up their faster form of constants, first those that use each least often.
    `Layer.spare_bytes` must be what the fastest kernels were given.
    """
    kernels, tally = list(fastest), Tally()
    plain_bytes, products, pixels = {}, {}, {}
    for index, layer in enumerate(layers):
        if isinstance(layer.op, ops.Weighted) and layer.target.isa == Isa.ARMV6M:
            values = layer.op.weights.values
            plain_bytes[index] = values.numel() + _BYTES_PER_CHANNEL * len(values)
            products[index] = layer.op.macs(*layer.inputs)
            pixels[index] = products[index] // values.numel()
            tally.add(bill_of(kernels[index], layer.target))
    allowance = sum(plain_bytes.values()) + _BYTES_PER_LAYER * len(pixels) + _LIBRARY_BYTES
    spare_products = _SLOWED_SHARE * sum(products.values())
    order = sorted(pixels, key=lambda index: (pixels[index], -products[index]))
    for thrift, index in product((Thrift.RESCALES, Thrift.WEIGHTS), order):
        if tally.size <= allowance:
            break
        layer, slowed = layers[index], products[index] * (thrift == Thrift.WEIGHTS)
        old = bill_of(kernels[index], layer.target)
        if old.constant_bytes <= plain_bytes[index] or slowed > spare_products:
            continue
        thrifty, size = select_kernel(replace(layer, thrift=thrift)), tally.size
        new = bill_of(thrifty, layer.target)
        tally.swap(old, new)
        if tally.size < size:
            kernels[index] = thrifty
            spare_products -= slowed
        else:
            tally.swap(new, old)
    return kernels
