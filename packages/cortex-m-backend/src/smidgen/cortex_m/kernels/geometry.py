"""Where a sliding window reads: its border regions, and how far an output may overlap."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.cortex_m.kernels.kernel import Input, Layer, Output
from smidgen.cortex_m.kernels.strides import Stride
from smidgen.ir import TensorType
from smidgen.ir.ops import AvgPool2d, Conv2d, MaxPool2d, Window


class Region(NamedTuple):
    """Neighbouring output positions for which the same taps fall inside the input."""

    outputs: range
    taps: range


@dataclass(frozen=True)
class Axis:
    """A window's path along the rows or the columns.

    Attributes:
        extent: The input's size.
        size: The output's size.
        before: The padding ahead of the input.
    """

    extent: int
    size: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        """The positions from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    def span(self, outputs: int) -> int:
        """The positions from the first tap to the last of so many neighbouring windows."""
        return (outputs - 1) * self.stride + self.reach

    @property
    def covered(self) -> int:
        """The span of all windows: the input with its padding, as far as they reach."""
        return self.span(self.size)

    def inside(self, first_output: int, positions: int) -> int:
        """How many of some `positions` are not padding, from where an output's window starts."""
        start = self.position(first_output)
        return max(0, min(start + positions, self.extent) - max(start, 0))

    @property
    def covered_inside(self) -> int:
        """The `covered` positions that are not padding."""
        return self.inside(0, self.covered)

    @property
    def after(self) -> int:
        """The padding behind the input that some window really reaches."""
        return max(0, self.covered - self.before - self.extent)

    @property
    def padded(self) -> bool:
        """Whether any tap falls outside the input."""
        return self.before > 0 or self.after > 0

    @property
    def single(self) -> bool:
        """Whether it has just one position, which the window neither pads nor spans."""
        return (self.extent, self.size, self.kernel, self.before) == (1, 1, 1, 0)

    def position(self, output: int, tap: int = 0) -> int:
        """The input position of one tap; it may lie in the padding."""
        return output * self.stride + tap * self.dilation - self.before

    def taps(self, output: int) -> range:
        """The taps of one window that fall inside the input. There may be none."""
        start = self.position(output)
        first = max(0, -(start // self.dilation))
        stop = min(self.kernel, -((start - self.extent) // self.dilation))
        return range(first, stop) if first < stop else range(0)

    def regions(self) -> list[Region]:
        """All outputs in order, split wherever the taps inside the input change."""
        runs = ((taps, list(outputs)) for taps, outputs in groupby(range(self.size), self.taps))
        return [Region(range(outputs[0], outputs[-1] + 1), taps) for taps, outputs in runs]

    @cached_property
    def whole_windows(self) -> int:
        """How many windows have all of their taps inside the input."""
        return sum(len(self.taps(at)) == self.kernel for at in range(self.size))

    @cached_property
    def mean_taps(self) -> float:
        """The taps of a window that fall inside the input, on average."""
        return self._mean_over_windows(float)

    @cached_property
    def empty_share(self) -> float:
        """The share of the windows that lie wholly in the padding."""
        return self._mean_over_windows(lambda taps: taps == 0)

    @cached_property
    def border_share(self) -> float:
        """The share of the windows that reach into the padding."""
        return self._mean_over_windows(lambda taps: taps < self.kernel)

    @cached_property
    def inside_share(self) -> float:
        """The share of all windows' taps that fall inside the input."""
        return self._mean_over_windows(lambda taps: taps / self.kernel)

    def _mean_over_windows(self, of_taps_inside: Callable[[int], float]) -> float:
        return sum(of_taps_inside(len(self.taps(at))) for at in range(self.size)) / self.size

    def first_reads(self) -> Tensor:
        """Per output, a position at or before the first input that its window reads."""
        return (torch.arange(self.size) * self.stride - self.before).clamp(0, self.extent - 1)


@dataclass(frozen=True)
class Geometry:
    """A window over an NHWC tensor.

    Attributes:
        depth: The input's channels.
        channels: The output's channels.
        input_width: Bytes per input element.
        output_width: Bytes per output element.
    """

    batch: int
    rows: Axis
    columns: Axis
    depth: int
    channels: int
    input_width: int = 1
    output_width: int = 1

    @classmethod
    def of(cls, window: Window | None, x: TensorType, output: TensorType) -> Geometry:
        """Without a window, as for a linear layer, the leading axes are one row of pixels."""
        sizes = x.shape[-1], output.shape[-1], x.dtype.itemsize, output.dtype.itemsize
        if window is None:
            pixels = x.numel // x.shape[-1]
            return cls(1, Axis(1, 1), Axis(pixels, pixels), *sizes)
        rows, columns = (
            Axis(
                x.shape[1 + axis],
                output.shape[1 + axis],
                window.kernel[axis],
                window.stride[axis],
                window.dilation[axis],
                window.padding[2 * axis],
            )
            for axis in (0, 1)
        )
        return cls(x.shape[0], rows, columns, *sizes)

    @classmethod
    def of_layer(cls, layer: Layer) -> Geometry:
        """From its first input to its output, through its op's window if that has one."""
        op = layer.op
        window = op.window if isinstance(op, Conv2d | MaxPool2d | AvgPool2d) else None
        return cls.of(window, layer.inputs[0], layer.output)

    def flattened(self, row_pixels: int | None = None) -> Geometry:
        """The same layer on the same bytes with longer rows, along which kernels run fastest.

        A pointwise layer becomes one image with rows of `row_pixels`, which must divide its pixels:
        by default one row. Any other layer is `column_as_row`.
        """
        if not self.pointwise:
            return self.column_as_row()
        width = row_pixels or self.pixels
        height = self.pixels // width
        return replace(self, batch=1, rows=Axis(height, height), columns=Axis(width, width))

    def row_as_column(self) -> Geometry:
        """An image of a single row as one of a single column, for a kernel that works in bands."""
        return replace(self, rows=self.columns, columns=Axis(1, 1)) if self.rows.single else self

    def column_as_row(self) -> Geometry:
        """An image of a single column as one of a single row, which is the same bytes."""
        return replace(self, rows=Axis(1, 1), columns=self.rows) if self.columns.single else self

    def as_one_row(self) -> Geometry | None:
        """A layer whose one window is its whole input, as in a streamed model, as a linear one."""
        whole = all(axis.kernel == axis.extent for axis in (self.rows, self.columns))
        if self.pixels > 1 or self.padded or not whole:
            return None
        return replace(self, rows=Axis(1, 1), columns=Axis(1, 1), depth=self.taps * self.depth)

    @property
    def taps(self) -> int:
        """The taps of one window."""
        return self.rows.kernel * self.columns.kernel

    @property
    def window_text(self) -> str:
        """Such as `3x3`, for a routine's name or summary."""
        return f"{self.rows.kernel}x{self.columns.kernel}"

    @property
    def pixels(self) -> int:
        """The output's pixels, over the whole batch."""
        return self.batch * self.rows.size * self.columns.size

    @property
    def padded(self) -> bool:
        return self.rows.padded or self.columns.padded

    @property
    def pointwise(self) -> bool:
        """Whether output pixel `i` reads input pixel `i` alone, so that pixels form one list."""
        return self.taps == 1 and all(
            axis.size == axis.extent and not axis.padded for axis in (self.rows, self.columns)
        )

    @property
    def input_pixel_bytes(self) -> int:
        return self.depth * self.input_width

    @property
    def input_row_bytes(self) -> int:
        return self.columns.extent * self.input_pixel_bytes

    @property
    def input_image_bytes(self) -> int:
        return self.rows.extent * self.input_row_bytes

    @property
    def output_pixel_bytes(self) -> int:
        return self.channels * self.output_width

    @property
    def output_row_bytes(self) -> int:
        return self.columns.size * self.output_pixel_bytes

    @property
    def output_image_bytes(self) -> int:
        return self.rows.size * self.output_row_bytes

    @property
    def images(self) -> tuple[Input, Output]:
        """The first two arguments of a call in a `Loop` over the batch."""
        return Input(stride=self.input_image_bytes), Output(stride=self.output_image_bytes)

    @property
    def pixel_loops(self) -> list[Stride]:
        """Over the output's images, rows and columns, with steps in bytes through the input."""
        return [
            Stride(self.batch, (self.input_image_bytes,)),
            Stride(self.rows.size, (self.rows.stride * self.input_row_bytes,)),
            Stride(self.columns.size, (self.columns.stride * self.input_pixel_bytes,)),
        ]

    @property
    def tap_loops(self) -> list[Stride]:
        """Likewise over a window's rows and columns."""
        return [
            Stride(self.rows.kernel, (self.rows.dilation * self.input_row_bytes,)),
            Stride(self.columns.kernel, (self.columns.dilation * self.input_pixel_bytes,)),
        ]

    @property
    def tap_offsets(self) -> list[int]:
        """The bytes from a window's first tap to each, row by row."""
        return [
            row * self.input_row_bytes + column * self.input_pixel_bytes
            for row in range(0, self.rows.reach, self.rows.dilation)
            for column in range(0, self.columns.reach, self.columns.dilation)
        ]

    def first_reads_by_row(self) -> Tensor:
        """Per output row of the batch, an input byte at or before the first that it reads."""
        images = torch.arange(self.batch) * self.input_image_bytes
        return (images[:, None] + self.rows.first_reads() * self.input_row_bytes).flatten()

    def first_reads(self) -> Tensor:
        """Likewise per output pixel."""
        columns = self.columns.first_reads() * self.input_pixel_bytes
        return (self.first_reads_by_row()[:, None] + columns).flatten()

    def lead(self, tile: int = 1, *, buffered: bool = False, period: int | None = None) -> int:
        """The overlap lead of a kernel that computes `tile` output pixels at a time, in order.

        Args:
            tile: The pixels of one step, within which reads and writes may come in any order.
            buffered: A step reads all of its input, into scratch or registers, before it writes.
            period: Steps start afresh after so many pixels, such as a row's or an image's, and
                the last step of a period may be short. By default they run on to the end.
        """
        index = torch.arange(self.pixels)
        period = period or self.pixels
        starts = index[index % period % tile == 0]
        return overlap_lead(self.first_reads(), starts, self.output_pixel_bytes, buffered=buffered)

    def lead_by_image(self, first_reads: Tensor, written: Tensor, *, buffered: bool) -> int:
        """`_steps_lead` for one image's steps, which a kernel repeats for each of the batch."""
        images = torch.arange(self.batch)[:, None]
        return _steps_lead(
            (first_reads + images * self.input_image_bytes).flatten(),
            (written + images * self.output_image_bytes).flatten(),
            buffered=buffered,
        )

    def channelwise_lead(self) -> int:
        """The lead of a kernel that goes pixel by pixel and, within a pixel, channel by channel.

        Output channel `c` must read only input channel `c`, and do so before it is written.
        """
        if self.output_width > self.input_width or self.channels != self.depth:
            return self.lead()
        return max(0, self.lead() - self.output_pixel_bytes)


def overlap_lead(
    first_reads: Tensor, starts: Tensor, unit_bytes: int, *, buffered: bool, size: int | None = None
) -> int:
    """The least lead at which no step overwrites input that is still to be read.

    Args:
        first_reads: Per unit of output (a pixel, a row), the lowest input byte that it reads.
        starts: The first unit of each step, ascending from 0.
        unit_bytes: The output bytes of one unit.
        buffered: Whether a step finishes reading before it writes.
        size: The units that each step writes; by default, those up to the next step.
    """
    needed = first_reads.flip(0).cummin(0).values.flip(0)[starts]
    ends = starts + size if size else torch.cat([starts[1:], torch.tensor([len(first_reads)])])
    return _steps_lead(needed, ends * unit_bytes, buffered=buffered)


def _steps_lead(first_reads: Tensor, written: Tensor, *, buffered: bool) -> int:
    """Like `overlap_lead` for steps that may overlap each other or span rows.

    Args:
        first_reads: Per step, the lowest input byte that it reads.
        written: Per step, the end of the output bytes that it writes.
        buffered: Whether a step finishes reading before it writes.
    """
    needed = first_reads.flip(0).cummin(0).values.flip(0)
    gaps = written[:-1] - needed[1:] if buffered else written - needed
    return max(0, int(gaps.max())) if len(gaps) else 0
