"""The C for a model that is one command stream. Inputs and outputs stay where Vela put them."""

from __future__ import annotations

import re
from dataclasses import replace

from smidgen.arm.firmware import driver
from smidgen.arm.firmware.request import Firmware, Request
from smidgen.artifacts import BufferReport
from smidgen.firmware import Interface, c_bytes, render_sources
from smidgen.ir import type_of

_BODY = """
return invoke_npu(npu_commands, sizeof npu_commands, npu_weights, {}, arena, {}, {}, {});
"""


def generate(request: Request) -> Firmware:
    graph, (stream,), report = request.partitioning.graph, request.streams, request.report
    memory = driver.Memory(stream)
    arena_bytes, inputs = memory.size, []
    for node, offset in zip(graph.inputs, stream.input_offsets, strict=True):
        inputs.append(arena_bytes if offset is None else offset)
        if offset is None:  # Vela dropped it, but firmware may still write it.
            arena_bytes += driver.aligned(type_of(node).nbytes)
    interface = Interface.describe(
        graph,
        name=report.name,
        target=report.target,
        arena_bytes=arena_bytes,
        arena_alignment=driver.ALIGNMENT,
        inputs=inputs,
        outputs=stream.output_offsets,
        self_test=request.self_test,
        fallible=True,
    )
    invoke = driver.INVOKE_SOURCE.read_text(encoding="utf-8")
    definitions = re.sub(r"#include <.*\n", "", invoke).replace(
        "\nstatic ", f"\n{interface.macro('CODE')}\nstatic "
    )
    arrays = (
        _array(interface, "npu_commands", stream.commands),
        _array(interface, "npu_weights", stream.weights or b"\0"),
    )
    files = render_sources(
        interface,
        definitions,
        _BODY.format(len(stream.weights), *memory.arguments),
        weights="\n".join(arrays),
        notes=driver.header_notes(report.name, request.streams, request.spec),
    )
    buffers = _arena_map(interface, memory, max(len(report.layers) - 1, 0))
    return Firmware(files, interface, replace(report, arena_bytes=arena_bytes, buffers=buffers))


def _array(interface: Interface, name: str, data: bytes) -> str:
    attributes = f"{interface.macro('WEIGHTS')} __attribute__((aligned({driver.ALIGNMENT})))"
    return f"static const uint8_t {name}[] {attributes} = {{\n{c_bytes(data)}\n}};\n"


def _arena_map(interface: Interface, memory: driver.Memory, last: int) -> tuple[BufferReport, ...]:
    """Vela keeps its own plan to itself, so the scratch is one block with the ports drawn on it."""
    stream = memory.stream
    blocks = [
        ("NPU scratch", 0, stream.scratch_bytes, 0, last, "scratch"),
        ("NPU fast scratch", memory.fast_offset, stream.fast_scratch_bytes, 0, last, "scratch"),
        *((x.name, x.offset, x.nbytes, 0, 0, "input") for x in interface.inputs),
        *((y.name, y.offset, y.nbytes, last, last, "output") for y in interface.outputs),
    ]
    return tuple(
        BufferReport(name=name, offset=at, size=size, first_step=first, last_step=end, kind=kind)
        for name, at, size, first, end, kind in blocks
        if size
    )
