"""A convolution or a linear layer as its routines see it, and their calls group by group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor

from smidgen.cortex_m.assembler import Routine
from smidgen.cortex_m.kernels.armv6m.cursor import CursorWindows
from smidgen.cortex_m.kernels.counts import round_up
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
    Unpacked,
)
from smidgen.cortex_m.kernels.packing import parameter_words
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.ir import ops


@dataclass(frozen=True)
class Problem:
    """A layer with weights. `channels` may be a slice of those that `geometry` counts."""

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
        return self.channels.weights_per_channel

    @cached_property
    def each_group(self) -> list[Channels]:
        return self.channels.split(self.group_channels)

    def windows(self, *, several_runs: bool) -> CursorWindows:
        tap_bytes = self.geometry.input_pixel_bytes // self.groups
        return CursorWindows(self.geometry, tap_bytes, self.channels.input_zero_point, several_runs)

    def name(self, method: str) -> str:
        kind = "pointwise" if self.geometry.taps == 1 else "convolution"
        return f"{method} {'linear' if isinstance(self.layer.op, ops.Linear) else kind}"

    def kernel(
        self,
        method: str,
        routine: Routine,
        *,
        parameters: Sequence[int],
        group_bytes: int,
        pack: Callable[[int], bytes | Tensor],
        counts: dict[str, float],
        scratch_bytes: int,
        lead: int,
        worst_counts: dict[str, float] | None = None,
    ) -> Kernel:
        """One call for each group, for which `pack` gives at most `group_bytes`."""
        name, group_bytes = self.name(method), round_up(group_bytes, 4)

        def pack_groups() -> bytes:
            packed = map(pack, range(self.groups))
            parts = (each if isinstance(each, bytes) else each.numpy().tobytes() for each in packed)
            return b"".join(part.ljust(group_bytes, b"\0") for part in parts)

        words = parameter_words(parameters)
        weights = Data(Unpacked(self.groups * group_bytes, pack_groups), "weights")
        calling = partial(Call, routine, counts=counts, worst_counts=worst_counts)
        if self.groups == 1:
            call = calling((Input(), Output(), Scratch(), words, weights))
            return Kernel(name, (call,), scratch_bytes, (lead,), block_bytes=group_bytes)
        arguments = (
            Input(stride=self.geometry.input_pixel_bytes // self.groups),
            Output(stride=self.geometry.output_pixel_bytes // self.groups),
            Scratch(),
            words,
            replace(weights, stride=group_bytes),
        )
        return Kernel(
            name,
            (Loop(self.groups, (calling(arguments),)),),
            scratch_bytes,
            block_bytes=group_bytes,
        )
