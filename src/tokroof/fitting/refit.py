"""Refitting everything that ships, and measuring its error on rows left out."""

import dataclasses
import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokroof.core import uncertainty
from tokroof.core.estimate import Estimate
from tokroof.core.predict import predict
from tokroof.core.server import start_server
from tokroof.core.serving import Traffic, serve
from tokroof.engines import evidence
from tokroof.errors import InputError
from tokroof.fitting import capacity
from tokroof.fitting.error_stats import Errors, summarize_errors
from tokroof.fitting.references import choose_references
from tokroof.fitting.score import Answered, answer, errors_by_kind, errors_by_metric
from tokroof.fitting.speed import Sample, SpeedFit, with_constants
from tokroof.fitting.table import METRICS, Measurement, read_measurements
from tokroof.fitting.widths import Miss, fit_widths
from tokroof.inputs.constants import FITTED_FILE, FITTED_VERSION, all_constants
from tokroof.inputs.files import StrPath, check_writable, write_text
from tokroof.units import GIB

FOLDS = 5
_FLAGSHIPS = ("h100", "h200", "b200")
_RECENT_VLLM = (0, 15)
_Case = tuple[Sample, Estimate, tuple[str, ...]]  # a row, its held-out prediction, its regime
Progress = Callable[[int, int], None]


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """The errors of one way of leaving rows out."""

    metrics: dict[str, Errors]
    flagship_tpot: Errors | None  # closed loop on a server engine, on an H100, H200 or B200
    by: dict[str, dict[str, dict[str, Errors]]]
    answers: Sequence[Answered] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Refit:
    """What a refit found. Every error is on rows that its fit didn't see."""

    rows: int
    answered: int
    constants: int
    groups: HeldOut  # whole (source, model, GPU) groups left out, in five folds
    sources: HeldOut  # each source left out in turn
    coverage: dict[str, float]  # of each source's rows by ranges from the other sources' errors
    memory: Errors  # each model's logged capacities, left out in turn
    memory_misses: tuple[str, ...]  # recent vLLM logs missed by over both 5% and 1 GiB


def usable_samples(rows: Sequence[Measurement], memory: Mapping[str, float]) -> list[Sample]:
    """The rows that can be answered with these memory constants."""
    samples = []
    for row in rows:
        try:
            deployment, load = row.question()
            deployment = with_constants(deployment, memory)
            if predict(deployment, load).fits:
                samples.append(Sample(row, deployment, load))
        except InputError:
            continue
    return samples


def refit(
    tables: StrPath,
    configs: StrPath | None,
    capacities: StrPath,
    out: StrPath = FITTED_FILE,
    progress: Progress | None = None,
) -> Refit:
    """Fit to a folder of measurement tables, cross-validate, and write the constants' file."""
    check_writable(out)
    logs = capacity.read_capacities(capacities, configs)
    memory = capacity.fit_memory(logs)
    rows = read_measurements([tables], configs)
    samples = usable_samples(rows, memory)
    sources = [sample.source for sample in samples]
    if len(set(sources)) < 3:
        raise InputError(f"{tables} has answerable rows of fewer than 3 sources; add more tables.")
    folds = [str(zlib.crc32("|".join(sample.group).encode()) % FOLDS) for sample in samples]
    problem = SpeedFit(samples)
    fits = iter(range(len(set(folds)) + len(set(sources)) + 1))

    def constants(used: Sequence[bool]) -> dict[str, float]:
        if progress:
            progress(next(fits), len(set(folds)) + len(set(sources)) + 1)
        values = np.exp(problem.solve(np.array(used)))
        return {c.name: float(x) for c, x in zip(all_constants(), values, strict=True)} | memory

    def held_out(labels: Sequence[str]) -> list[Estimate]:
        values = {name: constants([x != name for x in labels]) for name in sorted(set(labels))}
        return [
            predict(with_constants(sample.deployment, values[label]), sample.load)
            for sample, label in zip(samples, labels, strict=True)
        ]

    by_group, by_source = held_out(folds), held_out(sources)
    cases = list(zip(samples, by_source, _regimes(samples, by_source), strict=True))
    fitted = {
        "version": FITTED_VERSION,
        "constants": _rounded(constants([True] * len(samples))),
        "ranges": _widths(cases),
        "measured": sorted({key for sample in samples for key in sample.evidence_keys}),
        "references": [dataclasses.asdict(known) for known in choose_references(samples)],
    }
    write_text(out, _compact(fitted))
    used = {id(sample.measurement) for sample in samples}
    refused = [(row, str(answer(row))) for row in rows if id(row) not in used]
    sizes = list(zip(logs, capacity.held_out_bytes(logs), strict=True))
    return Refit(
        rows=len(rows),
        answered=len(samples),
        constants=len(all_constants()),
        groups=_summary(samples, by_group, refused),
        sources=_summary(samples, by_source, refused),
        coverage={
            metric: inside / sum(metric in row.measured for row in rows)
            for metric, inside in _covered(cases).items()
        },
        memory=summarize_errors([size / log.logged_bytes for log, size in sizes]),
        memory_misses=tuple(
            f"{log.deployment.model.name}: {size / GIB:.1f} GiB for {log.logged_bytes / GIB:.1f}"
            for log, size in sizes
            if log.version >= _RECENT_VLLM
            and abs(size - log.logged_bytes) > max(GIB, 0.05 * log.logged_bytes)
        ),
    )


def _rounded(values: Mapping[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.4g}") for name, value in values.items()}


def _compact(fitted: Mapping[str, object]) -> str:
    """JSON with one entry a line, so that a refit's diff can be read."""
    parts = []
    for key, value in fitted.items():
        text = json.dumps(value)
        if isinstance(value, dict):
            text = "{\n" + ",\n".join(json.dumps({k: v})[1:-1] for k, v in value.items()) + "\n}"
        elif isinstance(value, list):
            text = "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
        parts.append(f'"{key}": {text}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


def _regimes(samples: Sequence[Sample], results: Sequence[Estimate]) -> list[tuple[str, ...]]:
    """The regime that each row would have had if its source had never been seen."""
    keys = {(sample.source, key) for sample in samples for key in sample.evidence_keys}
    seen = {source: {key for other, key in keys if other != source} for source, _ in keys}
    regimes = []
    for sample, result in zip(samples, results, strict=True):
        basis = evidence.basis(
            sample.evidence_keys,
            sample.deployment.device,
            is_checked=not sample.deployment.unchecked,
            measured=seen[sample.source],
        )
        regimes.append(uncertainty.BASIS_TRAITS[basis] + result.regime)
    return regimes


def _widths(cases: Sequence[_Case]) -> dict[str, dict[str, float]]:
    """The range weights of each of an estimate's metrics. One with no rows takes all the errors."""
    misses = {
        name: [
            Miss(sample.source, regime, math.log(getattr(result, name) / measured))
            for sample, result, regime in cases
            if (measured := sample.measurement.measured.get(metric))
        ]
        for metric, name in METRICS.items()
    }
    pooled = [miss for found in misses.values() for miss in found]
    return {name: _rounded(fit_widths(found or pooled)) for name, found in misses.items()}


def _covered(cases: Sequence[_Case]) -> Counter[str]:
    """How many rows fall in the ranges that the other sources' errors give."""
    sources = {sample.source for sample, _, _ in cases}
    widths = {name: _widths([c for c in cases if c[0].source != name]) for name in sources}
    inside: Counter[str] = Counter()
    for sample, result, regime in cases:
        factors = {name: uncertainty.spread(w, regime) for name, w in widths[sample.source].items()}
        replica = start_server(result.deployment, sample.load).replica
        spans = uncertainty.ranges(
            replica, Traffic.of(sample.load), serve(replica, sample.load), factors
        )
        for metric, name in METRICS.items():
            if measured := sample.measurement.measured.get(metric):
                inside[metric] += spans[name][0] <= measured <= spans[name][1]
    return inside


def _summary(
    samples: Sequence[Sample], results: Sequence[Estimate], refused: Sequence[Answered]
) -> HeldOut:
    answers = [*zip((sample.measurement for sample in samples), results, strict=True), *refused]
    flagships = [
        (row, result)
        for row, result in answers
        if row.mode == "closed"
        and row.row.text("gpu").startswith(_FLAGSHIPS)
        and (isinstance(result, str) or result.deployment.engine.is_server)
    ]
    return HeldOut(
        metrics=errors_by_metric(answers),
        flagship_tpot=errors_by_metric(flagships).get("tpot_ms"),
        by=errors_by_kind(answers),
        answers=answers,
    )
