"""Reading measurement tables, with what was asked kept apart from what was measured."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokroof.core.specs.deployment import Deployment
from tokroof.core.specs.load import Load
from tokroof.core.specs.model import Model
from tokroof.core.specs.setup import Setup, table_columns
from tokroof.engines.resolve import deploy
from tokroof.errors import InputError
from tokroof.inputs.files import StrPath, read_text
from tokroof.inputs.models.catalog import find_builtin
from tokroof.inputs.models.load import load_model
from tokroof.inputs.profiles import Profile
from tokroof.inputs.tables import Row, Table
from tokroof.units import MIB

# A table's column, and the field of an estimate that predicts it.
METRICS = {"ttft_ms": "ttft_ms", "tpot_ms": "tpot_ms", "output_tok_s": "total_tok_s"}
MAX_TABLE_BYTES, MAX_TABLE_LINES = 64 * MIB, 100_000
_MEASURED = (*METRICS, "ttft_p99_ms", "tpot_p99_ms")
_NEEDS = [("model", "config"), ("gpu",), ("input_tokens",), ("output_tokens",)]


@dataclass(frozen=True)
class Measurement:
    """One row. Only `question` leads to the predictor, and it reads no measured value or remark."""

    row: Row
    source: str
    measured: dict[str, float]
    models: "ModelFolder"

    @property
    def mode(self) -> str:
        """static, closed, open or offline."""
        return self.row.text("mode").lower() or (
            "open" if self.row.text("request_rate") else "closed"
        )

    def question(self, profile: Profile | None = None) -> tuple[Deployment, Load]:
        """What was run. It raises `InputError` where the row can't be answered."""
        row = self.row
        cells = {name: _cell(row, name, kind.holds) for name, kind in table_columns().items()}
        stated = {name: value for name, value in cells.items() if value is not None}
        setup = Setup(engine_date=_date(row), profile=profile, **stated)
        return deploy(self.models.find(row), row.text("gpu"), setup), self._load()

    def _load(self) -> Load:
        row = self.row
        users, requests = count(row, "concurrency"), count(row, "requests")
        arrivals = row.text("arrivals").lower().replace("constant", "even") or "poisson"
        kinds: dict[str, dict[str, Any]] = {
            "static": {"batch": users},
            # Queued at a server, unlike a static batch, which some engines run in process.
            "offline": {"users": requests or users, "requests": requests or users},
            "closed": {"users": users, "requests": requests},
            "open": {
                "rate": row.number("request_rate"),
                "requests": requests,
                "arrivals": arrivals,
            },
        }
        if self.mode not in kinds:
            raise row.error(f"mode is {self.mode!r}; write one of {', '.join(kinds)}.")
        lengths = count(row, "input_tokens"), count(row, "output_tokens")
        if (
            next(iter(kinds[self.mode].values())) is None
            or lengths[0] is None
            or lengths[1] is None
        ):
            raise row.error(
                "it lacks its lengths, or its concurrency, requests or rate; fill them."
            )
        return Load(
            input_tokens=lengths[0] or 1,  # llama-bench writes 0 for its one start token
            output_tokens=lengths[1] or 1,
            context_tokens=count(row, "context_tokens") or 0,
            **kinds[self.mode],
        )


class ModelFolder:
    """The configs that rows name. A row that names none takes the built-in model."""

    def __init__(self, folder: StrPath | None) -> None:
        if folder is not None and not Path(folder).is_dir():
            raise InputError(f"{folder} is no folder; give --configs the folder of config files.")
        self._folder = folder
        self._read = functools.cache(load_model)

    def find(self, row: Row) -> Model:
        """The model of a row."""
        if self._folder is None or not row.text("config"):
            return find_builtin(row.text("model"))
        return self._read(Path(self._folder, row.text("config")))


def count(row: Row, column: str) -> int | None:
    """A cell as a whole number. Means are rounded."""
    value = row.number(column, whole=True)
    return None if value is None else round(value)


def _cell(row: Row, column: str, holds: type) -> Any:
    """A cell as a value of this type, or None if it is empty."""
    if holds is str:
        return row.text(column) or None
    if holds is bool:
        return row.truth(column)
    return count(row, column) if holds is int else row.number(column)


def _date(row: Row) -> str | None:
    """A day however it is written. Anything else, such as a year or a month, stays as it is."""
    with contextlib.suppress(InputError):
        if day := row.date("date"):
            return day.isoformat()
    return row.text("date") or None


def table_files(paths: Iterable[StrPath]) -> list[Path]:
    """The files named, with each folder standing for the CSV files in it."""
    files = []
    for path in map(Path, paths):
        found = sorted(path.glob("*.csv")) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no .csv file; name the folder of measurement tables.")
        files += found
    return files


def read_measurements(paths: Iterable[StrPath], configs: StrPath | None) -> list[Measurement]:
    """Every row of these tables."""
    models = ModelFolder(configs)
    rows = []
    for path in table_files(paths):
        for row in Table(read_text(path, MAX_TABLE_BYTES, MAX_TABLE_LINES), str(path), _NEEDS):
            if not any(map(row.text, ("model", "config", "gpu"))):
                raise row.error("it names no model or GPU; remove a row of totals or units.")
            measured = {
                name: value for name in _MEASURED if (value := row.number(name)) is not None
            }
            for name, value in measured.items():
                if value <= 0:
                    raise row.error(f"{name} is {value:g}; write a positive number, or nothing.")
            rows.append(Measurement(row, row.text("source") or path.stem, measured, models))
    if not rows:
        raise InputError("The tables have no rows; add a measurement under the header.")
    return rows
