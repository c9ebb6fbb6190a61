"""The geometry of a window that slides over the height and width of an NHWC tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from smidgen.ir.op import require
from smidgen.ir.reads import Read, Same, Sliding
from smidgen.ir.types import Pair, TensorType


@dataclass(frozen=True)
class Window:
    """Each pair is (height, width); `padding` is (top, bottom, left, right).

    Input that is left over after the last whole window is ignored, as in PyTorch.
    """

    kernel: Pair
    stride: Pair = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: Pair = (1, 1)

    @property
    def reach(self) -> Pair:
        """The rows and columns from a window's first tap to its last."""
        (kh, kw), (dh, dw) = self.kernel, self.dilation
        return (kh - 1) * dh + 1, (kw - 1) * dw + 1

    def output_size(self, x: TensorType) -> Pair:
        require(x.rank == 4, f"{x} is not NHWC")
        require(min(*self.kernel, *self.stride, *self.dilation) > 0, f"{self} is invalid")
        require(min(self.padding) >= 0, "its padding is negative")
        top, bottom, left, right = self.padding
        rows = (x.shape[1] + top + bottom - self.reach[0]) // self.stride[0] + 1
        columns = (x.shape[2] + left + right - self.reach[1]) // self.stride[1] + 1
        require(rows > 0 and columns > 0, f"its window is larger than {x}")
        return rows, columns

    def windows(self, data: Tensor, fill: float) -> Tensor:
        """A view of all windows, as (batch, row, column, tap row, tap column, channel)."""
        top, bottom, left, right = self.padding
        if any(self.padding):
            data = F.pad(data, (0, 0, left, right, top, bottom), value=fill)
        spans = data.unfold(1, self.reach[0], self.stride[0]).unfold(
            2, self.reach[1], self.stride[1]
        )
        return spans[..., :: self.dilation[0], :: self.dilation[1]].movedim(3, -1)

    def taps(self, data: Tensor, fill: float) -> Iterator[Tensor]:
        """For each tap, row after row, what it sees at every output position."""
        windows = self.windows(data, fill)
        for ky in range(self.kernel[0]):
            for kx in range(self.kernel[1]):
                yield windows[:, :, :, ky, kx]

    def read(self, axis: int, fill: float) -> Read:
        """What it reads along an axis of NHWC, if the padding holds `fill`."""
        if axis not in (1, 2):
            return Same(axis)
        side = axis - 1
        before, after = self.padding[2 * side : 2 * side + 2]
        return Sliding(
            self.reach[side], self.stride[side], before, fill if before or after else None
        )

    def unpadded(self, axis: int) -> Window:
        """Without its padding along an axis of NHWC."""
        top, bottom, left, right = self.padding
        paddings = {1: (0, 0, left, right), 2: (top, bottom, 0, 0)}
        return replace(self, padding=paddings.get(axis, self.padding))
