"""Running an Ethos-U build's C on QEMU, with a stand-in for the NPU's driver.

What the stand-in expects does not come from the backend: Vela runs again here on the build's
`.tosa` files, and the TOSA reference model gives the results.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from smidgen.arm.ethos_u.configuration import read_configuration
from smidgen.arm.ethos_u.repair import scale_both_operands
from smidgen.arm.tosa.reference_model import run_tosa
from smidgen.firmware import c_bytes
from smidgen.ir import type_of
from smidgen.ir.state import run_steps

_SOURCES = Path(__file__).with_name("stand_in")


def stand_in_driver(build, spec, samples):
    """The `support` files for a runner that is given these samples, in this order."""
    values = _all_values(build.graph, samples)
    arrays, streams = [], []

    def array(data):
        arrays.append(f"static const uint8_t data_{len(arrays)}[] = {{\n{c_bytes(data)}\n0}};")
        return f"data_{len(arrays) - 1}"

    def tensors(offsets, per_tensor):
        rows = [
            f"{{{offset}, {each[0].nbytes}, {array(torch.stack(each).numpy().tobytes())}}}, "
            for offset, each in zip(offsets.tolist(), per_tensor, strict=True)
        ]
        return f"(const struct tensor[]){{{''.join(rows)}{{0, 0, NULL}}}}"

    for stage, partition in zip(build.stages, build.partitions, strict=True):
        if stage.stem is None:
            continue
        tosa, graph = build.files[f"{stage.stem}.tosa"], partition.graph
        raw = _run_vela(tosa, spec)
        inputs = [[known[node] for node in partition.inputs] for known in values]
        outputs = run_tosa(tosa, inputs, [*map(type_of, graph.outputs)])
        used = [
            x for x, node in zip(zip(*inputs, strict=True), graph.inputs, strict=True) if node.users
        ]
        commands, weights = (
            scale_both_operands(raw["cmd_data"].tobytes()),
            raw["weight_data"].tobytes(),
        )
        streams.append(
            f"{{{array(commands)}, {array(weights)}, {len(commands)}, {len(weights)}, "
            f"{raw['scratch_size']}, {raw['scratch_fast_size']}, "
            f"{tensors(raw['input_offset'], used)}, "
            f"{tensors(raw['output_offset'], zip(*outputs, strict=True))}}},"
        )
    lines = [
        f"enum {{ STREAMS = {len(streams)}, SAMPLES = {len(samples)} }};",
        *arrays,
        "static const struct stream streams[] = {",
        *streams,
        "};\n",
    ]
    return {path.name: path.read_bytes() for path in _SOURCES.glob("*.[ch]")} | {
        "streams.h": "\n".join(lines)
    }


def _all_values(graph, samples):
    runs = []

    def run(buffers):
        runs.append(values := {})
        return graph.execute(buffers, lambda node, x: values.update({node: getattr(x, "data", 0)}))

    run_steps(graph.signature, run, samples)
    return runs


def _run_vela(tosa, spec):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "m.tosa").write_bytes(tosa)
        (folder / "vela.ini").write_text(read_configuration(spec))
        command = [
            *(sys.executable, "-m", "ethosu.vela", "m.tosa", f"--config={folder / 'vela.ini'}"),
            f"--accelerator-config={spec.target}",
            f"--system-config={spec.system_config}",
            f"--memory-mode={spec.memory_mode}",
            *("--output-format=raw", "--output-dir=.", *spec.extra_flags),
        ]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        with np.load(folder / "m_vela.npz") as raw:
            return {key: raw[key] for key in raw.files if "quantization" not in key}
