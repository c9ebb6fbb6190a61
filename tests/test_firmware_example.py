"""`examples/firmware`, built as its README says and run on QEMU."""

import math
import re
import runpy
import shutil
from pathlib import Path

import pytest

from smidgen_testing.firmware import CROSS_TOOLS, shell

EXAMPLE = Path(__file__).parents[1] / "examples/firmware"


@pytest.mark.needs("cmake", "make", *CROSS_TOOLS)
def test_the_example_runs_both_models(tmp_path):
    project = tmp_path / "my firmware"
    shutil.copytree(EXAMPLE, project, ignore=shutil.ignore_patterns("build"))
    runpy.run_path(str(project / "compile_models.py"))["main"]([str(project / "build/models")])
    shell("cmake", "-B", "build", cwd=project)
    printed = shell("cmake", "--build", "build", "--target", "run", cwd=project)

    assert "warning" not in printed
    assert (
        "both self-tests passed\na bright row is horizontal\na bright column is vertical" in printed
    )
    sines = re.findall(r"1000 sin\((-?\d)\) is about (-?\d+)", printed)
    assert len(sines) == 5
    for angle, value in sines:
        assert int(value) / 1000 == pytest.approx(math.sin(int(angle)), abs=0.08)
    sections = shell("arm-none-eabi-objdump", "-h", "build/firmware.elf", cwd=project)
    size = re.search(r"\.external_flash\s+(\w+)\s+21000000", sections)
    assert int(size[1], 16) >= 8 * 9 + 2 * 8
