"""Recorded traffic: Azure, BurstGPT and Mooncake traces, and plain CSV or JSON Lines."""

import datetime
import functools
import json
import math
import re
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokroof.core.specs.load import MAX_REQUESTS, MAX_TOKENS, MAX_USERS, Load
from tokroof.errors import InputError
from tokroof.inputs.files import StrPath, check_containers, parse_json, read_text
from tokroof.inputs.tables import Row, Table, column_key
from tokroof.units import MIB, check_count, check_range, plural, show_ms, show_number

MAX_TRACE_BYTES = 256 * MIB
MAX_SPAN_S = 10 * 365 * 86400
HASH_BLOCK_TOKENS = 512  # Mooncake's

_SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400.0}
_TIME_NAMES = ("timestamp", "time", "arrival", "arrival_time", "arrived_at", "datetime", "date")
_SUFFIXES = {"s": "s", "sec": "s", "seconds": "s", "ms": "ms", "us": "us", "ns": "ns"}
_UNIT_OF = {f"{stem}_{suffix}": unit for suffix, unit in _SUFFIXES.items() for stem in _TIME_NAMES}
_TIME_COLUMNS = ("timestamp", "arrival_s", *_UNIT_OF, *_TIME_NAMES[1:])
_INPUT_COLUMNS = (
    "input_tokens",
    "ContextTokens",
    "Request tokens",
    "input_length",
    "prompt_tokens",
    "input_len",
    "prompt_len",
    "num_prefill_tokens",
    "input",
)
_OUTPUT_COLUMNS = (
    "output_tokens",
    "GeneratedTokens",
    "Response tokens",
    "output_length",
    "completion_tokens",
    "output_len",
    "num_decode_tokens",
    "output",
)
# A time of day at the end of a cell. dateutil reads each distinct date once, but is too slow to
# read the time of every row.
_CLOCK = re.compile(
    r"(?<![\d:+])(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d{1,12})?))?(?:\s?([ap])\.?m\.?)?"
    r"\s?(z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?$",
    re.I,
)
_JSON_OPENING = re.compile(r"(?:[^{}\n]*+\n)*?[ \t]*+(?=\{|\[\s*+[{\]])")  # past any title lines
_CONTENT = re.compile(r"(?P<remark>(?:#|//|```).*)|[^\s,]")
_NO_HASHES = array("q")
_DAY_ZERO = datetime.datetime(2020, 1, 1)  # A recent origin lets a float keep microseconds.
_UTC_DAY_ZERO = _DAY_ZERO.replace(tzinfo=datetime.UTC)


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """Requests in order of arrival, the first at 0."""

    name: str
    arrival_s: NDArray[np.float64] = field(repr=False)
    input_tokens: NDArray[np.int64] = field(repr=False)
    output_tokens: NDArray[np.int64] = field(repr=False)
    cached_tokens: NDArray[np.int64] = field(repr=False)  # always fewer than input_tokens
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def requests(self) -> int:
        return self.arrival_s.size

    @property
    def longest_tokens(self) -> int:
        """The greatest input + output."""
        return int((self.input_tokens + self.output_tokens).max())

    def load(self) -> Load:
        """Its mean lengths, mean rate and prefix share. Requests all at one time are a burst."""
        span_s = float(self.arrival_s[-1])
        rate = (self.requests - 1) / span_s if span_s else MAX_USERS
        return Load(
            input_tokens=round(self.input_tokens.mean()),
            output_tokens=round(self.output_tokens.mean()),
            rate=min(max(rate, 1e-6), MAX_USERS),
            requests=self.requests,
            prefix_hit=float(self.cached_tokens.sum() / self.input_tokens.sum()),
        )

    def describe(self) -> str:
        """The trace in a few words."""
        span_s, mean = float(self.arrival_s[-1]), self.load()
        pace = f"in {show_ms(span_s * 1e3)} ({show_number(mean.rate or 0)}/s)"
        return (
            f"{self.name}, {plural(self.requests, 'request')} {pace if span_s else 'at once'}, "
            f"on average {mean.describe_lengths()}"
        )


class _Columns(NamedTuple):
    """The names that a trace gives its required columns."""

    time: str
    input: str
    output: str


_key = functools.lru_cache(maxsize=1024)(column_key)


class _JsonRow:
    """A JSON object, read as a table's row is."""

    def __init__(self, place: str, value: object) -> None:
        self.place = place
        if not isinstance(value, dict):
            raise self.error("it is not a JSON object; write one object for each request.")
        self.values = {_key(key): item for key, item in value.items()}

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")

    def find(self, names: Collection[str]) -> str | None:
        return next((name for name in names if _key(name) in self.values), None)

    def text(self, column: str) -> str:
        value = self.values.get(_key(column))
        return "" if value is None else str(value).strip()

    def number(self, column: str, *, whole: bool = False) -> float | None:
        text = self.text(column)
        try:
            if text and not math.isfinite(float(text)):
                raise ValueError
        except ValueError:
            raise self.error(f"{column} is {text[:40]!r}; write a number there.") from None
        return float(text) if text else None


def _json_rows(text: str, name: str, start: int) -> Iterator[_JsonRow]:
    """The objects of a JSON array or of JSON Lines, from this place in the text."""
    check_containers(text, name)
    if text[start] == "[":
        items = parse_json("\n" * text.count("\n", 0, start) + text[start:].rstrip("`\n "), name)
        yield from (_JsonRow(f"{name}, item {i}", item) for i, item in enumerate(items, start=1))
        return
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while found := _CONTENT.search(text, start):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        if found["remark"]:
            start = found.end()
            continue
        try:
            value, start = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line}: not valid JSON; is it cut?") from error
        yield _JsonRow(f"{name}, line {line}", value)


def _rows(text: str, name: str) -> Iterator[tuple[Row | _JsonRow, _Columns]]:
    """Each row, with the names of its time, input and output columns."""
    needs = _TIME_COLUMNS, _INPUT_COLUMNS, _OUTPUT_COLUMNS
    columns: _Columns | None = None
    if not (opening := _JSON_OPENING.match(text[:4000])):
        table = Table(text, name, needs)
        columns = _Columns(*(table.find(names) or "" for names in needs))
        yield from ((row, columns) for row in table)
        return
    for item in _json_rows(text, name, opening.end()):
        columns = columns or _Columns(*(item.find(names) or names[0] for names in needs))
        yield item, columns


def _time(row: Row | _JsonRow, column: str, days: dict[str, float]) -> tuple[float, str]:
    """A row's time, and what kind it is. `days` remembers the dates seen."""
    cell = row.text(column)
    if ":" not in cell:
        value = row.number(column)
        if value is None:
            raise row.error(f"{column} is missing; give every request its time.")
        return value, "a number"
    try:
        time = datetime.datetime.fromisoformat(cell)
    except ValueError:
        return _written_time(row, column, days)
    if time.tzinfo:
        return (time - _UTC_DAY_ZERO).total_seconds(), "a date with a time zone"
    return (time - _DAY_ZERO).total_seconds(), "a date"


def _written_time(row: Row | _JsonRow, column: str, days: dict[str, float]) -> tuple[float, str]:
    cell = row.text(column)
    clock = _CLOCK.search(cell) if len(cell) < 80 else None
    day = cell[: clock.start()].rstrip("T, \u202f") if clock else ""
    day, day_column = (day, column) if day else (row.text("date"), "date")
    # Without a date, 17:04 could be a spreadsheet's minutes and seconds.
    if not clock or not (day or clock[3]) or int(clock[1]) > 23 or int(clock[2]) > 59:
        raise row.error(f"{column} is {cell[:40]!r}; write seconds, or YYYY-MM-DD hh:mm:ss.")
    hour, minute, second, am_pm, utc, sign, zone_hours, zone_minutes = clock.groups("")
    hours = int(hour)
    if am_pm:
        hours = hours % 12 + (12 if am_pm.lower() == "p" else 0)
    minutes = 60 * hours + int(minute)
    if sign:
        minutes -= int(f"{sign}1") * (60 * int(zone_hours) + int(zone_minutes or 0))
    seconds = 60 * minutes + float(second.replace(",", ".") or 0)
    if not day:
        return seconds, "a time of day"
    if day not in days:
        date = None
        if isinstance(row, Row):
            date = Row(row.table, row.line, [day] * len(row.cells)).date(day_column)
        if date is None:
            raise row.error(f"{column} is {cell[:40]!r}; write it as YYYY-MM-DD hh:mm:ss.")
        days[day] = (date - _DAY_ZERO.date()).total_seconds()
    return days[day] + seconds, "a date with a time zone" if utc or sign else "a date"


def _tokens(row: Row | _JsonRow, column: str) -> int:
    value = row.number(column, whole=True)
    if value is None or not 0 <= value <= MAX_TOKENS or value % 1:
        shown = "missing" if value is None else f"{value:,.10g}"
        raise row.error(f"{column} is {shown}; write a whole number from 0 to {MAX_TOKENS:,}.")
    return int(value)


def _hashes(row: Row | _JsonRow) -> "array[int]":
    ids: Any = row.values.get("hashids") if isinstance(row, _JsonRow) else row.text("hash_ids")
    try:
        ids = re.findall(r"\w+", ids) if isinstance(ids, str) else ids or ()
        return array("q", map(hash, ids))
    except TypeError:
        raise row.error("hash_ids is not a list of numbers; write it as [0, 1, 2].") from None


def _unit(columns: _Columns, times: NDArray[np.float64], notes: list[str]) -> str:
    """The unit of times that are plain numbers."""
    if columns.time in _UNIT_OF:
        return _UNIT_OF[columns.time]
    least = times.min()
    if least > 1e11:  # A Unix time, whose size shows its unit.
        unit = "ms" if least < 1e14 else "us" if least < 1e17 else "ns"
    elif columns.input == "ContextTokens" and 40_000 < least <= times.max() < least + 400 < 70_000:
        unit = "days"  # Azure's dates, as a spreadsheet stores them
    else:
        unit = "ms" if columns.input == "input_length" else "s"  # Mooncake's
    notes.append(
        f"Read the times in {unit}; if that is wrong, name their column arrival_s or arrival_ms."
    )
    return unit


def _seen_blocks(hashes: list["array[int]"], order: NDArray[np.intp]) -> list[int]:
    """How many of each prompt's leading blocks an earlier prompt had."""
    seen: set[int] = set()
    blocks = []
    for ids in map(hashes.__getitem__, order):
        blocks.append(next((i for i, block in enumerate(ids) if block not in seen), len(ids)))
        seen.update(ids)
    return blocks


@dataclass(frozen=True, kw_only=True)
class _Recorded:
    """A file's requests, in the file's order and its unit of time."""

    columns: _Columns
    time_kind: str
    times: NDArray[np.float64]
    tokens: NDArray[np.float64]  # three rows: input, output and cached
    hashes: list["array[int]"]
    skipped: int  # rows with no output tokens


def _read_requests(path: StrPath) -> _Recorded:
    values = array("d")  # four for each request; a list would take four times the memory
    hashes = []
    days: dict[str, float] = {}
    time_kind, skipped = "", 0
    # A request takes a line or a JSON object, so the limits on those also limit the requests.
    for row, columns in _rows(read_text(path, MAX_TRACE_BYTES, MAX_REQUESTS), str(path)):
        time, kind = _time(row, columns.time, days)
        if not time_kind or isinstance(row, _JsonRow):  # Only JSON rows can differ in columns.
            find = row.table.find if isinstance(row, Row) else row.find
            cached_column, hash_column = find(("cached_tokens",)), find(("hash_ids",))
        time_kind = time_kind or kind
        if kind != time_kind:
            raise row.error(
                f"{columns.time} is {kind}, but {time_kind} in earlier rows; write all times alike."
            )
        input_tokens, output_tokens = _tokens(row, columns.input), _tokens(row, columns.output)
        if not output_tokens:
            skipped += 1
            continue
        cached = _tokens(row, cached_column) if cached_column and row.text(cached_column) else 0
        values.extend((time, input_tokens, output_tokens, cached))
        hashes.append(_hashes(row) if hash_column else _NO_HASHES)
    if not hashes:
        raise InputError(f"{path} has no request with output tokens; add a row for each request.")
    table = np.frombuffer(values).reshape(-1, 4).T
    return _Recorded(
        columns=columns,
        time_kind=time_kind,
        times=table[0],
        tokens=table[1:],
        hashes=hashes,
        skipped=skipped,
    )


def read_trace(
    path: StrPath,
    speedup: float = 1.0,
    *,
    requests: int | None = None,
    prefix_hit: float | None = None,
) -> Trace:
    """A trace file, played `speedup` times as fast.

    `requests` keeps only the earliest. `prefix_hit` replaces what the file says of cached prompts.
    """
    check_range("speedup", speedup, 1e-3, 1e9)
    check_count("requests", requests, 1, MAX_REQUESTS)
    check_range("prefix_hit", prefix_hit, 0, 1)
    recorded = _read_requests(path)
    notes: list[str] = []
    scale = 1.0
    if recorded.time_kind == "a number":
        scale = _SECONDS_PER_UNIT[_unit(recorded.columns, recorded.times, notes)]
    if (float(recorded.times.max()) - float(recorded.times.min())) * scale > MAX_SPAN_S:
        raise InputError(f"{path} spans over 10 years; check its earliest and latest times.")
    longest_step_back = -np.diff(recorded.times).min(initial=0)
    if recorded.time_kind == "a time of day" and longest_step_back > 12 * 3600:
        raise InputError(f"{path} seems to pass midnight; add a date to each time.")
    if longest_step_back:
        notes.append("The trace's times were out of order; sorted them.")

    order = np.argsort(recorded.times, kind="stable")[:requests]
    times = recorded.times[order]
    inputs, outputs, hits = np.ascontiguousarray(recorded.tokens[:, order], dtype=np.int64)
    inputs = np.maximum(inputs, 1)  # an empty prompt still has a start token
    warnings = []
    if recorded.skipped:
        warnings.append(f"Left out {plural(recorded.skipped, 'row')} with no output tokens.")
    if prefix_hit is not None:
        hits = np.rint(inputs * prefix_hit).astype(np.int64)
    elif any(recorded.hashes):
        seen_tokens = np.array(_seen_blocks(recorded.hashes, order)) * HASH_BLOCK_TOKENS
        hits = np.minimum(seen_tokens, inputs - 1)
        warnings.append(
            f"By hash_ids, {hits.sum() / inputs.sum():.0%} of the prompt tokens were seen before. "
            "All count as cached, though a real cache evicts some; --prefix-hit sets the share."
        )
    return Trace(
        name=Path(path).name,
        arrival_s=(times - times[0]) * (scale / speedup),
        input_tokens=inputs,
        output_tokens=outputs,
        cached_tokens=np.minimum(hits, inputs - 1),
        notes=tuple(notes),
        warnings=tuple(warnings),
    )
