"""The variants of `thumb2` that suit a layer, and their data."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from smidgen.cortex_m.kernels.armv6m.dual import Method, StepWeights, steps_of
from smidgen.cortex_m.kernels.armv6m.problem import Problem
from smidgen.cortex_m.kernels.armv6m.rescaling import rescale_counts
from smidgen.cortex_m.kernels.armv6m.thumb2 import (
    Thumb2Block,
    Variant,
    best_unroll,
    block_channels,
    thumb2_routine,
)
from smidgen.cortex_m.kernels.counts import ceil_div, round_up
from smidgen.cortex_m.kernels.kernel import Kernel
from smidgen.cortex_m.kernels.tiling import Tiling


def thumb2_kernels(problem: Problem) -> Iterator[Kernel]:
    methods = list(Method) if problem.geometry.input_width == 1 else [Method.SINGLE]
    yield from (_kernel(problem, method) for method in methods)


def _kernel(problem: Problem, method: Method) -> Kernel:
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
    rescales = rescale_counts(channels.rescales)
    variant = Variant(
        method,
        pixels,
        unroll,
        staging_unroll=next(divisors, 0),
        odd_runs=odd_taps > 0,
        ragged=problem.group_channels % block > 0,
        clamps=channels.limits != problem.layer.output.q.limits,
        small_shifts=rescales["small shifts"] > 0,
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
        **rescales,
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
