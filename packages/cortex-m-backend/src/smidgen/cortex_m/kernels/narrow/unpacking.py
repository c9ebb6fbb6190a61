"""Any kernel, with its weights stored in a narrow format and unpacked into scratch before it runs.

A layer with many weights is also cut into slices of output channels, each an ordinary layer:

    for each slice:
        unpack its weights into scratch
        run its kernel, into scratch
        copy its channels to their places in the output

With one pixel, the kernel writes the output itself. The scratch holds, in this order, what the
kernel needs, the weights and the slice's result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from smidgen.cortex_m.kernels.constants_in_ram import reading_scratch
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.kernel import Call, Data, Input, Kernel, Layer, Loop, Output, Scratch
from smidgen.cortex_m.kernels.narrow.runs import MOST_BYTES
from smidgen.cortex_m.kernels.narrow.tiles import TILE
from smidgen.cortex_m.kernels.narrow.unpackers import unpacking_call
from smidgen.cortex_m.kernels.slices import matched, writing_to
from smidgen.cortex_m.kernels.weights import groups_of
from smidgen.ir import ops
from smidgen.ir.weight_formats import WeightFormat

_SLICE_BYTES = 24 * 1024, 6 * 1024
"""The weights of a slice, for speed and for little RAM. Each slice stages the input again."""

_MOST_SLICES = 32
"""Each has calls of its own, which take flash."""

_MOST_STORED_SHARE = 0.8
"""A kernel whose weights do not shrink to this has them in a form that `Runs` cannot shorten."""


@dataclass(frozen=True)
class Unpacking:
    """One family's kernels for one layer, in the forms that unpack their weights.

    Attributes:
        kernels_for: The family's ordinary kernels for any layer.
        copying: The best kernel for a layer that only moves data.
    """

    layer: Layer
    stored: WeightFormat
    kernels_for: Callable[[Layer], Sequence[Kernel]]
    copying: Callable[[Layer], Kernel]

    def kernels(self, ordinary: Sequence[Kernel]) -> Iterator[Kernel]:
        """`ordinary` are those of the whole layer."""
        op, sliced = self.layer.op, list[Kernel]()
        if ordinary and isinstance(op, ops.Linear | ops.Conv2d) and groups_of(op) == 1:
            for size in _slice_sizes(*op.weights.values.flatten(1).shape):
                sliced += self._in_slices(op, size)
            yield from sliced
            if sliced and op.weights.values.numel() > max(_SLICE_BYTES):
                return  # the whole layer would take too much scratch
        for kernel in filter(None, map(self._unpacking, ordinary)):
            yield replace(kernel, name=f"{kernel.name}, {self.stored.bits}-bit")

    def _unpacking(self, kernel: Kernel) -> Kernel | None:
        arguments = (each for call in kernel.flat_calls for each in call.arguments)
        arrays = {x.content: x for x in arguments if isinstance(x, Data) and x.label == "weights"}
        alignment = max([kernel.alignment, *(each.alignment for each in arrays.values())])
        calls, offsets, end, in_flash = [], {}, kernel.scratch_bytes, 0
        for content in arrays:
            if len(content) > MOST_BYTES:
                return None
            offsets[content] = round_up(end, alignment)
            end = offsets[content] + round_up(len(content), 4)
            place, isa = Scratch(offsets[content]), self.layer.target.isa
            calls.append(unpacking_call(bytes(content), place, self.stored, isa))
            in_flash += sum(len(x.content) for x in calls[-1].arguments if isinstance(x, Data))
        if in_flash >= _MOST_STORED_SHARE * sum(map(len, arrays)):
            return None
        return replace(
            kernel,
            calls=(*calls, *reading_scratch(kernel, offsets).calls),
            scratch_bytes=end,
            alignment=alignment,
            block_bytes=None,
        )

    def _in_slices(self, op: ops.Conv2d | ops.Linear, size: int) -> Iterator[Kernel]:
        layer = self.layer
        *pixels, channels = layer.output.shape
        parts = [
            replace(
                layer,
                op=replace(op, weights=op.weights.channels(slice(first, first + size))),
                output=replace(layer.output, shape=(*pixels, min(size, channels - first))),
            )
            for first in range(0, channels, size)
        ]
        results = tuple(part.output for part in parts)
        joining = None
        if layer.output.numel > channels:
            concat = Layer(ops.Concat(len(pixels)), results, layer.output, layer.target)
            joining = self.copying(concat)
        for slices in matched([self.kernels_for(part) for part in parts]):
            unpacking = [*filter(None, map(self._unpacking, slices))]
            if len(unpacking) == len(slices):
                name = f"{slices[0].name}, {size} channels at a time, {self.stored.bits}-bit"
                yield _joined(name, unpacking, [each.nbytes for each in results], joining)


def _slice_sizes(channels: int, depth: int) -> list[int]:
    """The channels of a slice, for each of `_SLICE_BYTES` that the layer exceeds."""
    sizes = []
    for nbytes in _SLICE_BYTES:
        slices = min(ceil_div(channels * depth, nbytes), _MOST_SLICES)
        most = round_up(ceil_div(channels, slices), TILE)
        # A size that divides the channels lets all slices share their code.
        divisors = (size for size in range(most, most // 2, -TILE) if channels % size == 0)
        sizes.append(next(divisors, most) if slices > 1 else channels)
    return [size for size in dict.fromkeys(sizes) if size < channels]


def _joined(
    name: str, slices: Sequence[Kernel], result_bytes: Sequence[int], joining: Kernel | None
) -> Kernel:
    """`joining` concatenates the slices' results. Without it they follow each other as they are."""
    members = [*slices, *filter(None, [joining])]
    alignment = max(each.alignment for each in members)
    staged = round_up(max(each.scratch_bytes for each in members), alignment)
    calls: list[Call | Loop] = []
    starts = accumulate(result_bytes, initial=0)
    for index, (kernel, start) in enumerate(zip(slices, starts, strict=False)):
        calls += writing_to(kernel, Scratch(staged) if joining else Output(start)).calls
        calls += _copies_from(joining, index, staged) if joining else ()
    return Kernel(
        name,
        tuple(calls),
        staged + (max(result_bytes) if joining else 0),
        overread=max(each.overread for each in members),
        alignment=alignment,
    )


def _copies_from(joining: Kernel, index: int, staged: int) -> Iterator[Call]:
    """The calls of a concatenation that move one of its inputs, which lies in scratch."""
    for call in joining.flat_calls:
        if any(isinstance(each, Input) and each.index == index for each in call.arguments):
            arguments = (
                Scratch(staged + each.offset) if isinstance(each, Input) else each
                for each in call.arguments
            )
            yield replace(call, arguments=tuple(arguments))
