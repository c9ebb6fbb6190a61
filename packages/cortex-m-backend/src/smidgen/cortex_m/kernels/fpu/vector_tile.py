"""A tile on Helium, with neighbouring channels in the lanes of a vector.

The lanes past a narrow tile's last channel compute with whatever follows, and are never stored.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from smidgen.cortex_m.assembler import QReg, Reg, registers
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.fpu.isa import FLOAT, LANES, VectorAssembler
from smidgen.cortex_m.kernels.fpu.regions import SPARE
from smidgen.cortex_m.kernels.fpu.tiles import OUTPUT, PIXELS, TERMS, WEIGHTS, FloatTile
from smidgen.cortex_m.kernels.helium.isa import VECTOR_BYTES, WORDS, Access

_WEIGHT_VECTORS = QReg(6, "weights"), QReg(7, "weights")
_INPUT_VECTORS = QReg(4, "inputs"), QReg(5, "inputs")  # of a depthwise tile
_INPUT_WORDS = registers("input", 3, 4, 5)  # of any other


class _Product(NamedTuple):
    """One `vfma`, with the loads of those of its operands that no earlier one has used."""

    loads: list[Callable[[], None]]
    total: QReg
    weights: QReg
    inputs: QReg | Reg


class VectorTile:
    """It has at most six vectors of sums for three pixels, or if depthwise four for four."""

    def __init__(self, asm: VectorAssembler, tile: FloatTile) -> None:
        self.asm, self.tile = asm, tile
        self.vectors = ceil_div(tile.channels, LANES)
        self.sums = [
            [QReg(pixel * self.vectors + vector, "sums") for vector in range(self.vectors)]
            for pixel in range(tile.pixels)
        ]

    def start(self) -> None:
        for sums in self.sums:
            for vector, total in enumerate(sums):
                if self.tile.starts_from_bias:
                    self.asm.load(WORDS, total, TERMS[vector * VECTOR_BYTES])
                else:
                    self.asm.vmov_i8(total, 0)

    def turn(self) -> None:
        """Each product's operands are loaded one product ahead, which hides the loads."""
        products = self._products()
        for load in products[0].loads:
            load()
        for product, following in zip(products, [*products[1:], None], strict=True):
            for load in following.loads if following else ():
                load()
            self.asm.vfma_f32(product.total, product.weights, product.inputs)

    def finish(self) -> None:
        asm, tile = self.asm, self.tile
        if tile.scales is not None:
            scale, bias = _WEIGHT_VECTORS
            asm.add_constant(SPARE, TERMS, tile.scales)
            for vector in range(self.vectors):
                asm.load(WORDS, scale, SPARE[vector * VECTOR_BYTES])
                asm.load(WORDS, bias, TERMS[vector * VECTOR_BYTES])
                for sums in self.sums:
                    asm.vmul_f32(sums[vector], sums[vector], scale)
                    asm.vadd_f32(sums[vector], sums[vector], bias)
        for pixel, sums in enumerate(self.sums):
            if pixel:
                asm.add_constant(SPARE, OUTPUT, pixel * tile.output_step)
            for vector, total in enumerate(sums):
                lanes = min(LANES, tile.channels - vector * LANES)
                asm.store_lanes(total, lanes, (SPARE if pixel else OUTPUT)[vector * VECTOR_BYTES])

    def _products(self) -> list[_Product]:
        """Those of one turn. Registers take turns, so that a load never spoils what is in use."""
        tile = self.tile
        products: list[_Product] = []
        for step in range(tile.unroll):
            for vector in range(self.vectors):
                weights = _WEIGHT_VECTORS[(step * self.vectors + vector) % 2]
                for pixel, pointer in enumerate(PIXELS[: tile.pixels]):
                    loads: list[Callable[[], None]] = []
                    inputs: QReg | Reg
                    if tile.depthwise:
                        inputs = _INPUT_VECTORS[len(products) % 2]
                        loads.append(partial(self._load_inputs, inputs, pointer, vector))
                    else:
                        inputs = _INPUT_WORDS[(step * tile.pixels + pixel) % len(_INPUT_WORDS)]
                        if vector == 0:
                            loads.append(partial(self._load_input, inputs, pointer))
                    if pixel == 0:
                        loads.append(partial(self._load_weights, weights, vector))
                    products.append(_Product(loads, self.sums[pixel][vector], weights, inputs))
        return products

    def _distance(self, vector: int, size: int, step: int) -> int:
        """From one vector's elements of `size` bytes to the next's, which may be a step on."""
        return LANES * size if vector + 1 < self.vectors else step - vector * LANES * size

    def _load_input(self, target: Reg, pointer: Reg) -> None:
        self.asm.step_word(self.asm.ldr, target, pointer, self.tile.input_step)

    def _load_inputs(self, target: QReg, pointer: Reg, vector: int) -> None:
        distance = self._distance(vector, FLOAT, self.tile.input_step)
        self.asm.load_next(WORDS, target, pointer, distance)

    def _load_weights(self, target: QReg, vector: int) -> None:
        size = self.tile.weight_bytes
        distance = self._distance(vector, size, self.tile.weight_step)
        self.asm.load_next(Access(size, FLOAT), target, WEIGHTS, distance)
        if size == 1:
            self.asm.vcvt_f32_s32(target, target)
