"""Words the refusal of a flash budget that four-bit layers do not meet, with its ways out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from smidgen.artifacts import Build, verdict
from smidgen.errors import BudgetError, FlashShortage
from smidgen.quantizer.calibrate.calibrated import Variant
from smidgen.quantizer.check.findings import accuracy_of, lower_bound
from smidgen.quantizer.check.result import Result
from smidgen.quantizer.check.self_check import SelfCheck


class Tried(NamedTuple):
    """A variant with so many layers in four bits, the verdict on it, and its build or refusal."""

    layers: int
    variant: Variant
    result: Result
    outcome: Build | BudgetError


def too_little_flash(
    check: SelfCheck, passing: Tried, least: FlashShortage, asked: Tried, fast: Tried
) -> BudgetError:
    """The least flash that passes, and what the budget would cost.

    Args:
        passing: The smallest variant that passes. `least` has its sizes.
        asked: The variant that comes nearest to the budget.
        fast: The one that comes nearest to it with fast kernels.
    """
    need = f"the model needs at least {least.least_bytes:,} bytes of flash"
    lines = [
        f"{need} to pass the self-check, but it may have {least.limit:,}",
        _line(check, passing, least.least_bytes, least.least_cycles),
    ]
    remedy = f"raise the budget to {least.least_bytes:,}"
    if least.fast_bytes > least.least_bytes:
        remedy += f", or to {least.fast_bytes:,} to keep the speed"
    outcome = asked.outcome
    if not isinstance(outcome, BudgetError):
        ways = [(asked, outcome.report.total_cycles)]
        if not isinstance(fast.outcome, BudgetError):
            ways.append((fast, fast.outcome.report.total_cycles))
        ways = _worth_naming(ways)
        lines += [_line(check, tried, least.limit, cycles) for tried, cycles in ways]
        remedy += _way_to_accept(check, [tried.result for tried, _ in ways])
    elif floor := outcome.shortage:
        if floor.least_bytes < least.least_bytes:
            lines.append(_line(check, asked, floor.least_bytes, floor.least_cycles))
        lines.append("  no build is smaller than that")
        lines += outcome.cause.splitlines()[1:]
        remedy += "; or give the largest layers fewer weights"
    return BudgetError("\n".join(lines), remedy)


def _line(check: SelfCheck, tried: Tried, nbytes: int, cycles: int | None) -> str:
    accuracy = accuracy_of(check, tried.variant, tried.result)
    against = "int8" if check.prepared.model.came_quantized else "float"
    quality = verdict.describe_metric(accuracy)
    quality = quality or verdict.describe_accuracy(verdict.worst_output(accuracy), against)
    layers = f"{tried.layers or 'no'} layer{'' if tried.layers == 1 else 's'} in four bits"
    time = f"about {verdict.estimate(cycles)} cycles" if cycles else ""
    return f"  {nbytes:,} bytes: " + "; ".join(filter(None, (layers, quality, time)))


def _worth_naming(ways: list[tuple[Tried, int]]) -> list[tuple[Tried, int]]:
    """The most accurate build, and then another only if it is faster."""
    best, *others = sorted(ways, key=lambda way: -way[0].result.margin_db)
    return [best, *(way for way in others if way[1] < best[1])]


def _way_to_accept(check: SelfCheck, results: Sequence[Result]) -> str:
    """The second result, if there is one, is that of a faster build."""
    if results[0].metric is not None:
        bounds = [f"a min_metric below {result.metric:.4g}" for result in results]
    elif all(result.is_ratio for result in results):
        bounds = [lower_bound(check, result.margin_db) for result in results]
    else:
        return ""
    way = "; or accept that result with " + ", or the faster one with ".join(dict.fromkeys(bounds))
    if check.metric or check.trials.validates:
        return way
    return f"{way}; or judge by labelled validation samples, or by a metric"
