"""Running a VGF on Arm's emulation layer for Vulkan.

It runs in a child process, because the Vulkan loader reads its settings when a process starts.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from smidgen.arm.vgf.tools import package_folder, program, run_tool
from smidgen.errors import SmidgenError
from smidgen.ir import TypedGraph, type_of

PREFIX_VARIABLE = "SMIDGEN_VULKAN_PREFIX"
"""Names a conda prefix with a Vulkan loader and driver. Without it, the system's are used."""

_CHILD = Path(__file__).with_name("runner_child.py")
_LAYERS = ("VK_LAYER_ML_Graph_Emulation", "VK_LAYER_ML_Tensor_Emulation")
_GET_A_DRIVER = (
    "for a Vulkan driver that needs no GPU, run `micromamba create -p FOLDER -c conda-forge "
    f"mesa-lavapipe libvulkan-loader` and set {PREFIX_VARIABLE}=FOLDER"
)


def run_vgf(
    vgf: bytes, graph: TypedGraph, samples: Sequence[Sequence[Tensor]]
) -> list[list[Tensor]]:
    """The output buffers for each sample's input buffers. `graph` is what the VGF was made of."""
    if not samples:
        return []
    package_folder("scenario_runner")
    environment = _environment()
    with tempfile.TemporaryDirectory(prefix="smidgen-vgf-") as name:
        folder = Path(name)
        (folder / "model.vgf").write_bytes(vgf)
        template = run_tool(
            [program("vgf_lib", "vgf_dump"), "--input", "model.vgf", "--scenario-template"],
            folder,
            "the VGF cannot be read",
            "compile the model again",
        )
        (folder / "template.json").write_text(template, encoding="utf-8")
        stacked = (torch.stack(buffers).contiguous() for buffers in zip(*samples, strict=True))
        np.savez(folder / "inputs.npz", *(buffers.numpy() for buffers in stacked))
        run_tool(
            [sys.executable, "-P", str(_CHILD), str(len(samples))],
            folder,
            "the VGF did not run on Vulkan",
            'on="reference" runs any build' if PREFIX_VARIABLE in environment else _GET_A_DRIVER,
            environment,
        )
        with np.load(folder / "outputs.npz") as arrays:
            results = [
                torch.from_numpy(arrays[key]).view(stored.dtype).reshape(-1, *stored.shape)
                for key, stored in zip(arrays.files, map(type_of, graph.outputs), strict=True)
            ]
    return [list(buffers) for buffers in zip(*results, strict=True)]


def _environment() -> dict[str, str]:
    deploy = package_folder("emulation_layer") / "deploy"
    libraries = [deploy / "lib", deploy / "lib64"]
    environment = dict(os.environ)
    if named := environment.get(PREFIX_VARIABLE):
        prefix = Path(named).absolute()
        drivers = sorted((prefix / "share" / "vulkan" / "icd.d").glob("*.json"))
        if not drivers:
            raise SmidgenError(
                f"{PREFIX_VARIABLE} is {named}, which has no driver in share/vulkan/icd.d",
                _GET_A_DRIVER,
            )
        environment["VK_DRIVER_FILES"] = os.pathsep.join(map(str, drivers))
        libraries.append(prefix / "lib")
    manifests = [deploy / "share" / "vulkan" / "explicit_layer.d", deploy / "bin"]
    library_path = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    for variable, first in (
        (library_path, libraries),
        ("VK_LAYER_PATH", manifests),
        ("VK_INSTANCE_LAYERS", _LAYERS),
    ):
        entries = [*map(str, first), environment.get(variable)]
        environment[variable] = os.pathsep.join(filter(None, entries))
    return environment
