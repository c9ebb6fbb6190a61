"""What the bytes of a uint8 input mean."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from smidgen.artifacts.options import InputRange, ends_of
from smidgen.errors import SmidgenError
from smidgen.ir.types import Quant


class ByteInput:
    """Watches the first input's samples, to find or to check what bytes 0 and 255 stand for."""

    def __init__(self, given: InputRange | None) -> None:
        input_range = None
        if given is not None:
            ranges = set(zip(*ends_of(given), strict=True))
            if len(ranges) > 1:
                raise SmidgenError("an input range per channel is not supported yet")
            input_range = ranges.pop()
        self._given = input_range
        self._low, self._high, self._whole = 0.0, 0.0, True
        if input_range and not input_range[0] <= 0 <= input_range[1] != input_range[0]:
            raise SmidgenError(
                f"the input range {input_range} does not rise through zero",
                "give what the bytes 0 and 255 mean, such as 0 and 1, and shift in the model",
            )

    def watch(self, samples: Iterable[list[Tensor]]) -> Iterator[list[Tensor]]:
        for sample in samples:
            x = sample[0].double()
            self._low, self._high = min(self._low, float(x.min())), max(self._high, float(x.max()))
            self._whole = self._whole and torch.equal(x, x.round())
            yield sample

    @property
    def quant(self) -> Quant:
        low, high = self._given or self._usual_range()
        quant = Quant.covering(low, high, torch.uint8)
        if self._low < low - quant.scale or self._high > high + quant.scale:
            raise SmidgenError(
                f"the samples run from {self._low:g} to {self._high:g}, outside the input range "
                f"of {low:g} to {high:g}",
                "give the range that the bytes 0 to 255 are scaled to",
            )
        return quant

    def _usual_range(self) -> tuple[float, float]:
        if self._low >= 0 and 0 < self._high <= 1:
            return 0.0, 1.0
        if self._low >= 0 and 1 < self._high <= 255 and self._whole:
            return 0.0, 255.0
        if -1 <= self._low < 0 and self._high <= 1:
            return -1.0, 1.0
        raise SmidgenError(
            f"the samples, from {self._low:g} to {self._high:g}, do not show what a byte means",
            "give input_range (--input-range), the values of the bytes 0 and 255; do any "
            "per-channel normalization inside the model",
        )
