"""Faults ranked by how well the predictor reproduces the measurements under each.

A fault's likelihood is the mean over its forms. So one that comes in any size, and could match
anything, earns less from a match than one that makes a single prediction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from tokroof.analysis.diagnosis.faults import FAULTS, Fault
from tokroof.analysis.diagnosis.verdict import SPEEDS
from tokroof.analysis.observed import Observation, half_range, log_slower
from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict

_Z80 = 1.2816  # standard deviations in half of an 80% range
_NOISE = 0.08  # of one measurement, in natural log
_RUNNING_NOISE = 0.2
_CONTRADICTION = 8  # squared deviations that a contrary server metric counts for
_FULL = 0.95  # of the cache in use
_LEAST_EFFECT = math.log(1.05)
_LEAST_WEIGHT, _MOST_CAUSES = 0.01, 4


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A fault, at the size that matches best."""

    name: str
    title: str
    detail: str  # its size, or nothing
    tok_s: float | None  # what it would give, to hold beside the diagnosis's `measured_tok_s`
    explains: bool  # whether it alone brings every speed within its range
    weight: float  # its share of the evidence among the faults tried
    check: str


class _Match(NamedTuple):
    log_evidence: float
    fault: Fault
    detail: str
    estimates: list[Estimate]


def _errors(
    seen: Sequence[Observation], healthy: Sequence[Estimate], tried: Sequence[Estimate],
    metrics: Sequence[str],
) -> list[tuple[float, float]]:  # fmt: skip
    """Each figure's log error, with the predictor's standard deviation there."""
    return [
        (
            log_slower(metric, point.measured[metric], getattr(e, metric)),
            half_range(h, metric) / _Z80,
        )
        for point, h, e in zip(seen, healthy, tried, strict=True)
        for metric in metrics
        if metric in point.measured
    ]


def _squares(errors: Sequence[tuple[float, float]]) -> float:
    """Squared deviations, where half of the predictor's variance is common to all the points."""
    if not errors:
        return 0
    weights = [1 / (spread**2 / 2 + _NOISE**2) for _, spread in errors]
    common = fmean(spread**2 / 2 for _, spread in errors) + 1e-6
    weighted = [w * error for w, (error, _) in zip(weights, errors, strict=True)]
    squares = sum(part * error for part, (error, _) in zip(weighted, errors, strict=True))
    return squares - sum(weighted) ** 2 / (1 / common + sum(weights))


def _against_metrics(point: Observation, e: Estimate) -> float:
    """Squared deviations from what the server's Prometheus page showed."""
    server, running, squares = point.server, e.running or 1, 0.0
    if server.peak_running and not e.rate:
        squares += (math.log(server.peak_running / running) / _RUNNING_NOISE) ** 2
    if server.preemptions or server.peak_cache_use is not None:
        was_full = bool(server.preemptions) or (server.peak_cache_use or 0) >= _FULL
        would_fill = (e.queued or 0) >= 1 and running < e.max_seqs
        squares += _CONTRADICTION * (was_full != would_fill)
    return squares


def _match(
    fault: Fault, seen: Sequence[Observation], healthy: Sequence[Estimate], always: bool
) -> _Match | None:
    forms = []
    for detail, deployment in fault.deployments(healthy):
        tried = [predict(deployment, point.load) for point in seen]
        if not all(e.fits for e in tried):
            continue
        effect = max(
            log_slower(metric, getattr(e, metric), getattr(h, metric))
            for point, h, e in zip(seen, healthy, tried, strict=True)
            for metric in point.measured
        )
        if effect > _LEAST_EFFECT or always:  # a form that slows nothing is no cause
            squares = sum(_squares(_errors(seen, healthy, tried, m)) for m in (SPEEDS, ["ttft_ms"]))
            squares += sum(map(_against_metrics, seen, tried))
            forms.append(_Match(-squares / 2, fault, detail, tried))
    if not forms:
        return None
    best = max(forms, key=lambda form: form.log_evidence)
    mean = fmean(math.exp(form.log_evidence - best.log_evidence) for form in forms)
    return best._replace(log_evidence=best.log_evidence + math.log(mean * fault.prior(healthy)))


def rank_causes(
    seen: Sequence[Observation], healthy: Sequence[Estimate], at: int, speed: str | None,
    known: str | None = None,
) -> tuple[Cause, ...]:  # fmt: skip
    """The likeliest first, with their `speed` at point `at`. A `known` fault is the only one."""
    faults = [fault for fault in FAULTS if known in (None, fault.name)]
    matches = [m for fault in faults if (m := _match(fault, seen, healthy, bool(known)))]
    matches.sort(key=lambda match: -match.log_evidence)
    odds = [math.exp(match.log_evidence - matches[0].log_evidence) for match in matches]
    causes = [
        Cause(
            name=fault.name,
            title=fault.title,
            detail=detail,
            tok_s=getattr(tried[at], speed) if speed else None,
            explains=all(
                abs(error) < _Z80 * spread + _NOISE
                for error, spread in _errors(seen, healthy, tried, SPEEDS if speed else ["ttft_ms"])
            ),
            weight=share / sum(odds),
            check=fault.checks.get(healthy[0].engine) or fault.checks[""],
        )
        for (_, fault, detail, tried), share in zip(matches, odds, strict=True)
    ]
    return (*causes[:2], *(c for c in causes[2:_MOST_CAUSES] if c.weight >= _LEAST_WEIGHT))
