"""A command stream with all that the driver gets beside it, and running it on samples."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from smidgen.arm.ethos_u.interpreter.commands import Payload
from smidgen.arm.ethos_u.interpreter.errors import StreamError
from smidgen.arm.ethos_u.interpreter.hardware import Hardware
from smidgen.arm.ethos_u.interpreter.hazards import Started, missing_waits
from smidgen.arm.ethos_u.interpreter.memory import FAST_SCRATCH, INTERNAL, SCRATCH, Memory
from smidgen.arm.ethos_u.interpreter.u55 import U55
from smidgen.arm.ethos_u.interpreter.u85 import U85
from smidgen.arm.ethos_u.interpreter.weights import WeightDecoder
from smidgen.artifacts.build import Executor, Samples
from smidgen.errors import SmidgenError
from smidgen.ir import TensorType

_BATCH_BYTES = 1 << 19
"""Samples run together while their scratch is about this large, so that they stay in a cache."""


@dataclass(frozen=True)
class Slide:
    """A delay line whose next value the CPU makes, so that the NPU gives only its new frames.

    Attributes:
        input: The line's index among the stream's inputs.
        output: Its next value's index among the outputs. At that offset are the new frames alone.
        rows: The line is so many rows, each of which drops its first bytes and takes new ones.
        new_bytes: How many in each row.
    """

    input: int
    output: int
    rows: int
    new_bytes: int


@dataclass(frozen=True)
class CommandStream:
    """What the Ethos-U driver needs to run one partition.

    Attributes:
        commands: The command stream, with its `COP1` header.
        weights: The constant region, the driver's first base.
        scratch_bytes: The size of the second base, which holds the inputs and outputs too.
        fast_scratch_bytes: The size of the third base; 0 if the system has no separate cache.
        input_offsets: Each input's place in the scratch region; None for an unused one.
        output_offsets: Each output's place there. Outputs may overwrite inputs.
        index_errors: The offsets and sizes of results that are all zeros unless an index was
            outside its embedding. The NPU itself takes the nearest row for such an index.
        slides: The delay lines among its state.
        has_all_waits: Whether it got those that Vela leaves out. Streams of 0.1 and 0.2 did not.
    """

    commands: bytes = field(repr=False)
    weights: bytes = field(repr=False)
    scratch_bytes: int
    fast_scratch_bytes: int
    input_offsets: tuple[int | None, ...]
    output_offsets: tuple[int, ...]
    index_errors: tuple[tuple[int, int], ...] = ()
    slides: tuple[Slide, ...] = ()
    has_all_waits: bool = False

    @property
    def ram_bytes(self) -> int:
        return self.scratch_bytes + self.fast_scratch_bytes


@contextmanager
def stream_runner(stream: CommandStream, outputs: Sequence[TensorType]) -> Iterator[Executor]:
    """A function from samples' input buffers to their output buffers, of the types `outputs`."""
    payload = Payload.parse(stream.commands)
    most = max(4, _BATCH_BYTES // (1 + stream.ram_bytes))

    waits_checked = False

    def run(samples: Samples) -> list[list[Tensor]]:
        nonlocal waits_checked
        results: list[list[Tensor]] = []
        for start in range(0, len(samples), most):
            batch = samples[start : start + most]
            memory = _memory_for(batch, stream, payload.hardware)
            run_commands(payload, memory, decoder, check_waits=not waits_checked)
            waits_checked = True
            if any(memory.view(SCRATCH, at, (size,)).any() for at, size in stream.index_errors):
                raise SmidgenError("an index is outside its embedding")
            found = [_output(memory, batch, stream, *each) for each in enumerate(outputs)]
            results += [[tensors[index] for tensors in found] for index in range(len(batch))]
        return results

    with WeightDecoder() as decoder:
        yield run


def run_commands(
    payload: Payload, memory: Memory, decoder: WeightDecoder, check_waits: bool = True
) -> None:
    """Do to the memory what the payload's NPU would.

    Waits do not depend on the data, so of several runs only one needs to check them.
    """
    operations = _operations(payload, memory, decoder)
    if check_waits and (wait := next(missing_waits(operations, payload.hardware), None)):
        raise StreamError(
            f"a wait is missing: {wait.reason} (command {wait.position:,} of the stream)"
        )
    deque(operations, maxlen=0)  # runs those that are left


def traced_operations(stream: CommandStream) -> Iterator[Started]:
    """The stream's operations with the memory that each uses, which no weight or input changes."""
    payload = Payload.parse(stream.commands)
    return _operations(payload, _noise_for(stream, payload.hardware, samples=1), None)


def _operations(
    payload: Payload, memory: Memory, decoder: WeightDecoder | None
) -> Iterator[Started]:
    npu = U85 if payload.hardware.family == "u85" else U55
    return npu(payload.hardware, memory, decoder).run(payload.commands)


def _noise_for(stream: CommandStream, hardware: Hardware, samples: int) -> Memory:
    sizes = {
        SCRATCH: stream.scratch_bytes,
        FAST_SCRATCH: stream.fast_scratch_bytes,
        INTERNAL: hardware.internal_bytes,
    }
    return Memory(stream.weights, sizes, samples)


def _memory_for(samples: Samples, stream: CommandStream, hardware: Hardware) -> Memory:
    memory = _noise_for(stream, hardware, len(samples))
    for offset, buffers in zip(stream.input_offsets, zip(*samples, strict=True), strict=True):
        if offset is not None:
            data = torch.stack(buffers).numpy().reshape(len(samples), -1).view(np.uint8)
            memory.view(SCRATCH, offset, data.shape[1:])[...] = data
    return memory


def _output(
    memory: Memory, samples: Samples, stream: CommandStream, index: int, kind: TensorType
) -> Tensor:
    """One output of all samples."""
    slide = next((slide for slide in stream.slides if slide.output == index), None)
    size = slide.rows * slide.new_bytes if slide else kind.nbytes
    data = torch.from_numpy(memory.view(SCRATCH, stream.output_offsets[index], (size,)).copy())
    if slide:
        line = torch.stack([sample[slide.input] for sample in samples]).view(torch.uint8)
        old, new = (x.reshape(len(samples), slide.rows, -1) for x in (line, data))
        data = torch.cat([old[..., slide.new_bytes :], new], 2)
    return data.view(kind.dtype).reshape(-1, *kind.shape)
