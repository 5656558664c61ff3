"""The predictor's error on measurement tables."""

import itertools
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.errors import InputError
from tokroof.fitting.error_stats import Errors, summarize_errors
from tokroof.fitting.question import has_unnamed_draft
from tokroof.fitting.table import CLASSES, METRICS, Measurement, read_measurements
from tokroof.inputs.files import StrPath
from tokroof.inputs.profiles import Profile, load_profile
from tokroof.inputs.tables import column_key
from tokroof.units import plural, show_bytes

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
class ClassErrors:
    """One metric in one class of rows. Each source counts once, however many rows it has."""

    sources: int
    rows: int
    median: float  # over the sources, of each one's median error
    coverage: float  # the mean over the sources of the share inside the 80% range
    range_factor: float | None  # how far the typical range reaches either way


@dataclass(frozen=True, kw_only=True)
class Score:
    """Errors by metric: over all rows, and by source, engine, GPU and load mode."""

    rows: int
    answered: int
    metrics: dict[str, Errors]
    coverage: dict[str, float]  # the share of measurements inside their 80% range
    by: dict[str, dict[str, dict[str, Errors]]]
    unanswered: tuple[Unanswered, ...]
    classes: dict[str, dict[str, ClassErrors]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what was guessed
    predictions: list[dict[str, object]] = field(repr=False)  # each row, with `pred_` columns


def answer(measurement: Measurement, profile: Profile | None = None) -> Estimate | str:
    """The prediction for a row, or why there is none."""
    try:
        result = predict(*measurement.question(profile))
    except InputError as error:
        return str(error)
    return result if result.fits else f"It doesn't fit, by {show_bytes(result.memory.short_bytes)}."


Answered = tuple[Measurement, Estimate | str]


class Figure(NamedTuple):
    """A prediction and its 80% range."""

    value: float
    low: float
    high: float


def figure(row: Measurement, result: Estimate, metric: str) -> Figure:
    """What the estimate says of one of a row's metrics. A median TTFT is set against a median."""
    name = METRICS[metric]
    mean: float = getattr(result, name)
    value = result.median_ttft_ms or mean if metric == "ttft_ms" and row.is_median else mean
    low, high = result.ranges[name]
    return Figure(value, low * (value / mean), high * (value / mean))


def errors_by_metric(answers: Sequence[Answered]) -> dict[str, Errors]:
    """The errors of each metric that these rows measured."""
    found = {}
    for metric in METRICS:
        ratios = [
            None
            if isinstance(result, str)
            else figure(row, result, metric).value / row.measured[metric]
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


def errors_by_class(answers: Sequence[Answered]) -> dict[str, dict[str, ClassErrors]]:
    """The errors of each class that has rows."""
    groups: dict[tuple[str, str], dict[str, list[Answered]]] = {}
    for row, result in answers:
        for key in itertools.product(row.classes, row.measured):
            groups.setdefault(key, {}).setdefault(row.source, []).append((row, result))
    found: dict[str, dict[str, ClassErrors]] = {}
    for name, metric in itertools.product(CLASSES, METRICS):
        if by_source := groups.get((name, metric)):
            found.setdefault(name, {})[metric] = _class_errors(list(by_source.values()), metric)
    return found


def _class_errors(sources: Sequence[Sequence[Answered]], metric: str) -> ClassErrors:
    factors = []
    for answers in sources:
        spans = [figure(row, got, metric) for row, got in answers if not isinstance(got, str)]
        if spans:
            factors.append(statistics.median((span.high / span.low) ** 0.5 for span in spans))
    return ClassErrors(
        sources=len(sources),
        rows=sum(map(len, sources)),
        median=statistics.median(errors_by_metric(each)[metric].median for each in sources),
        coverage=statistics.fmean(coverage(each, metric) for each in sources),
        range_factor=statistics.median(factors) if factors else None,
    )


def coverage(answers: Sequence[Answered], metric: str) -> float:
    """The share of a metric's measurements that are inside their 80% range."""

    def is_inside(row: Measurement, result: Estimate | str) -> bool:
        if isinstance(result, str):
            return False
        _, low, high = figure(row, result, metric)
        return low <= row.measured[metric] <= high

    return statistics.fmean(is_inside(row, got) for row, got in answers if metric in row.measured)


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
    figures = [x for metric in METRICS for x in figure(measurement, result, metric)]
    return record | dict(zip(_PREDICTED, figures, strict=True))


def _guesses(answers: Sequence[Answered]) -> tuple[str, ...]:
    unnamed = sum(has_unnamed_draft(row.row) for row, got in answers if not isinstance(got, str))
    guess = (
        f"A guess: in {plural(unnamed, 'row')} whose speculation is only `draft`, that is the "
        "model's published DSpark draft. Write `dspark` if it is."
    )
    return (guess,) if unnamed else ()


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
        coverage={metric: coverage(answers, metric) for metric in metrics},
        by=errors_by_kind(answers),
        unanswered=unanswered,
        classes=errors_by_class(answers),
        notes=_guesses(answers),
        predictions=[_with_predictions(*pair) for pair in answers],
    )
