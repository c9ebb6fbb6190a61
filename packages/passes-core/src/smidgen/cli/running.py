"""Running a saved build on stored samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor

from smidgen.artifacts import Build, Report, batches, load
from smidgen.artifacts.on_board import notes_on_board
from smidgen.cli.terminal import progress
from smidgen.errors import SmidgenError, StaleBuildWarning
from smidgen.errors.text import counted, printable
from smidgen.firmware.board.link import Connection
from smidgen.ir import Port, TypedGraph, ops, type_of
from smidgen.ir.camera import Camera
from smidgen.ir.state import decode_step, differing_steps, encode_step, visible, visible_inputs
from smidgen.ir.tolerance import inexact_nodes
from smidgen.samples import SampleFiles, read_samples
from smidgen.samples.array_files import ArrayFiles
from smidgen.samples.matching import fits
from smidgen.samples.stored import StoredSamples

_MOST_SATURATED = 0.05
"""An input with more than this share of its numbers clipped gets a warning."""


@dataclass(frozen=True)
class RunResult:
    """What `smidgen run` found.

    Attributes:
        report: The build's report, with what this run measured.
        on: Where it ran.
        samples: How many times it ran.
        outputs: Each output in PyTorch's form, joined over the samples.
        differing: The samples whose results are not the reference's.
        exact: Whether they had to be the same bits, which float layers do not give.
        top1: The share of rows whose highest score is their label's, if there are labels.
        detects: Whether the model lists detections, whose scores are not those of classes.
        profiled: Whether each layer's instructions were counted.
        notes: What was done to the samples.
        warnings: What looks wrong about the inputs.
    """

    report: Report
    on: str
    samples: int
    outputs: list[Tensor]
    differing: list[int]
    exact: bool
    top1: float | None
    detects: bool
    profiled: bool
    notes: list[str]
    warnings: list[str]


def run_saved(
    folder: Path,
    files: SampleFiles | None,
    input_range: Any,
    place: str | Connection,
    profile: bool,
    hop: int | None = None,
) -> RunResult:
    """Run on the stored samples, or once on zeros. With state, they are one stream."""
    with catch_warnings(record=True, action="always", category=StaleBuildWarning) as caught:
        build = load(folder)
    graph = build.graph
    stored = _read(files, graph, input_range, hop)
    samples = _whole_steps(stored.samples, graph) if graph.signature.state else stored.samples
    runs = [_one_run(sample, graph) for sample in samples]
    buffers = [encode_step(graph, run.samples[0]) for run in runs]
    on = place if isinstance(place, str) else "board"
    progress.info("Running on %s", on)
    results = build.execute(buffers, place)
    differing = []
    if on != "reference":
        progress.info("Comparing with the reference")
        differing = differing_steps(graph, buffers, results)
    if profile and on == "qemu":
        progress.info("Counting each layer's instructions")
        build.report = build.measure(buffers[:1], profile=True)
    decoded = [
        run.join([decode_step(graph, found)]) for run, found in zip(runs, results, strict=True)
    ]
    outputs = [_joined(parts) for parts in zip(*decoded, strict=True)]
    notes = [*stored.notes, *(notes_on_board(build.report) if on == "board" else ())]
    warnings = [str(each.message) for each in caught if each.category is StaleBuildWarning]
    warnings += _saturation_warnings(build, samples)
    return RunResult(
        report=build.report,
        on=on,
        samples=len(runs),
        outputs=outputs,
        differing=differing,
        exact=not inexact_nodes(graph),
        top1=_top1(outputs, stored),
        detects=bool(graph.ops(ops.NonMaxSuppression)),
        profiled=profile,
        notes=notes,
        warnings=warnings,
    )


def _read(
    files: SampleFiles | None, graph: TypedGraph, input_range: Any, hop: int | None
) -> StoredSamples:
    ports = visible(graph.signature).inputs
    first = type_of(visible_inputs(graph.signature, graph.inputs)[0])
    if files is None:
        return StoredSamples([tuple(torch.zeros(port.shape, dtype=port.dtype) for port in ports)])
    if ports[0].camera and files.images and not files.arrays:
        return _as_frames(files, ports[0].camera, ports)
    byte_quant = first.quant if first.dtype == torch.uint8 else None
    input_range = input_range or ports[0].byte_range or (byte_quant.range if byte_quant else None)
    whole = _sequence_port(files.arrays, ports[0]) if files.arrays else None
    stored = read_samples(files, (whole or ports[0], *ports[1:]), input_range, byte_quant, hop)
    return _in_steps(stored, ports[0]) if whole else stored


def _as_frames(files: SampleFiles, camera: Camera, ports: Sequence[Port]) -> StoredSamples:
    """Each image as the camera would deliver it, if it filled the part that the model sees."""
    seen = Port(ports[0].name, (*camera.crop_size, 3), torch.uint8)
    images = read_samples(files, (seen, *ports[1:]))
    return replace(images, samples=[(camera.frame_showing(x),) for (x,) in images.samples])


def _sequence_port(files: ArrayFiles, port: Port) -> Port | None:
    """The input as it was before streaming, if the arrays hold sequences rather than steps."""
    if port.stream_axis is None:
        return None
    if any(fits(array, port) for array in files.arrays):
        return None
    axis = port.stream_axis - len(port.shape)  # an array may lack the axes before it
    for array in files.arrays:
        shape = list(port.shape)
        shape[axis] = array.shape[axis] if len(array.shape) >= -axis else 0
        if shape[axis] and fits(array, whole := replace(port, shape=tuple(shape))):
            return whole
    return None


def _in_steps(sequences: StoredSamples, port: Port) -> StoredSamples:
    """The sequences one after another, as the steps of one stream."""
    assert port.stream_axis is not None
    axis, step = port.stream_axis, port.shape[port.stream_axis]
    signal = torch.cat([sample[0] for sample in sequences.samples], axis)
    length, notes = sequences.samples[0][0].shape[axis], list(sequences.notes)
    steps = [
        (signal.narrow(axis, start, step), *sequences.samples[start // length][1:])
        for start in range(0, signal.shape[axis] - step + 1, step)
    ]
    if not steps:
        raise SmidgenError(f"the samples are shorter than a step of {step}", "save more frames")
    if rest := signal.shape[axis] % step:
        notes.append(f"The last {counted(rest, 'frame')} made no whole step, and did not run.")
    return StoredSamples(steps, notes)


def _top1(outputs: Sequence[Tensor], stored: StoredSamples) -> float | None:
    """For a model that gives scores alone, or a label and scores as scikit-learn's do."""
    scores = outputs[-1]
    if len(outputs) == 2 and outputs[0].dtype == torch.int64 and outputs[0][0].numel() == 1:
        predicted, labels = outputs[0].flatten(), stored.classes
        if stored.class_names:  # they were counted off, so all must be there
            labels = stored.labels(scores[0].numel())
        if labels is None or len(labels) != len(predicted):
            return None
        return float((predicted == labels).double().mean())
    rows, classes = len(scores), scores[0].numel()
    one_axis = classes > 1 and classes in scores.shape[1:]
    if not (len(outputs) == 1 and one_axis and scores.is_floating_point()):
        return None
    labels = stored.labels(classes)
    if labels is None or len(labels) != rows:
        return None
    return float((scores.flatten(1).argmax(1) == labels).double().mean())


def _one_run(sample: Sequence[Tensor], graph: TypedGraph) -> batches.Batch:
    return batches.Batch([list(sample)]) if graph.signature.state else batches.split(sample, graph)


def _whole_steps(samples: list[tuple[Tensor, ...]], graph: TypedGraph) -> list[tuple[Tensor, ...]]:
    """A stream's rows are no batch that could be filled up."""
    for tensor, port in zip(samples[-1], visible(graph.signature).inputs, strict=True):
        if tensor.shape != port.shape:
            raise SmidgenError(
                f"the last step of input '{port.name}' has shape {tuple(tensor.shape)}, not "
                f"{port.shape}",
                "save whole steps",
            )
    return samples


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.atleast_1d(part) for part in parts])


def _saturation_warnings(build: Build, samples: Sequence[Sequence[Tensor]]) -> list[str]:
    """Inputs that were scaled otherwise than the calibration samples give nonsense quietly."""
    warnings = []
    signature = build.graph.signature
    nodes = visible_inputs(signature, build.graph.inputs)
    for index, (port, node) in enumerate(zip(visible(signature).inputs, nodes, strict=True)):
        if quant := type_of(node).quant:
            low, high = quant.range
            values = _joined([sample[index] for sample in samples]).float()
            limits = f"{low:.4g} to {high:.4g}"
            if quant.dtype == torch.uint8:
                values, limits = port.to_bytes(values), "what the bytes 0 to 255 mean"
            outside = (values < low - quant.scale) | (values > high + quant.scale)
            if (share := float(outside.float().mean())) > _MOST_SATURATED:
                warnings.append(
                    f"{share:.0%} of input '{printable(port.name)}' lies outside {limits} and is "
                    "clipped; prepare inputs as the calibration samples were"
                )
    return warnings
