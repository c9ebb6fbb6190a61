"""The base classes of the typed graph's operators."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from smidgen.errors import GraphError
from smidgen.ir.fixed_point import Rescale, saturate
from smidgen.ir.reads import Reads, same_unless, whole
from smidgen.ir.types import Pair, Quant, Shape, TensorType, Value


def require(condition: object, problem: str) -> None:
    """State one rule of an op's `infer`."""
    if not condition:
        raise GraphError(problem)


@dataclass(frozen=True, eq=False)
class Op:
    """A node's target. Its fields are its attributes; the node's arguments are all tensors.

    Calling an op on `Value`s runs its reference, which defines the bits that every target gives.
    For float arithmetic it defines the middle of a tolerance: see `smidgen.ir.tolerance`.
    """

    elementwise: ClassVar[bool] = False
    """Whether each output element depends only on the (broadcast) input elements at its place."""

    rowwise: ClassVar[bool] = False
    """Whether it works along the last axis alone, so that the other axes may be in any order."""

    monotonic: ClassVar[bool] = False
    """Whether no output falls when an input rises. An elementwise op may fall instead."""

    exact: ClassVar[bool] = False
    """Whether every target gives the reference's bits for floats too, such as by moving them."""

    @property
    def __name__(self) -> str:  # torch.fx names nodes after their targets
        return type(self).__qualname__.rpartition(".")[2]

    @property
    def is_pure(self) -> bool:
        """Whether a call is known to do nothing but compute, so that one may serve many samples."""
        return True

    def infer(self, *inputs: Any) -> Any:
        """The result's type for these input types. Raises a `SmidgenError` if they don't fit."""
        raise NotImplementedError

    def compute(self, *inputs: Any) -> Tensor:
        """The result's data for these input `Value`s."""
        raise NotImplementedError

    def __call__(self, *inputs: Any) -> Any:
        quants = tuple([x.quant for x in inputs])
        if quants not in self._result_quants:
            self._result_quants[quants] = self.infer(*(x.type for x in inputs)).quant
        return Value(self.compute(*inputs), self._result_quants[quants])

    @cached_property
    def _result_quants(self) -> dict[tuple[Quant | None, ...], Quant | None]:
        """By those of the inputs. In a loop or a stream, inferring would take most of the time."""
        return {}

    def permuted(self, order: Shape) -> Op | None:
        """The op that gives `self(*xs).permute(order)` from `x.permute(order) for x in xs`.

        That is the op itself if it is elementwise, one with remapped axes if it can be remapped,
        and None if its layout is fixed.
        """
        free = self.elementwise or (self.rowwise and order[-1] == len(order) - 1)
        return self if free else None

    def reads(self, axis: int, *inputs: TensorType) -> Reads:
        """What one position along an axis of the result reads of each input."""
        if self.elementwise or self.rowwise:
            last = [inputs[0].rank - 1] if self.rowwise else []
            return same_unless(last, axis, *inputs)
        return whole(*inputs)

    def restricted(self, axis: int, count: int) -> Op:
        """The op for `count` positions along an axis, on just what they read, padding included."""
        return self

    def macs(self, *inputs: TensorType) -> int:
        """Multiply-accumulates in one run."""
        return 0

    def __deepcopy__(self, memo: object) -> Op:
        return self  # ops are immutable, and their weights are large


@dataclass(frozen=True, eq=False, kw_only=True)
class Rescaling(Op):
    """An op that accumulates exactly, rescales once and saturates.

    Attributes:
        quant: The output's quantization; None in a float graph.
        bounds: The lowest and highest output code, where an activation has been fused.
    """

    quant: Quant | None
    bounds: Pair | None = None

    @property
    def q(self) -> Quant:
        """`quant`, for code that only sees quantized ops."""
        if self.quant is None:
            raise TypeError(f"this {self.__name__} is not quantized")
        return self.quant

    @property
    def limits(self) -> Pair:
        """The lowest and highest output code."""
        return self.bounds or self.q.limits

    def _output(self, shape: Shape, *inputs: TensorType) -> TensorType:
        require(
            all((x.quant is None) == (self.quant is None) for x in inputs),
            "it mixes quantized and unquantized values",
        )
        require(len({x.dtype for x in inputs}) == 1, "its inputs differ in dtype")
        if self.bounds:
            require(self.quant, "a float op has no bounds")
            low, high = self.q.limits
            require(low <= self.bounds[0] <= self.bounds[1] <= high, "its bounds are out of range")
        return TensorType.of(shape, self.quant)

    def _rescale(self, unit: float) -> Rescale:
        """From an accumulator that counts in steps of `unit` to the output."""
        return Rescale.of(unit / self.q.scale, self.q.dtype)

    def _saturate(self, centered: Tensor) -> Tensor:
        return saturate(centered, self.q, self.bounds)
