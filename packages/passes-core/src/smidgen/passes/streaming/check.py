"""Compares a stream with the whole sequence that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from smidgen.ir import TypedGraph
from smidgen.ir.state import decode_step, encode_step, run_steps

MOST_RUNS = 4096
"""For all samples together. One sample is run even so, unless it alone needs more."""


class StreamCheck(NamedTuple):
    """For one output, what the whole sequences gave and what the stream gave in their place."""

    whole: list[Tensor]
    streamed: list[Tensor]


def check_stream(
    whole: TypedGraph, stream: TypedGraph, samples: Sequence[Sequence[Tensor]], runs: int = 512
) -> list[StreamCheck]:
    """Stream as many samples as about `runs` allows. It is empty if one takes `MOST_RUNS`.

    A sequence starts from the initial state. A window follows the sample before it, as it
    would on the device, so the effect of its padding shows.
    """
    port = stream.signature.inputs[0]
    axis, outputs = port.stream_axis, stream.signature.outputs[: len(whole.outputs)]
    assert axis is not None
    step, length = port.shape[axis], whole.signature.inputs[0].shape[axis]
    if length // step > MOST_RUNS:
        return []
    windowed = all(output.stream_axis is None for output in outputs)
    checks = [StreamCheck([], []) for _ in outputs]
    chosen = samples[: max(runs * step // length // (1 + windowed), 1)]
    for before, (signal, *others) in zip([chosen[-1], *chosen], chosen, strict=False):
        expected = whole.decode(whole.execute(whole.encode([signal, *others])))
        if windowed:
            signal = torch.cat([before[0], signal], axis)
            signal = signal.narrow(axis, 2 * length % step, 2 * length // step * step)
        parts = signal.narrow(axis, 0, signal.shape[axis] // step * step).split(step, axis)
        steps = [encode_step(stream, [part, *others]) for part in parts]
        results = [
            decode_step(stream, x) for x in run_steps(stream.signature, stream.execute, steps)
        ]
        for index, (check, output) in enumerate(zip(checks, outputs, strict=True)):
            wanted, found = expected[index], results[-1][index]
            if (time := output.stream_axis) is not None:
                found = torch.cat([result[index] for result in results], time)
                frames = min(found.shape[time] - output.delay, wanted.shape[time])
                if frames <= 0:
                    continue
                wanted, found = (
                    wanted.narrow(time, 0, frames),
                    found.narrow(time, output.delay, frames),
                )
            check.whole.append(wanted)
            check.streamed.append(found)
    return checks
