"""One CSV file as columns, however a logger, a person or a spreadsheet saved it."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smidgen.errors import SmidgenError

MAX_CSV_BYTES = 256 << 20

_MISSING = "", "nan", "na", "n/a", "#n/a"
_DELIMITERS = ("\t", ";", "|", ",")
"""A comma comes last, since beside any of the others it is a decimal mark."""
_PROBED_ROWS = 200
_NUMBER = re.compile(
    r"[-+]?(\d+([.,]\d{3})*([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII
)
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?$)")
"""But not a spreadsheet's #N/A or #DIV/0!."""
_SPACE = re.compile(r"\s")
_SPACED = re.compile(r"[-+]?\d{1,3}( \d{3})+([.,]\d*)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+")
"""A number whose marks may as well set off thousands."""


class _Row(NamedTuple):
    """Its cells are a tuple, since Python's collector stops going through those."""

    line: int
    cells: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Column:
    """One column of the rows that hold data.

    Attributes:
        number: Its place in the file, from 1.
        headings: The texts above it, such as a name and a unit.
        numeric: Whether most of its cells are numbers.
    """

    number: int
    headings: tuple[str, ...]
    cells: Sequence[str]
    numeric: bool

    def __str__(self) -> str:
        return f"'{self.headings[0]}'" if self.headings else f"column {self.number}"


@dataclass(frozen=True)
class CsvFile:
    """The data of a file, without its titles, comments, and empty rows and columns.

    Attributes:
        lines: Where in the file each row stands.
    """

    path: Path
    delimiter: str
    columns: list[Column]
    lines: list[int]

    @classmethod
    def read(cls, path: Path) -> CsvFile:
        lines = _lines_of(path)
        delimiter = _delimiter_of(lines)
        rows = _rows_of(path, lines, delimiter)
        numeric = _numeric_columns(rows)
        start = next((i for i, row in enumerate(rows) if _is_data(row, numeric, i == 0)), None)
        if not numeric or start is None:
            raise SmidgenError(
                f"'{path}' has no rows of numbers",
                "separate the values by commas, semicolons or tabs, and write them without units",
            )
        headings, damaged = _split_top(rows[:start], numeric)
        repeated = {row.cells for row in headings}  # a logger that restarts repeats them
        data = [row for row in (*damaged, *rows[start:]) if row.cells not in repeated]
        _require_one_width(path, data)
        columns = []
        for index, cells in enumerate(zip_longest(*(row.cells for row in data), fillvalue="")):
            above = (row.cells[index] for row in headings if index < len(row.cells))
            if any(cells):
                columns.append(Column(index + 1, (*filter(None, above),), cells, index in numeric))
        return cls(path, delimiter, columns, [row.line for row in data])

    def numbers(self, columns: Sequence[Column], *, gaps: bool = False) -> NDArray[np.float64]:
        """Those columns side by side. With `gaps`, a cell that marks a missing value is NaN."""
        decimal_comma = self._has_decimal_comma(columns)
        values = np.empty((len(self.lines), len(columns)))
        for index, column in enumerate(columns):
            cells = column.cells
            if decimal_comma:
                cells = [cell.replace(",", ".") for cell in cells]
            values[:, index] = _floats(cells)
            unusable = ~(np.abs(values[:, index]) <= np.finfo(np.float32).max)
            if gaps:
                unusable &= np.array([cell.lower() not in _MISSING for cell in cells])
            if unusable.any():
                raise self.bad_cell(column, int(unusable.argmax()), "which is no number")
        return values

    def bad_cell(self, column: Column, row: int, cause: str, remedy: str = "") -> SmidgenError:
        cell = column.cells[row]
        content = f"'{cell[:40]}' in {column}, {cause}" if cell else f"nothing in {column}"
        return SmidgenError(
            f"line {self.lines[row]:,} of '{self.path}' has {content}",
            remedy or "correct that cell, or remove the row",
        )

    def _has_decimal_comma(self, columns: Sequence[Column]) -> bool:
        """Refuses marks that could set off thousands, since that changes a value a thousandfold."""
        marked = {}
        for mark in ",.":
            holders = [column for column in columns if mark in "".join(column.cells)]
            if holders:
                marked[mark] = holders
        usual_mark = "," if self.delimiter == ";" else "."
        for mark, holders in marked.items():
            cells = (cell for column in holders for cell in column.cells if mark in cell)
            doubtful = mark != usual_mark and all(map(_GROUPED.fullmatch, cells))
            if doubtful or len(marked) > 1:
                row = next(i for i, cell in enumerate(holders[0].cells) if mark in cell)
                raise self.bad_cell(
                    holders[0],
                    row,
                    f"and it is not clear whether '{mark}' marks decimals or thousands here",
                    "save it with commas between values, decimal points, and no thousands marks",
                )
        return "," in marked


def _lines_of(path: Path) -> list[str]:
    if (size := path.stat().st_size) > MAX_CSV_BYTES:
        raise SmidgenError(
            f"'{path}' has {size:,} bytes, and the limit for a CSV file is {MAX_CSV_BYTES:,}",
            "use a part of it: a few hundred samples are enough for calibration",
        )
    text = path.read_text(encoding="utf-8-sig", errors="backslashreplace")
    if "\0" in text:
        raise SmidgenError(
            f"'{path}' is not UTF-8 text; it may be UTF-16 or a spreadsheet's own format",
            "save it as 'CSV UTF-8'",
        )
    return text.replace("\N{MINUS SIGN}", "-").splitlines(keepends=True)


def _delimiter_of(lines: Sequence[str]) -> str:
    """The first that stands in most of the last lines, outside quotes. Titles come before those."""
    probe = [re.sub(r'"[^"]*"', "0", line).strip(" \r\n") for line in lines[-_PROBED_ROWS:]]
    probe = [line for line in probe if re.search(r"\d", line)]
    for delimiter in _DELIMITERS:
        if 2 * sum(delimiter in line for line in probe) > len(probe):
            return delimiter
    all_numbers = all(_NUMBER.fullmatch(word) for line in probe[-1:] for word in line.split())
    return " " if all_numbers else ","


def _rows_of(path: Path, lines: Sequence[str], delimiter: str) -> list[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[_Row] = []
    try:
        for cells in reader:
            if _SPACE.search("".join(cells)):  # most rows have none, and files have many rows
                cells = [_tidy(cell) for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells and _COMMENT.match(cells[0]):
                if rows and _looks_like_data(rows[-1]):
                    continue
                # Above the data it may hold the headings, as NumPy writes them.
                cells[0] = cells[0].lstrip("# ") or "#"
                cells = cells[1:] if delimiter == " " and cells[0] == "#" else cells
            if cells:
                rows.append(_Row(reader.line_num, tuple(cells)))
    except csv.Error as error:
        raise SmidgenError(
            f"line {reader.line_num:,} of '{path}' cannot be read as CSV ({error})",
            "close each quotation mark, or save the file again",
        ) from error
    return rows


def _tidy(cell: str) -> str:
    """With plain, single spaces, and none between a number's thousands."""
    cell = " ".join(cell.split())
    return cell.replace(" ", "") if " " in cell and _SPACED.fullmatch(cell) else cell


def _looks_like_data(row: _Row) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in row.cells) >= len(row.cells)


def _numeric_columns(rows: Sequence[_Row]) -> set[int]:
    """Those that hold numbers in at least half of the last rows that have any."""
    found = [
        [index for index, cell in enumerate(row.cells) if _NUMBER.fullmatch(cell)]
        for row in rows[-_PROBED_ROWS:]
    ]
    counts = Counter(index for indices in found for index in indices)
    return {index for index, count in counts.items() if 2 * count >= sum(map(bool, found))}


def _numbers_in(row: _Row, numeric: set[int]) -> list[str]:
    return [c for index, c in enumerate(row.cells) if index in numeric and _NUMBER.fullmatch(c)]


def _counts_off(cells: Sequence[str]) -> bool:
    """Whether these are the headings 0, 1, 2 that pandas gives to columns without names."""
    return len(cells) > 2 and list(cells) == [str(index) for index in range(len(cells))]


def _is_data(row: _Row, numeric: set[int], first: bool) -> bool:
    numbers = _numbers_in(row, numeric)
    return len(numbers) == len(numeric) and not (first and _counts_off(numbers))


def _split_top(rows: Sequence[_Row], numeric: set[int]) -> tuple[list[_Row], list[_Row]]:
    """The rows above the first clean one: the headings, and data with a gap. Titles are dropped."""
    headings: list[_Row] = []
    damaged: list[_Row] = []
    for row in rows:
        numbers = _numbers_in(row, numeric)
        if numbers and not _counts_off(numbers):
            damaged.append(row)
        elif len(row.cells) > max(numeric):
            headings, damaged = [*headings, row], []
    return headings, [row for row in damaged if 2 * len(_numbers_in(row, numeric)) >= len(numeric)]


def _require_one_width(path: Path, rows: Sequence[_Row]) -> None:
    """A row with a cell too many has its values in the wrong columns."""
    [(usual, _)] = Counter(len(row.cells) for row in rows).most_common(1)
    for row in rows:
        if len(row.cells) > usual and any(map(_NUMBER.fullmatch, row.cells[usual:])):
            raise SmidgenError(
                f"line {row.line:,} of '{path}' has {len(row.cells)} values, and most have {usual}",
                "correct that row; with decimal commas, separate the values by semicolons",
            )


def _floats(cells: Sequence[str]) -> list[float]:
    """With NaN for each cell that is no number. Most columns have none, which is quicker."""
    try:
        return [*map(float, cells)]
    except ValueError:
        return [*map(_float_or_nan, cells)]


def _float_or_nan(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan
