"""Functions of one tensor, which integers look up."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from smidgen.ir.fixed_point import interpolate, sample_table
from smidgen.ir.graph import Builder, type_of
from smidgen.ir.op import Op, require
from smidgen.ir.ops.requantize import requantize
from smidgen.ir.types import Quant, TensorType, Value

LARGEST_FLOAT = torch.finfo(torch.float32).max


def _finite(
    x: Tensor, nan: float = 0.0, highest: float = LARGEST_FLOAT, lowest: float = -LARGEST_FLOAT
) -> Tensor:
    """These numbers in the place of NaN and of the two infinities."""
    return x.nan_to_num(nan, highest, lowest)


def _step(
    x: Tensor, threshold: float, below: float, at: float, above: float, unordered: float = 0.0
) -> Tensor:
    """One of four numbers, by how `x` compares. NaN is unordered: neither below nor above."""
    result = torch.full_like(x, unordered).masked_fill(x == threshold, at)
    return result.masked_fill(x < threshold, below).masked_fill(x > threshold, above)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "abs": torch.abs,
    "affine": lambda x, factor, offset: x * factor + offset,
    "atan": torch.atan,
    "ceil": torch.ceil,
    "clamp": torch.clamp,
    "cos": torch.cos,
    "elu": lambda x, alpha, scale, input_scale: (
        scale * torch.where(x > 0, x, alpha * torch.expm1(x * input_scale))
    ),
    "erf": torch.erf,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "exponential": lambda x, base: base**x,
    "finite": _finite,
    "floor": torch.floor,
    # Unlike PyTorch's forms of the GELU, these do not cancel in the negative tail.
    "gelu": lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "leaky_relu": F.leaky_relu,
    "log": torch.log,
    "log10": torch.log10,
    "log1p": torch.log1p,
    "log2": torch.log2,
    "log_sigmoid": F.logsigmoid,
    "mish": F.mish,
    "pow": torch.pow,
    "reciprocal": torch.reciprocal,
    "round": torch.round,
    "rsqrt": torch.rsqrt,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "sin": torch.sin,
    "softplus": F.softplus,
    "sqrt": torch.sqrt,
    "step": _step,
    "tanh": torch.tanh,
}
"""Each function takes the tensor and then a `Step`'s arguments."""


@dataclass(frozen=True)
class Step:
    """One function of `FUNCTIONS` with its arguments."""

    function: str
    arguments: tuple[float, ...] = ()

    @cached_property
    def float32_arguments(self) -> list[float]:
        return torch.tensor(self.arguments, dtype=torch.float32).tolist()


def evaluate(steps: Sequence[Step], x: Tensor) -> Tensor:
    """The steps applied in order to real numbers."""
    for step in steps:
        x = FUNCTIONS[step.function](x, *step.arguments)
    return x


def evaluate_float(steps: Sequence[Step], x: Tensor) -> Tensor:
    """The steps on float32 numbers: each has float32 arguments, and rounds its result once."""
    for step in steps:
        x = FUNCTIONS[step.function](x.double(), *step.float32_arguments).float()
    return x


@dataclass(frozen=True, eq=False)
class Table(Op):
    """A chain of functions as one lookup: exact for int8, interpolated for int16.

    The output has the input's dtype. In float there is no table: the functions are computed.

    Attributes:
        knots: The entries, given in the place of `steps`.
    """

    elementwise: ClassVar[bool] = True
    steps: tuple[Step, ...]
    quant: Quant | None = None
    knots: Tensor | None = None

    def infer(self, x: TensorType) -> TensorType:
        require(all(step.function in FUNCTIONS for step in self.steps), "unknown function")
        output = TensorType.of(x.shape, self.quant)
        require(x.dtype == output.dtype, "a table keeps the dtype")
        valid = self.knots is None or (self.knots.dtype == x.dtype and not self.steps)
        require(valid, "invalid knots")
        return output

    def entries(self, x: TensorType) -> Tensor:
        """256 int8 entries from code -128 on, or 513 int16 entries for `interpolate`."""
        assert self.quant is not None
        return (_entries(self.steps, x.q, self.quant) if self.knots is None else self.knots).clone()

    def compute(self, x: Value) -> Tensor:
        if self.quant is None:
            return evaluate_float(self.steps, x.data)
        assert x.quant is not None
        if x.quant not in self._results:
            entries = self.entries(x.type)
            if x.quant.dtype == torch.int16:
                entries = interpolate(entries, torch.arange(-32768, 32768)).to(torch.int16)
            self._results[x.quant] = entries.roll(len(entries) // 2)
        return self._results[x.quant][x.data.long()]

    @cached_property
    def _results(self) -> dict[Quant, Tensor]:
        """By the input's quantization: each code's result. Negative codes index from the end."""
        return {}


@lru_cache(maxsize=1024)
def _entries(steps: tuple[Step, ...], source: Quant, quant: Quant) -> Tensor:
    if source.dtype == torch.int8:
        return quant.quantize(real_results(steps, source, torch.arange(-128, 128)))
    return sample_table(lambda codes: real_results(steps, source, codes) / quant.scale)


def real_results(steps: Sequence[Step], source: Quant, codes: Tensor) -> Tensor:
    """For evenly spaced codes in order.

    Outside a function's domain, such as `sqrt` of a rounding error, it gives the nearest result.
    """
    results = evaluate(steps, source.dequantize(codes))
    defined = (~results.isnan()).nonzero().flatten()
    if len(defined) in (0, len(results)):
        return results.where(~results.isnan(), 0.0)
    places = torch.arange(len(results))
    following = torch.searchsorted(defined, places).clamp(max=len(defined) - 1)
    before, after = defined[(following - 1).clamp(min=0)], defined[following]
    return results[before.where((places - before).abs() <= (after - places).abs(), after)]


def table(b: Builder, x: Node, steps: Sequence[Step], quant: Quant | None) -> Node:
    """`steps` applied to `x`, whatever the widths of the input and of `quant`."""
    source = type_of(x).quant
    if source is None or quant is None:
        return requantize(b, b.add(Table(tuple(steps)), requantize(b, x, None)), quant)
    if source.dtype == quant.dtype:
        return b.add(Table(tuple(steps), quant), x)
    if quant.dtype == torch.int16:  # widened codes fall on the table's knots, so this is exact
        return b.add(Table(tuple(steps), quant), requantize(b, x, source.widened()))
    return requantize(b, b.add(Table(tuple(steps), quant.widened()), x), quant)


def clamp_step(low: float = -math.inf, high: float = math.inf) -> Step:
    return Step("clamp", (low, high))
