"""Builds a variant within the flash that it may have, with four-bit layers if it needs them.

The backend says by how much a build is too large to be fast, and too large to exist at all. The
least harmful layers that save the first are tried, then the most that pass the self-check, and last
those that save the second. The most that pass do not depend on the budget, so the figure that a
refusal takes from them works as one.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Generic, NamedTuple, TypeVar

from smidgen.artifacts import Build
from smidgen.artifacts.accuracy import FlashPoint, NarrowedLayer, Narrowing
from smidgen.errors import BudgetError, FlashShortage
from smidgen.quantizer.calibrate.calibrated import Variant
from smidgen.quantizer.check.comparison import decibels
from smidgen.quantizer.check.result import Result
from smidgen.quantizer.check.self_check import SelfCheck
from smidgen.quantizer.narrowing.ladder import (
    Rung,
    Rungs,
    least_harmful,
    make_ladder,
    narrowed,
    saved_by,
)
from smidgen.quantizer.narrowing.matrices import Matrix, find_matrices, narrow_matrices
from smidgen.quantizer.narrowing.refusal import Tried, too_little_flash
from smidgen.quantizer.narrowing.samples import Split, holding_back, split_samples, with_few_samples
from smidgen.quantizer.precision.costs import owning_units
from smidgen.quantizer.precision.units import find_units

BuildT = TypeVar("BuildT", bound=Build)

_log = logging.getLogger("smidgen")

_MOST_BUILDS = 4
"""For one aim. Each corrects the estimate of what the layers save."""

_UNPACKING_BYTES = 512
"""About the code that the first narrow layer brings."""

_MOST_STEPS = 48
"""Of the scale on which the largest saving that passes is sought."""

_FEW_STEPS = 6
"""So many are tried one by one, where more are bisected."""

_CURVE_STEPS = 4

GIVE_SAMPLES = "give some tens of real samples (--calibration)"


class Fitted(NamedTuple, Generic[BuildT]):
    """A build, the variant that it was made from, and the verdict of `check` on that."""

    built: BuildT
    variant: Variant
    result: Result
    check: SelfCheck


def narrow_to_fit(
    check: SelfCheck,
    base: Variant,
    result: Result | None,
    plain: BuildT | BudgetError,
    build: Callable[[Variant], BuildT],
) -> Fitted[BuildT] | None:
    """None where `plain`, the build of `base` or its refusal, stands.

    Args:
        result: The verdict on `base`; None for a model that came quantized, which is its own
            standard.

    Raises:
        BudgetError: With the least flash that passes, if narrowing does not meet the budget.
    """
    shortage = _shortage(plain)
    if shortage is None or not (matrices := _matrices(check, base)):
        return None
    split = split_samples(check)
    if split is None:
        advise(plain, base, GIVE_SAMPLES)
        return None
    _log.info("Finding the layers that can have four-bit weights")
    check = holding_back(check, split, standard=None if result else base)
    search = _Search(check, base, result or check.judge(base), matrices, split, build)
    return search.fit(plain, shortage)


def standing(plain: BuildT | BudgetError) -> BuildT:
    """The build, or else its refusal raised."""
    if isinstance(plain, BudgetError):
        raise plain
    return plain


def could_narrow(error: BudgetError, base: Variant) -> bool:
    """Whether a refusal is for want of flash, and any layer could have four bits."""
    return bool(error.shortage and find_matrices(base.graph))


def advise(error: Build | BudgetError, base: Variant, step: str) -> None:
    """Add to a refusal the step that would let its model be narrowed, if any layer could be."""
    if isinstance(error, BudgetError) and could_narrow(error, base):
        remedy = f"{error.remedy}; or {step}, so that layers can get four-bit weights"
        error.remedy, error.args = remedy, (error.cause, remedy, error.origin)


def attempt(build: Callable[[Variant], BuildT], variant: Variant) -> BuildT | BudgetError:
    """The build, or its refusal by a budget."""
    try:
        return build(variant)
    except BudgetError as error:
        return error


def _shortage(outcome: Build | BudgetError) -> FlashShortage | None:
    return outcome.shortage if isinstance(outcome, BudgetError) else outcome.report.flash_shortage


def _matrices(check: SelfCheck, base: Variant) -> list[Matrix]:
    """Layers that the user's quantizer names keep their weights."""
    is_named = check.prepared.model.settings.is_named
    owners = owning_units(base, find_units(check.analysis, base))
    named = {node for node, unit in owners.items() if any(map(is_named, unit.calls))}
    return find_matrices(base.graph, named)


@dataclass
class _Search(Generic[BuildT]):
    check: SelfCheck
    base: Variant
    base_result: Result
    matrices: Sequence[Matrix]
    split: Split
    build: Callable[[Variant], BuildT]

    def __post_init__(self) -> None:
        self._variant = cache(lambda rungs: narrowed(self.base, (x.narrowed for x in rungs)))
        self._outcomes: dict[Rungs, BuildT | BudgetError] = {}
        self._results: dict[Rungs, Result] = {frozenset(): self.base_result}

    def fit(self, plain: BuildT | BudgetError, shortage: FlashShortage) -> Fitted[BuildT] | None:
        """None if the plain build, or its refusal, stands."""
        self._outcomes[frozenset()] = plain
        self._before = shortage
        fast = self._meeting(lambda each: each.fast_bytes, stop_if_poor=True)
        if not (self._is_good(fast) or self._is_good(self._most_passing)):
            self._meeting(lambda each: each.least_bytes, stop_if_poor=True)
        good = [rungs for rungs in self._outcomes if self._is_good(rungs)]
        if not good:
            self._refuse()
            return None
        best = min(
            good, key=lambda rungs: (self._built(rungs).report.total_cycles, saved_by(rungs))
        )
        if not best:
            return None
        built = self._built(best)
        built.report = replace(built.report, narrowing=self._narrowing(best, built))
        return Fitted(built, self._variant(best), self._result(best), self.check)

    @cached_property
    def _ladder(self) -> list[Rung]:
        matrices = narrow_matrices(self.base.graph, self.matrices, *self.split)
        coded = self._before.is_compressed
        return make_ladder(self.check, self.base, self.base_result, matrices, coded=coded)

    def _result(self, rungs: Rungs) -> Result:
        if rungs not in self._results:
            self._results[rungs] = self.check.judge(self._variant(rungs))
        return self._results[rungs]

    def _outcome(self, rungs: Rungs) -> BuildT | BudgetError:
        if rungs not in self._outcomes:
            self._outcomes[rungs] = attempt(self.build, self._variant(rungs))
        return self._outcomes[rungs]

    def _built(self, rungs: Rungs) -> BuildT:
        outcome = self._outcome(rungs)
        assert not isinstance(outcome, BudgetError)
        return outcome

    def _is_good(self, rungs: Rungs) -> bool:
        return self._result(rungs).passes and not isinstance(self._outcome(rungs), BudgetError)

    def _meeting(self, size: Callable[[FlashShortage], int], *, stop_if_poor: bool) -> Rungs:
        """The least harmful rungs that bring a size of the build down to the limit, or all."""
        limit, rungs = self._before.limit, Rungs()
        wanted: float = size(self._before) - limit
        for _ in range(_MOST_BUILDS if wanted > 0 else 0):
            rungs = least_harmful(self._ladder, wanted + _UNPACKING_BYTES)
            if stop_if_poor and not self._result(rungs).passes:
                break
            left = _shortage(self._outcome(rungs))
            if left is None or size(left) <= limit or len(rungs) == len(self._ladder):
                break
            # Passes may have removed channels, and kernels have changed: scale the estimate.
            gained = max(size(self._before) - size(left), saved_by(rungs) / 2)
            wanted = saved_by(rungs) * (1 + (size(left) - limit) / gained)
        return rungs

    @cached_property
    def _most_passing(self) -> Rungs:
        """The rungs that save the most and are found to pass, on a fixed scale of bytes.

        Near the bound a larger saving can pass where a smaller fails, and a count of right answers
        is near it everywhere. So all rungs are tried first, and the last few steps from the top.
        """
        if self._result(everything := self._saving(1)).passes:
            return everything
        steps = min(2 * len(self._ladder), _MOST_STEPS)
        passing, failing = 0, steps
        while failing - passing > 1:
            step = failing - 1 if failing - passing <= _FEW_STEPS else (passing + failing) // 2
            if self._result(self._saving(step / steps)).passes:
                passing = step
            else:
                failing = step
        return self._saving(passing / max(steps, 1))

    def _saving(self, share: float) -> Rungs:
        """The least harmful rungs that save this share of what all would."""
        return least_harmful(self._ladder, share * saved_by(self._ladder))

    def _refuse(self) -> None:
        """Raise the refusal, unless no layer can help: then that of the plain build stands."""
        most, before = self._most_passing, self._before
        least = _shortage(self._outcome(most))
        if least is None or least.least_bytes >= before.least_bytes:
            most, least = Rungs(), before
        asked = self._meeting(lambda each: each.least_bytes, stop_if_poor=False)
        if asked:
            fast = self._meeting(lambda each: each.fast_bytes, stop_if_poor=False)
            passing, nearest, faster = map(self._tried, (most, asked, fast))
            raise too_little_flash(self.check, passing, least, nearest, faster)

    def _tried(self, rungs: Rungs) -> Tried:
        return Tried(len(rungs), self._variant(rungs), self._result(rungs), self._outcome(rungs))

    def _narrowing(self, rungs: Rungs, built: BuildT) -> Narrowing:
        flash = built.report.expected_flash_bytes or 0
        if self._before.is_compressed:
            flash = built.report.constant_bytes or 0
        choices = {rungs, *(self._saving(step / _CURVE_STEPS) for step in range(_CURVE_STEPS + 1))}
        quick, curve = with_few_samples(self.check, self.split), []
        for each in sorted(choices, key=saved_by, reverse=True):
            outputs = quick.judge(self._variant(each)).outputs
            ratios = [outputs[at].snr_db for at in quick.judged]
            snr_db = min((ratio for ratio in ratios if ratio is not None), default=math.nan)
            if not math.isnan(snr_db):
                nbytes = round(flash + saved_by(rungs) - saved_by(each))
                curve.append(FlashPoint(nbytes, len(each), round(snr_db, 1), each == rungs))
        layers = (
            NarrowedLayer(x.layer, round(x.saved), round(decibels(1, x.harm), 1))
            for x in self._ladder
            if x in rungs
        )
        is_own = self.check.prepared.model.came_quantized
        return Narrowing(self._before, tuple(layers), tuple(curve), is_own)
