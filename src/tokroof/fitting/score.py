"""The predictor's error on measurement tables."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.errors import InputError
from tokroof.fitting.error_stats import Errors, summarize_errors
from tokroof.fitting.table import METRICS, Measurement, read_measurements
from tokroof.inputs.files import StrPath
from tokroof.inputs.profiles import Profile, load_profile
from tokroof.inputs.tables import column_key
from tokroof.units import show_bytes

_ENDS = ("", "_low", "_high")
_PREDICTED = [f"pred_{metric}{end}" for metric in METRICS for end in _ENDS]
_REASON = "unanswered_reason"


@dataclass(frozen=True, kw_only=True)
class Unanswered:
    """A row that the predictor refused."""

    file: str
    line: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Score:
    """Errors by metric: over all rows, and by source, engine, GPU and load mode."""

    rows: int
    answered: int
    metrics: dict[str, Errors]
    coverage: dict[str, float]  # the share of measurements inside their 80% range
    by: dict[str, dict[str, dict[str, Errors]]]
    unanswered: tuple[Unanswered, ...]
    predictions: list[dict[str, object]] = field(repr=False)  # each row, with `pred_` columns


def answer(measurement: Measurement, profile: Profile | None = None) -> Estimate | str:
    """The prediction for a row, or why there is none."""
    try:
        result = predict(*measurement.question(profile))
    except InputError as error:
        return str(error)
    return result if result.fits else f"It doesn't fit, by {show_bytes(result.memory.short_bytes)}."


Answered = tuple[Measurement, Estimate | str]


def errors_by_metric(answers: Sequence[Answered]) -> dict[str, Errors]:
    """The errors of each metric that these rows measured."""
    found = {}
    for metric, name in METRICS.items():
        ratios = [
            None if isinstance(result, str) else getattr(result, name) / row.measured[metric]
            for row, result in answers
            if metric in row.measured
        ]
        if ratios:
            found[metric] = summarize_errors(ratios)
    return found


def errors_by_kind(answers: Sequence[Answered]) -> dict[str, dict[str, dict[str, Errors]]]:
    """The same for each source, engine, GPU and load mode."""
    groups: dict[str, dict[str, list[Answered]]] = {}
    for row, result in answers:
        names = {
            "source": row.source,
            "engine": row.row.text("engine") if isinstance(result, str) else result.engine,
            "gpu": row.row.text("gpu") if isinstance(result, str) else result.gpu,
            "mode": row.mode,
        }
        for kind, name in names.items():
            groups.setdefault(kind, {}).setdefault(name, []).append((row, result))
    return {
        kind: {name: errors_by_metric(named[name]) for name in sorted(named)}
        for kind, named in groups.items()
    }


def _coverage(answers: Sequence[Answered], metric: str) -> float:
    inside = [
        not isinstance(result, str)
        and result.ranges[METRICS[metric]][0]
        <= row.measured[metric]
        <= result.ranges[METRICS[metric]][1]
        for row, result in answers
        if metric in row.measured
    ]
    return sum(inside) / len(inside)


def _with_predictions(measurement: Measurement, result: Estimate | str) -> dict[str, object]:
    header, cells = measurement.row.table.header, measurement.row.cells
    ours = {column_key(name) for name in (*_PREDICTED, _REASON)}
    padded = cells + [""] * len(header)
    record: dict[str, object] = {
        title.strip() or f"column_{i + 1}": padded[i]
        for i, title in enumerate(header)
        if column_key(title) not in ours
    }
    if isinstance(result, str):
        return record | dict.fromkeys(_PREDICTED) | {_REASON: result}
    figures = [
        x for name in METRICS.values() for x in (getattr(result, name), *result.ranges[name])
    ]
    return record | dict(zip(_PREDICTED, figures, strict=True))


def score(
    files: StrPath | Iterable[StrPath],
    configs: StrPath | None = None,
    *,
    profile: StrPath | None = None,
) -> Score:
    """Predict every row of these tables, and compare with what was measured."""
    paths = [files] if isinstance(files, str | os.PathLike) else files
    own = None if profile is None else load_profile(profile)
    answers = [(row, answer(row, own)) for row in read_measurements(paths, configs)]
    unanswered = tuple(
        Unanswered(file=row.row.table.name, line=row.row.line, reason=result)
        for row, result in answers
        if isinstance(result, str)
    )
    metrics = errors_by_metric(answers)
    return Score(
        rows=len(answers),
        answered=len(answers) - len(unanswered),
        metrics=metrics,
        coverage={metric: _coverage(answers, metric) for metric in metrics},
        by=errors_by_kind(answers),
        unanswered=unanswered,
        predictions=[_with_predictions(*pair) for pair in answers],
    )
