"""What the kernels with weights share: a tile of eight sums in core registers, and its order.

`vmladava` adds 16 products to a core register, which must be an even one. All eight of those hold
sums, so the odd ones are all that a kernel has for pointers and counters.
"""

from __future__ import annotations

from collections.abc import Callable

from smidgen.cortex_m.assembler import QReg, Reg, Routine, registers
from smidgen.cortex_m.kernels.counts import ceil_div
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.helium.isa import WORDS, Access, HeliumAssembler
from smidgen.cortex_m.kernels.kernel import Call, Data, Loop, Scratch, Work
from smidgen.cortex_m.kernels.weights import Channels

SUMS = registers("sum", 0, 2, 4, 6), registers("sum", 8, 10, 12, 14)
"""Two quads of sums. Outside a tile they are free for any use."""

NEXT_WEIGHTS = Reg(5, "weights and parameters")
OUTPUT = Reg(7, "output")
ZERO_POINT = Reg(9, "output zero point")

_TILES = Reg(11, "tiles")


def lane_order(channels: int) -> list[int]:
    """The order in which to sum a tile's channels. A `vmov` takes lanes 0 and 2, or 1 and 3."""
    return sorted(range(channels), key=lambda channel: (channel // 4, channel % 2))


def emit_tiles(
    asm: HeliumAssembler,
    count: int,
    unroll: int,
    *,
    begin: Callable[[], None],
    carry_on: Callable[[], None],
    finish: Callable[[], None],
) -> None:
    """Emit `count` tiles, each in three stages, inside a `scheduled` block.

    Rescaling needs the multiplier little, and summing needs little else. So the loop turns between
    the first two stages, where one tile's `finish` can overlap the next one's `begin`:

        begin | carry_on  finish begin  carry_on  finish begin ... carry_on | finish

    Args:
        unroll: The tiles in a turn of the loop. 0 gives the least code, and no overlap.
    """
    if unroll == 0 or count <= unroll + 1:
        with asm.loop(_TILES, 1 if unroll else count):
            for _ in range(count if unroll else 1):
                begin()
                carry_on()
                finish()
        return
    turns = ceil_div(count, unroll)
    unroll = ceil_div(count, turns)
    skipped, entry = turns * unroll - count, asm.label("first_tile")
    asm.constant(_TILES, turns)
    begin()
    asm.branch(entry)
    top = asm.place("tiles")
    asm.comment("rescale and store a tile, among the products of the next")
    for index in range(unroll):
        finish()
        begin()
        if index == skipped:
            asm.place(entry)
        carry_on()
    asm.subs(_TILES, _TILES, 1)
    asm.branch(top, "ne", turns=turns)
    asm.comment("rescale and store the last tile")
    finish()


def weight_access(width: int) -> Access:
    """Loads int8 weights into lanes as wide as the input's."""
    return WORDS if width == 1 else Access(1, width)


def multiply(
    asm: HeliumAssembler, width: int, total: Reg, x: QReg, weights: QReg, *, first: bool
) -> None:
    """Add the dot product of two vectors to a sum, or start the sum with it."""
    asm.lanewise("vmladav.s" if first else "vmladava.s", width, total, x, weights)


def staging_calls(
    routine: Routine, geometry: Geometry, weights: Data, channels: Channels, stalls: float
) -> tuple[Loop]:
    """`routine(image, output, weights, scratch, both zero points)` for each image of a batch.

    Args:
        stalls: The cycles that unaligned accesses add to each call.
    """
    zero_points = channels.input_zero_point, channels.zero_point
    arguments = *geometry.images, weights, Scratch(), *zero_points
    call = Call(routine, arguments, names=("input_zero_point", "zero_point"), work=Work(stalls))
    return (Loop(geometry.batch, (call,)),)
