"""Float kernels for cores with an FPU: scalar ones, and with Helium four lanes at a time.

Each routine takes the arguments and the weights of a portable function, which stands in for it
when the firmware is built with soft floats. So its scratch and its leads suit that function too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from smidgen.cortex_m.kernels.fpu import elementwise, fourier, products
from smidgen.cortex_m.kernels.kernel import Declined, Layer, Offer
from smidgen.ir import Op, ops

_OFFERS: dict[type[Op], Callable[[Layer, Any], Iterator[Offer]]] = {
    ops.Add: elementwise.combine,
    ops.Clamp: elementwise.functions,
    ops.Conv2d: products.convolution,
    ops.Dequantize: elementwise.dequantize,
    ops.InverseRealFft: fourier.transform,
    ops.Linear: products.convolution,
    ops.MatMul: products.matmul,
    ops.Mul: elementwise.combine,
    ops.Quantize: elementwise.quantize,
    ops.RealFft: fourier.transform,
    ops.Table: elementwise.functions,
}


def candidates(layer: Layer) -> Iterator[Offer]:
    if type(layer.op) not in _OFFERS or not any(x.is_float for x in (*layer.inputs, layer.output)):
        return
    if layer.target.fpu:
        yield from _OFFERS[type(layer.op)](layer, layer.op)
    else:
        yield Declined("the core has no FPU")
