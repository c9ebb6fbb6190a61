"""Quantization for every Smidgen backend: one PT2E quantizer, and the way from a model to integers.

`Quantizer` works with torchao's `prepare_pt2e`, `prepare_qat_pt2e` and `convert_pt2e`. `quantize`
does those steps in one call, and `import_model` gives the typed graph.

A backend's `compile` is `driver`. Its stages are `float_model`, which uses `capture`, and
`prepared`, which uses `calibrate`. Then `check` gives the verdict, and `precision` searches for the
cheapest mix that passes it. Where flash is short, `narrowing` gives some layers four-bit weights.
"""

from smidgen.quantizer import _quiet  # noqa: F401 (imports torchao first, without its warnings)
from smidgen.quantizer.config import (
    QuantizationConfig,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
    get_weight_only_quantization_config,
)
from smidgen.quantizer.imported import Imported
from smidgen.quantizer.quantizer import Quantizer
from smidgen.quantizer.standalone import import_model, quantize

__all__ = [
    "Imported", "QuantizationConfig", "Quantizer", "get_symmetric_a16w8_quantization_config",
    "get_symmetric_quantization_config", "get_weight_only_quantization_config", "import_model",
    "quantize",
]  # fmt: skip
