"""Running samples on a tool in a child process, which lasts for any number of calls.

The child works in a folder. For each line on its input, which holds a count of samples, it reads
`inputs.npz`, writes each output's bytes to `outputs.npz`, and answers with a line.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from smidgen.artifacts.build import Executor, Samples
from smidgen.errors import SmidgenError
from smidgen.ir import TensorType

_LINES_SHOWN = 12


@contextmanager
def child_runner(
    script: Path,
    folder: Path,
    environment: Mapping[str, str],
    outputs: Sequence[TensorType],
    failure: SmidgenError,
) -> Iterator[Executor]:
    """A function from input buffers to output buffers. `failure` gets the child's last words."""
    log = folder / "child.log"

    def run(samples: Samples) -> list[list[Tensor]]:
        assert child.stdin and child.stdout
        if not samples:
            return []
        stacked = (torch.stack(buffers) for buffers in zip(*samples, strict=True))
        np.savez(folder / "inputs.npz", *(_signed(buffers).numpy() for buffers in stacked))
        with suppress(OSError):  # a child that has ended gives no answer either
            child.stdin.write(b"%d\n" % len(samples))
        if not child.stdout.readline():
            status, said = child.wait(), log.read_text(encoding="utf-8", errors="replace")
            raise with_last_words(failure, status, said)
        with np.load(folder / "outputs.npz") as arrays:
            results = [
                torch.from_numpy(arrays[key]).view(kind.dtype).reshape(len(samples), *kind.shape)
                for key, kind in zip(arrays.files, outputs, strict=True)
            ]
        return [list(buffers) for buffers in zip(*results, strict=True)]

    with (
        log.open("wb") as errors,
        subprocess.Popen(
            [sys.executable, "-P", str(script)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd=folder,
            env=environment,
        ) as child,
    ):
        yield run


def with_last_words(failure: SmidgenError, status: int, said: str) -> SmidgenError:
    """`failure` with a tool's exit status and the end of its output."""
    lines = said.strip().splitlines()[-_LINES_SHOWN:]
    shown = "".join(f"\n  {line[:300]}" for line in lines if line.strip())
    return SmidgenError(f"{failure.cause} (status {status}):{shown}", failure.remedy)


def _signed(buffers: Tensor) -> Tensor:
    return buffers.view(torch.int8) if buffers.dtype == torch.uint8 else buffers
