"""Judging any typed graph by what the float model gives on the trials, which is found once."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from smidgen.aten.toolkit import tensor_inputs, tensor_outputs
from smidgen.ir.graph import TypedGraph
from smidgen.ir.state import visible
from smidgen.quantizer.calibrate.calibrated import Variant
from smidgen.quantizer.calibrate.keeping import Sample
from smidgen.quantizer.calibrate.room import AMPLE_SAMPLES
from smidgen.quantizer.check.comparison import (
    Bound,
    Comparison,
    Expected,
    Found,
    verdicts_of,
)
from smidgen.quantizer.check.comparisons import comparisons_for
from smidgen.quantizer.check.metric import UsersMetric
from smidgen.quantizer.check.result import Result
from smidgen.quantizer.check.runner import Runner
from smidgen.quantizer.check.trials import Kind, Trial, choose_trials
from smidgen.quantizer.prepared import Prepared

_CAUTION_DB = 2.0
"""What the bound rises by for half of `AMPLE_SAMPLES`."""

_MOST_CAUTION_DB = 14.0
"""More would refuse int8 weights, whose rounding does not depend on the samples."""

_SETTLING_STEPS = 256
"""A stream this long also has its second half judged alone, since its start may dwarf the rest."""


class _View(NamedTuple):
    """The results of a trial from `start` on, and how they are compared.

    Attributes:
        name: As it follows a figure in a sentence.
    """

    name: str
    start: int
    expected: Expected
    comparisons: list[Comparison]


class SelfCheck:
    """Holds the float model's results on the trials, and judges others' by them.

    Attributes:
        judged: The places of the outputs that count. State counts only by what it does to the
            others, if there are any.
        bound: It has caution for few samples only where Smidgen answers for the precision.
    """

    def __init__(self, prepared: Prepared, validation: object = None) -> None:
        model = prepared.model
        self.prepared, self.analysis, self.module = prepared, prepared.analysis, model.module
        self.trials = choose_trials(prepared, validation)
        self.runner = Runner(prepared)
        self.outputs = tensor_outputs(self.module)
        places, states = range(len(self.outputs)), self.runner.feedback.values()
        self.judged = [at for at in places if at not in states] or list(places)
        caution_db = _caution_db(self.trials.evidence) if model.is_auto else 0
        self.bound = Bound(model.options.min_snr_db, caution_db)
        self._standard: TypedGraph | None = None
        self._views: dict[Trial, list[_View]] = {}

    def varied(self, trials: Sequence[Trial], standard: Variant | None = None) -> SelfCheck:
        """A check with other trials. `standard` takes the place of the float model."""
        other = copy.copy(self)
        other.trials, other._views = replace(self.trials, each=trials), {}
        if standard:
            other._standard = standard.graph
            other.bound = Bound(self.bound.snr_db, _caution_db(self.trials.evidence))
        return other

    @property
    def samples(self) -> list[Sample]:
        """Those of the first trial."""
        return self.trials.first.samples if self.trials.each else []

    @property
    def ignores_labels(self) -> bool:
        """Whether there are labels that no output predicts."""
        trial = self.trials.first
        if trial.labels is None:
            return False
        return not any(each.uses_labels for each in self._whole(trial).comparisons)

    @cached_property
    def metric(self) -> UsersMetric | None:
        options, declared = self.prepared.model.options, self.prepared.model.declared
        if options.metric is None or options.min_metric is None:
            return None
        signature = visible(self.prepared.graph_of(self.prepared.base).signature)
        hidden = {pair.output for pair in declared.pairs}
        places = [at for at in range(len(self.outputs)) if at not in hidden]
        return UsersMetric(options.metric, options.min_metric, signature, places)

    def weights(self, trial: Trial) -> dict[int, Tensor]:
        """`Comparison.weights` for the outputs that count in a trial."""
        comparisons, counted = self._whole(trial).comparisons, self._counted(trial)
        return {at: x for each in comparisons for at, x in each.weights().items() if at in counted}

    def worst_first(self, result: Result) -> list[int]:
        """The places of the first trial's samples, by the weighted error that each adds."""
        trial, (found, saturated) = self.trials.first, result.found
        weights, expected = self.weights(trial), self._whole(trial).expected.results

        def noise(place: int) -> float:
            errors = (
                (results[at].double() - expected[place][at]).flatten().square() * own[place]
                for at, own in weights.items()
                for results in (found[place], saturated.get(place, expected[place]))
            )
            return sum(float(each.nansum()) for each in errors)

        return sorted(range(len(found)), key=noise, reverse=True)

    def judge(
        self, variant: Variant, built: TypedGraph | None = None, *, quick: bool = False
    ) -> Result:
        """The verdict on a variant, or on what a backend's passes made of it.

        The long trials are left out with `quick`, and where the others have already failed.
        """
        graph = variant.graph if built is None else self.prepared.as_calibrated(built)
        first, *others = self.trials.each
        found = self._found(first, variant, graph)
        verdicts = verdicts_of(self._whole(first).comparisons, found, self._bound(first, variant))
        names = [port.name for port in graph.signature.outputs]
        result = Result.of_first_trial(names, verdicts, self.judged, found)

        if self.metric:
            trial = self.trials.for_metric
            results = found.results if trial is first else self.runner.typed_results(trial, graph)
            value, margin_db = self.metric.judge(self._whole(trial).expected.results, results)
            return result.with_metric(value, margin_db)

        for trial in others:
            if not trial.is_long:
                result = self._with_trial(result, trial, variant, graph)
        return result if quick or not result.passes else self.confirm(variant, result, graph)

    def confirm(self, variant: Variant, result: Result, graph: TypedGraph | None = None) -> Result:
        """A quick verdict with the long trials added. A metric has seen all that it will."""
        if self.metric or not variant.rounds:
            return result
        for trial in self.trials.each:
            if trial.is_long:
                result = self._with_trial(result, trial, variant, graph or variant.graph)
        return result

    def _with_trial(
        self, result: Result, trial: Trial, variant: Variant, graph: TypedGraph
    ) -> Result:
        found, bound = self._found(trial, variant, graph), self._bound(trial, variant)
        for view in self._views_of(trial):
            in_view = Found(found.results[view.start :], found.saturated)
            result = result.with_verdicts(verdicts_of(view.comparisons, in_view, bound), view.name)
        return result

    def _found(self, trial: Trial, variant: Variant, graph: TypedGraph) -> Found:
        """Holding back each sample in turn needs no new calibration, only the runners-up."""
        if graph is self._standard:
            return Found(self._whole(trial).expected.results, {})
        samples = trial.samples
        saturated = {
            place: self.runner.run_float(samples[place], variant.saturating_without(identity))
            for place, identity in trial.left_out
            if identity in variant.ranges_without
        }
        return Found(self.runner.typed_results(trial, graph), saturated)

    def _bound(self, trial: Trial, variant: Variant) -> Bound:
        """Caution is for the user's samples, and for a variant that rounds anything."""
        needs_caution = trial.kind is Kind.SAMPLES and variant.rounds
        return self.bound if needs_caution else Bound(self.bound.snr_db)

    def _counted(self, trial: Trial) -> Sequence[int]:
        """The places of the outputs that can fail in a trial."""
        return self.prepared.room.probed if trial.kind is Kind.PROBES else self.judged

    def _whole(self, trial: Trial) -> _View:
        return self._views_of(trial)[0]

    def _views_of(self, trial: Trial) -> list[_View]:
        """The whole trial, and for a long stream also its second half."""
        if trial in self._views:
            return self._views[trial]
        signal = self._signal_place()
        inputs = [sample[signal] for sample in trial.samples]
        if self._standard:
            results = self.runner.typed_results(trial, self._standard)
        else:
            results = self.runner.float_results(trial)
        name, whole = trial.kind.value, Expected(inputs, results, trial.labels, trial.held)
        views = [_View(name, 0, whole, self._comparisons(trial, whole))]
        if trial.kind is Kind.STREAM and len(results) >= _SETTLING_STEPS:
            half = len(results) // 2
            late = Expected(inputs[half:], results[half:])
            name = f"{name}, in the second half"
            views.append(_View(name, half, late, self._comparisons(trial, late)))
        self._views[trial] = views
        return views

    def _signal_place(self) -> int:
        """Of the first input that is no state."""
        places = range(len(tensor_inputs(self.module)))
        return next((at for at in places if at not in self.runner.feedback), 0)

    def _comparisons(self, trial: Trial, expected: Expected) -> list[Comparison]:
        """The first trial compares even the outputs that do not count, for the report's figures."""
        first = self.trials.first
        places = range(len(self.outputs)) if trial is first else self._counted(trial)
        usual = self._whole(first).expected if trial.kind is Kind.PROBES else None
        return comparisons_for(self.outputs, self.analysis, expected, places, usual)


def _caution_db(distinct_samples: int) -> float:
    """How far above the bound a build must be, since a few samples say little about others.

        samples    32    16    8    2 to 4     1
        dB          0     2    6        14    62

    One sample shows nothing of how inputs vary, so `_MOST_CAUTION_DB` does not hold for it.
    """
    times_too_few = max(AMPLE_SAMPLES / max(distinct_samples, 1), 1)
    caution_db = _CAUTION_DB * (times_too_few - 1)
    return min(caution_db, _MOST_CAUTION_DB) if distinct_samples > 1 else caution_db
