"""A benchmark in words, and as a file."""

import json
from collections.abc import Callable, Sequence

from tokroof.benchmark.metrics import Stats
from tokroof.benchmark.record import BenchResult, Level
from tokroof.inputs.files import StrPath, write_text
from tokroof.report.document import Block, Document, Grid, Text, footnotes
from tokroof.report.export import to_data
from tokroof.units import show_ms, show_number

Column = tuple[str, Callable[[Level], str | None]]


def _ms(stats: Stats | None, statistic: str) -> str | None:
    return show_ms(getattr(stats, statistic)) if stats else None


def _shown(value: float | None, spec: str = ",.0f") -> str | None:
    return None if value is None else format(value, spec)


_SPEED: Sequence[Column] = (
    ("TTFT", lambda level: _ms(level.ttft_ms, "mean")),
    ("TTFT p99", lambda level: _ms(level.ttft_ms, "p99")),
    ("TPOT", lambda level: _ms(level.tpot_ms, "mean")),
    ("TPOT p99", lambda level: _ms(level.tpot_ms, "p99")),
    (
        "User tok/s",
        lambda level: (
            show_number(1e3 / level.tpot_ms.mean) if level.tpot_ms and level.tpot_ms.mean else None
        ),
    ),
    ("Total tok/s", lambda level: show_number(level.total_tok_s)),
)
_RAN: Sequence[Column] = (
    ("Requests", lambda level: _shown(level.requests)),
    ("Failed", lambda level: _shown(level.failed)),
    ("Tokens in", lambda level: _shown(level.input_tokens)),
    ("Tokens out", lambda level: _shown(level.output_tokens)),
    ("Done/s", lambda level: show_number(level.requests_per_s)),
    (
        "Goodput/s",
        lambda level: None if level.goodput_per_s is None else show_number(level.goodput_per_s),
    ),
)
_SERVER: Sequence[Column] = (
    ("Peak running", lambda level: _shown(level.peak_running)),
    ("Peak waiting", lambda level: _shown(level.peak_waiting)),
    ("Peak cache use", lambda level: _shown(level.peak_cache_use, ".0%")),
    ("Preemptions", lambda level: _shown(level.preemptions)),
)


def _grid(levels: Sequence[Level], columns: Sequence[Column]) -> list[Block]:
    """A row a level, with the columns that have something to show."""
    kept = {title: cell for title, cell in columns if any(map(cell, levels))}
    if not kept:
        return []
    rows = [
        [f"{level.users or level.rate:,.4g}", *(cell(level) or "-" for cell in kept.values())]
        for level in levels
    ]
    return [Grid(["Users" if levels[0].users else "Rate/s", *kept], rows, "r")]


def _record(level: Level) -> dict[str, object]:
    record: dict[str, object] = {"users": level.users, "rate": level.rate}
    for key, value in to_data(level).items():
        if key in level.samples:
            for name in ("mean", "p50", "p90", "p99"):
                record[f"{key.removesuffix('_ms')}_{name}_ms"] = value and value[name]
        elif key != "failures":
            record[key] = value
    return record


def bench_document(result: BenchResult) -> Document:
    """The speeds, what really ran, and what the server's metrics showed."""
    engine = " ".join(filter(None, (result.engine, result.engine_version)))
    title = f"{result.model or 'The server'} at {result.url}" + (f" ({engine})" if engine else "")
    blocks = [grid for columns in (_SPEED, _RAN, _SERVER) for grid in _grid(result.levels, columns)]
    notes = ["TTFT is the mean time to the first token, and TPOT to each token after it."]
    if not any(level.ttft_ms for level in result.levels):
        blocks, notes = [Text("No request succeeded."), *_grid(result.levels, _RAN)], []
    records = [_record(level) for level in result.levels]
    return Document(title, [*blocks, *footnotes(notes, result.warnings)], records)


def save_bench(result: BenchResult, path: StrPath) -> None:
    """Write the result as `--json` gives it, with each level's `timings` added."""
    data = to_data(result)
    for saved, level in zip(data["levels"], result.levels, strict=True):
        saved["timings"] = to_data(level.timings)
    write_text(path, json.dumps(data, indent=1, allow_nan=False) + "\n")
