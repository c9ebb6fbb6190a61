"""What convolutions and linear layers share: weights, and one rescale per output channel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from smidgen.errors import UnsupportedError
from smidgen.ir.fixed_point import Rescale, rescale_channels
from smidgen.ir.op import Rescaling, require
from smidgen.ir.types import Quant, Shape, TensorType, Value, dtype_name
from smidgen.ir.weight_formats import WeightFormat, format_of

ACCUMULATOR_BITS = {torch.int8: 32, torch.int16: 48}
"""The accumulator's width for each input dtype, as in TOSA."""

_BIAS_LIMIT = {torch.int8: 2**29, torch.int16: 2**38}
"""Leaves room for the products; an Ethos-U holds a bias in 40 bits."""


_BANDED_SHARE = 1 / 4
"""A matrix is banded if its bands hold no more than this of it. A mel bank's hold 1 to 10 %."""


def bands_of(matrix: Tensor) -> Tensor | None:
    """Per row, the start and the length of its nonzero part; None unless it is banded."""
    nonzero = (matrix != 0).byte()
    starts, stops = nonzero.argmax(1), matrix.shape[1] - nonzero.flip(1).argmax(1)
    lengths = (stops - starts) * nonzero.amax(1)
    banded = lengths.sum() <= _BANDED_SHARE * matrix.numel()
    return torch.stack([starts, lengths], 1) if banded else None


@dataclass(frozen=True, eq=False)
class Weights:
    """A layer's parameters, with the output channel first.

    Attributes:
        values: int8 codes with a zero point of 0, or float32.
        bias: int64 in steps of `input scale * scales[channel]`; in a float layer, float32.
        scales: float64, one per output channel; None for float weights.
    """

    values: Tensor
    bias: Tensor
    scales: Tensor | None = None

    @classmethod
    def of(
        cls, real: Tensor, bias: Tensor | None, source: Quant | None, scales: Tensor | None = None
    ) -> Weights:
        """Quantize parameters for an input in `source`, at `scales` or else at the finest ones.

        For a float input the bias stays float, and so do the weights unless `scales` is given.
        """
        bias = torch.zeros(len(real)) if bias is None else bias
        if not (real.isfinite().all() and bias.isfinite().all()):
            raise UnsupportedError("its weights contain NaN or infinity", "check the checkpoint")
        if source is None and scales is None:
            return cls(real.float().contiguous(), bias.float())
        if source is None:
            return replace(cls.of(real, None, Quant(1.0), scales), bias=bias.float())
        rows, bias = real.double().flatten(1), bias.double()
        scales = rows.abs().amax(1) / 127 if scales is None else scales.double()
        # Beside a huge bias tiny weights hardly count: coarsen them so that the bias fits.
        scales = torch.maximum(scales, bias.abs() / (source.scale * _BIAS_LIMIT[source.dtype]))
        scales = scales.where(scales > 0, 2.0**-24)
        codes = (rows / scales[:, None]).round().clamp(-128, 127).to(torch.int8)
        bias = (bias / (source.scale * scales)).round().long()
        return cls(codes.reshape(real.shape).contiguous(), bias, scales)

    @property
    def real(self) -> Tensor:
        """The numbers that `values` stand for, in float64."""
        if self.scales is None:
            return self.values.double()
        return (self.values.flatten(1) * self.scales.double()[:, None]).reshape(self.values.shape)

    @cached_property
    def format(self) -> WeightFormat:
        """The narrowest in which a kernel may store `values`."""
        return format_of(self.values)

    @property
    def stored_bytes(self) -> int:
        """What the values take in their format, without biases and scales."""
        return self.values.numel() * self.format.bits // 8

    @cached_property
    def magnitudes(self) -> Tensor:
        """Per output channel, the sum of its weights' absolute codes."""
        return self.values.flatten(1).short().abs().sum(1)

    def channels(self, picks: Tensor | slice) -> Weights:
        """The parameters of some output channels."""
        scales = None if self.scales is None else self.scales[picks]
        return Weights(self.values[picks], self.bias[picks], scales)


@dataclass(frozen=True, eq=False)
class Weighted(Rescaling):
    """`out[c] = rescales[c](bias[c] + sum(weight * (x - zero_point)))`, channels last.

    The accumulator provably fits 32 bits for int8 inputs and 48 for int16 ones. The output may
    have either width. A float layer computes `bias[c] + sum(weight * x)`, and if its weights are
    int8, it multiplies the sum by `scales[c]` first.
    """

    weights: Weights

    def rescales(self, x: TensorType) -> list[Rescale]:
        assert self.weights.scales is not None
        if x.q.scale not in self._rescales:
            units = (x.q.scale * scale for scale in self.weights.scales.tolist())
            self._rescales[x.q.scale] = tuple(map(self._rescale, units))
        return list(self._rescales[x.q.scale])

    @cached_property
    def _rescales(self) -> dict[float, tuple[Rescale, ...]]:
        """By the input's scale: every pass and every run of the reference asks for them."""
        return {}

    def accumulator_bound(self, x: TensorType) -> int:
        """No accumulator, partial sums included, exceeds this in magnitude for any input."""
        return int((self.weights.magnitudes * x.q.span + self.weights.bias.abs()).max())

    def macs(self, x: TensorType) -> int:  # type: ignore[override]
        return int(self.infer(x).numel * self.weights.values[0].numel())

    def _weighted_output(self, shape: Shape, x: TensorType) -> TensorType:
        output = self._output(shape, x)
        scales = self.weights.scales
        require(self.weights.bias.shape == (shape[-1],), "it needs one bias per output channel")
        require((scales is None) == self.weights.values.is_floating_point(), "invalid weights")
        require(x.is_float == self.weights.bias.is_floating_point(), f"its bias does not fit {x}")
        if not x.is_float:
            require(scales is not None, "it mixes quantized and float values")
            assert scales is not None
            require(x.dtype in ACCUMULATOR_BITS, f"it cannot read {x}")
            self._rescale(x.q.scale * float(scales.max()))
            bits = ACCUMULATOR_BITS[x.dtype]
            if self.accumulator_bound(x) >= 2 ** (bits - 1):
                raise UnsupportedError(
                    f"its {bits}-bit accumulator could overflow: it sums "
                    f"{self.weights.values[0].numel():,} {dtype_name(x.dtype)} products",
                    "split the layer's inputs, or give it int16 activations, which sum in 48 bits",
                )
        return output

    def _operands(self, x: Value) -> tuple[Tensor, Tensor]:
        """The centred input and the weights, in a float type in which their sums are exact.

        That is float32, which is several times faster, wherever the sums fit its 24 bits.
        """
        if x.quant is None:
            return x.data.double(), self.weights.values.double()
        if x.data.dtype == torch.int8 and self._largest_magnitude * x.quant.span <= 2**24:
            return x.data.float().sub_(x.quant.zero_point), self._single_weights
        return x.centered.double(), self.weights.values.double()

    @cached_property
    def _largest_magnitude(self) -> int:
        return int(self.weights.magnitudes.max())

    @cached_property
    def _single_weights(self) -> Tensor:
        return self.weights.values.float()

    def _finish(self, products: Tensor, x: TensorType) -> Tensor:
        """The output from exact sums of products."""
        if self.quant is None:
            if self.weights.scales is not None:
                products = products * self.weights.scales
            return (products + self.weights.bias).float()
        if x.dtype != torch.int8:
            accumulators = products.long() + self.weights.bias
            return self._saturate(rescale_channels(accumulators, self.rescales(x)))
        # A 32-bit sum times a 15-bit multiplier fits float64, so this is the same rescale exactly.
        if x.q.scale not in self._in_float:
            factors = torch.tensor(
                [m / 2**shift for m, shift in self.rescales(x)], dtype=torch.float64
            )
            self._in_float[x.q.scale] = factors, self.weights.bias * factors + 0.5
        factors, offsets = self._in_float[x.q.scale]
        return self._saturate(torch.addcmul(offsets, products.double(), factors).floor_())

    @cached_property
    def _in_float(self) -> dict[float, tuple[Tensor, Tensor]]:
        """By the input's scale: each channel's factor, and its rescaled bias plus a half."""
        return {}
