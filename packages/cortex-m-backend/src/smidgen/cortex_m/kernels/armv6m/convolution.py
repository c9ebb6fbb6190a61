"""The kernels for convolutions and linear layers: which routines suit a layer, and their data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import torch

from smidgen.cortex_m.assembler import Routine
from smidgen.cortex_m.kernels.armv6m import matvec, spans, thresholds
from smidgen.cortex_m.kernels.armv6m.access import pack_words
from smidgen.cortex_m.kernels.armv6m.cursor import CursorWindows
from smidgen.cortex_m.kernels.armv6m.dual import Method, StepWeights, steps_of
from smidgen.cortex_m.kernels.armv6m.paired import (
    PairedBlock,
    packing_counts,
    paired_routine,
    span_counts,
)
from smidgen.cortex_m.kernels.armv6m.rescaling import rescale_counts
from smidgen.cortex_m.kernels.armv6m.thumb2 import (
    Thumb2Block,
    Variant,
    best_unroll,
    block_channels,
    thumb2_routine,
)
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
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
from smidgen.cortex_m.kernels.tiling import Tiling
from smidgen.cortex_m.kernels.weights import Channels
from smidgen.cortex_m.targets import Isa
from smidgen.ir import ops

_MOST_PAIRS = 4
_LITTLE_SCRATCH = 1024
"""A tile that needs no more than this has no smaller one beside it."""

_FEW_PIXELS = 256
"""With more, each channel's thresholds save so much that no kernel goes without them."""


def convolution(layer: Layer, op: ops.Conv2d | ops.Linear, channels: Channels) -> Iterator[Kernel]:
    (x,) = layer.inputs
    window, groups = (op.window, op.groups) if isinstance(op, ops.Conv2d) else (None, 1)
    problem = _Problem(layer, Geometry.of(window, x, layer.output), groups, channels)
    # On a core with a family of its own, these kernels can only win by their size.
    native = layer.target.isa == Isa.ARMV6M
    if native and layer.target.thumb2:
        yield from _thumb2_kernels(problem)
    elif native and x.dtype == torch.int8:
        yield from problem.paired_kernels()
    for block in problem.blocks():
        yield problem.by_vectors(block)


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

    @cached_property
    def each_group(self) -> list[Channels]:
        size, channels = self.group_channels, self.channels
        return [channels.pick(slice(at, at + size)) for at in range(0, len(channels), size)]

    def windows(self, *, several_runs: bool) -> CursorWindows:
        tap_bytes = self.geometry.input_pixel_bytes // self.groups
        return CursorWindows(self.geometry, tap_bytes, self.channels.input_zero_point, several_runs)

    def paired_kernels(self) -> Iterator[Kernel]:
        """The tile that most layers share, one that fits the pixels better, and smaller ones."""
        pixels = self.geometry.pixels
        possible = [pairs for pairs in range(_MOST_PAIRS, 1, -1) if 2 * pairs <= pixels]
        if not possible:
            return

        def instructions_per_tap(pairs: int) -> int:
            return ceil_div(pixels, 2 * pairs) * (3 + 2 * pairs)

        paired, fastest = _Paired(self), min(possible, key=instructions_per_tap)
        for pairs in possible:
            if pairs in (possible[0], fastest) or paired.scratch(pairs + 1) > _LITTLE_SCRATCH:
                yield paired.kernel(pairs, plain=False)
        if pixels <= _FEW_PIXELS:
            yield paired.kernel(possible[0], plain=True)

    def blocks(self) -> list[int]:
        """How many channels to sum at once: the fastest number, and the one that layers share."""

        def instructions_per_tap(block: int) -> int:
            return ceil_div(self.group_channels, block) * (3 * block + 3 + bool(block % 4))

        def filler_weights(block: int) -> int:
            unused = round_up(self.group_channels, block) - self.group_channels
            return unused * self.taps * self.groups

        fastest = min(matvec.BLOCKS, key=instructions_per_tap)
        shared = next(block for block in matvec.BLOCKS[1:] if filler_weights(block) <= 256)
        return [fastest] if fastest == shared else [fastest, shared]

    def by_vectors(self, block: int) -> Kernel:
        geometry, windows = self.geometry, self.windows(several_runs=False)
        in_a_row = geometry.pointwise and self.groups == 1
        parameters = matvec.MatvecBlock(
            geometry.pixels,
            windows.nbytes,
            geometry.output_pixel_bytes - self.group_channels * geometry.output_width,
            self.channels.zero_point,
            *self.channels.limits,
        )
        widths = geometry.input_width, geometry.output_width
        blocks = ceil_div(self.group_channels, block)
        counts = {
            "pixels": geometry.pixels,
            "taps": self.taps,
            "blocks": blocks,
            "channels of a block": self.group_channels / blocks,
            **windows.counts(),
            **rescale_counts(self.channels.rescales),
        }
        return self.kernel(
            "armv6m vector",
            matvec.matvec_routine(block, *widths, windows=not in_a_row),
            parameters=parameters if in_a_row else (*windows.block(), *parameters),
            group_bytes=matvec.packed_bytes(self.group_channels, self.taps, block),
            pack=lambda group: matvec.pack_weights(self.each_group[group], block),
            counts=counts,
            scratch_bytes=windows.staged_bytes,
            lead=geometry.lead(buffered=self.group_channels <= block),
        )

    def kernel(
        self,
        method: str,
        routine: Routine,
        *,
        parameters: Sequence[int],
        group_bytes: int,
        pack: Callable[[int], bytes],
        counts: dict[str, float],
        scratch_bytes: int,
        lead: int,
    ) -> Kernel:
        """One call for each group, for which `pack` gives at most `group_bytes`."""
        kind = "pointwise" if self.geometry.taps == 1 else "convolution"
        name = f"{method} {'linear' if isinstance(self.layer.op, ops.Linear) else kind}"
        group_bytes = round_up(group_bytes, 4)

        def pack_groups() -> bytes:
            return b"".join(pack(group).ljust(group_bytes, b"\0") for group in range(self.groups))

        words = Data(pack_words(parameters), "parameters")
        weights = Data(Unpacked(self.groups * group_bytes, pack_groups), "weights")
        if self.groups == 1:
            call = Call(routine, (Input(), Output(), Scratch(), words, weights), counts=counts)
            return Kernel(name, (call,), scratch_bytes, (lead,))
        arguments = (
            Input(stride=self.geometry.input_pixel_bytes // self.groups),
            Output(stride=self.geometry.output_pixel_bytes // self.groups),
            Scratch(),
            words,
            replace(weights, stride=group_bytes),
        )
        call = Call(routine, arguments, counts=counts)
        return Kernel(name, (Loop(self.groups, (call,)),), scratch_bytes)


class _Paired:
    """A layer's weights cut into spans, and its paired kernels."""

    def __init__(self, problem: _Problem) -> None:
        self.problem, self.windows = problem, problem.windows(several_runs=True)
        values = problem.channels.values
        runs = values.reshape(len(values), -1, self.windows.run_bytes)
        weights = runs.flip(2).flatten(1).numpy()  # packing reads each run backwards
        lengths, size = spans.cut_spans(weights), problem.group_channels
        groups = [slice(at, at + size) for at in range(0, len(values), size)]
        self.weights = [weights[group] for group in groups]
        self.controls = [spans.controls_of(lengths[group]) for group in groups]
        self.most_spans = max(map(len, lengths))
        self.counts = {
            **span_counts([each for group in self.controls for each in group], len(values)),
            **packing_counts(self.windows.run_bytes, self.windows.nbytes),
        }

    def scratch(self, pairs: int) -> int:
        saved_sums = 4 * pairs * (self.most_spans - 1)
        return 4 * pairs * self.problem.taps + max(saved_sums, 2 * self.windows.staged_bytes)

    def kernel(self, pairs: int, *, plain: bool) -> Kernel:
        problem, windows = self.problem, self.windows
        geometry, channels = problem.geometry, problem.channels
        tiling = Tiling(geometry.pixels, 2 * pairs, overlap="first")
        short_tile = tiling.short_tile % tiling.size
        records = [
            thresholds.records_of(group, geometry.output_width, plain=plain)
            for group in problem.each_group
        ]
        record_bytes = max(len(each.content) for each in records)
        block = PairedBlock(
            tiles=tiling.tiles,
            first_tile=short_tile,
            packed_bytes=4 * pairs * problem.taps,
            staged_bytes=windows.staged_bytes,
            record_bytes=record_bytes,
            pixel_bytes=geometry.output_pixel_bytes,
            zero_point=channels.zero_point,
            low=channels.limits[0],
            high=channels.limits[1],
        )
        counts = {
            "tiles": tiling.tiles,
            "whole tiles": tiling.tiles - bool(short_tile),
            "last channels": 1 / problem.group_channels,
            "short tile": short_tile,
            **self.counts,
            **windows.counts(again=tiling.size if short_tile else 0),
            **{name: fmean(each.counts[name] for each in records) for name in records[0].counts},
        }

        def pack(group: int) -> bytes:
            weights = spans.pack_weights(self.weights[group], self.controls[group])
            return records[group].content.ljust(record_bytes, b"\0") + weights

        return problem.kernel(
            "armv6m paired",
            paired_routine(pairs, geometry.output_width),
            parameters=(*windows.block(), *block),
            group_bytes=record_bytes + self.weights[0].size + max(map(len, self.controls)),
            pack=pack,
            counts=counts,
            scratch_bytes=self.scratch(pairs),
            lead=tiling.lead(geometry.first_reads(), geometry.output_pixel_bytes, buffered=True),
        )


def _thumb2_kernels(problem: _Problem) -> Iterator[Kernel]:
    if int(problem.channels.shifts.min()) <= 16:  # only `matvec` has the detour for those
        return
    methods = list(Method) if problem.geometry.input_width == 1 else [Method.SINGLE]
    yield from (_thumb2_kernel(problem, method) for method in methods)


def _thumb2_kernel(problem: _Problem, method: Method) -> Kernel:
    geometry, channels = problem.geometry, problem.channels
    windows = problem.windows(several_runs=True)
    tiling = Tiling(geometry.pixels, 3 if geometry.pixels >= 3 else 1, overlap="first")
    pixels, block = tiling.size, block_channels(tiling.size)
    run = windows.run_bytes // geometry.input_width
    whole_steps, odd_taps = divmod(run, method.taps)
    steps = steps_of(method, problem.taps, run)
    unroll = best_unroll(steps, pixels)
    loop_steps = round_up(steps, unroll)
    divisors = (n for n in range(min(whole_steps, 8), 0, -1) if whole_steps % n == 0)
    variant = Variant(
        method,
        pixels,
        unroll,
        staging_unroll=next(divisors, 0),
        odd_runs=odd_taps > 0,
        ragged=problem.group_channels % block > 0,
        clamps=channels.limits != problem.layer.output.q.limits,
        input_width=geometry.input_width,
        output_width=geometry.output_width,
    )
    parameters = Thumb2Block(
        tiles=tiling.tiles,
        tile_pixels=tiling.short_tile,
        unrolled_bytes=(run - odd_taps) * geometry.input_width,
        window_words_bytes=4 * pixels * steps,
        loop_words_bytes=4 * pixels * loop_steps,
        channel_bytes=problem.group_channels * geometry.output_width,
        pixel_bytes=geometry.output_pixel_bytes,
        zero_point=channels.zero_point,
        low=channels.limits[0],
        high=channels.limits[1],
    )
    weights = [StepWeights(each, method, run, loop_steps, block) for each in problem.each_group]
    corrections = [len(each) // 2 for group in weights for each in group.corrections if each]
    last_block = problem.group_channels % block
    counts = {
        "tiles": tiling.tiles,
        "pixels of a tile": geometry.pixels / tiling.tiles,
        "runs": problem.taps // run,
        "turns of a run": whole_steps // max(variant.staging_unroll, 1),
        "later blocks": tiling.tiles * (ceil_div(problem.group_channels, block) - 1),
        "turns of a block": loop_steps // unroll,
        "uncorrected channels": 1 - len(corrections) / len(channels),
        "corrections of a channel": fmean(corrections or [1]),
        **{f"ends after {n}": tiling.tiles if n == last_block else 0 for n in range(1, block)},
        **windows.counts(),
    }
    return problem.kernel(
        f"thumb2 {method.value}",
        thumb2_routine(variant),
        parameters=(*windows.block(), *parameters),
        group_bytes=max(group.nbytes for group in weights),
        pack=lambda group: weights[group].pack(),
        counts=counts,
        scratch_bytes=parameters.loop_words_bytes + windows.staged_bytes,
        lead=tiling.lead(geometry.first_reads(), geometry.output_pixel_bytes, buffered=True),
    )
