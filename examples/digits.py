"""Train a small CNN on scikit-learn's digits, compile it, and run the generated C on the test set.

Run it with `ci/nox -s demo`, or with `python examples/digits.py [--target cortex-m55]`.
"""

import argparse
import shutil
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from smidgen import cortex_m


def digits() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The 8x8 images and their labels, for training and for testing."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(data.target)
    train, test = torch.randperm(len(labels)).split(1437)
    return (images[train], labels[train]), (images[test], labels[test])


def trained_model(images: Tensor, labels: Tensor) -> nn.Module:
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(12):
        for batch in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval()


def top1(scores: Tensor, labels: Tensor) -> float:
    return float((scores.argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cortex-m4")
    parser.add_argument("--output", type=Path, default=Path("out/digits"))
    arguments = parser.parse_args()

    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = digits()
    model = trained_model(images, labels)

    build = cortex_m.compile(
        model, (images[:1],), calibration=[images[:200]], target=arguments.target, name="digits"
    )
    has_qemu = shutil.which("qemu-system-arm") and shutil.which("arm-none-eabi-gcc")
    place = "qemu" if has_qemu else "host"
    scores = build.run(test_images, on=place)
    if not torch.equal(scores, build.run(test_images, on="reference")):
        raise SystemExit(f"the C on {place} disagrees with the integer reference")
    build.save(arguments.output)

    print(build.report, end="\n\n")
    print(f"Accuracy on {len(test_labels)} test images")
    print(f"  PyTorch, float:  {top1(model(test_images), test_labels):.1%}")
    print(f"  C on {place}, int8: {top1(scores, test_labels):.1%} (bit-exact with the reference)")
    print(f"The C files and report.html are in {arguments.output.resolve()}")


if __name__ == "__main__":
    main()
