"""Counts the instructions of single float layers on QEMU, beside their estimated cycles.

    python -m benchmarks.float_kernels

Figures are per MAC, or per element for a layer without any. Taps in the padding count as MACs.
"""

from __future__ import annotations

from benchmarks.tables import print_table
from smidgen.cortex_m.cost.cycles import work_of
from smidgen.cortex_m.targets import TARGETS
from smidgen.ir import ops
from smidgen_testing.float_layers import conv, linear, on_floats
from smidgen_testing.kernel_rig import check_layers

CORES = "cortex-m4+nofp", "cortex-m4", "cortex-m55"


def main() -> None:
    layers = {
        "Dense, 128 to 128": linear((1, 128), 128),
        "Dense, 30 to 16": linear((1, 30), 16),
        "Dense, 12 rows of 64 to 32": linear((12, 64), 32),
        "Dense, 128 to 128, int8 weights": linear((1, 128), 128, int8=True),
        "Dense, 12 rows of 64 to 32, int8 weights": linear((12, 64), 32, int8=True),
        "3x3 convolution, 10x10x16 to 16": conv((1, 10, 10, 16), 16, 3),
        "3x3 depthwise, 14x14x32": conv((1, 14, 14, 32), 32, 3, groups=32),
        "Multiply": on_floats(ops.Mul(quant=None), (512,), (512,)),
        "Sigmoid": on_floats(ops.Table((ops.Step("sigmoid"),)), (512,)),
    }
    rows: list[list[str | float]] = [[name] for name in layers]
    for core in CORES:
        for row, result in zip(
            rows, check_layers([*layers.values()], core, profile=True), strict=True
        ):
            count = result.case.op.macs(*result.case.inputs) or result.case.output.numel
            row += result.instructions / count, work_of(result.kernel, TARGETS[core]).cycles / count
    units = (f"{core}, {unit}" for core in CORES for unit in ("instructions", "cycles"))
    print_table("Float layers", ("Layer", *units), rows)


if __name__ == "__main__":
    main()
