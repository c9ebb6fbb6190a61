"""Tables, read with gathers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import QReg, Reg
from smidgen.cortex_m.kernels.helium.elementwise import Lanes, elementwise
from smidgen.cortex_m.kernels.helium.isa import HeliumAssembler
from smidgen.cortex_m.kernels.kernel import Argument, Data, Layer, Offer
from smidgen.cortex_m.kernels.tables import byte_table
from smidgen.ir import Op, ops
from smidgen.ir.fixed_point import TABLE_FRACTION_BITS

_TABLE, _FOLLOWING, _HALF_RANGE = Reg(2, "table"), Reg(3, "table + 1"), Reg(4, "32768")


def table(layer: Layer, op: ops.Table) -> Iterator[Offer]:
    (x,) = layer.inputs
    if x.dtype == torch.int8:
        return byte_lookup(layer, op)
    return elementwise(layer, _Interpolation(op.entries(x)))


def byte_lookup(layer: Layer, op: Op) -> Iterator[Offer]:
    """Any elementwise op from one byte to another."""
    return elementwise(layer, _Lookup(byte_table(op, layer.inputs[0])))


@dataclass
class _Lookup(Lanes):
    entries: Tensor
    name = "table"
    lane = 1

    def arguments(self) -> tuple[Argument, ...]:
        return (Data.of(self.entries, "table"),)

    def compute(self, asm: HeliumAssembler, inputs: list[QReg]) -> QReg:
        entries = asm.vector("entries")
        asm.emit("vldrb.u8", entries, _TABLE[inputs[0]])
        return entries


class _Interpolation(_Lookup):
    lane = 2

    def prepare(self, asm: HeliumAssembler) -> None:
        asm.adds(_FOLLOWING, _TABLE, 2)
        asm.constant(_HALF_RANGE, 1 << 15)

    def compute(self, asm: HeliumAssembler, inputs: list[QReg]) -> QReg:
        index = a = inputs[0]
        fraction, base, rise = map(asm.vector, ("fraction", "entry", "rise"))
        asm.vshl_i16(fraction, a, 16 - TABLE_FRACTION_BITS)
        asm.vadd_i16(index, a, _HALF_RANGE)
        asm.vshr_u16(index, index, TABLE_FRACTION_BITS)
        asm.emit("vldrh.u16", base, _TABLE[index.uxtw(1)])
        asm.vshr_u16(fraction, fraction, 1)
        asm.emit("vldrh.u16", rise, _FOLLOWING[index.uxtw(1)])
        asm.vsub_i16(rise, rise, base)
        asm.vqrdmulh_s16(rise, rise, fraction)
        asm.vadd_i16(rise, base, rise)
        return rise
