"""Chooses between the two routines for convolutions and linear layers, and packs their data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from smidgen.cortex_m.assembler import Routine
from smidgen.cortex_m.kernels.armv6m import matvec, spans, thresholds
from smidgen.cortex_m.kernels.armv6m.access import pack_words, whole_words
from smidgen.cortex_m.kernels.armv6m.cursor import CursorWindows
from smidgen.cortex_m.kernels.armv6m.paired import PairedBlock, paired_routine
from smidgen.cortex_m.kernels.geometry import Geometry
from smidgen.cortex_m.kernels.kernel import (
    Call,
    Data,
    Input,
    Kernel,
    Layer,
    Loop,
    Output,
    Scratch,
    Thrift,
)
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels, fold_channels
from smidgen.ir import ops

_FREE_SCRATCH = 3072
"""Scratch that is always worth its speed. A layer may take an eighth of its tensors more."""

_USUAL_PAIRS = 4
_INSTRUCTIONS_PER_BYTE = 50
"""What a byte of flash has to save in each run. Layers with many weights and few pixels fail it."""


def convolution(layer: Layer, op: ops.Conv2d | ops.Linear) -> Kernel | None:
    (x,) = layer.inputs
    window, groups = (op.window, op.groups) if isinstance(op, ops.Conv2d) else (None, 1)
    channels = fold_channels(op, x)
    if not channels.sums_fit:
        return None
    problem = _Problem(layer, Geometry.of(window, x, layer.output), groups, channels)
    frugal = layer.optimize == "size" or layer.thrift == Thrift.WEIGHTS
    if frugal or x.dtype != torch.int8 or problem.geometry.pixels < 4:
        return problem.by_vectors()
    if kernel := problem.paired():
        return kernel
    # Only a kernel that takes scratch is told how much more there is, which may let it pair.
    kernel = problem.by_vectors()
    return replace(kernel, scratch_bytes=max(kernel.scratch_bytes, 4))


@dataclass(frozen=True)
class _Problem:
    layer: Layer
    geometry: Geometry
    groups: int
    channels: Channels

    @property
    def group_channels(self) -> int:
        return len(self.channels) // self.groups

    @property
    def taps(self) -> int:
        """The weights of one channel."""
        return int(self.channels.values[0].numel())

    def _each_group(self) -> list[slice]:
        size = self.group_channels
        return [slice(start, start + size) for start in range(0, len(self.channels), size)]

    def _windows(self, *, several_runs: bool) -> CursorWindows:
        tap_bytes = self.geometry.input_pixel_bytes // self.groups
        return CursorWindows(self.geometry, tap_bytes, self.channels.input_zero_point, several_runs)

    def paired(self) -> Kernel | None:
        """None if it does not pay or has too little room."""
        geometry, windows = self.geometry, self._windows(several_runs=True)
        runs = self.channels.values.reshape(len(self.channels), -1, windows.run_bytes)
        weights = runs.flip(2).flatten(1).numpy()
        lengths = spans.cut_spans(weights)

        def scratch(pairs: int) -> int:
            saved = 4 * pairs * (max(map(len, lengths)) - 1)
            return 4 * pairs * self.taps + max(saved, 2 * windows.staged_bytes)

        tensors = self.layer.inputs[0].nbytes + self.layer.output.nbytes
        room = max(self.layer.spare_bytes, _FREE_SCRATCH + tensors // 8)
        options = [n for n in (4, 3, 2) if 2 * n <= geometry.pixels and scratch(n) <= room]
        mean_spans = sum(map(len, lengths)) / len(lengths)
        costs = {pairs: self._paired_cost(pairs, mean_spans) for pairs in options}
        if not costs or min(costs.values()) > geometry.pixels * self._vector_cost(self._block()):
            return None
        pairs = min(costs, key=costs.__getitem__)

        tiling = Tiling(geometry.pixels, 2 * pairs, overlap="first")
        contents = []
        for group in self._each_group():
            channels = self.channels.pick(group)
            records = thresholds.pack_records(channels, self.layer)
            block = PairedBlock(
                tiling.tiles,
                tiling.short_tile % tiling.size,
                4 * pairs * self.taps,
                windows.staged_bytes,
                len(records),
                geometry.output_pixel_bytes,
                channels.zero_point,
                *channels.limits,
            )
            packed = spans.pack_weights(weights[group], lengths[group])
            contents.append(pack_words((*windows.block(), *block)) + records + packed)
        return self._kernel(
            "paired",
            paired_routine(pairs, geometry.output_width),
            contents,
            scratch(pairs),
            tiling.lead(geometry.first_reads(), geometry.output_pixel_bytes, buffered=True),
        )

    def _paired_cost(self, pairs: int, spans_per_channel: float) -> float:
        """Roughly the instructions of one group, with the flash that pairing adds at its price."""
        channel = self.taps * (3 + 2 * pairs) + spans_per_channel * (6 + 3.5 * pairs)
        tile = self.group_channels * (channel + 25 + 17 * pairs) + pairs * (6.5 * self.taps + 45)
        flash = self.group_channels * (4 + spans_per_channel / 2)
        if pairs != _USUAL_PAIRS:  # other layers are unlikely to share the routine
            flash += paired_routine(pairs, self.geometry.output_width).size / self.groups
        return -(-self.geometry.pixels // (2 * pairs)) * tile + _INSTRUCTIONS_PER_BYTE * flash

    def by_vectors(self) -> Kernel:
        geometry, windows, block = self.geometry, self._windows(several_runs=False), self._block()
        in_a_row = geometry.pointwise and self.groups == 1
        parameters = matvec.MatvecBlock(
            geometry.pixels,
            windows.nbytes,
            geometry.output_pixel_bytes - self.group_channels * geometry.output_width,
            self.channels.zero_point,
            *self.channels.limits,
        )
        header = pack_words((*(() if in_a_row else windows.block()), *parameters))
        widths = geometry.input_width, geometry.output_width
        return self._kernel(
            "vector",
            matvec.matvec_routine(block, *widths, windows=not in_a_row),
            [
                header + matvec.pack_weights(self.channels.pick(g), block)
                for g in self._each_group()
            ],
            windows.staged_bytes,
            geometry.lead(buffered=self.group_channels <= block),
        )

    def _block(self) -> int:
        """How many channels to sum at once. Those that fill up the last block cost flash too."""
        if self.layer.optimize == "size":
            spare_weights = {n: -self.group_channels % n * self.taps for n in matvec.BLOCKS[1:]}
            return next(n for n, spare in spare_weights.items() if spare * self.groups <= 256)
        return min(matvec.BLOCKS, key=self._vector_cost)

    def _vector_cost(self, block: int) -> float:
        """Roughly the instructions of one group for one pixel."""
        per_block = self.taps * (3 * block + 3 + bool(block % 4)) + 20 + 5 * block
        blocks = -(-self.group_channels // block)
        return blocks * per_block + 22 * self.group_channels + 6 * self.taps

    def _kernel(
        self, method: str, routine: Routine, contents: Sequence[bytes], scratch: int, lead: int
    ) -> Kernel:
        """One call per group, each with its own part of the data."""
        kind = "pointwise" if self.geometry.taps == 1 else "convolution"
        name = f"armv6m {method} {'linear' if isinstance(self.layer.op, ops.Linear) else kind}"
        if self.groups == 1:
            call = Call(routine, (Input(), Output(), Scratch(), Data(contents[0], "weights")))
            return Kernel(name, (call,), scratch, (lead,))
        size = max(len(whole_words(content)) for content in contents)
        data = b"".join(content.ljust(size, b"\0") for content in contents)
        arguments = (
            Input(stride=self.geometry.input_pixel_bytes // self.groups),
            Output(stride=self.geometry.output_pixel_bytes // self.groups),
            Scratch(),
            Data(data, "weights", stride=size),
        )
        return Kernel(name, (Loop(self.groups, (Call(routine, arguments),)),), scratch)
