"""Running a TOSA file on Arm's reference model, in a child process because the model can crash."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from smidgen.errors import SmidgenError
from smidgen.ir import TensorType

_CHILD = Path(__file__).with_name("reference_child.py")


def run_tosa(
    tosa: bytes, samples: Sequence[Sequence[Tensor]], outputs: Sequence[TensorType]
) -> list[list[Tensor]]:
    """The output buffers, which have the types `outputs`, for each sample's input buffers."""
    if not samples:
        return []
    with tempfile.TemporaryDirectory(prefix="smidgen-tosa-") as name:
        folder = Path(name)
        (folder / "model.tosa").write_bytes(tosa)
        stacked = [torch.stack(buffers) for buffers in zip(*samples, strict=True)]
        np.savez(folder / "inputs.npz", *(_signed(buffers).numpy() for buffers in stacked))
        done = subprocess.run(
            [sys.executable, "-P", str(_CHILD), name, str(len(samples))],
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, "TOSA_MODEL_NO_BACKTRACE": "1"},  # or it starts a debugger
            check=False,
        )
        if done.returncode:
            said = "\n".join(done.stderr.strip().splitlines()[-6:])
            raise SmidgenError(
                f"the TOSA reference model failed with status {done.returncode}:\n{said}",
                'it cannot run custom shaders; on="reference" runs any build',
            )
        with np.load(folder / "outputs.npz") as arrays:
            results = [
                torch.from_numpy(arrays[key]).view(kind.dtype).reshape(len(samples), *kind.shape)
                for key, kind in zip(arrays.files, outputs, strict=True)
            ]
    return [list(buffers) for buffers in zip(*results, strict=True)]


def _signed(buffers: Tensor) -> Tensor:
    return buffers.view(torch.int8) if buffers.dtype == torch.uint8 else buffers
