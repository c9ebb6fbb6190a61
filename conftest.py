"""What every test shares: the `needs` marker, one torch thread and seeded property tests."""

import functools
import importlib.util
import os
import shutil
import sys

import pytest
from hypothesis import HealthCheck, settings

from ci.system_tools import DEBIAN, in_ci, install_command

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

MISSING = "missing: "


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "needs(*names): programs, Python modules or $VARIABLES without which the test is skipped, "
        "or fails in CI",
    )
    config.addinivalue_line("markers", "vulkan: set on the tests that `ci/nox -s vgf` runs")


def needs_of(item):
    return {name for mark in item.iter_markers("needs") for name in mark.args}


def pytest_itemcollected(item):
    if "$SMIDGEN_VULKAN_PREFIX" in needs_of(item):
        item.add_marker("vulkan")


@functools.cache
def is_present(name):
    if name.startswith("$"):
        return bool(os.environ.get(name[1:]))
    try:
        return bool(shutil.which(name) or importlib.util.find_spec(name))
    except ModuleNotFoundError:
        return False


def pytest_runtest_setup(item):
    if missing := sorted(name for name in needs_of(item) if not is_present(name)):
        stop = pytest.fail if in_ci() else pytest.skip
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
        write(f"Install the programs with: {install_command(packages)}", yellow=True)
    if set(names) - set(DEBIAN):
        write("ci/nox sets up the Python packages, and ci/nox -s vgf the Vulkan driver.")
