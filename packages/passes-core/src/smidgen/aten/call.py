"""What a spelling works with while it converts one ATen call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from smidgen.aten.analysis import Analysis
from smidgen.aten.grid import PARAMETERS_KEY, covering
from smidgen.aten.precision import Precision, given_quant, scales_of
from smidgen.aten.toolkit import picked_results, shape_of
from smidgen.aten.whole_numbers import whole_quant
from smidgen.errors import UnsupportedError
from smidgen.ir.graph import Builder, type_of
from smidgen.ir.ops import Constant, Dequantize, Weights
from smidgen.ir.ops.constant import constant, fitting_quant
from smidgen.ir.ops.requantize import requantize, same_width
from smidgen.ir.ops.reshape import with_rank
from smidgen.ir.types import BOOLEAN, Quant, Shape

FINEST_RATIO = 4096
"""An output step this much finer than the arithmetic's holds nothing more; it is coarsened."""


def resolvable(quant: Quant | None, step: float) -> Quant | None:
    """`quant`, coarsened if it is far finer than arithmetic that works in steps of `step`."""
    return quant and replace(quant, scale=max(quant.scale, step / FINEST_RATIO))


def step_of(x: Node) -> float:
    """A typed value's quantization step; 0 for a float."""
    quant = type_of(x).quant
    return quant.scale if quant else 0.0


@dataclass(frozen=True)
class Call:
    """One ATen node being imported.

    Attributes:
        node: The ATen node.
        b: Adds the typed nodes.
        analysis: Of the ATen graph.
        precision: Likewise.
        values: The typed node for each input that is not constant: float if this call is.
    """

    node: Node
    b: Builder
    analysis: Analysis
    precision: Precision
    values: dict[Node, Any]

    @property
    def quantized(self) -> bool:
        """False for a call that is computed in float."""
        return self.node not in self.precision.in_float

    @property
    def shape(self) -> Shape:
        """The result's shape. A spelling may return any view of it."""
        return shape_of(self.node) or (1,)

    @property
    def quant(self) -> Quant | None:
        """The result's quantization; None in float, or where it follows from the inputs'."""
        return self._quant_of(self.node)

    def quant_for(self, step: float) -> Quant | None:
        """`quant`, for arithmetic that cannot resolve less than `step`."""
        return resolvable(self.quant, step)

    def result_quant(self, index: int) -> Quant | None:
        """The quantization of one of several results; None if nothing uses it."""
        picked = picked_results(self.node).get(index)
        return self._quant_of(picked) if picked else None

    def constant(self, arg: Any) -> Any:
        """The value of an argument that must not depend on the model's inputs."""
        if any(leaf not in self.analysis.constants for leaf in _leaves(arg)):
            raise UnsupportedError(
                "its weights or indices depend on the model's input",
                "make them parameters or buffers; multiply two computed tensors with matmul; give "
                "a pass an ExportedProgram's module(), as its graph_module takes weights as inputs",
            )
        return self.analysis.constants.value(arg)

    def tensor(self, arg: Any, dtype: torch.dtype = torch.int8) -> Node:
        """The typed node for an argument. A constant is quantized to `dtype`."""
        if arg not in self.analysis.constants:
            found: Node = self.values[arg]
            return found
        if self.quantized and (quant := given_quant(arg)) and quant.dtype == dtype:
            return constant(self.b, self.constant(arg), quant)
        if self.quantized and self.node in self.analysis.whole.exact:
            real = torch.as_tensor(self.constant(arg)).double()
            quant = whole_quant(float(real.min()), float(real.max()), dtype)
            if quant and torch.equal(real, real.round()):
                return constant(self.b, real, quant)
        real = torch.as_tensor(self.constant(arg))
        if not self.quantized:
            return constant(self.b, real, None)
        if real.dtype == torch.bool:
            return constant(self.b, real, BOOLEAN)
        if not real.any():
            # Any step holds zeros, and a coarse one would cost the other operands their precision.
            return constant(self.b, real, Quant(self._finest_step(), 0, dtype))
        return constant(self.b, real, fitting_quant(real, dtype))

    def real(self, arg: Any, dtype: torch.dtype = torch.int8) -> Node:
        """As `tensor`, for an argument that arithmetic is done on."""
        x = self.tensor(arg, dtype)
        if type_of(x).dtype == torch.int32 and not self.quantized:
            return self.b.add(Dequantize(), x)
        if type_of(x).dtype == torch.int32:
            raise UnsupportedError(
                "it computes with indices, which can only be moved, looked up or returned",
                "pass such values as a float or bool input",
            )
        return x

    def operands(self, *args: Any, rank: int | None = None) -> list[Node]:
        """Typed nodes of one width and of one rank, by default the result's."""
        variables = [self.real(arg) for arg in args if arg not in self.analysis.constants]
        dtype = max((type_of(x).dtype for x in variables), key=lambda dtype: dtype.itemsize)
        nodes = same_width(self.b, *(self.real(arg, dtype) for arg in args))
        return [with_rank(self.b, x, rank or len(self.shape)) for x in nodes]

    def alike(self, *args: Any) -> list[Node]:
        """Typed nodes of one quantization, for an operator that only picks among them."""
        fixed = {arg: torch.as_tensor(self.constant(arg)) for arg in args if self._is_fixed(arg)}
        types = [type_of(self.values[arg]) for arg in args if arg not in fixed]
        if all(stored.dtype == torch.int32 for stored in types):
            indices = {arg: self.b.add(Constant(real.int())) for arg, real in fixed.items()}
            return [indices[arg] if arg in fixed else self.values[arg] for arg in args]
        quant = None
        if self.quantized:
            quants = [type_of(self.real(arg, types[0].dtype)).q for arg in args]
            agreed = all(map(given_quant, fixed)) and len(set(quants)) == 1
            quant = quants[0] if agreed else self.quant or covering(*quants)
            if quant.dtype == torch.int16:  # into int8, a rescale of any size just saturates
                steps = (step_of(self.values[arg]) for arg in args if arg not in fixed)
                quant = resolvable(quant, max(steps))
        return [
            constant(self.b, fixed[arg], quant)
            if arg in fixed
            else requantize(self.b, self.values[arg], quant)
            for arg in args
        ]

    def weights(
        self,
        x: Node,
        weight: Node,
        bias: Node | None,
        arrange: Callable[[Tensor], Tensor] = lambda values: values,
        spread: Callable[[Tensor], Tensor] = lambda per_channel: per_channel,
    ) -> Weights:
        """A layer's parameters for the input `x`.

        `arrange` moves the weight's elements to the typed op's order, and `spread` gives a number
        per channel of the layer for each output channel of the typed op.
        """
        source, offset = self.node.meta.get(PARAMETERS_KEY) or self.constant((weight, bias))
        source = source.double()
        real, scales = arrange(source), None
        offset = torch.zeros(len(real)) if offset is None else spread(offset)
        if (given := self.precision.weight_scales(self.node)) is not None:
            scales = _channel_scales(real, arrange(given.expand_as(source)))
        return Weights.of(real, offset, type_of(x).quant, scales)

    def given_scales(self, weight: Node) -> Tensor | None:
        """One scale for each row of a matrix that came quantized; else None."""
        scales = scales_of(weight) if self.precision.quantized else None
        real = self.constant(weight).double()
        return None if scales is None else _channel_scales(real, scales.expand_as(real))

    def _finest_step(self) -> float:
        """Of the call's inputs and its result."""
        steps = [step_of(x) for x in self.values.values() if isinstance(x, Node)]
        steps += [self.quant.scale] if self.quant else []
        return min(filter(None, steps), default=1.0)

    def _is_fixed(self, arg: Any) -> bool:
        return arg in self.analysis.constants

    def _quant_of(self, node: Node) -> Quant | None:
        return self.precision.wanted(node) if self.quantized else None


def _channel_scales(real: Tensor, scales: Tensor) -> Tensor:
    """One scale per output channel, from one per element; 0 marks elements that were added."""
    rows = scales.flatten(1)
    per_channel = rows.amax(1)
    codes = real.flatten(1) / per_channel.clamp(min=1e-300)[:, None]
    if ((rows != 0) & (rows != per_channel[:, None])).any():
        raise UnsupportedError(
            "its weights have scales along another axis than their output channels",
            "quantize them per output channel or per tensor",
        )
    if codes.min() < -128.51 or codes.max() > 127.51:
        raise UnsupportedError(
            "its weights are not symmetric int8", "quantize them to int8 with a zero point of 0"
        )
    return per_channel


def _leaves(arg: Any) -> list[Any]:
    return list(torch.utils._pytree.tree_leaves(arg))
