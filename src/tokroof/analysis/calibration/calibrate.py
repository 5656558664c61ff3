"""`calibrate`: a profile from benchmark results, with its error on points left out."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tokroof.analysis.calibration.factors import (
    GROUPS,
    Fitted,
    Floats,
    Predictor,
    fit,
    log_gap,
    log_measured,
    scales,
)
from tokroof.analysis.calibration.next_run import next_run
from tokroof.analysis.observed import (
    AtLoad,
    Observed,
    Results,
    half_range,
    listed,
    load_fields,
    observe,
)
from tokroof.core.display import Displayed
from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.core.remarks import remark
from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.core.specs.profile import METRICS, SIZES, Figures, load_sizes
from tokroof.core.specs.setup import Setup
from tokroof.engines.resolve import DeviceLike, ModelLike, resolve
from tokroof.errors import InputError
from tokroof.inputs.profiles import LIMITS, Profile
from tokroof.units import show_bytes, show_number

_MOST_FOLDS = 10  # with more loads than this, several are left out together
_MANY_POINTS = 30  # a fit to more than this hardly moves when a fold is left out
_PRIOR_POINTS = 2  # what the shipped range counts for beside the errors of left-out points
_GAP_DOUBT = 0.25  # the share of a server's gap from the expected speed that widens its ranges
_REPEATABILITY = math.log(1.03)
_POOR_FIT = 0.15  # a median error above this gets a warning
_WIDE_GAP = 1.5  # so does a server this many times slower or faster than expected
_RANGE_QUANTILE = 0.8
_LENGTH_BINS = 4  # for each unit of natural log; lengths in one bin count as the same


@dataclass(frozen=True, kw_only=True)
class FittedPoint(AtLoad):
    """One measured load. The dicts' keys are ttft_ms, tpot_ms and total_tok_s."""

    measured: dict[str, float]
    before: dict[str, float]
    after: dict[str, float]
    left_out: dict[str, float]  # from a fit to the other loads; empty where there is none


@dataclass(frozen=True, kw_only=True)
class Calibration(Displayed):
    """Errors are medians of |predicted / measured - 1|, by metric."""

    model: str
    gpu: str
    profile: Profile = field(repr=False)
    factors: dict[str, float]  # by group of coefficients; above 1, that work takes longer
    error_before: dict[str, float]
    error_after: dict[str, float]  # on points left out; absent where one load measured the metric
    ranges_before: dict[str, float]  # the factor either way of the 80% range
    ranges_after: dict[str, float]
    next_run: str | None
    points: tuple[FittedPoint, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    estimate: Estimate = field(repr=False, compare=False)  # of the first point, before


def calibrate(
    model: ModelLike,
    gpu: DeviceLike,
    results: Results | Sequence[Results],
    load: Load | None = None,
    setup: Setup | None = None,
) -> Calibration:
    """Fit the predictor to one server's results. Save `profile`, or pass it in a `Setup`.

    Options that differ from their defaults override what the results say.
    """
    setup = setup or Setup()
    if setup.profile is not None:
        raise InputError(
            "A calibration starts from the shipped constants; drop the profile, and give all "
            "of the results.",
            field="profile",
        )
    seen = observe(model, gpu, listed(results), load or Load(), setup).without_bursts()
    if seen.invalid:
        raise InputError(
            f"This isn't a valid run: {seen.invalid}. Measure it again.", field="results"
        )
    before = [predict(seen.deployment, point.load) for point in seen.points]
    if short := next((estimate for estimate in before if not estimate.fits), None):
        raise InputError(
            f"As described, {short.model} is {show_bytes(short.memory.short_bytes)} short of "
            "fitting, so it can't have given these results; set --weights, --gpu-count or "
            "--cpu-layers to what ran."
        )
    return fit_profile(seen, before)


def _bin(tokens: int) -> int:
    return round(_LENGTH_BINS * math.log(tokens))


def _folds(loads: Sequence[Load]) -> list[int]:
    """Each point's fold. Repeats of a load share a fold, so that one can't predict another."""
    kinds = [
        (load.describe_senders(), _bin(load.input_tokens), _bin(load.total_tokens))
        for load in loads
    ]
    order = list(dict.fromkeys(kinds))
    return [order.index(kind) for kind in kinds]


def _left_out(predictor: Predictor, measured: Floats, folds: Floats, whole: Fitted) -> Floats:
    """Each figure as predicted from the other loads; NaN where none of them measured its metric."""
    predicted = np.full_like(measured, np.nan)
    for fold in set(folds) if len(set(folds)) > 1 else ():
        kept, out = np.flatnonzero(folds != fold).tolist(), np.flatnonzero(folds == fold).tolist()
        near = whole._replace(slopes=whole.slopes[kept]) if len(kept) > _MANY_POINTS else None
        logs = fit(predictor.subset(kept), measured[kept], near).logs
        unseen = np.isnan(measured[kept]).all(axis=0)
        predicted[out] = np.where(unseen, np.nan, predictor.subset(out)(logs))
    return predicted


def _log_range(prior: float, residuals: Floats, left_out: Floats, loads: Floats) -> float:
    """A blend of the range that held before with the errors on points left out."""
    tested = ~np.isnan(left_out)
    if not tested.any():
        return math.hypot(prior, np.nanmax(np.abs(residuals), initial=0))
    seen, count = (
        float(np.quantile(np.abs(left_out[tested]), _RANGE_QUANTILE)),
        len(set(loads[tested])),
    )
    blend = (_PRIOR_POINTS * prior + count * seen) / (_PRIOR_POINTS + count)
    return max(blend, seen, _REPEATABILITY)


def _by_metric(values: Floats) -> dict[str, float]:
    return {
        metric: float(value)
        for metric, value in zip(METRICS, values, strict=True)
        if not math.isnan(value)
    }


def _median_errors(log_errors: Floats) -> dict[str, float]:
    columns = (np.abs(np.expm1(column[~np.isnan(column)])) for column in log_errors.T)
    return _by_metric(
        np.array([np.median(column) if column.size else np.nan for column in columns])
    )


def _table(name: str, figures: dict[str, float]) -> Figures:
    """Rounded as the file has them, so that a saved profile predicts the same."""
    low, high = LIMITS[name]
    return tuple(
        (key, float(f"{min(max(value, low), high):.4g}")) for key, value in figures.items()
    )


def _with_profile(deployment: Deployment, profile: Profile) -> Deployment:
    return resolve(
        deployment.model, deployment.device, dataclasses.replace(deployment.setup, profile=profile)
    )


def fit_profile(seen: Observed, before: Sequence[Estimate]) -> Calibration:
    """The calibration for measurements that fit, given their uncalibrated estimates."""
    deployment, loads = seen.deployment, [point.load for point in seen.points]
    measured = log_measured([point.measured for point in seen.points])
    predictor = Predictor([(deployment, load) for load in loads])
    fitted = fit(predictor, measured)
    shipped, own = predictor(0 * fitted.logs), predictor(fitted.logs)
    kinds = np.array(_folds(loads), float)
    left_out = _left_out(predictor, measured, kinds % _MOST_FOLDS, fitted)

    gap = log_gap(measured, shipped)
    widths = [
        float(np.median([half_range(estimate, metric) for estimate in before]))
        for metric in METRICS
    ]
    ranges = [
        _log_range(math.hypot(width, _GAP_DOUBT * gap), residuals, errors, kinds)
        for width, residuals, errors in zip(
            widths, (own - measured).T, (left_out - measured).T, strict=True
        )
    ]
    profile = Profile(
        model=deployment.model.name,
        gpu=deployment.device.slug,
        engine=deployment.engine.kernels,
        weights=deployment.weights.name,
        draft=deployment.draft_name,
        gpu_count=deployment.layout.gpus,
        points=len(loads),
        scales=_table("scales", scales(fitted.logs)),
        ranges=_table("ranges", _by_metric(np.exp(ranges))),
    )
    after = [predict(_with_profile(deployment, profile), load) for load in loads]
    sizes = [
        load_sizes(estimate.load, (estimate.running or 0) + (estimate.queued or 0))
        for estimate in after
    ]
    profile = dataclasses.replace(
        profile,
        smallest=_table("smallest", {name: min(size[name] for size in sizes) for name in SIZES}),
        largest=_table("largest", {name: max(size[name] for size in sizes) for name in SIZES}),
    )
    points = tuple(
        FittedPoint(
            **load_fields(estimate),
            measured=point.measured,
            before={metric: getattr(was, metric) for metric in METRICS},
            after={metric: getattr(estimate, metric) for metric in METRICS},
            left_out=_by_metric(np.exp(row)),
        )
        for point, was, estimate, row in zip(seen.points, before, after, left_out, strict=True)
    )
    doubts = _doubts(gap, _median_errors(own - measured))
    return Calibration(
        model=deployment.model.name,
        gpu=deployment.device.slug,
        profile=profile,
        factors=dict(zip(GROUPS, np.exp(fitted.logs).tolist(), strict=True)),
        error_before=_median_errors(shipped - measured),
        error_after=_median_errors(left_out - measured),
        ranges_before=_by_metric(np.exp(widths)),
        ranges_after=dict(profile.ranges),
        next_run=next_run(_with_profile(deployment, profile), fitted),
        points=points,
        notes=(*seen.notes, *deployment.notes),
        warnings=tuple(dict.fromkeys((*doubts, *seen.warnings, *deployment.warnings))),
        estimate=before[0],
    )


def _doubts(gap: float, residuals: dict[str, float]) -> list[str]:
    doubts = []
    if abs(gap) > math.log(_WIDE_GAP):
        doubts.append(
            f"This server is {show_number(math.exp(abs(gap)))} times "
            f"{'slower' if gap > 0 else 'faster'} than expected, and the profile takes that "
            "as normal. Run tokroof diagnose to look for a fault first."
        )
    speeds = [error for metric, error in residuals.items() if metric != "ttft_ms"]
    if (worst := max(speeds or residuals.values())) > _POOR_FIT:
        doubts.append(
            remark(
                "The fit is poor: it still misses these points by {error:.0%}, so its ranges are "
                "wide. Check {weights}, {max_seqs} and the other flags against the server.",
                error=worst,
            )
        )
    return doubts
