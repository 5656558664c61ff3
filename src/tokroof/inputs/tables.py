"""Delimited tables as spreadsheets and people save them."""

import csv
import datetime
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from tokroof.errors import InputError

MAX_TITLE_LINES = 30
MAX_LINE_LETTERS = 2**20
_SAMPLED_ROWS = 2000
_NOT_STATED = {"", "-", "n/a", "#n/a", "na", "null", "none"}
_YES, _NO = ("1", "true", "yes", "y", "x"), ("0", "false", "no", "n")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ",."}
# A number that shows its decimal mark: 0,5 or 1.234,5, but neither 1,234 nor the date 24.5.2026.
_DECIMAL = {
    mark: re.compile(
        rf"(?![-+]?[1-9]\d{{0,2}}\{mark}\d{{3}}$)"
        rf"[-+]?(\d{{0,30}}|\d{{1,3}}(\{group}\d{{2,3}}){{1,9}})\{mark}\d+(e[-+]?\d+)?",
        re.I,
    )
    for mark, group in (",.", ".,")
}
# Currency signs, and the spaces or apostrophes that group thousands.
_DECORATION = re.compile(r"^(?:us)?\$\s?|\s?(?:\$|usd)$|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", re.I)
_FORMULA_ERROR = re.compile(r"#(n/a|\S{1,20}[!?]|#+)", re.I)  # #DIV/0!, in any language
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_SPREADSHEET_DAY_ZERO = datetime.date(1899, 12, 30)
_NUMERIC_DATE = re.compile(r"(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})(?:[T ,].*)?")
_MAX_DATE_LETTERS = 80
_MAX_HEADER_LETTERS = 20_000
# Appended to a table's lines. If it turns up inside a cell, a quote was left open.
_END_MARK = "#\0"


def column_key(title: str) -> str:
    """A header without its case, spaces and punctuation: `Input Tokens` is `inputtokens`."""
    return re.sub(r"[\W_]+", "", title.lower())


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _written_date(text: str) -> datetime.date | None:
    """A date such as `24 May 2026`. None unless the text itself settles day, month and year."""
    from dateutil.parser import parse

    # dateutil guesses the order and fills in missing parts, so ask twice with different guesses.
    try:
        one = parse(text, default=datetime.datetime(2000, 1, 1), dayfirst=False, ignoretz=True)
        other = parse(text, default=datetime.datetime(2004, 3, 3), dayfirst=True, ignoretz=True)
    except (ValueError, ArithmeticError):
        return None
    return one.date() if one.date() == other.date() else None


@dataclass(slots=True)  # Freezing it would treble the time to make a row.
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
        return "" if cell.lower() in _NOT_STATED else cell.replace("\xa0", " ")

    def number(self, column: str, *, whole: bool = False) -> float | None:
        """The cell as a finite number. `whole` says that 1,234 can only be a count."""
        cell = self.text(column)
        if not cell:
            return None
        # Only a point before exactly three digits can be a thousands separator.
        value = math.nan if cell[-4:-3] == "." else _float(cell)
        if math.isnan(value):
            value = _float(self._plain(cell, column, whole))
        if not math.isfinite(value):
            raise self.error(f"{column} is {cell[:40]!r}; write a number there.")
        return value

    def truth(self, column: str) -> bool | None:
        """The cell as yes or no."""
        cell = self.text(column).lower().removesuffix(".0")
        if cell and cell not in _YES + _NO:
            raise self.error(f"{column} is {self.text(column)[:40]!r}; write 0 or 1.")
        return cell in _YES if cell else None

    def _plain(self, cell: str, column: str, whole: bool) -> str:
        """The number without its currency sign and separators, and with a decimal point."""
        cell = cell.translate(_FULL_WIDTH)
        cell = _DECORATION.sub("", cell).replace("\u2212", "-")
        if "," in cell and "." in cell:
            mark, group = ".," if cell.rfind(",") < cell.rfind(".") else ",."
            well_formed = _DECIMAL[mark].fullmatch(cell)
            return cell.replace(group, "").replace(",", ".") if well_formed else ""
        decimal_mark = self.table.mark_of(column)
        if _GROUPED[","].fullmatch(cell):
            if decimal_mark == "." or cell.count(",") > 1 or (whole and decimal_mark is None):
                return cell.replace(",", "")
            if decimal_mark is None:
                raise self.error(
                    f"{column} is {cell}, which could have a decimal comma or a thousands "
                    "separator; write decimals with a point and no separators."
                )
        if _GROUPED["."].fullmatch(cell):
            counted = whole and decimal_mark is None and self.table.delimiter != ","
            if decimal_mark == "," or cell.count(".") > 1 or counted:
                return cell.replace(".", "")
        return cell.replace(",", ".")

    def date(self, column: str) -> datetime.date | None:
        """The cell as a day. 01/02/2026 is read only if the column shows which is the month."""
        cell = self.text(column)
        if not cell:
            return None
        if re.fullmatch(r"[3-6]\d{4}", cell):  # a spreadsheet's count of days, 1982 to 2091
            return _SPREADSHEET_DAY_ZERO + datetime.timedelta(int(cell))
        day = None
        if parts := _NUMERIC_DATE.fullmatch(cell):
            day = self._numeric_date(parts, column)
        elif cell.isdecimal():  # 20260524
            with suppress(ValueError):
                day = datetime.date.fromisoformat(cell)
        elif len(cell) <= _MAX_DATE_LETTERS:
            day = _written_date(cell)
        if day:
            return day
        raise self.error(f"{column} is {cell[:40]!r}; write a date as YYYY-MM-DD.")

    def _numeric_date(self, parts: re.Match[str], column: str) -> datetime.date | None:
        """A date of three numbers, in the order that its column shows. None if it doesn't exist."""
        first, separator, second, last = int(parts[1]), parts[2], int(parts[3]), int(parts[4])
        year, month, day = first, second, last
        if len(parts[1]) < 4:
            day_first = separator == "." or first == second or self.table.day_first(column)
            if day_first is None:
                raise self.error(
                    f"{column} is {parts[0][:40]}, which could have the day or month first; "
                    "write it as YYYY-MM-DD."
                )
            year = last if last > 99 else 2000 + last
            day, month = (first, second) if day_first else (second, first)
        with suppress(ValueError):
            return datetime.date(year, month, day)
        return None


class Table:
    """A table with any common separator, under any title lines, with blank rows passed over.

    `needs` lists the accepted names of each required column. The header is the first line that
    has all of those columns.
    """

    def __init__(self, text: str, name: str, needs: Sequence[Collection[str]]) -> None:
        self.name, self._text = name, text
        self._header_line, self.delimiter, self.header = self._find_header(needs)
        keys = [column_key(title) for title in self.header]
        if twice := [key for key, count in Counter(keys).items() if key and count > 1]:
            raise InputError(f"{name} has two columns named {twice[0]}; remove or rename one.")
        self._indexes: dict[str, int | None] = {key: i for i, key in enumerate(keys)}
        self._marks = self._find_decimal_marks()
        self._day_first: dict[str, bool | None] = {}
        # One column can mislead (versions have points, lists have commas), so the columns vote.
        votes = Counter(self._marks.values())
        tied = "." if self.delimiter == "," else ","
        self.decimal_mark = max(votes, key=lambda mark: (votes[mark], mark == tied), default=None)

    def index(self, column: str) -> int | None:
        """Where a column is, if the table has it."""
        if column not in self._indexes:
            self._indexes[column] = self._indexes.get(column_key(column))
        return self._indexes[column]

    def find(self, names: Collection[str]) -> str | None:
        """The first of these names that is a column."""
        return next((name for name in names if self.index(name) is not None), None)

    def mark_of(self, column: str) -> str | None:
        """The column's decimal mark, or the table's if the column's cells don't show one."""
        return self._marks.get(self.index(column), self.decimal_mark)

    def day_first(self, column: str) -> bool | None:
        """Whether a column's dates start with the day. None unless a day over 12 shows it."""
        if column not in self._day_first:
            dates = filter(None, (_NUMERIC_DATE.fullmatch(row.text(column)) for row in self))
            pairs = [(int(date[1]), int(date[3])) for date in dates if len(date[1]) < 4]
            orders = {first > 12 for first, second in pairs if max(first, second) > 12}
            self._day_first[column] = orders.pop() if len(orders) == 1 else None
        return self._day_first[column]

    def __iter__(self) -> Iterator[Row]:
        lines = chain(islice(self._lines(), self._header_line, None), ["\n", _END_MARK])
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=False)
        header, width, line = self.header, len(self.header), self._header_line
        try:
            for cells in reader:
                row = Row(self, line + 1, cells)
                line = self._header_line + reader.line_num
                joined = "".join(cells)
                if joined.endswith("\n" + _END_MARK):
                    raise row.error("a quote is opened and never closed; close it.")
                if cells == header or not joined.strip().strip("-:=` "):
                    continue
                if cells[0][:1] == "#" and not (cells[1:] and _FORMULA_ERROR.fullmatch(cells[0])):
                    continue
                if len(cells) > width and "".join(cells[width:]).strip():
                    raise row.error(
                        f"it has {len(cells)} cells under {width} columns; quote any cell "
                        f"that holds {self.delimiter!r}."
                    )
                yield row
        except csv.Error as error:
            raise InputError(f"{self.name}, line {line + 1}: {error}; check its quotes.") from error

    def _lines(self) -> Iterator[str]:
        for match in re.finditer(r"[^\n]+\n?|\n", self._text):
            if len(line := match[0]) > MAX_LINE_LETTERS:
                raise InputError(
                    f"{self.name} has a line of over a million letters; is it a table?"
                )
            yield line

    def _find_header(self, needs: Sequence[Collection[str]]) -> tuple[int, str, list[str]]:
        missing = list(needs)
        for number, line in enumerate(islice(self._lines(), MAX_TITLE_LINES), start=1):
            for delimiter in ",;\t|":
                start = line[:_MAX_HEADER_LETTERS].replace("\r", "")
                cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True))
                keys = {column_key(cell) for cell in cells}
                absent = [names for names in needs if keys.isdisjoint(map(column_key, names))]
                if not absent:
                    return number, delimiter, cells
                missing = min(missing, absent, key=len)
        wanted = "; ".join(" or ".join(list(names)[:3]) for names in missing)
        raise InputError(f"{self.name} lacks a column; its header row must name: {wanted}.")

    def _find_decimal_marks(self) -> dict[int | None, str]:
        marks: dict[int | None, str] = {}
        for row in islice(self, _SAMPLED_ROWS):
            for index, cell in enumerate(row.cells):
                for mark in ",.":
                    unseen = mark in cell and index not in marks
                    if unseen and _DECIMAL[mark].fullmatch(_DECORATION.sub("", cell.strip())):
                        marks[index] = mark
        return marks
