"""Compile and run a small model with the installed command, in the current folder.

Each argument is `TARGET:PLACE` to compile for a target and run there, or `TARGET!EXTRA` for a
target that must be refused with the advice to install that extra.
"""

import contextlib
import io
import subprocess
import sys

import numpy as np
import torch
from torch import nn

from smidgen.cli import main

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()
samples = torch.randn(8, 3, 8, 8)
torch.export.save(torch.export.export(model, (samples[:1],)), "model.pt2")
np.save("samples.npy", samples.numpy())
listed = subprocess.run(["smidgen", "targets"], check=True, capture_output=True, text=True).stdout

for argument in sys.argv[1:]:
    job, _, extra = argument.partition("!")
    target, _, place = job.partition(":")
    assert target in listed.split(), f"`smidgen targets` lacks {target}"
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(["compile", "model.pt2", "-t", target, "-c", "samples.npy", "-o", target])
    if extra:
        assert status == 2 and f"[{extra}]" in errors.getvalue(), errors.getvalue()
    else:
        assert status == 0, errors.getvalue()
        assert main(["run", target, "--input", "samples.npy", "--on", place]) == 0
