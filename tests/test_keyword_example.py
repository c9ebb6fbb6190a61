"""The worked example from the microphone to the decision."""

import runpy
from pathlib import Path

import pytest

from smidgen_testing.firmware import CROSS_TOOLS


@pytest.mark.needs("espeak-ng", *CROSS_TOOLS)
@pytest.mark.filterwarnings("error::smidgen.artifacts.accuracy.AccuracyWarning")
def test_each_keyword_is_found_and_nothing_else():
    said, found = runpy.run_path(Path(__file__).parents[1] / "examples/keyword_spotting.py")[
        "main"
    ]()
    assert len(said) == 3 and found == pytest.approx(said, abs=0.4)
