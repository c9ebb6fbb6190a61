"""Compile and run a small model with the installed command, in the current folder.

Each argument is `TARGET:PLACE` to compile for a target and run there, or `TARGET!EXTRA` for a
target that must be refused with the advice to install that extra. A `model.pt2` that an earlier
call left in the folder is used again.
"""

import contextlib
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from smidgen.cli import main


def smidgen(arguments: str, status: int = 0) -> str:
    """Run the command in this process, which has torch already, and return what it said."""
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        found = main(arguments.split())
    assert found == status, said.getvalue()
    return said.getvalue()


torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()
samples = torch.randn(8, 3, 8, 8)
if not Path("model.pt2").exists():
    torch.export.save(torch.export.export(model, (samples[:1],)), "model.pt2")
np.save("samples.npy", samples.numpy())
listed = subprocess.run(["smidgen", "targets"], check=True, capture_output=True, text=True).stdout

for argument in sys.argv[1:]:
    job, _, extra = argument.partition("!")
    target, _, place = job.partition(":")
    assert target in listed.split(), f"`smidgen targets` lacks {target}"
    said = smidgen(f"compile model.pt2 -t {target} -c samples.npy -o {target}", 2 if extra else 0)
    if extra:
        assert f"[{extra}]" in said, said
        print(f"{target} asks for the extra {extra}")
    else:
        smidgen(f"run {target} --input samples.npy --on {place}")
        print(f"{target} compiles, and agrees with the reference on {place}")
