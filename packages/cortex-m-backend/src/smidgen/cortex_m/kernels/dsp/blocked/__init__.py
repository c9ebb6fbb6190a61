"""Convolutions of any geometry, and linear layers over several rows, a block of pixels at a time.

    for each block of output rows:
        widen the inputs that it reads into scratch, with their padding      `slab`
        for each four output channels:
            widen their weights into scratch                                 `quads`
            multiply them by each two pixels of the block                    `tiles`

So an input is widened about once, however many windows it lies in, and flash is read once for a
block. On a Cortex-M4, with K inputs in a window, N outputs and P pixels in a block, a MAC costs
about 0.76 + 6/K + 1.3/N + 1.2/P cycles. A larger block needs more scratch, so several are offered.
The rows of a block are an argument, so they share their routines.

For a long window, the widened weights can be most of a small block's scratch. They are then widened
one part of the window at a time, and each tile's sums wait in scratch for the next part.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import torch

from smidgen.cortex_m.assembler import R0, R1, R2, R3, R4, R5, Reg, Routine
from smidgen.cortex_m.kernels.access import add_to, set_constant
from smidgen.cortex_m.kernels.counts import even_size, round_up
from smidgen.cortex_m.kernels.dsp.blocked.slab import Slab, SlabWriter
from smidgen.cortex_m.kernels.dsp.blocked.tiles import QuadTileWriter, Tiles
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.dsp.offers import in_slices, kernel_name
from smidgen.cortex_m.kernels.dsp.quads import QUAD, QuadFrame, Quads
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import Argument, Call, Kernel, Loop, Scratch
from smidgen.cortex_m.kernels.slices import cached_channels
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Target

_BLOCK_PIXELS = 160, 64, 24, 10
"""About the most pixels of the blocks that are offered, in steps of 2.5 times. Widening the weights
adds 1 % to the first, and so much to the last that `tiled` is nearly as fast."""

_LEAST_PIXELS = 4
"""With fewer, widening the weights costs more than it saves."""

_LARGEST_SLAB = 1 << 16
_ROWS_ARGUMENT, _PARTIAL_SUMS_ARGUMENT = 4, 5

_LONG_WINDOW_BYTES, _PART_BYTES = 3072, 1536
"""Of a quad's widened weights: from where on they are also offered in parts, and of how many bytes.
Carrying a tile's sums over from such a part takes about 2 % of its time."""


def blocked_convolution(geometry: Geometry, channels: Channels, target: Target) -> Iterator[Kernel]:
    """The kernels for a layer of one group, from the largest block to the smallest."""
    geometry = geometry.flattened(row_pixels=1).row_as_column()
    image = replace(geometry, batch=1)
    slab = Slab(image)
    quads = Quads.of(channels, slab.steps, geometry.output_width)
    if quads is None or image.pixels < _LEAST_PIXELS:
        return
    tiles = Tiles.of(slab, quads, target)
    if tiles is None:
        return
    cached = cached_channels(channels, QUAD, target)
    for rows in dict.fromkeys(_block_rows(tiles, pixels) for pixels in _BLOCK_PIXELS):
        blocks = _blocks(tiles, rows)
        tallest = max(map(len, blocks))
        slab_bytes = slab.nbytes(tallest)
        if slab_bytes > _LARGEST_SLAB:
            continue
        pixels = len(blocks[0]) * geometry.columns.size
        forms = [tiles.for_blocks_of(pixels)]
        if quads.widened_bytes >= max(_LONG_WINDOW_BYTES, slab_bytes // 2):
            forms.append(forms[0].in_parts(_PART_BYTES))
        for form in dict.fromkeys(forms):
            call_for = partial(_call, form, channels, rows)
            parts = f", in {form.quads.parts} parts" if form.quads.parts > 1 else ""
            kernel = Kernel(
                kernel_name(f"{_kind(geometry)} in blocks of {pixels}{parts}"),
                (Loop(geometry.batch, (call_for(slice(None)),)),),
                form.quads.widened_bytes + slab_bytes + form.partial_sum_bytes(tallest),
                (_lead(geometry, blocks),),
            )
            yield kernel
            if cached and len(blocks) > 1:
                yield in_slices(kernel, geometry, cached, call_for)


def _kind(geometry: Geometry) -> str:
    return "convolution" if geometry.taps > 1 else "pointwise"


def _call(tiles: Tiles, channels: Channels, rows: int, picks: slice) -> Call:
    """The call that computes these channels of an image, in blocks of so many rows."""
    slab, blocks, picked = tiles.slab, _blocks(tiles, rows), channels.pick(picks)
    arguments: tuple[Argument, ...] = (
        *slab.geometry.images,
        tiles.quads.packed(picked, tiles.order.arranged(slab.order)),
        Scratch(),
        rows,
    )
    if tiles.quads.parts > 1:
        arguments += (Scratch(tiles.quads.widened_bytes + slab.nbytes(max(map(len, blocks)))),)
    counts = {"blocks": len(blocks), **slab.counts(blocks), **tiles.counts(blocks)}
    return Call(_routine(tiles, len(picked)), arguments, counts=counts)


def _block_rows(tiles: Tiles, pixels: int) -> int:
    """The rows of blocks that are as equal as can be."""
    geometry = tiles.slab.geometry
    most = max(tiles.rows, pixels // geometry.columns.size)
    return round_up(even_size(geometry.rows.size, most), tiles.rows)


def _blocks(tiles: Tiles, rows: int) -> list[range]:
    """Each block's output rows. What is too low for a tile joins the last block."""
    height = tiles.slab.geometry.rows.size
    starts = range(0, height - tiles.rows + 1, rows)
    return [range(*ends) for ends in zip(starts, [*starts[1:], height], strict=True)]


def _lead(geometry: Geometry, blocks: list[range]) -> int:
    """A block reads all of its inputs before it writes."""
    starts, stops = torch.tensor([(block.start, block.stop) for block in blocks]).T
    reads = geometry.rows.first_reads()[starts] * geometry.input_row_bytes
    return geometry.lead_by_image(reads, stops * geometry.output_row_bytes, buffered=True)


@lru_cache(maxsize=256)
def _routine(tiles: Tiles, channels: int) -> Routine:
    """`(input, output, weights, scratch, rows of a block[, partial sums])`, for one image."""
    geometry, quads = tiles.slab.geometry, tiles.quads
    summary = (
        f"{geometry.pixels} windows of {geometry.window_text}x{geometry.depth} "
        f"inputs to {channels} outputs each, in blocks"
    )
    asm = DspAssembler(_kind(geometry), summary, tiles.target)
    frame = QuadFrame(asm)
    slab = SlabWriter(asm, tiles.slab, frame.padding)
    writer = QuadTileWriter(asm, tiles, frame, slab.start)
    output, first_weights, top, bottom = (asm.local() for _ in range(4))

    asm.str_(R0, slab.image)
    frame.read_header(R2)
    asm.strd(R1, R2, output)
    asm.str_(R3, frame.widened)
    asm.add_constant(R3, R3, quads.widened_bytes)
    asm.str_(R3, slab.start)
    if quads.parts > 1:
        asm.ldr(R3, asm.argument(_PARTIAL_SUMS_ARGUMENT))
        asm.str_(R3, writer.partial_sums)
    set_constant(asm, bottom, 0, R4)
    block = asm.place("block")
    first, rows = Reg(0, "first row"), Reg(1, "rows")
    asm.ldr(first, bottom)
    asm.ldr(rows, asm.argument(_ROWS_ARGUMENT))
    asm.constant(R2, geometry.rows.size)
    asm.subs(R2, R2, first)
    asm.add(R3, rows, tiles.rows)
    asm.cmp(R2, R3)
    asm.when("lo", "mov", rows, R2)
    asm.adds(R2, first, rows)
    asm.strd(first, R2, top)
    writer.start_block(rows)
    slab.widen(first, rows)

    asm.ldr(R2, output)
    asm.ldr(R4, top)
    asm.constant(R5, geometry.output_row_bytes)
    asm.mla(R2, R4, R5, R2)
    asm.str_(R2, writer.first_output)
    asm.ldr(R3, first_weights)
    asm.str_(R3, frame.packed)
    _all_channels(asm, tiles, channels, writer)
    asm.ldr(R4, bottom)
    asm.compare(R4, geometry.rows.size, R5)
    asm.branch(block, "ne", turns="blocks")
    return asm.finish()


def _all_channels(asm: DspAssembler, tiles: Tiles, count: int, writer: QuadTileWriter) -> None:
    """Compute a block whose inputs are widened. The last quad may overlap the one before."""
    geometry, channels_left, saved = tiles.slab.geometry, Reg(1, "channels left"), asm.local()
    size = tiles.quads.used

    def advance(channels: int) -> None:
        add_to(asm, writer.first_output, channels * geometry.output_width, R0)

    with asm.covering(channels_left, count, size, lambda channels: advance(-channels)):
        asm.str_(channels_left, saved)
        writer.compute_quad()
        asm.ldr(channels_left, saved)
        advance(size)
