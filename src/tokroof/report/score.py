"""Scores and refits in words."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tokroof.fitting.error_stats import Errors
from tokroof.fitting.score import ClassErrors, Score
from tokroof.report.document import Block, Document, Grid, Text
from tokroof.units import plural

if TYPE_CHECKING:  # it imports scipy, which scoring doesn't need
    from tokroof.fitting.refit import Refit

NAMES = {"tpot_ms": "TPOT", "output_tok_s": "Throughput", "ttft_ms": "TTFT"}
_KINDS = {"source": "Source", "engine": "Engine", "gpu": "GPU", "mode": "Load mode"}
_MOST_LISTED = 40


def _bias(errors: Errors) -> str:
    return "-" if errors.bias is None else f"{errors.bias:+.0%}"


def _overall(metrics: Mapping[str, Errors], coverage: Mapping[str, float]) -> Grid:
    header = ["Error", "Rows", "Median", "Mean", "90th", "Bias"]
    if coverage:
        header.append("In 80% range")
    rows = []
    for metric, name in NAMES.items():
        if errors := metrics.get(metric):
            shares = (f"{share:.1%}" for share in (errors.median, errors.mean, errors.p90))
            covered = [f"{coverage[metric]:.1%}"] if coverage else []
            rows.append([name, f"{errors.rows:,}", *shares, _bias(errors), *covered])
    return Grid(header, rows)


def _breakdown(title: str, groups: Mapping[str, Mapping[str, Errors]]) -> Grid:
    def cell(errors: Errors | None) -> str:
        if not errors:
            return "-"
        figures = (f"{100 * share:3.0f}" for share in (errors.median, errors.mean, errors.p90))
        return f"{' '.join(figures)} {_bias(errors):>5}"

    rows = [
        [name, *(cell(found.get(metric)) for metric in NAMES)] for name, found in groups.items()
    ]
    return Grid([title, *NAMES.values()], rows)


def class_grid(classes: Mapping[str, Mapping[str, ClassErrors]]) -> Grid:
    """Each class's median error, how much its ranges hold, and how wide they are."""
    rows = [
        [
            name,
            NAMES[metric],
            f"{errors.sources}",
            f"{errors.median:.1%}",
            f"{errors.coverage:.0%}",
            f"{errors.range_factor:.2f}x" if errors.range_factor else "-",
        ]
        for name, metrics in classes.items()
        for metric in NAMES
        if (errors := metrics.get(metric))
    ]
    return Grid(["Class", "Metric", "Sources", "Error", "In 80% range", "Range"], rows, "llrrrr")


def _support_grid(support: Mapping[str, int]) -> Grid:
    fewest_first = sorted(support, key=support.__getitem__)
    return Grid(["Constant", "Teams"], [[name, f"{support[name]}"] for name in fewest_first])


_BY_CLASS = Text("By class: the median over sources of each one's median error", "heading")
_LEGEND = Text(
    "Each cell: median, mean and 90th-percentile error in percent, then bias.", "heading"
)


def score_document(result: Score) -> Document:
    """The answer of `score`."""
    blocks: list[Block] = [_overall(result.metrics, result.coverage)]
    blocks += [_BY_CLASS, class_grid(result.classes), _LEGEND]
    blocks += [_breakdown(_KINDS[kind], groups) for kind, groups in result.by.items()]
    blocks += [Text(note) for note in result.notes]
    if result.unanswered:
        blocks.append(Text("Not answered, and counted as 100% wrong", "heading"))
        blocks += [
            Text(f"{row.file}:{row.line}: {row.reason}") for row in result.unanswered[:_MOST_LISTED]
        ]
        rest = Counter(row.reason for row in result.unanswered[_MOST_LISTED:])
        blocks += [
            Text(f"{plural(count, 'more row')}: {reason}") for reason, count in rest.most_common()
        ]
    records = [
        {"by": kind, "name": name, "metric": metric, **vars(errors)}
        for kind, groups in {"all": {"all": result.metrics}, **result.by}.items()
        for name, found in groups.items()
        for metric, errors in found.items()
    ]
    return Document(
        f"Answered {result.answered:,} of {plural(result.rows, 'row')}", blocks, records
    )


def refit_document(result: "Refit") -> Document:
    """The answer of `refit`."""
    blocks: list[Block] = []
    for title, held_out, coverage in (
        ("(Source, model, GPU) groups left out, in 5 folds", result.groups, {}),
        ("Each team left out in turn", result.sources, result.coverage),
    ):
        blocks += [Text(title, "heading"), _overall(held_out.metrics, coverage)]
        if flagship := held_out.flagship_tpot:
            where = f"{flagship.rows:,} closed-loop server rows on H100, H200 and B200"
            blocks.append(Text(f"Median TPOT error on {where}: {flagship.median:.1%}."))
    memory = f"Median error {result.memory.median:.1%} on {plural(result.memory.rows, 'log')}."
    blocks += [
        _BY_CLASS,
        class_grid(result.sources.classes),
        _LEGEND,
        _breakdown("Source left out", result.sources.by["source"]),
        Text("How many teams' rows each fitted constant rests on", "heading"),
        _support_grid(result.support),
        Text("KV capacity, each model left out in turn", "heading"),
        Text(memory),
        *(Text(f"Off by over 5% and 1 GiB: {miss}") for miss in result.memory_misses),
    ]
    return Document(
        f"Fitted {result.constants} constants to {result.answered:,} of {result.rows:,} rows",
        blocks,
    )
