"""What a compile found when it compared its integer graph with the float model."""

from __future__ import annotations

from dataclasses import dataclass

POOR_SNR_DB = 20.0
"""Below this an output's error exceeds a tenth of its signal."""

BEST_SNR_DB = 200.0
"""Stands for no error at all, since JSON has no infinity."""


class AccuracyWarning(UserWarning):
    """The compiled model's results are far from the float model's."""


@dataclass(frozen=True)
class OutputAccuracy:
    """One output against the float model's.

    Attributes:
        name: The output's name.
        snr_db: The signal-to-noise ratio; None for indices and truth values.
        agreement: The share of equal indices or truth values; for a matrix of scores, the share
            of rows with the same top class; otherwise None.
    """

    name: str
    snr_db: float | None
    agreement: float | None = None

    @property
    def poor(self) -> bool:
        if self.snr_db is None:
            return self.agreement is not None and self.agreement < 0.9
        return self.snr_db < POOR_SNR_DB


@dataclass(frozen=True)
class LayerAccuracy:
    """One layer's result against the float model's.

    Attributes:
        layer: The layer's name, as in `Origin.layer`.
        snr_db: The signal-to-noise ratio, with the error of all layers before it.
    """

    layer: str
    snr_db: float


@dataclass(frozen=True)
class Accuracy:
    """The self-check of one compile.

    Attributes:
        samples: How many calibration samples it ran; 0 if there were none.
        outputs: One entry per output.
        layers: One entry per layer, in the order of execution.
        culprits: When an output is poor, the layers that lose the most, worst first.
        advice: What to try about them; it may end in lines of Python.
    """

    samples: int = 0
    outputs: tuple[OutputAccuracy, ...] = ()
    layers: tuple[LayerAccuracy, ...] = ()
    culprits: tuple[str, ...] = ()
    advice: str = ""

    @property
    def poor(self) -> bool:
        return any(output.poor for output in self.outputs)
