"""What a tile of float sums is, and the registers that its two instruction sets share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from smidgen.cortex_m.assembler import Reg, registers
from smidgen.cortex_m.kernels.fpu.isa import FLOAT

PIXELS = registers("input of a pixel", 0, 1, 2, 3)
WEIGHTS = Reg(6, "weights")  # Helium widens bytes only through a low register
OUTPUT = Reg(8, "output")
TERMS = Reg(9, "biases")


@dataclass(frozen=True)
class FloatTile:
    """The sums of some neighbouring pixels and channels, which stay in registers.

    A step multiplies one input of each pixel by one weight of each channel. In a depthwise layer
    each channel has an input of its own.

    Attributes:
        unroll: The steps in one turn of the inner loop.
        input_step: The bytes from one step's input to the next's.
        weight_step: Likewise for the weights.
        output_step: The bytes from one output pixel to the next.
        scales: For int8 weights, the bytes from a channel's bias to its scale.
        biased: Whether there are biases at `TERMS`.
    """

    pixels: int
    channels: int
    unroll: int
    input_step: int
    weight_step: int
    output_step: int
    depthwise: bool
    scales: int | None
    biased: bool

    @property
    def weight_bytes(self) -> int:
        return FLOAT if self.scales is None else 1

    @property
    def starts_from_bias(self) -> bool:
        """Sums of int8 weights are scaled before they get their bias."""
        return self.biased and self.scales is None


class TileCode(Protocol):
    """The code of a tile in one instruction set. It may use r0 to r5 and r7."""

    def start(self) -> None:
        """Give the sums their first values."""

    def turn(self) -> None:
        """`unroll` steps, which move `PIXELS` and `WEIGHTS` on."""

    def finish(self) -> None:
        """Store the results at `OUTPUT`, which stays where it is."""
