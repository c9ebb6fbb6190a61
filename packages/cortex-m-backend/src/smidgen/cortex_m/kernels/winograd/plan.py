"""A layer's tiles, and where the four steps leave things for each other.

The scratch holds, in order:

    for each of the 36 positions     the weights of two output channels, and then one group's sums
    for each group of the block      the addresses of its tiles' outputs, and then for each position
                                     its inputs: a word of two channels of each tile in turn

Positions count down the first column of the 6x6, then down the second, and so on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from statistics import fmean

import torch

from smidgen.cortex_m.assembler import R0, R1
from smidgen.cortex_m.kernels.access import MAX_OFFSET, add_to
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.dsp.instructions import DspAssembler
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.targets import Target
from smidgen.firmware.cores import Isa

TAPS, TILE, WINDOW = 3, 4, 6
"""Along one axis: the weights, a tile's outputs, and the inputs that those need."""

POSITIONS = WINDOW * WINDOW

PAIR = 2
"""The output channels that are computed together."""

LIFT = 12_800
"""What is added to the low halves of all transformed inputs, the least of which is -12,750."""

_GROUP_COSTS = {4: 1.0, 3: 1.02, 2: 1.13, 1: 1.5}
"""By the tiles of a group, the relative cycles of a product on a Cortex-M4."""

_LEAST_DEPTH = {Isa.DSP: 4, Isa.ARMV6M: 3}
_LEAST_CHANNELS, _LEAST_PIXELS = 4, 9
"""In a smaller layer, the transforms cost more than the products save."""


@dataclass(frozen=True)
class OutputRescaling:
    """How outputs are rescaled. It says nothing of the layer's numbers.

    Attributes:
        shift: What all channels shift by after their multiply.
        clamped: Whether the layer's bounds are narrower than the output's type.
    """

    shift: int
    clamped: bool


@dataclass(frozen=True)
class WinogradPlan:
    """All that the routine depends on. `geometry` is that of one image."""

    geometry: Geometry
    rescaling: OutputRescaling
    target: Target

    @staticmethod
    def suits(geometry: Geometry, target: Target) -> bool:
        axes = geometry.rows, geometry.columns
        return (
            all((axis.kernel, axis.stride, axis.dilation) == (TAPS, 1, 1) for axis in axes)
            and geometry.input_width == 1
            and _LEAST_DEPTH[target.isa] <= geometry.depth <= MAX_OFFSET // (WINDOW - 1)
            and geometry.channels >= _LEAST_CHANNELS
            and min(axis.size for axis in axes) > 1
            and geometry.rows.size * geometry.columns.size >= _LEAST_PIXELS
        )

    @property
    def dsp(self) -> bool:
        return self.target.isa >= Isa.DSP

    @property
    def words(self) -> int:
        """Of one transformed pixel. Channels are transformed four at a time."""
        return round_up(self.geometry.depth, 4) // 2

    @cached_property
    def _corners(self) -> list[tuple[int, int]]:
        axes = self.geometry.rows, self.geometry.columns
        rows, columns = (Tiling(axis.size, TILE).starts().tolist() for axis in axes)
        return list(product(rows, columns))

    @cached_property
    def group(self) -> int:
        """The tiles that are multiplied together."""
        count = len(self._corners)
        return min(_GROUP_COSTS, key=lambda size: round_up(count, size) * _GROUP_COSTS[size])

    @property
    def groups(self) -> int:
        return ceil_div(len(self._corners), self.group)

    @cached_property
    def tiles(self) -> list[tuple[int, int]]:
        """The row and column of each tile's first output. The last is repeated to fill a group."""
        return self._corners + self._corners[-1:] * (-len(self._corners) % self.group)

    def _taps_inside(self, tile: tuple[int, int]) -> int:
        row, column = tile
        return self.geometry.rows.inside(row, WINDOW) * self.geometry.columns.inside(column, WINDOW)

    @cached_property
    def border_share(self) -> float:
        """The share of the tiles whose inputs reach into the padding."""
        return fmean(self._taps_inside(tile) < POSITIONS for tile in self.tiles)

    @property
    def has_borders(self) -> bool:
        return self.border_share > 0

    @property
    def padding_share(self) -> float:
        """Of the inputs of those tiles."""
        return (1 - fmean(map(self._taps_inside, self.tiles)) / POSITIONS) / self.border_share

    @property
    def weight_bytes(self) -> int:
        """Of the transformed weights of one position."""
        return 4 * PAIR * self.words

    @property
    def position_bytes(self) -> int:
        """From one position's weights to the next's."""
        return self.weight_bytes + 4 * PAIR * self.group

    @property
    def address_bytes(self) -> int:
        """Of a group's addresses."""
        return 4 * self.group

    @property
    def input_bytes(self) -> int:
        """Of a group's transformed inputs at one position."""
        return 4 * self.group * self.words

    @property
    def group_bytes(self) -> int:
        return self.address_bytes + POSITIONS * self.input_bytes

    def scratch_bytes(self, groups: int) -> int:
        """For a block of so many groups, which is also where the next group would start."""
        return POSITIONS * self.position_bytes + groups * self.group_bytes

    def lead(self, batch: int, groups: int) -> int:
        """A block reads all of its inputs before it writes."""
        geometry = self.geometry
        rows, columns = torch.tensor(self.tiles).T
        reads = geometry.rows.first_reads()[rows] * geometry.input_row_bytes
        reads += geometry.columns.first_reads()[columns] * geometry.input_pixel_bytes
        ends = (rows + min(TILE, geometry.rows.size) - 1) * geometry.output_row_bytes
        ends += (columns + min(TILE, geometry.columns.size)) * geometry.output_pixel_bytes
        size = groups * self.group
        first_reads = torch.stack([block.min() for block in reads.split(size)])
        written = torch.stack([block.max() for block in ends.split(size)])
        return replace(geometry, batch=batch).lead_by_image(first_reads, written, buffered=True)


class Frame:
    """What the steps share on the stack.

    Attributes:
        scratch: Its address.
        block_groups: How many groups the block has.
        group: The address of the group in scratch.
        weights: The packed weights that are next.
        channel: The offset of the pair of channels in an output pixel.
    """

    def __init__(self, asm: DspAssembler) -> None:
        self._asm = asm
        self.scratch, self.block_groups, self.group = asm.local(), asm.local(), asm.local()
        self.weights, self.channel = asm.local(), asm.local()
        self._groups_left = asm.local()

    @contextmanager
    def each_group(self, plan: WinogradPlan) -> Iterator[None]:
        """Loop over the groups of the block."""
        asm = self._asm
        asm.ldr(R0, self.scratch)
        asm.ldr(R1, self.block_groups)
        asm.add_constant(R0, R0, plan.scratch_bytes(0))
        asm.str_(R0, self.group)
        asm.str_(R1, self._groups_left)
        with asm.loop(self._groups_left, spare=R0, turns="groups"):
            yield
            add_to(asm, self.group, plan.group_bytes, R0)
