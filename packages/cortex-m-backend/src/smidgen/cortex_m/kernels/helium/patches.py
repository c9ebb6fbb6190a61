"""How a window's taps fall into cells and patches. `cells` says what those are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product

from smidgen.cortex_m.kernels.counts import ceil_div, even_size
from smidgen.cortex_m.kernels.geometry import Axis, Geometry
from smidgen.cortex_m.kernels.helium.isa import VECTOR_BYTES, WORDS
from smidgen.ir.types import Pair

GROUP = VECTOR_BYTES
"""The channels that are staged together."""

CELL_PITCH = 4 * GROUP + 4
"""From one of a channel's cells to the next. The spare word spreads them over the RAM's banks."""

OUTPUT_LANES = 0, 2, 1, 3
"""The lane of each output of a tile. The first two are done first, and one `vmov` fills 0 and 2."""

NO_TAP = -1

_SQUARE, _ROW, _COLUMN = (2, 2), (1, 4), (4, 1)
_SHAPES = (_SQUARE, _SQUARE), (_SQUARE, _ROW), (_COLUMN, _COLUMN), (_ROW, _ROW)
_WEIGHT_REGISTERS = 4
_TILE_INSTRUCTIONS = 10
"""About those of a tile, beside a gather for each of its patches."""


def patch_layouts(geometry: Geometry) -> Iterator[Patches]:
    """The ways to cut a layer into patches such that each window lies in one."""
    layouts = (Patches(geometry, cell, tile) for cell, tile in _SHAPES)
    return (layout for layout in layouts if layout.possible)


def places_in(shape: Pair) -> list[Pair]:
    """The row and column of each pixel of a cell or a tile, in their order."""
    return [divmod(index, shape[1]) for index in range(4)]


@dataclass(frozen=True)
class Patches:
    """One layout.

    Attributes:
        cell: The rows and columns of pixels in a cell of the input, and of cells in a patch.
        tile: The rows and columns of the four outputs that are computed together.
    """

    geometry: Geometry
    cell: Pair
    tile: Pair

    @property
    def _axes(self) -> tuple[Axis, Axis]:
        return self.geometry.rows, self.geometry.columns

    @property
    def possible(self) -> bool:
        whole_cells = all(
            outputs * axis.stride % pixels == 0
            for axis, outputs, pixels in zip(self._axes, self.tile, self.cell, strict=True)
        )
        if not whole_cells or not self._windows or len(self._vectors) > _WEIGHT_REGISTERS:
            return False
        steps = (self.step(tile, i) for tile in (0, 1) for i in range(len(self._anchors)))
        return all(map(WORDS.reaches, steps))

    def cycles(self) -> int:
        """Roughly, for one channel: the tiles' instructions, and a cycle for each cell."""
        tiles = self.tile_rows * self.tiles_per_row
        cells = self.cells_for(0, self.geometry.rows.size) * self.pitch
        return tiles * (_TILE_INSTRUCTIONS + len(self._anchors)) + cells

    @property
    def tile_rows(self) -> int:
        return ceil_div(self.geometry.rows.size, self.tile[0])

    @property
    def tiles_per_row(self) -> int:
        return ceil_div(self.geometry.columns.size, self.tile[1])

    def cells_for(self, axis: int, outputs: int) -> int:
        """How many cells along an axis hold the windows of so many outputs."""
        return ceil_div(self._axes[axis].span(outputs), self.cell[axis])

    @property
    def pitch(self) -> int:
        """The cells of a staged row."""
        return self.cells_for(1, self.geometry.columns.size)

    def band_bytes(self, band: int) -> int:
        """The scratch for so many rows of tiles, with the cells that only zeros multiply."""
        last_patch = max(
            self._start(band * self.tiles_per_row - 1, i) for i in range(len(self._anchors))
        )
        staged = self.cells_for(0, band * self.tile[0]) * self.pitch
        return CELL_PITCH * max(last_patch + max(self._patch_cells) + 1, staged)

    def band_within(self, nbytes: int) -> int:
        """The rows of tiles of the fewest equal bands that fit so much scratch, or else one."""
        one, two = self.band_bytes(1), self.band_bytes(2)
        most = 1 + max(nbytes - one, 0) // (two - one)
        return even_size(self.tile_rows, most)

    @cached_property
    def _cells_of_patch(self) -> list[Pair]:
        """Column by column, so that the taps of the output below are the same, two lanes on."""
        return sorted(places_in(self.cell), key=lambda place: place[::-1])

    @property
    def _patch_cells(self) -> list[int]:
        return [row * self.pitch + column for row, column in self._cells_of_patch]

    @property
    def first_cells(self) -> list[int]:
        """Those of the first patch."""
        return [self._start(0, 0) + cell for cell in self._patch_cells]

    def _lanes(self, anchor: Pair, taps: dict[Pair, int]) -> tuple[int, ...]:
        """The tap in each lane of the patch that starts at the cell `anchor`."""
        height, width = self.cell
        return tuple(
            taps.get(((anchor[0] + row) * height + y, (anchor[1] + column) * width + x), NO_TAP)
            for (row, column), (y, x) in product(self._cells_of_patch, places_in(self.cell))
        )

    @cached_property
    def _windows(self) -> list[tuple[Pair, tuple[int, ...]]]:
        """Per output of a tile, its patch and each lane's tap. Empty if a window fits no patch."""
        (rows, columns), anchor, windows = self._axes, (0, 0), []
        for y, x in places_in(self.tile):
            top, left = y * rows.stride, x * columns.stride
            pixels = product(
                range(top, top + rows.reach, rows.dilation),
                range(left, left + columns.reach, columns.dilation),
            )
            taps = {pixel: tap for tap, pixel in enumerate(pixels)}
            if not set(self._lanes(anchor, taps)) >= set(taps.values()):
                anchor = top // self.cell[0], left // self.cell[1]
            lanes = self._lanes(anchor, taps)
            if not set(lanes) >= set(taps.values()):
                return []
            windows.append((anchor, lanes))
        return windows

    @cached_property
    def _anchors(self) -> list[Pair]:
        """The first cell of each patch that a tile gathers, in their order."""
        return [anchor for anchor, _ in groupby(anchor for anchor, _ in self._windows)]

    @cached_property
    def _vectors(self) -> list[tuple[int, ...]]:
        return list(dict.fromkeys(lanes for _, lanes in self._windows))

    @cached_property
    def products(self) -> list[Pair]:
        """For each output of a tile, which of the tile's patches and which vector of weights."""
        by_patch = groupby(self._windows, lambda window: window[0])
        return [
            (patch, self._vectors.index(lanes))
            for patch, (_, windows) in enumerate(by_patch)
            for _, lanes in windows
        ]

    def _start(self, tile: int, index: int) -> int:
        """The first cell of one of a tile's patches. Tiles count row by row."""
        row, column = (
            place * outputs * axis.stride // pixels + anchor
            for place, outputs, axis, pixels, anchor in zip(
                divmod(tile, self.tiles_per_row), self.tile, self._axes, self.cell,
                self._anchors[index], strict=True,
            )
        )  # fmt: skip
        return row * self.pitch + column

    def step(self, tile: int, index: int) -> int:
        """The bytes to one of a tile's patches from the patch before it."""
        before = self._start(tile, index - 1) if index else self._start(tile - 1, -1)
        return CELL_PITCH * (self._start(tile, index) - before)

    @cached_property
    def taps(self) -> tuple[int, ...]:
        """A channel's packed weights, in which the vectors overlap as far as they agree."""
        packed = self._vectors[0]
        for vector in self._vectors[1:]:
            if _find(vector, packed) is None:
                packed = min(_joined(packed, vector), _joined(vector, packed), key=len)
        return packed

    @property
    def weight_starts(self) -> list[int]:
        """Where in `taps` each vector of weights starts."""
        return [_find(vector, self.taps) or 0 for vector in self._vectors]


def _find(vector: Sequence[int], packed: Sequence[int]) -> int | None:
    starts = range(len(packed) - len(vector) + 1)
    return next((at for at in starts if packed[at : at + len(vector)] == vector), None)


def _joined(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    shared = max(n for n in range(VECTOR_BYTES) if first[len(first) - n :] == second[:n])
    return first + second[shared:]
