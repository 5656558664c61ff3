"""Predicting each row as if its team had never been seen, range and label included."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tokroof.core import uncertainty
from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.engines import evidence
from tokroof.fitting.score import figure
from tokroof.fitting.speed import Sample, with_constants
from tokroof.fitting.table import METRICS
from tokroof.fitting.widths import Miss, fit_widths


class Trial(NamedTuple):
    """A row, and its prediction by constants that were fitted without it."""

    sample: Sample
    result: Estimate


def vouched_for(samples: Sequence[Sample]) -> set[str]:
    """The evidence keys that these rows measure."""
    return {key for sample in samples for keys in sample.evidence_keys for key in keys}


def team_trials(
    samples: Sequence[Sample], constants_without: Mapping[str, Mapping[str, float]]
) -> list[Trial]:
    """Predict each row with the constants and the evidence of the other teams."""
    own_keys = {
        team: vouched_for([each for each in samples if each.team == team and each.is_fitted])
        for team in constants_without
    }
    others_keys = {
        team: set[str]().union(*(keys for other, keys in own_keys.items() if other != team))
        for team in own_keys
    }
    trials = []
    for sample in samples:
        deployment = with_constants(sample.deployment, constants_without[sample.team])
        basis = evidence.basis(
            sample.evidence_keys,
            deployment.device,
            is_checked=not deployment.unchecked,
            measured=others_keys[sample.team],
        )
        known = dataclasses.replace(deployment.evidence, basis=basis)
        result = predict(dataclasses.replace(deployment, evidence=known), sample.load)
        trials.append(Trial(sample, result))
    return trials


def range_weights(trials: Sequence[Trial]) -> dict[str, dict[str, float]]:
    """The range weights of each of an estimate's metrics. One with no rows takes all the errors."""
    misses = {
        name: [
            _miss(trial, metric) for trial in trials if metric in trial.sample.measurement.measured
        ]
        for metric, name in METRICS.items()
    }
    pooled = [miss for found in misses.values() for miss in found]
    return {name: fit_widths(found or pooled, name) for name, found in misses.items()}


def _miss(trial: Trial, metric: str) -> Miss:
    row, result = trial.sample.measurement, trial.result
    regime = uncertainty.BASIS_TRAITS[result.basis or "extrapolated"] + result.regime
    ratio = figure(row, result, metric).value / row.measured[metric]
    return Miss(row.source, regime, math.log(ratio))


def with_others_ranges(trials: Sequence[Trial]) -> list[Estimate]:
    """The same predictions, with the ranges that the other teams' errors give."""
    weights = {
        team: range_weights([trial for trial in trials if trial.sample.team != team])
        for team in {trial.sample.team for trial in trials}
    }
    results = []
    for sample, result in trials:
        known = dataclasses.replace(result.deployment.evidence, range_weights=weights[sample.team])
        results.append(predict(dataclasses.replace(result.deployment, evidence=known), sample.load))
    return results
