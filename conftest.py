"""What every test shares: the `needs` marker, one torch thread and seeded property tests."""

import functools
import importlib.util
import os
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, and child processes inherit this.
for _variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[_variable] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

DEBIAN = tomllib.loads((Path(__file__).parent / "ci/tools.toml").read_text())["debian"]
MISSING = "missing: "


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "needs(*names): programs, Python modules or $VARIABLES without which the test is skipped, "
        "or fails in CI",
    )


@functools.cache
def is_present(name):
    if name.startswith("$"):
        return bool(os.environ.get(name[1:]))
    try:
        return bool(shutil.which(name) or importlib.util.find_spec(name))
    except ModuleNotFoundError:
        return False


def pytest_runtest_setup(item):
    needed = {name for mark in item.iter_markers("needs") for name in mark.args}
    if missing := sorted(name for name in needed if not is_present(name)):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(MISSING + " ".join(missing))


@pytest.fixture(autouse=True)
def _seeded_torch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter):
    reasons = [str(report.longrepr[-1]) for report in terminalreporter.stats.get("skipped", [])]
    lacking = [reason.partition(MISSING)[2].split() for reason in reasons if MISSING in reason]
    if not lacking:
        return
    names = sorted({name for group in lacking for name in group})
    write = terminalreporter.write_line
    write(f"{len(lacking)} tests were skipped for lack of {', '.join(names)}.", yellow=True)
    if packages := [DEBIAN[name] for name in names if name in DEBIAN]:
        write(f"Install the programs with: sudo apt-get install {' '.join(packages)}", yellow=True)
    if set(names) - set(DEBIAN):
        write("ci/nox sets up the Python packages, and ci/nox -s vgf the Vulkan driver.")
