"""Which columns of a CSV file are a model's input, its labels, or neither.

Headings decide, unless a column's values contradict its heading and the model has room for it.
Without headings a column is left out only if the model has no room for it, and its values show
what it is. Whatever that leaves open is refused.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from smidgen.errors import SmidgenError
from smidgen.samples.csv_file import Column, CsvFile

_PLAIN_LABEL = re.compile(r"(labels?|class|target|activity|gesture|category)([\W_]?id)?")
_LABEL = re.compile(rf"(.*[\W_])?{_PLAIN_LABEL.pattern}")
_TIME = re.compile(r"(time|timestamp|date|datetime|index)([\W_].*)?|unnamed: 0")
_MAYBE_LABEL = re.compile(r"y|output|state|fault|anomaly")
_MAYBE_TIME = re.compile(r"(t|ts|id|n|no|#|sample|seconds|ms|us|millis|micros)([\W_].*)?|.*time.*")
_DIGIT = re.compile(r"\d")
_QUANTITY = re.compile(r"[-+($\u20ac]*\d[\d.,']*(?![\d_])")
_ROWS_TO_SHOW_A_CLOCK = 16
"""Fewer rows of a measurement could rise throughout by chance."""
_RISING_SHARE = 0.9
"""Of a clock's steps. It may start again where recordings were joined."""


@dataclass(frozen=True)
class Roles:
    """The columns that feed the model, in order, and the one that holds classes."""

    inputs: list[Column]
    label: Column | None


def find_roles(file: CsvFile, widths: Collection[int], wanted: str) -> Roles:
    """The roles that leave one of `widths` as the number of inputs.

    Args:
        wanted: Those widths in words, for a refusal.
    """
    if misnamed := [column for column in file.columns if _is_measurement(file, column)]:
        with suppress(SmidgenError):
            return _roles(file, widths, wanted, inputs_anyway=misnamed)
    return _roles(file, widths, wanted, inputs_anyway=[])


def _roles(
    file: CsvFile, widths: Collection[int], wanted: str, inputs_anyway: Collection[Column]
) -> Roles:
    by_name = [column for column in file.columns if column not in inputs_anyway]
    named_labels = [column for column in by_name if _is_named(column, _LABEL)]
    if len(named_labels) > 1:
        raise SmidgenError(
            f"'{file.path}' has the label columns {_listed(named_labels)}", "keep only one of them"
        )
    label = next(iter(named_labels), None)
    others = [column for column in file.columns if column is not label]
    inputs = [column for column in others if column in inputs_anyway or _holds_values(column)]
    if len(inputs) not in widths and (clock := _clock_among(file, inputs)):
        inputs.remove(clock)
    if len(inputs) not in widths and not label and (label := _label_among(inputs, widths)):
        inputs.remove(label)
    if len(inputs) not in widths:
        raise SmidgenError(
            f"'{file.path}' has {len(inputs)} columns of values ({_listed(inputs)}), but {wanted}",
            "keep only the model's columns; one headed 'label' holds classes, and one headed "
            "'time' is left out, so give an input of such a name another heading",
        )
    unused = [column for column in others if column not in inputs and column is not label]
    words = [column for column in unused if not column.numeric and not _holds_times(column)]
    for column in unused:
        if column not in words:
            _require_times(file, column)
    return Roles(inputs, label or (words[0] if len(words) == 1 else None))


def _is_named(column: Column, name: re.Pattern[str]) -> bool:
    return any(name.fullmatch(heading.lower()) for heading in column.headings)


def _is_measurement(file: CsvFile, column: Column) -> bool:
    """Whether it is only named like times or labels, as `time_on_site` and `daily_activity` are."""
    like_times = _is_named(column, _TIME)
    like_labels = _is_named(column, _LABEL) and not _is_named(column, _PLAIN_LABEL)
    if not column.numeric or not (like_times or like_labels):
        return False
    try:
        values = file.numbers([column])[:, 0]
    except SmidgenError:  # a gap does no harm in a column that is left out
        return False
    whole = bool((values % 1 == 0).all())
    if like_labels:
        return not whole
    shuffled_row_numbers = whole and len(np.unique(values)) == len(values)
    steps = np.diff(values)
    return not shuffled_row_numbers and bool((steps >= 0).sum() < _RISING_SHARE * len(steps))


def _clock_among(file: CsvFile, columns: Sequence[Column]) -> Column | None:
    """A column of times or row numbers: it rises throughout, and stands first or is named so."""
    for column in columns:
        named = _is_named(column, _MAYBE_TIME)
        if named or (column.number == 1 and len(column.cells) >= _ROWS_TO_SHOW_A_CLOCK):
            steps = np.diff(file.numbers([column])[:, 0])
            if (steps >= 0 if named else steps > 0).all():
                return column
    return None


def _label_among(columns: Sequence[Column], widths: Collection[int]) -> Column | None:
    """The last column if it is named as an answer is, or an outer one that alone is whole."""
    whole = [column for column in columns if all(map(str.isdecimal, column.cells))]
    for last in columns[-1:]:
        # A recording's "y" is an axis, unless it holds whole numbers.
        beside_a_whole_sample = len(columns) == max(widths) + 1
        if _is_named(last, _MAYBE_LABEL) and (beside_a_whole_sample or whole == [last]):
            return last
    if len(whole) == 1 and not whole[0].headings and whole[0] in (columns[0], columns[-1]):
        return whole[0]
    return None


def _holds_values(column: Column) -> bool:
    """Numbers with units count too, so that they are refused rather than left out."""
    if column.numeric:
        return not _is_named(column, _TIME)
    return bool(_QUANTITY.match(column.cells[0])) and not _holds_times(column)


def _holds_times(column: Column) -> bool:
    return _is_named(column, _TIME) or bool(re.search(r"\d[-:/]\d|\d\.\d\d?\.\d", column.cells[0]))


def _require_times(file: CsvFile, column: Column) -> None:
    """A row of totals or means under the data shows by its name in this column."""
    for row, cell in enumerate(column.cells):
        if cell and not _DIGIT.search(cell):
            raise file.bad_cell(column, row, "which is no time or number")


def _listed(columns: Sequence[Column]) -> str:
    return ", ".join(map(str, columns[:8])) + (", ..." if columns[8:] else "")
