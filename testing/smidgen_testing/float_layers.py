"""Seeded single float layers, for the kernel rig."""

import math
from dataclasses import dataclass

import torch

from smidgen.ir import TensorType, ops
from smidgen_testing.layers import Case, window


@dataclass(frozen=True)
class FloatCase(Case):
    """A case whose float inputs are normal numbers, or else `given`."""

    given: tuple[torch.Tensor, ...] = ()

    def sample(self, seed):
        generator = torch.Generator().manual_seed(seed)

        def draw(x):
            if x.is_float:  # for odd seeds, magnitudes far apart
                spread = (3 * (seed % 2) * torch.randn(x.shape, generator=generator)).exp()
                return torch.randn(x.shape, generator=generator) * spread
            low, high = x.quant.limits if x.quant else (-9, 9)
            return torch.randint(low, high + 1, x.shape, generator=generator).to(x.dtype)

        return [*self.given] or [draw(x) for x in self.inputs]


def floats(*shape):
    return TensorType.of(shape, None)


def on_floats(op, *shapes):
    return FloatCase(op, tuple(floats(*shape) for shape in shapes))


def on_values(op, *tensors):
    return FloatCase(op, tuple(floats(*x.shape) for x in tensors), given=tensors)


def _weights(shape, int8):
    generator = torch.Generator().manual_seed(math.prod(shape))
    real, bias = torch.randn(shape, generator=generator), torch.randn(shape[0], generator=generator)
    return ops.Weights.of(real, bias, None, real.flatten(1).abs().amax(1) / 127 if int8 else None)


def linear(shape, channels, int8=False):
    return on_floats(ops.Linear(_weights((channels, shape[-1]), int8), quant=None), shape)


def conv(shape, channels, *geometry, groups=1, int8=False, **named):
    """`geometry` and `named` are the arguments of `layers.window`."""
    path = window(*geometry, **named)
    weights = _weights((channels, *path.kernel, shape[3] // groups), int8)
    return on_floats(ops.Conv2d(weights, path, groups, quant=None), shape)
