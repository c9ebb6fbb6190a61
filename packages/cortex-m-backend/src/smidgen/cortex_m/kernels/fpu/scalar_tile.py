"""A tile on the scalar FPU."""

from __future__ import annotations

from collections.abc import Sequence

from smidgen.cortex_m.assembler import Reg, SReg
from smidgen.cortex_m.kernels.fpu.isa import FLOAT, FpuAssembler, singles
from smidgen.cortex_m.kernels.fpu.regions import SPARE
from smidgen.cortex_m.kernels.fpu.tiles import OUTPUT, PIXELS, TERMS, WEIGHTS, FloatTile

_WEIGHTS_AT_ONCE = 8
_PRODUCTS_AT_ONCE = 4
_CODES = Reg(4, "weight"), Reg(5, "weight")


def most_steps(pixels: int, channels: int) -> int:
    """How many steps' inputs fit beside a tile's sums, weights and products."""
    taken = pixels * channels + min(channels, _WEIGHTS_AT_ONCE) + _PRODUCTS_AT_ONCE
    return (32 - taken) // pixels


class ScalarTile:
    """With `fused` it uses `vfma`. On an M4 that takes three cycles, and `vmul` and `vadd` two."""

    def __init__(self, asm: FpuAssembler, tile: FloatTile, *, fused: bool) -> None:
        self.asm, self.tile, self.fused = asm, tile, fused
        self.sums = [singles(pixel * tile.channels, tile.channels) for pixel in range(tile.pixels)]
        self.weights = singles(tile.pixels * tile.channels, min(tile.channels, _WEIGHTS_AT_ONCE))
        # A depthwise input has one use, so its product takes its place.
        products = tile.channels if tile.depthwise else _PRODUCTS_AT_ONCE
        self.products = singles(self.weights[-1].number + 1, products)
        self.first_free = self.products[-1].number + 1

    def start(self) -> None:
        if not self.tile.starts_from_bias:
            self.asm.movs(SPARE, 0)
        for sums in self.sums:
            if self.tile.starts_from_bias:
                self.asm.load_floats(sums, TERMS)
            else:
                self.asm.set_floats(sums, [SPARE] * len(sums))

    def turn(self) -> None:
        if self.tile.depthwise:
            for _ in range(self.tile.unroll):
                self._depthwise_step()
            return
        inputs = self._load_inputs()
        for step in range(self.tile.unroll):
            for part in self._parts():
                weights = self._load_weights(part)
                for sums, of_pixel in zip(self.sums, inputs, strict=True):
                    self._accumulate(sums[part], weights, [of_pixel[step]] * len(weights))

    def finish(self) -> None:
        if self.tile.scales is not None:
            self._apply("vmul.f32", self.tile.scales)
            self._apply("vadd.f32", 0)
        for pixel, sums in enumerate(self.sums):
            if pixel:
                self.asm.add_constant(SPARE, OUTPUT, pixel * self.tile.output_step)
            self.asm.store_floats(sums, SPARE if pixel else OUTPUT)

    def _parts(self) -> list[slice]:
        """The channels whose weights are in registers together."""
        channels = self.tile.channels
        starts = range(0, channels, _WEIGHTS_AT_ONCE)
        return [slice(start, min(start + _WEIGHTS_AT_ONCE, channels)) for start in starts]

    def _load_inputs(self) -> list[list[SReg]]:
        """Per pixel, the input of each step of a turn."""
        unroll, step = self.tile.unroll, self.tile.input_step
        inputs = [singles(self.first_free + p * unroll, unroll) for p in range(self.tile.pixels)]
        for pointer, targets in zip(PIXELS, inputs, strict=False):
            for run in [targets] if step == FLOAT else [[target] for target in targets]:
                self.asm.load_floats(run, pointer, step * len(run))
        return inputs

    def _load_weights(self, part: slice) -> list[SReg]:
        asm, tile = self.asm, self.tile
        weights = self.weights[: part.stop - part.start]
        step = len(weights) * tile.weight_bytes
        if part.stop == tile.channels:
            step += tile.weight_step - tile.channels * tile.weight_bytes
        if tile.scales is None:
            asm.load_floats(weights, WEIGHTS, step)
            return weights
        for at in range(0, len(weights), 2):
            pair = weights[at : at + 2]
            for code in _CODES[: len(pair)]:
                asm.ldrsb(code, WEIGHTS.post(1))
            asm.set_floats(pair, _CODES[: len(pair)])
        for weight in weights:
            asm.vcvt_f32_s32(weight, weight)
        return weights

    def _depthwise_step(self) -> None:
        (part,) = self._parts()
        weights, inputs = self._load_weights(part), self.products
        for pointer, sums in zip(PIXELS, self.sums, strict=False):
            self.asm.load_floats(inputs, pointer, self.tile.input_step)
            self._accumulate(sums, weights, inputs)

    def _accumulate(
        self, sums: Sequence[SReg], weights: Sequence[SReg], inputs: Sequence[SReg]
    ) -> None:
        terms = list(zip(sums, weights, inputs, strict=True))
        if self.fused:
            for total, weight, x in terms:
                self.asm.vfma_f32(total, weight, x)
            return
        # A result that the very next instruction needs would cost a cycle.
        for at in range(0, len(terms), len(self.products)):
            batch = list(zip(self.products, terms[at:], strict=False))
            for product, (_, weight, x) in batch:
                self.asm.vmul_f32(product, weight, x)
            for product, (total, _, _) in batch:
                self.asm.vadd_f32(total, total, product)

    def _apply(self, mnemonic: str, offset: int) -> None:
        """Combine every sum with its channel's number, `offset` bytes from the bias."""
        self.asm.add_constant(SPARE, TERMS, offset)
        for part in self._parts():
            numbers = self.weights[: part.stop - part.start]
            self.asm.load_floats(numbers, SPARE, FLOAT * len(numbers))
            for sums in self.sums:
                for total, number in zip(sums[part], numbers, strict=True):
                    self.asm.emit(mnemonic, total, total, number)
