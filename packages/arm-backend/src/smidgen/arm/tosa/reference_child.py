"""The process that runs Arm's reference model. It imports neither torch nor Smidgen."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from tosa_tools import tosa_reference_model as model


def main(folder: Path, count: int) -> None:
    """Run `model.tosa` on the `count` samples of `inputs.npz`, and write their outputs' bytes."""
    tosa = (folder / "model.tosa").read_bytes()
    with np.load(folder / "inputs.npz") as arrays:
        inputs = [arrays[key] for key in arrays.files]
    results = []
    for index in range(count):
        outputs, status = model.run(tosa, [buffers[index] for buffers in inputs])
        if status != model.GraphStatus.TOSA_VALID:
            sys.exit(f"sample {index} ended with {status.name}")
        results.append([np.frombuffer(output.tobytes(), np.uint8) for output in outputs])
    np.savez(folder / "outputs.npz", *map(np.stack, zip(*results, strict=True)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
