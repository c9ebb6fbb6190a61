"""The layers that can have four bits, in the order of what they lose for each byte they save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

from torch import Tensor
from torch.fx import Node

from smidgen.ir.graph import origin_of
from smidgen.quantizer.calibrate.calibrated import Variant
from smidgen.quantizer.check.result import Result
from smidgen.quantizer.check.self_check import SelfCheck
from smidgen.quantizer.narrowing.matrices import Narrowed, rewritten
from smidgen.quantizer.precision.costs import owning_units
from smidgen.quantizer.precision.harm import estimate_harm
from smidgen.quantizer.precision.units import Unit, find_units

_SAVED_SHARE = 0.47
"""Of a matrix's bytes. The rest of the half goes to the calls and the counts that unpack it."""

_BYTES_PER_GROUP = 3
"""Each group of a convolution needs a count of its own."""


@dataclass(frozen=True, eq=False)
class Rung:
    """One matrix in four bits.

    Attributes:
        harm: The ratio of noise to signal that it adds at the outputs, estimated.
        saved: The bytes that it saves, estimated.
    """

    narrowed: Narrowed
    harm: float
    saved: float

    @property
    def layer(self) -> str:
        return origin_of(self.narrowed.matrix.nodes[0]).layer


Rungs: TypeAlias = frozenset[Rung]


def make_ladder(
    check: SelfCheck, base: Variant, result: Result, matrices: Sequence[Narrowed], *, coded: bool
) -> list[Rung]:
    """With `coded`, the target compresses weights, so what is saved follows their entropy."""
    units = find_units(check.analysis, base)
    variants = base, narrowed(base, matrices)
    before, after = estimate_harm(check, result, units, variants, thorough=True)
    owners = owning_units(base, units)
    members: dict[Unit, list[Narrowed]] = defaultdict(list)
    for each in matrices:
        for unit in {owners[node] for node in each.matrix.nodes if node in owners}:
            members[unit].append(each)
    harms = dict.fromkeys(matrices, 0.0)
    for unit, own in members.items():  # a recurrent layer has several
        total = sum(each.noise for each in own)
        for each in own if total else ():
            harms[each] += max(after[unit] - before[unit], 0.0) * each.noise / total
    rungs = (Rung(each, harms[each], _saved(each, coded=coded)) for each in matrices)
    return sorted((x for x in rungs if x.saved > 0), key=lambda x: (x.harm / x.saved, -x.saved))


def least_harmful(ladder: Sequence[Rung], wanted: float) -> Rungs:
    """Rungs that save so many bytes; or else all.

    Layers differ much in size, so the next rung may save far more than is wanted. Each start of
    the ladder is therefore completed by any one later rung, and then rid of what it does not need.
    """
    best, starts = list(ladder), [0.0, *accumulate(rung.saved for rung in ladder)]
    for height, saved in enumerate(starts):
        if saved >= wanted:
            break
        for last in (rung for rung in ladder[height:] if saved + rung.saved >= wanted):
            spare, kept = saved + last.saved - wanted, [last]
            for rung in sorted(ladder[:height], key=lambda rung: -rung.harm):
                if rung.saved <= spare:
                    spare -= rung.saved
                else:
                    kept.append(rung)
            best = min(best, kept, key=lambda own: (sum(x.harm for x in own), saved_by(own)))
    return frozenset(best if wanted > 0 else ())


def saved_by(rungs: Iterable[Rung]) -> float:
    return sum(sorted(rung.saved for rung in rungs))


def narrowed(base: Variant, matrices: Iterable[Narrowed]) -> Variant:
    """The variant with these matrices in four bits."""
    ops = {old: new for each in matrices for old, new in each.ops.items()}
    graph = rewritten(base.graph, lambda op: ops.get(op, op))
    copies: dict[Node, Node] = dict(zip(base.graph.graph.nodes, graph.graph.nodes, strict=True))
    values = {
        node: copies.get(x, x) if isinstance(x, Node) else x for node, x in base.values.items()
    }
    return replace(base, graph=graph, values=values)


def _saved(each: Narrowed, *, coded: bool) -> float:
    old = each.matrix.weights.values
    if coded:
        return old.numel() * (_entropy(old) - _entropy(each.codes)) / 8
    return old.numel() * _SAVED_SHARE - _BYTES_PER_GROUP * (each.matrix.groups - 1)


def _entropy(codes: Tensor) -> float:
    """In bits for each code."""
    counts = (codes.flatten().long() + 128).bincount()
    shares = counts[counts > 0] / codes.numel()
    return float(-(shares * shares.log2()).sum())
