"""The weight matrices of a typed graph, each rounded to four bits with the least error.

Nearest rounding at the usual scales would ruin most models. So the inputs of each matrix are
measured on samples, each channel gets the scale with the least error on those, and the codes and
the bias are then chosen as `refinement.rounding` does for eight bits.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from smidgen.errors import SmidgenError
from smidgen.ir.graph import Builder, TypedGraph, operands, type_of
from smidgen.ir.op import Op
from smidgen.ir.ops import Conv2d, Scan, Weights
from smidgen.ir.ops.weighted import Weighted, bands_of
from smidgen.ir.together import execute_each
from smidgen.ir.types import TensorType, Value
from smidgen.ir.weight_formats import FEWEST_NARROW_WEIGHTS, INT4, INT8
from smidgen.quantizer.calibrate.keeping import Sample
from smidgen.quantizer.calibrate.refinement.moments import Moments, RowSums
from smidgen.quantizer.calibrate.refinement.rounding import Rounded, error_of, round_weights

_FEWEST_TAPS, _FEWEST_TAPS_IN_GROUPS = 16, 48
"""Shorter rows save little. A depthwise kernel stores each row by itself, beside its bias."""

_THINNING = 5
"""Groups are many and their rows short, so one in this many of their windows is enough."""

_WIDEST_BLOCK = 1024
"""The errors of a longer row cancel within blocks of it, since the work grows with the cube."""

_CLIPPINGS = torch.linspace(0.45, 1.0, 12).tolist()
"""The shares of a channel's largest weight that its largest code may stand for."""

_LEAST_IMPORTANCE = 0.05
"""An input that the samples hardly move counts as this share of the mean, since others may."""


@dataclass(eq=False)
class Matrix:
    """The weights of a layer, or of several calls that share them.

    Attributes:
        uses: Each op that has them, with the type of its input.
        nodes: The graph's nodes that are those ops, or the loops around them.
    """

    weights: Weights
    groups: int
    uses: dict[Weighted, TensorType] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)

    @property
    def blocks(self) -> tuple[int, int]:
        """How many blocks a group's row has, and their width."""
        width = self.weights.values[0].numel()
        count = -(-width // _WIDEST_BLOCK)
        return count, -(-width // count)

    def in_blocks(self, rows: Tensor) -> Tensor:
        """`[groups, rows, width]` as `[groups, blocks, rows, a block's width]`, ending in zeros."""
        count, width = self.blocks
        padded = F.pad(rows, (0, count * width - rows.shape[2]))
        return torch.unflatten(padded, 2, (count, width)).transpose(1, 2)


@dataclass(frozen=True, eq=False)
class Narrowed:
    """A matrix in four bits.

    Attributes:
        ops: What replaces each of its uses.
        noise: The ratio of the error to the signal in its own result.
    """

    matrix: Matrix
    ops: dict[Weighted, Weighted]
    noise: float

    @cached_property
    def codes(self) -> Tensor:
        return next(iter(self.ops.values())).weights.values


def find_matrices(graph: TypedGraph, excluded: Collection[Node] = ()) -> list[Matrix]:
    """Those in eight bits that are worth narrowing, without any that `excluded` nodes have."""
    found: dict[Hashable, Matrix] = {}
    for outer, op, x in _weighted_ops(graph):
        values, scales = op.weights.values, op.weights.scales
        if scales is not None and _is_worth_narrowing(op, x):
            key = values.shape, _groups(op), values.numpy().tobytes(), scales.numpy().tobytes()
            matrix = found.setdefault(key, Matrix(op.weights, _groups(op)))
            matrix.uses[op] = x
            matrix.nodes.append(outer)
    return [each for each in found.values() if not any(x in excluded for x in each.nodes)]


def narrow_matrices(
    graph: TypedGraph, matrices: Sequence[Matrix], fitted: Sequence[Sample], held: Sequence[Sample]
) -> list[Narrowed]:
    """Corrections are computed from `fitted` samples, and must prove themselves on `held` ones."""
    moments = _measure(graph, matrices, fitted), _measure(graph, matrices, held)
    return [*filter(None, map(_narrowed, matrices, *moments))]


def rewritten(graph: TypedGraph, change: Callable[[Weighted], Weighted]) -> TypedGraph:
    """A copy with `change` applied to each weighted op, in loops too."""
    copy = graph.copy()
    for node, scan in copy.ops(Scan):
        node.target = replace(scan, body=rewritten(scan.body, change))
    for node, op in copy.ops(Weighted):
        node.target = change(op)
    return copy


def _weighted_ops(graph: TypedGraph) -> Iterator[tuple[Node, Weighted, TensorType]]:
    for node, op in graph.ops(Weighted):
        yield node, op, type_of(operands(node)[0])
    for node, scan in graph.ops(Scan):
        yield from ((node, op, x) for _, op, x in _weighted_ops(scan.body))


def _groups(op: Weighted) -> int:
    return op.groups if isinstance(op, Conv2d) else 1


def _is_worth_narrowing(op: Weighted, x: TensorType) -> bool:
    rows = op.weights.values.flatten(1)
    fewest_taps = _FEWEST_TAPS if _groups(op) == 1 else _FEWEST_TAPS_IN_GROUPS
    is_large = rows.numel() >= FEWEST_NARROW_WEIGHTS and rows.shape[1] >= fewest_taps
    is_banded = x.is_float and bands_of(rows) is not None
    return op.weights.format is INT8 and is_large and not is_banded


def _measure(
    graph: TypedGraph, matrices: Sequence[Matrix], samples: Sequence[Sample]
) -> list[Moments]:
    """For each block of each group."""
    sums = {x: RowSums(x.groups * x.blocks[0], x.blocks[1], with_products=True) for x in matrices}
    probes = {op: _Probe(op, each, sums[each]) for each in matrices for op in each.uses}
    execute_each(_with_probes(graph, probes), [*map(graph.encode, samples)])
    return [each.moments() for each in sums.values()]


@dataclass(frozen=True, eq=False)
class _Probe(Op):
    """Passes on the input of `layer`, and adds the rows that its weights multiply to `sums`."""

    layer: Weighted
    matrix: Matrix
    sums: RowSums

    @property
    def is_pure(self) -> bool:
        return False

    def infer(self, x: TensorType) -> TensorType:
        return x

    def compute(self, x: Value) -> Tensor:
        rows = _rows(self.layer, x, self.sums.choice)
        self.sums.add_rows(self.matrix.in_blocks(rows).flatten(0, 1).mT)
        return x.data


def _with_probes(graph: TypedGraph, probes: Mapping[Weighted, _Probe]) -> TypedGraph:
    copy = graph.copy()
    for node, scan in copy.ops(Scan):
        node.target = replace(scan, body=_with_probes(scan.body, probes))
    for node, op in copy.ops(Weighted):
        if op in probes:
            with Builder.before(node) as b:
                node.args = (b.add(probes[op], *operands(node)),)
    return copy


def _rows(op: Weighted, x: Value, choice: Callable[[int], Tensor]) -> Tensor:
    """Some of the rows that the weights multiply, as real numbers: `[groups, rows, width]`."""
    zero_point, scale = (x.quant.zero_point, x.quant.scale) if x.quant else (0, 1.0)
    if isinstance(op, Conv2d) and not op.pointwise:
        windows = op.window.windows(x.data, zero_point)
        pixels = windows.shape[:3]
        chosen = choice(pixels.numel())[:: 1 if op.groups == 1 else _THINNING]
        picked = windows[torch.unravel_index(chosen, pixels)]
        rows = picked.unflatten(3, (op.groups, -1)).movedim(3, 0).flatten(2)
    else:
        rows = x.data.reshape(1, -1, x.data.shape[-1])
        rows = rows[:, choice(rows.shape[1])]
    return torch.nan_to_num((rows.float() - zero_point) * scale, 0, 0, 0)


def _narrowed(matrix: Matrix, fitted: Moments, held: Moments) -> Narrowed | None:
    if any(x.dtype != torch.int8 for x in matrix.uses.values()):
        # A wider input is for quiet samples, which a bias that suits the loud ones would drown.
        fitted, held = fitted.about_zero(), held.about_zero()
    real = matrix.weights.real
    rows = matrix.in_blocks(real.flatten(1).unflatten(0, (matrix.groups, -1)))
    by_block = rows.shape[:2]
    steps = _best_steps(rows.float(), fitted.variance.float().unflatten(0, by_block)).double()
    exact = (rows / steps).flatten(0, 1)
    rounded = round_weights(exact, INT4.limits, fitted, held)
    weights = (rounded.codes.unflatten(0, by_block) * steps).transpose(1, 2).flatten(2)
    weights = weights[..., : real[0].numel()].reshape(real.shape)

    def by_channel(values: Tensor) -> Tensor:
        return torch.unflatten(values, 0, by_block).sum(1).flatten()

    scales, ops = steps.flatten(), {}
    for op, x in matrix.uses.items():
        assert op.weights.scales is not None
        bias = op.weights.bias if x.is_float else op.weights.bias * op.weights.scales * x.q.scale
        bias = bias + by_channel(rounded.shift) * scales
        ops[op] = replace(op, weights=Weights.of(weights, bias, x.quant, scales))
        try:
            ops[op].infer(x)
        except SmidgenError:  # the coarser steps are beyond a limit of the rescale
            return None
    nothing = Rounded(torch.zeros_like(exact), torch.zeros_like(rounded.shift))
    noise, signal = (by_channel(error_of(x, exact, held)) @ scales**2 for x in (rounded, nothing))
    return Narrowed(matrix, ops, float(noise / signal.clamp(min=1e-300)))


def _best_steps(rows: Tensor, variance: Tensor) -> Tensor:
    """Each channel's scale. Clipping a few large weights gives all the others finer steps.

    Args:
        rows: `[groups, blocks, channels, width]`, with which the result broadcasts.
        variance: Of the inputs, as `[groups, blocks, width]`.
    """
    least = _LEAST_IMPORTANCE * variance.mean((1, 2), keepdim=True) + 1e-30
    importance = (variance + least)[..., None]
    low, high = INT4.limits
    fitting = torch.maximum(rows / low, rows / high).amax((1, 3), keepdim=True)
    widest = fitting.where(fitting > 0, fitting.max())
    in_steps, errors = rows / widest, []
    for share in _CLIPPINGS:
        nearest = (in_steps / share).round_().clamp_(low, high).mul_(share)
        errors.append((nearest.sub_(in_steps).square_() @ importance).sum(1, keepdim=True))
    return widest * torch.tensor(_CLIPPINGS)[torch.stack(errors).argmin(0)]
