"""Four larger models from timm, which needs an environment of its own."""

from __future__ import annotations

import torch

from benchmarks.mlperf_tiny import Benchmark

NAMES = ("resnet18.a1_in1k", "mobilenetv2_100", "mobilenetv3_small_100", "deit_tiny_patch16_224")


def load(name: str) -> Benchmark:
    """A model at 224x224 with noise for samples. Only a name with a tag has trained weights."""
    import timm  # noqa: PLC0415 (the names serve environments without it)

    torch.manual_seed(0)
    model = timm.create_model(name, pretrained="." in name).eval()
    return Benchmark(name, model, torch.randn(8, 3, 224, 224), torch.randn(1, 3, 224, 224))
