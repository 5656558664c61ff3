"""Measured points against their predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from tokroof.analysis.diagnosis.roofline import broken_bound, limit_tok_s
from tokroof.analysis.observed import AtLoad, Observation, half_range, load_fields, log_slower
from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.core.specs.deployment import Deployment
from tokroof.core.uncertainty import with_doubt

Verdict = Literal["slow", "normal", "fast", "impossible", "invalid"]

SPEEDS = ("tpot_ms", "total_tok_s")
_REPEATABILITY = math.log(1.05)  # one lab repeating itself differs by 2-5%
_FAR_OUT = 1.5  # half-ranges: one point in several may fall just outside by chance


@dataclass(frozen=True, kw_only=True)
class CheckedPoint(AtLoad):
    """One measured load. The dicts' keys are ttft_ms, tpot_ms, user_tok_s and total_tok_s."""

    measured: dict[str, float]
    expected: dict[str, float]  # empty where it doesn't fit
    ranges: dict[str, tuple[float, float]]  # 80%
    verdict: Verdict | None  # None where only TTFT was measured
    ttft_verdict: Verdict | None
    speed: str | None  # the figure that tells most here: user_tok_s or total_tok_s
    limit_tok_s: float | None  # that figure under software that wastes nothing
    share_of_limit: float | None
    slowness: dict[str, float] = field(repr=False)  # by metric; past 1 is slow, below -1 fast
    estimate: Estimate = field(repr=False, compare=False)


def _verdict_of(slowness: Sequence[float]) -> Verdict | None:
    """A batch limit speeds up each token as it cuts the total, so the worse figure decides."""
    if not slowness:
        return None
    if max(slowness) > 1:
        return "slow"
    return "fast" if fmean(slowness) < -1 else "normal"


def _telling_speed(seen: Observation, slowness: dict[str, float]) -> str | None:
    if not any(metric in seen.measured for metric in SPEEDS):
        return None
    if not all(metric in seen.measured for metric in SPEEDS):
        return "user_tok_s" if "tpot_ms" in seen.measured else "total_tok_s"
    per_user, total = (slowness.get(metric, 0) for metric in SPEEDS)
    if (per_user > 1) != (total > 1):
        return "user_tok_s" if per_user > 1 else "total_tok_s"
    if (per_user < -1) != (total < -1):  # quote the one that agrees with the verdict
        is_fast = _verdict_of([per_user, total]) == "fast"
        return "user_tok_s" if (per_user < -1) == is_fast else "total_tok_s"
    # At a set rate the total is only what was asked for.
    return "total_tok_s" if (seen.load.users or seen.load.batch or 1) > 1 else "user_tok_s"


def _widened(estimate: Estimate, doubt: float) -> dict[str, tuple[float, float]]:
    """The ranges, with the doubt about the load added in quadrature."""

    def moved(end: float, middle: float) -> float:
        return end if end == middle else with_doubt(end, middle, math.copysign(doubt, end - middle))

    if not doubt:
        return estimate.ranges
    return {
        metric: (moved(low, getattr(estimate, metric)), moved(high, getattr(estimate, metric)))
        for metric, (low, high) in estimate.ranges.items()
    }


def _generous(measured: dict[str, float], doubt: float) -> dict[str, float]:
    """The figures with the benefit of the doubt, before they are called impossible."""
    if "tpot_ms" not in measured:
        return measured
    return measured | {"tpot_ms": measured["tpot_ms"] * math.exp(doubt)}


def is_within_range(point: CheckedPoint, other: Estimate) -> bool:
    """Whether a point's speeds would be normal for another estimate."""
    return other.fits and all(
        abs(log_slower(metric, point.measured[metric], getattr(other, metric)))
        <= half_range(other, metric) + _REPEATABILITY
        for metric in SPEEDS
        if metric in point.measured
    )


def check(deployment: Deployment, seen: Observation) -> CheckedPoint:
    """Judge one point."""
    load, estimate = seen.load, predict(deployment, seen.load)
    measured = dict(seen.measured)
    if "tpot_ms" in measured:
        measured["user_tok_s"] = 1e3 / measured["tpot_ms"]
    ranges = _widened(estimate, seen.load_doubt)
    slowness = {
        metric: log_slower(metric, value, getattr(estimate, metric))
        / (math.hypot(half_range(estimate, metric), seen.load_doubt) + _REPEATABILITY)
        for metric, value in seen.measured.items()
        if estimate.fits
    }
    if seen.doubt and "ttft_ms" in slowness:  # real requests come less bunched than a benchmark's
        slowness["ttft_ms"] = max(slowness["ttft_ms"], 0)
    speed, limit = _telling_speed(seen, slowness), None
    verdict = _verdict_of([slowness[metric] for metric in SPEEDS if metric in slowness])
    if not estimate.fits:
        verdict = "impossible"
    elif bound := broken_bound(deployment, load, _generous(measured, seen.doubt)):
        verdict, (speed, limit) = "impossible", bound
    elif speed:
        # Software that interrupts decoding less can give a user more than the ideal schedule does.
        limit = max(limit_tok_s(deployment, load, speed), getattr(estimate, speed))
    return CheckedPoint(
        **load_fields(estimate),
        measured=measured,
        expected={metric: getattr(estimate, metric) for metric in estimate.ranges},
        ranges=ranges,
        verdict="invalid" if seen.invalid else verdict,
        ttft_verdict=_verdict_of([slowness["ttft_ms"]] if "ttft_ms" in slowness else []),
        speed=speed,
        limit_tok_s=limit,
        share_of_limit=measured[speed] / limit if speed and limit else None,
        slowness=slowness,
        estimate=estimate,
    )


def overall(points: Sequence[CheckedPoint], metrics: Sequence[str]) -> Verdict | None:
    """Slow where a figure is slow on average over the points, or far out at any."""
    series = [
        [point.slowness[metric] for point in points if metric in point.slowness]
        for metric in metrics
    ]
    if any(value > _FAR_OUT for values in series for value in values):
        return "slow"
    return _verdict_of([fmean(values) for values in series if values])
