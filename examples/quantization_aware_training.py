"""Quantization-aware training: fine-tune with the rounding in place, then compile for a Cortex-M.

The weights get only 3 bits here, so that a model this small has something to recover.
"""

from __future__ import annotations

import copy

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

from smidgen import cortex_m
from smidgen.quantizer import get_symmetric_quantization_config

BATCH = 50


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


def quantizer(*, is_qat: bool) -> cortex_m.CortexMQuantizer:
    config = get_symmetric_quantization_config(is_qat=is_qat, weight_qmin=-3, weight_qmax=3)
    return cortex_m.CortexMQuantizer().set_global(config)


def main() -> dict[str, float]:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    (x, test_x), (y, test_y) = images.split(1400), torch.tensor(digits.target).split(1400)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(288, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 10)),
    )
    train(model, x, y, epochs=6, rate=5e-3)

    # Export a copy in training mode, with a dynamic batch: training needs many, the device one.
    batch = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(copy.deepcopy(model), (x[:BATCH],), dynamic_shapes=batch)
    prepared = prepare_qat_pt2e(exported.module(), quantizer(is_qat=True))
    train(prepared, x, y, epochs=4, rate=2e-3)
    converted = move_exported_model_to_eval(convert_pt2e(prepared))

    model.eval()
    plain = quantizer(is_qat=False)
    calibrated = cortex_m.compile(model, (x[:1],), calibration=x[:100], quantizer=plain)
    trained = cortex_m.compile(converted, (x[:1],))
    scores = {
        "float": model(test_x),
        "calibrated only": calibrated.run(test_x, on="host"),
        "trained with rounding": trained.run(test_x, on="host"),
    }
    return {
        name: float((found.argmax(1) == test_y).float().mean()) for name, found in scores.items()
    }


if __name__ == "__main__":
    for name, accuracy in main().items():
        print(f"{name:22} {accuracy:.1%}")
