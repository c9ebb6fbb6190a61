"""The result of `smidgen run` as text, as JSON and as a NumPy file."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from smidgen.artifacts import Report, figures
from smidgen.artifacts.summary import format_table
from smidgen.artifacts.transaction import replace_files, writing
from smidgen.artifacts.verdict import estimate
from smidgen.cli.running import RunResult
from smidgen.errors import SmidgenError
from smidgen.errors.text import counted, printable

_MOST_ROWS = 5
_MOST_VALUES = 10


def as_text(result: RunResult, saved: Path | None) -> str:
    """The first rows of each output, the verdict, and what QEMU or a board measured."""
    report = result.report
    samples = counted(result.samples, "sample")
    lines = [f"{report.name} for {report.target}: {samples} on {result.on}"]
    for port, tensor in zip(report.outputs, result.outputs, strict=True):
        lines.append(f"  {port.name} [{figures.dimensions(tensor.shape)}]")
        lines += [f"    {_row(row, with_top=not result.detects)}" for row in tensor[:_MOST_ROWS]]
        if len(tensor) > _MOST_ROWS:
            lines.append("    ..." if saved else "    ... (-o FILE.npz saves them all)")
    if result.top1 is not None:
        lines.append(f"Top-1 against the labels: {result.top1:.1%}")
    if result.differing:
        lines.append(
            f"FAILED: {len(result.differing):,} of {samples} differ from the reference, first "
            f"sample {result.differing[0]}."
        )
    elif result.on != "reference":
        verdict = "Bit-exact with" if result.exact else "Agrees with"
        lines.append(f"{verdict} the reference.")
    if result.on in ("qemu", "board"):
        lines += [figure.line for figure in figures.cost_figures(report)]
    if result.on == "board":
        lines += _measured_layers(report)
    elif result.profiled:
        lines += ["", *_profile(report)]
    if saved:
        lines.append(f"Wrote {saved}")
    return "\n".join(map(printable, lines))


def as_json(result: RunResult) -> str:
    """All outputs by name, the verdict, and what QEMU or a board measured."""
    report = result.report
    outputs = zip(report.outputs, result.outputs, strict=True)
    document: dict[str, Any] = {
        "name": report.name,
        "target": report.target,
        "on": result.on,
        "samples": result.samples,
        "matches_reference": not result.differing,
        "top1": result.top1,
        "outputs": {port.name: tensor.tolist() for port, tensor in outputs},
    }
    if result.on == "qemu":
        for name in ("instructions", "arena_bytes", "stack_bytes", "flash_bytes"):
            document[name] = getattr(report, name)
    if result.on == "board":
        for name in ("cycles", "npu_cycles", "measured_cycles", "measured_stack_bytes"):
            document[name] = getattr(report, name)
    if result.profiled or result.on == "board":
        document["layers"] = report.layers
    return msgspec.json.encode(document).decode()


def save_outputs(result: RunResult, path: Path) -> None:
    """One array per output under its name, or the only output as a `.npy`."""
    outputs = zip(result.report.outputs, result.outputs, strict=True)
    arrays: dict[str, Any] = {port.name: tensor.numpy() for port, tensor in outputs}
    content = io.BytesIO()
    if path.suffix == ".npz":
        with zipfile.ZipFile(content, "w") as archive:  # np.savez reserves names such as "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif len(arrays) == 1:
        np.save(content, *arrays.values())
    else:
        raise SmidgenError(f"a .npy file cannot hold {len(arrays)} outputs", "use a .npz file")
    with writing(path.parent):
        replace_files(path.parent, [path.name] * path.is_file(), {path.name: content.getvalue()})


def _row(row: Tensor, with_top: bool) -> str:
    values = row.flatten().tolist()
    shown = " ".join(f"{v:8.4g}" if isinstance(v, float) else str(v) for v in values[:_MOST_VALUES])
    shown += " ..." if len(values) > _MOST_VALUES else ""
    scores = row.dim() == 1 and len(values) > 1 and row.is_floating_point()
    return f"{shown}   top: {int(row.argmax())}" if scores and with_top else shown


def _measured_layers(report: Report) -> list[str]:
    rows = [
        (
            layer.layer,
            layer.kernel or layer.operator,
            estimate(layer.cycles) if layer.cycles else "",
            f"{layer.measured_cycles:,}",
            f"{layer.measured_cycles / layer.cycles:.2f}" if layer.cycles else "",
        )
        for layer in report.layers
        if layer.measured_cycles is not None
    ]
    heading = "Layer", "Kernel", "Estimated", "Measured", "Ratio"
    return ["", *format_table([heading, *rows], 2)] if rows else []


def _profile(report: Report) -> list[str]:
    total = sum(layer.instructions or 0 for layer in report.layers) or 1
    rows = [("Layer", "Kernel", "Shape", "MACs", "Instructions", "Per MAC", "Share")]
    for layer in report.layers:
        count = layer.instructions or 0
        rows.append((
            layer.layer,
            layer.kernel or layer.placement or layer.operator,
            figures.dimensions(layer.shape),
            f"{layer.macs:,}" if layer.macs else "",
            f"{count:,}",
            f"{count / layer.macs:.2f}" if layer.macs else "",
            f"{count / total:.1%}",
        ))  # fmt: skip
    return format_table(rows, 3)
