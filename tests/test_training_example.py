"""The worked example of quantization-aware training."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.needs("sklearn")
@pytest.mark.filterwarnings("ignore::smidgen.artifacts.accuracy.AccuracyWarning")
def test_training_with_rounding_keeps_the_accuracy():
    example = runpy.run_path(Path(__file__).parents[1] / "examples/quantization_aware_training.py")
    accuracy = example["main"]()
    assert accuracy["trained with rounding"] > accuracy["float"] - 0.03 > 0.85
