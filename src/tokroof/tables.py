"""Delimited tables as spreadsheets and people save them."""

import csv
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from tokroof.errors import InputError

MAX_TITLE_LINES = 30
_SAMPLED_ROWS = 2000
_NOT_STATED = {"", "-", "n/a", "#n/a", "na", "null", "none"}
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}
_DECIMAL = {mark: re.compile(rf"[-+]?[\d.,]*\d\{mark}\d+(e[-+]?\d+)?", re.I) for mark in ",."}


def column_key(title: str) -> str:
    """A header without its case, spaces and punctuation: `Input Tokens` is `inputtokens`."""
    return re.sub(r"[\W_]+", "", title.lower())


@dataclass(frozen=True, slots=True)
class Row:
    """One line of a table. Columns are found by `column_key`, so any spelling serves."""

    table: "Table"
    line: int
    cells: list[str]

    def error(self, cause: str) -> InputError:
        """An error that names this row."""
        return InputError(f"{self.table.name}, line {self.line}: {cause}")

    def text(self, column: str) -> str:
        """The cell, or "" where the column is absent or the cell says nothing."""
        index = self.table.index(column)
        cell = self.cells[index].strip() if index is not None and index < len(self.cells) else ""
        return "" if cell.lower() in _NOT_STATED else cell

    def number(self, column: str, *, whole: bool = False) -> float | None:
        """The cell as a finite number. `whole` says that 1,234 can only be a count."""
        cell = self.text(column)
        if not cell:
            return None
        plain = cell if cell.isdecimal() else self._plain(cell, column, whole)
        try:
            value = float(plain)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{column} is {cell[:40]!r}; write a number there.")
        return value

    def _plain(self, cell: str, column: str, whole: bool) -> str:
        cell = re.sub(r"[\s'\u2019$]", "", cell).replace("\u2212", "-")
        if "," in cell and "." in cell:
            group = "," if cell.rfind(",") < cell.rfind(".") else "."
            return cell.replace(group, "").replace(",", ".")
        mark = self.table.decimal_mark
        if _GROUPED[","].fullmatch(cell):
            if mark == "." or cell.count(",") > 1 or (whole and mark is None):
                return cell.replace(",", "")
            if mark is None:
                raise self.error(
                    f"{column} is {cell}, which could have a decimal comma or a thousands "
                    "separator; write decimals with a point and no separators."
                )
        if _GROUPED["."].fullmatch(cell):
            counted = whole and mark is None and self.table.delimiter != ","
            if mark == "," or cell.count(".") > 1 or counted:
                return cell.replace(".", "")
        return cell.replace(",", ".")


class Table:
    """A table with any common separator, under any title lines, with blank rows passed over.

    `needs` lists the required columns, each as its accepted names. They find the header.
    """

    def __init__(self, text: str, name: str, needs: Sequence[Collection[str]]) -> None:
        self.name, self._text = name, text
        self._header_line, self.delimiter, self.header = self._find_header(needs)
        keys = [column_key(title) for title in self.header]
        if twice := [key for key in keys if key and keys.count(key) > 1]:
            raise InputError(f"{name} has two columns named {twice[0]}; remove or rename one.")
        self._indexes: dict[str, int | None] = {key: i for i, key in enumerate(keys)}
        self.decimal_mark = self._find_decimal_mark()

    def index(self, column: str) -> int | None:
        """Where a column is, if the table has it."""
        if column not in self._indexes:
            self._indexes[column] = self._indexes.get(column_key(column))
        return self._indexes[column]

    def find(self, names: Collection[str]) -> str | None:
        """The first of these names that is a column."""
        return next((name for name in names if self.index(name) is not None), None)

    def __iter__(self) -> Iterator[Row]:
        lines = islice(self._lines(), self._header_line, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=False)
        width = len(self.header)
        try:
            for cells in reader:
                row = Row(self, self._header_line + reader.line_num, cells)
                if not "".join(cells).strip() or cells == self.header or cells[0][:1] == "#":
                    continue
                if "".join(cells[width:]).strip():
                    raise row.error(
                        f"it has {len(cells)} cells under {width} columns; quote any cell "
                        f"that holds {self.delimiter!r}."
                    )
                yield row
        except csv.Error as error:
            line = self._header_line + reader.line_num
            raise InputError(f"{self.name}, line {line}: {error}; check its quotes.") from error

    def _lines(self) -> Iterator[str]:
        return (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", self._text))

    def _find_header(self, needs: Sequence[Collection[str]]) -> tuple[int, str, list[str]]:
        missing = list(needs)
        for number, line in enumerate(islice(self._lines(), MAX_TITLE_LINES), start=1):
            for delimiter in ",;\t|":
                cells = next(
                    csv.reader([line[:20_000]], delimiter=delimiter, skipinitialspace=True)
                )
                keys = {column_key(cell) for cell in cells}
                absent = [names for names in needs if keys.isdisjoint(map(column_key, names))]
                if not absent:
                    return number, delimiter, cells
                missing = min(missing, absent, key=len)
        wanted = "; ".join(" or ".join(list(names)[:3]) for names in missing)
        raise InputError(f"{self.name} lacks a column; its header row must name: {wanted}.")

    def _find_decimal_mark(self) -> str | None:
        cells = {cell.strip() for row in islice(self, _SAMPLED_ROWS) for cell in row.cells}
        for mark in ",.":  # a comma first, since versions have points in any locale
            if any(_DECIMAL[mark].fullmatch(c) and not _GROUPED[mark].fullmatch(c) for c in cells):
                return mark
        return None
