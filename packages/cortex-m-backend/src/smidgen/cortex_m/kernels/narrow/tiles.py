"""What the four-bit kernels for one row share: tiles of eight channels. The last may overlap."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from smidgen.cortex_m.kernels.kernel import Call, Data, Output
from smidgen.cortex_m.kernels.packing import Record
from smidgen.cortex_m.kernels.tiling import Tiling

TILE = 8

OFFSET = 8
"""Added to a code, it gives four unsigned bits, which a mask can take out of a word."""


def tile_calls(
    channels: int,
    width: int,
    record: Record,
    fields: Callable[[Tensor], dict[str, Tensor]],
    call_for: Callable[[Data, Output, int], Call],
) -> Iterator[Call]:
    """One call for the whole tiles, and one for a last tile that overlaps them.

    Args:
        width: The bytes of an output.
        fields: The contents of the records, given a row of channels for each tile.
        call_for: The call for some records, their first output and their number.
    """
    tiling, done = Tiling(channels, TILE), 0
    picks = tiling.members()
    data = record.data(tiling.tiles, lambda: fields(picks))
    for first, tiles in tiling.runs():
        yield call_for(
            Data(data.content, data.label, offset=done * record.nbytes),
            Output(first * width),
            tiles,
        )
        done += tiles


def two_to_a_byte(low: Tensor, high: Tensor) -> Tensor:
    """The bytes that hold the low four bits of each."""
    return ((low.long() & 15) | ((high.long() & 15) << 4)).to(torch.uint8).view(torch.int8)
