"""MCUNet-320KB (Lin et al., 2020) from its published layer list, and photographs to run it on."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

SIDE = 176

_PHOTOGRAPHS = {
    "skimage.data": (
        "astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png",
        "camera.png", "coins.png", "ihc.png", "brick.png", "grass.png",
    ),
    "sklearn.datasets.images": ("china.jpg", "flower.jpg"),
}  # fmt: skip


def photographs() -> list[Tensor]:
    """Those that scikit-image and scikit-learn ship, as `[3, height, width]` from 0 to 255."""
    found = []
    for package, names in _PHOTOGRAPHS.items():
        for name in names:
            with Image.open(str(files(package) / name)) as image:
                found.append(torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1))
    return found


def crops(images: Sequence[Tensor], count: int, size: tuple[int, int], seed: int = 0) -> Tensor:
    """Seeded crops of at least half of each side, scaled to `size`, from -1 to 1."""
    random, found = np.random.default_rng(seed), []
    for index in range(count):
        image = images[index % len(images)]
        zoom = min(have / want for have, want in zip(image.shape[1:], size, strict=True))
        zoom *= random.uniform(0.5, 1)
        height, width = (int(side * zoom) for side in size)
        top = random.integers(image.shape[1] - height + 1)
        left = random.integers(image.shape[2] - width + 1)
        crop = image[None, :, top : top + height, left : left + width].float()
        found.append(F.interpolate(crop, size, mode="bilinear", antialias=True).round())
    return torch.cat(found) / 127.5 - 1


def _convolution(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1, relu: bool = True
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    activation = nn.ReLU6() if relu else nn.Identity()
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), act=activation))


class _Block(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        own = config["mobile_inverted_conv"]
        inputs = own["in_channels"]
        inner = own["mid_channels"] or round(inputs * own["expand_ratio"])
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        if own["expand_ratio"] != 1:
            layers["inverted_bottleneck"] = _convolution(inputs, inner)
        layers["depth_conv"] = _convolution(inner, inner, own["kernel_size"], own["stride"], inner)
        layers["point_linear"] = _convolution(inner, own["out_channels"], relu=False)
        self.mobile_inverted_conv = nn.Sequential(layers)
        self.has_shortcut = config["shortcut"] is not None

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.mobile_inverted_conv(x)
        return x + y if self.has_shortcut else y


class MCUNet(nn.Module):
    """ImageNet logits for 176x176 RGB from -1 to 1."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.first_conv = _convolution(3, config["first_conv"]["out_channels"], 3, 2)
        self.blocks = nn.Sequential()
        for block in config["blocks"]:
            absent = block["mobile_inverted_conv"]["name"] == "ZeroLayer"
            self.blocks.append(nn.Identity() if absent else _Block(block))
        sizes = config["classifier"]["in_features"], config["classifier"]["out_features"]
        self.classifier = nn.Sequential(OrderedDict(linear=nn.Linear(*sizes)))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.blocks(self.first_conv(x)).mean((2, 3)))
        return logits


def load(folder: Path) -> MCUNet:
    """From the folder that holds `mcunet_320kb_imagenet.*`."""
    model = MCUNet(json.loads((folder / "mcunet_320kb_imagenet.config.json").read_text()))
    model.load_state_dict(load_file(folder / "mcunet_320kb_imagenet.safetensors"))
    return model.eval()
