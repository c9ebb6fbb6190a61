"""The operations that slide a window over a feature map."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smidgen.arm.ethos_u.interpreter.errors import require
from smidgen.arm.ethos_u.interpreter.memory import Values
from smidgen.arm.ethos_u.interpreter.registers import Registers

_BELOW_ALL = -(1 << 40)


@dataclass(frozen=True)
class Axis:
    """A window along the height or the width. No register has the input's extent: it follows."""

    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        """From the first output's tap to the last output's."""
        return (self.outputs - 1) * self.stride + 1

    @property
    def inputs(self) -> int:
        return self.span + (self.taps - 1) * self.dilation - self.before - self.after

    def tap(self, index: int) -> slice:
        """What one tap reads of the padded input."""
        return slice(index * self.dilation, index * self.dilation + self.span, self.stride)


@dataclass(frozen=True)
class Window:
    """The kernel's size, strides, dilations and padding."""

    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, registers: Registers) -> Window:
        def axis(name: str, bits: tuple[int, int, int], sides: tuple[str, str]) -> Axis:
            stride_low, stride_high, dilated = (registers.bits("KERNEL_STRIDE", at) for at in bits)
            found = Axis(
                registers.size(f"OFM_{name}"),
                registers[f"KERNEL_{name}_M1"] // (1 + dilated) + 1,
                1 + stride_low + 2 * stride_high,
                1 + dilated,
                *(registers[f"IFM_PAD_{side}"] for side in sides),
            )
            require(found.inputs > 0, "its padding leaves no input")
            return found

        return cls(
            axis("HEIGHT", (1, 9, 4), ("TOP", "BOTTOM")),
            axis("WIDTH", (0, 6, 3), ("LEFT", "RIGHT")),
        )

    @property
    def is_padded(self) -> bool:
        return any(axis.before or axis.after for axis in (self.rows, self.columns))

    @property
    def is_pointwise(self) -> bool:
        return all(
            axis.taps == 1 and axis.inputs == axis.outputs for axis in (self.rows, self.columns)
        )

    def taps(self, x: NDArray[Any], fill: int = 0) -> Iterator[tuple[int, int, NDArray[Any]]]:
        """Each tap's row and column, and what it reads for every output."""
        rows, columns = self.rows, self.columns
        if self.is_padded:
            amounts = (0, 0), (rows.before, rows.after), (columns.before, columns.after), (0, 0)
            x = np.pad(x, amounts, constant_values=fill)
        for row, column in itertools.product(range(rows.taps), range(columns.taps)):
            yield row, column, x[:, rows.tap(row), columns.tap(column)]

    def convolve(self, x: Values, weights: NDArray[np.int16]) -> Values:
        """`weights` has the axes row, column, input and output."""
        sums = np.zeros((len(x) * self.rows.outputs * self.columns.outputs, weights.shape[3]))
        # Doubles have a fast product, and hold these sums exactly.
        for row, column, seen in self.taps(x.astype(np.float64)):
            sums += seen.reshape(len(sums), -1) @ weights[row, column].astype(np.float64)
        return sums.astype(np.int64).reshape(len(x), self.rows.outputs, self.columns.outputs, -1)

    def convolve_depthwise(self, x: Values, weights: NDArray[np.int16]) -> Values:
        return _total(seen * weights[row, column, 0] for row, column, seen in self.taps(x))

    def add_up(self, x: Values) -> Values:
        return _total(seen for _, _, seen in self.taps(x))

    def largest(self, x: Values) -> Values:
        """Padding does not count."""
        taps = (seen for _, _, seen in self.taps(x, _BELOW_ALL))
        result: Values = next(taps).copy()
        for seen in taps:
            np.maximum(result, seen, out=result)
        return result


def _total(terms: Iterator[Values]) -> Values:
    total = next(terms).copy()
    for term in terms:
        total += term
    return total
