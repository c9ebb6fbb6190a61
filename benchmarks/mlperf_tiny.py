"""The four MLPerf Tiny models (Banbury et al., 2021) as ordinary NCHW PyTorch modules.

`load(name, folder)` takes the published weights and real samples from a folder that holds
`<name>.safetensors`, `<name>.calib.npz` and `<name>.eval.npz`. Without a folder, the weights and
samples are seeded random numbers: enough to count instructions, but not to judge accuracy.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

BATCH_NORM_EPS = 1e-3


class ConvBlock(nn.Module):
    """Convolution, BatchNorm and ReLU, padded as Keras pads "same"."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int | tuple[int, int],
        stride: int = 1,
        *,
        groups: int = 1,
        relu: bool = True,
    ) -> None:
        super().__init__()
        self.pad = nn.ZeroPad2d((0, 1, 0, 1)) if (kernel, stride) == (3, 2) else nn.Identity()
        padding = 1 if (kernel, stride) == (3, 1) else 0
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups)
        self.bn = nn.BatchNorm2d(outputs, eps=BATCH_NORM_EPS)
        self.relu = nn.ReLU() if relu else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.relu(self.bn(self.conv(self.pad(x))))
        return y


def _separable(inputs: int, outputs: int, stride: int) -> nn.Module:
    depthwise = ConvBlock(inputs, inputs, 3, stride, groups=inputs)
    return nn.Sequential(OrderedDict(dw=depthwise, pw=ConvBlock(inputs, outputs, 1)))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.a = ConvBlock(inputs, outputs, 3, stride)
        self.b = ConvBlock(outputs, outputs, 3, relu=False)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.b(self.a(x)) + self.shortcut(x))


class Classifier(nn.Module):
    """The outline of the three CNNs: a stem, blocks, an average pool, a linear layer, softmax."""

    def __init__(
        self,
        stem: nn.Module,
        blocks: list[nn.Module],
        pool: int | tuple[int, int],
        fc: nn.Linear,
        pad: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.pad = pad or nn.Identity()
        self.stem = stem
        self.blocks = nn.Sequential(*blocks)
        self.pool = nn.AvgPool2d(pool)
        self.fc = fc

    def forward(self, x: Tensor) -> Tensor:
        features = self.pool(self.blocks(self.stem(self.pad(x))))
        return torch.softmax(self.fc(features.flatten(1)), 1)


def ds_cnn() -> nn.Module:
    """Keyword spotting on 49 frames of 10 MFCCs."""
    stem, blocks = ConvBlock(1, 64, (10, 4), 2), [_separable(64, 64, 1) for _ in range(4)]
    return Classifier(stem, blocks, (25, 5), nn.Linear(64, 12), nn.ZeroPad2d((1, 1, 4, 5)))


def resnet8() -> nn.Module:
    """CIFAR-10 classification on 32x32 pixels from 0 to 255."""
    shapes = (16, 16, 1), (16, 32, 2), (32, 64, 2)
    blocks: list[nn.Module] = [ResidualBlock(*shape) for shape in shapes]
    return Classifier(ConvBlock(3, 16, 3), blocks, 8, nn.Linear(64, 10))


def mobilenet_v1_025() -> nn.Module:
    """Person detection on 96x96 pixels from 0 to 1."""
    widths = 8, 16, 32, 32, 64, 64, 128, 128, 128, 128, 128, 128, 256, 256
    strides = 1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1
    blocks = [_separable(*pair, s) for pair, s in zip(pairwise(widths), strides, strict=True)]
    return Classifier(ConvBlock(3, 8, 3, 2), blocks, 3, nn.Linear(256, 2))


def autoencoder() -> nn.Module:
    """Anomaly detection on 5 frames of 128 log-mel bins."""

    def block(inputs: int, outputs: int) -> nn.Module:
        norm = nn.BatchNorm1d(outputs, eps=BATCH_NORM_EPS)
        return nn.Sequential(OrderedDict(fc=nn.Linear(inputs, outputs), bn=norm, relu=nn.ReLU()))

    widths = 640, 128, 128, 128, 128, 8, 128, 128, 128, 128
    blocks = nn.Sequential(*(block(*pair) for pair in pairwise(widths)))
    return nn.Sequential(OrderedDict(blocks=blocks, fc=nn.Linear(128, 640)))


@dataclass(frozen=True)
class _Recipe:
    build: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    input_range: tuple[float, float]
    stored_unit: float = 1.0


_RECIPES = {
    "ds_cnn": _Recipe(ds_cnn, (1, 49, 10), (-124, 26)),
    "resnet8": _Recipe(resnet8, (3, 32, 32), (0, 255)),
    "mobilenet_v1_025": _Recipe(mobilenet_v1_025, (3, 96, 96), (0, 1), stored_unit=255),
    "autoencoder": _Recipe(autoencoder, (640,), (-67, 2)),
}
NAMES = tuple(_RECIPES)
CNNS = NAMES[:3]


@dataclass(frozen=True)
class Benchmark:
    """A model in eval mode with its samples, which lie along axis 0.

    Attributes:
        labels: Of `evaluation`; None where the data has none.
    """

    name: str
    model: nn.Module
    calibration: Tensor
    evaluation: Tensor
    labels: Tensor | None = None

    @property
    def example_inputs(self) -> tuple[Tensor]:
        return (self.calibration[:1],)


def load(name: str, folder: Path | None = None) -> Benchmark:
    """One of `NAMES`, with weights and samples from `folder`, or seeded random ones."""
    recipe = _RECIPES[name]
    if folder is None:
        return _random(name, recipe)
    model = recipe.build().eval()
    model.load_state_dict(load_file(folder / f"{name}.safetensors"))
    with (
        np.load(folder / f"{name}.calib.npz") as calibration,
        np.load(folder / f"{name}.eval.npz") as evaluation,
    ):
        samples = [torch.from_numpy(arrays["x"]).float() for arrays in (calibration, evaluation)]
        labels = torch.from_numpy(evaluation["y"])
    calibrating, evaluating = (x / recipe.stored_unit for x in samples)
    return Benchmark(name, model, calibrating, evaluating, labels if labels.max() > 0 else None)


def _random(name: str, recipe: _Recipe) -> Benchmark:
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = recipe.build()
        samples = torch.empty(12, *recipe.sample_shape).uniform_(*recipe.input_range)
        # With the samples' own statistics every layer stays alive, as in a trained model.
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.momentum = 1.0
        model(samples)
    return Benchmark(name, model.eval(), samples[:8], samples[8:])
