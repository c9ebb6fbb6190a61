"""CPU time to quantize and lower for an Ethos-U55, side by side with ExecuTorch.

    python -m benchmarks.compile_time --executorch PYTHON [--data DIR]

PYTHON belongs to an environment with `executorch[ethos-u]`, which pins other versions of the tools.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import mlperf_tiny
from benchmarks.tables import print_table
from benchmarks.timed_compile import cpu_seconds

LARGEST_SHARE = 0.25


def compare(names: Sequence[str], executorch: Path, data: Path | None = None) -> float:
    """Print both compilers' times, and return the geometric mean of our share of ExecuTorch's."""
    ours = cpu_seconds("smidgen", names, data=data)
    theirs = cpu_seconds("executorch", names, executorch.absolute(), data)
    share = statistics.geometric_mean(ours[name] / theirs[name] for name in names)
    rows: list[list[object]] = [[n, ours[n], theirs[n], ours[n] / theirs[n]] for n in names]
    if len(names) > 1:
        rows.append(["geometric mean", None, None, share])
    print_table("CPU seconds, imports left out", ("Model", "Smidgen", "ExecuTorch", "Share"), rows)
    return share


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compile_time",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--executorch", type=Path, required=True, metavar="PYTHON")
    parser.add_argument("--data", type=Path, help="the models' weights; random without it")
    options = parser.parse_args()
    if compare(mlperf_tiny.NAMES, options.executorch, options.data) > LARGEST_SHARE:
        sys.exit(f"Smidgen took more than {LARGEST_SHARE:.0%} of ExecuTorch's time.")


if __name__ == "__main__":
    main()
