"""Convolution."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from smidgen.ir.op import require
from smidgen.ir.ops.weighted import Weighted
from smidgen.ir.ops.window import Window
from smidgen.ir.reads import Reads, Whole
from smidgen.ir.types import TensorType, Value

_MOST_GATHERED = 1 << 24
"""Up to this many elements, the reference copies all windows out and multiplies them at once."""


@dataclass(frozen=True, eq=False)
class Conv2d(Weighted):
    """NHWC convolution with weights `[output channel, row, column, input channel of the group]`.

    Padding stands for real zero, so a padded tap adds nothing. Output channel `c` belongs to
    group `c // (output channels / groups)`, as in PyTorch.
    """

    window: Window
    groups: int = 1

    @property
    def depthwise(self) -> bool:
        """Whether there are several groups, of one input channel each."""
        return self.groups > 1 and self.weights.values.shape[3] == 1

    @property
    def pointwise(self) -> bool:
        """Whether it is a linear layer on each pixel."""
        return self.groups == 1 and self.window == Window((1, 1))

    def infer(self, x: TensorType) -> TensorType:
        size = self.window.output_size(x)
        channels, *kernel, depth = self.weights.values.shape
        require(tuple(kernel) == self.window.kernel, "its weights do not fill its window")
        require(depth * self.groups == x.shape[3], f"its weights do not fit {x}")
        require(channels % self.groups == 0, "its groups do not divide its channels")
        return self._weighted_output((x.shape[0], *size, channels), x)

    def compute(self, x: Value) -> Tensor:
        data, weights = self._operands(x)
        if self.pointwise:
            return self._finish(F.linear(data, weights.flatten(1)), x.type)
        windows = self.window.windows(data, 0)
        if self.groups == 1 and windows.numel() <= _MOST_GATHERED:
            return self._finish(F.linear(windows.flatten(3), weights.flatten(1)), x.type)
        total = data.new_zeros(*windows.shape[:3], self.groups, len(weights) // self.groups)
        windows = windows.unflatten(5, (self.groups, -1))
        # With each tap's weights side by side, PyTorch multiplies them as vectors.
        taps = weights.movedim(0, 2).contiguous().unflatten(2, (self.groups, -1))
        for ky, kx in product(*map(range, self.window.kernel)):
            seen, tap = windows[:, :, :, ky, kx], taps[ky, kx]
            if self.depthwise:
                total.addcmul_(seen, tap[..., 0])
            else:
                total += torch.einsum("nhwgi,goi->nhwgo", seen, tap)
        return self._finish(total.flatten(3), x.type)

    def reads(self, axis: int, *inputs: TensorType) -> Reads:
        return (Whole() if axis == 3 else self.window.read(axis, inputs[0].stored(0.0)),)

    def restricted(self, axis: int, count: int) -> Conv2d:
        return replace(self, window=self.window.unpadded(axis))
