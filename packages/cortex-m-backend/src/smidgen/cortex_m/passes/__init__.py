"""The passes of the Cortex-M pipeline, under the names that ExecuTorch gives them.

Each works alone: `SomePass()(graph_module)` returns `PassResult(graph_module, modified)`.
"""

from smidgen.cortex_m.passes.convert import ConvertToCortexMPass
from smidgen.cortex_m.passes.residual import FuseResidualAddPass
from smidgen.passes import (
    ActivationFusionPass,
    ClampHardswishPass,
    DecomposeHardswishPass,
    DecomposeMeanPass,
    QuantizedClampActivationPass,
)

__all__ = [
    "ActivationFusionPass", "ClampHardswishPass", "ConvertToCortexMPass", "DecomposeHardswishPass",
    "DecomposeMeanPass", "FuseResidualAddPass", "QuantizedClampActivationPass",
]  # fmt: skip
