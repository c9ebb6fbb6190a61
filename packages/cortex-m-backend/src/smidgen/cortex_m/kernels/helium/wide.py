"""What `Dense` does, for int16 layers whose sums need more than 32 bits.

r0 r9    the first pixel's sum       r4 r6     the places in their inputs
r2 r11   the second pixel's sum      r8        the channels left
r1 r3    the two pixels' inputs      r10 r12   the multiplier and the shift
r5 r7    the weights and the output
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from smidgen.cortex_m.assembler import LR, R4, R6, Condition, Mem, QReg, Reg
from smidgen.cortex_m.kernels.access import store_code
from smidgen.cortex_m.kernels.helium.dense import INPUTS
from smidgen.cortex_m.kernels.helium.isa import VECTOR_BYTES, Access, HeliumAssembler, vectors_for
from smidgen.cortex_m.kernels.helium.rescaling import Narrowing
from smidgen.cortex_m.kernels.helium.tile import NEXT_WEIGHTS, OUTPUT, weight_access
from smidgen.cortex_m.kernels.packing import Codes, Record, Words
from smidgen.cortex_m.kernels.weights import Channels

_SUMS = (Reg(0, "sum"), Reg(9, "sum, high")), (Reg(2, "sum"), Reg(11, "sum, high"))
_PLACES, _CHANNELS = (R4, R6), Reg(8, "channels")
_MULTIPLIER, _SHIFT = Reg(10, "multiplier"), Reg(12, "shift")
_VALUES, _WEIGHTS = QReg(0, "input"), QReg(1, "weights")
_BEYOND: tuple[Condition, Condition] = "lt", "gt"
_WIDTH = 2
_LANES = VECTOR_BYTES // _WIDTH


@dataclass(frozen=True)
class WideDense:
    depth: int
    channels: int
    pixels: int
    output_step: int
    narrowing: Narrowing
    buffered = False
    unaligned_loads = 0.0

    @property
    def _record(self) -> Record:
        """Of a channel. The rescale is its multiplier and its shift."""
        weights = Codes(self.depth, span=_LANES)
        return Record(bias=Words(1, width=8), weights=weights, rescale=Words(2, width=2))

    @property
    def packed_bytes(self) -> int:
        return self.channels * self._record.nbytes

    def pack(self, channels: Channels) -> Tensor:
        rescales = torch.tensor(channels.rescales)
        return self._record.pack(bias=channels.bias, weights=channels.values, rescale=rescales)

    def prepare(self, asm: HeliumAssembler, zero_point: Mem) -> None:
        """Nothing stays in a register from one step to the next."""

    def emit(self, asm: HeliumAssembler, packed: Mem, zero_point: Mem) -> None:
        """Compute the pixels at `INPUTS`, which stay, and move `OUTPUT` past them."""
        sums, width = _SUMS[: self.pixels], self.narrowing.width
        asm.ldr(NEXT_WEIGHTS, packed)
        with asm.loop(_CHANNELS, self.channels):
            self._accumulate(asm)
            asm.ldrh(_MULTIPLIER, NEXT_WEIGHTS.post(2))
            asm.ldrh(_SHIFT, NEXT_WEIGHTS.post(2))
            for pixel, (low, high) in enumerate(sums):
                self._rescale(asm, low, high, zero_point)
                asm.add_constant(low, OUTPUT, pixel * self.output_step)
                store_code(asm, high, low[0], width)
            asm.adds(OUTPUT, OUTPUT, width)
        asm.add_constant(OUTPUT, OUTPUT, self.pixels * self.output_step - self.channels * width)

    def _accumulate(self, asm: HeliumAssembler) -> None:
        pixels = list(zip(_SUMS[: self.pixels], _PLACES, INPUTS, strict=False))
        for (low, high), place, start in pixels:
            asm.ldrd(low, high, NEXT_WEIGHTS[0])
            asm.mov(place, start)
        asm.adds(NEXT_WEIGHTS, NEXT_WEIGHTS, self._record.offset("weights"))
        asm.constant(LR, self.depth)
        with asm.element_loop(_WIDTH, LR, vectors_for(self.depth, _WIDTH)):
            asm.load_next(weight_access(_WIDTH), _WEIGHTS, NEXT_WEIGHTS, _LANES)
            for (low, high), place, _ in pixels:
                asm.load_next(Access(_WIDTH), _VALUES, place, VECTOR_BYTES)
                asm.emit("vmlaldava.s16", low, high, _VALUES, _WEIGHTS)

    def _rescale(self, asm: HeliumAssembler, low: Reg, high: Reg, zero_point: Mem) -> None:
        """Leaves the output code in `high`. A 48-bit sum times a multiplier fits 64 bits."""
        spare = _PLACES[0]
        asm.umull(low, spare, low, _MULTIPLIER)
        asm.mla(high, high, _MULTIPLIER, spare)
        asm.emit("sqrshrl", low, high, 64, _SHIFT)
        asm.emit("sqshll", low, high, 32)
        asm.ldr(spare, zero_point)
        asm.emit("qadd", high, high, spare)
        for limit, beyond in zip(self.narrowing.limits, _BEYOND, strict=True):
            asm.constant(spare, limit)
            asm.cmp(high, spare)
            asm.when(beyond, "mov", high, spare)
