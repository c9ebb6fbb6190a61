"""The process that runs Arm's reference model, as `smidgen.arm.child_runner` describes.

It imports neither torch nor Smidgen.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import numpy as np
from tosa_tools import tosa_reference_model as model


def run(tosa: bytes, count: int) -> None:
    with np.load("inputs.npz") as arrays:
        inputs = [arrays[key] for key in arrays.files]
    results = []
    for index in range(count):
        outputs, status = model.run(tosa, [buffers[index] for buffers in inputs])
        if status != model.GraphStatus.TOSA_VALID:
            sys.exit(f"sample {index} ended with {status.name}")
        results.append([np.frombuffer(output.tobytes(), np.uint8) for output in outputs])
    np.savez("outputs.npz", *map(np.stack, zip(*results, strict=True)))


def main() -> None:
    answers, tosa = os.fdopen(os.dup(1), "wb", buffering=0), Path("model.tosa").read_bytes()
    # The model prints a warning about the version for each sample.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    for line in sys.stdin:
        run(tosa, int(line))
        answers.write(b"\n")


if __name__ == "__main__":
    main()
