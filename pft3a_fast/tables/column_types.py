"""Infers the type of each column from a training table, for backbones and wrapped classifiers alike."""

import enum
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from pft3a_fast.tables import cells, quantities
from pft3a_fast.tables.columns import find_columns
from pft3a_fast.tables.notation import Notation
from pft3a_fast.tables.number_parser import (
    DURATION_PATTERN,
    NumberParser,
    describe_invalid_numbers,
    has_only_plain_numbers,
)
from pft3a_fast.utils.errors import InputError, Option

DEFAULT_MAX_LEVELS = 100

_MAX_CODE_VALUES = 12  # up to this many distinct integers may be category codes
# Numbers with more distinct words than this, in a larger proportion of the rows, are codes such as 428 and V27.
_MAX_STRAY_WORDS = 5
_MAX_STRAY_PROPORTION = 0.2
_MIN_DATE_PROPORTION = 0.9
_MAX_ZERO_PADDED_PROPORTION = 0.01  # in a column that also has fractions
_MIN_EXPECTED_COLLISIONS = 40  # a measurement with this many expected equal pairs has at least one
_TIMESTAMP_RANGES = (30_000, 60_000), (6e8, 2.5e9), (6e11, 2.5e12)  # spreadsheet days; Unix seconds and milliseconds

_ID_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(id|key|no)|^(index)?|^unnamed: \d+|^__index_level_\d+__)$|[a-z]I[Dd]$")
_DATE_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])(date|day|time|timestamp|at))$|[a-z](Date|Day|Time|At)$")
_DATE_PATTERN = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Za-z]{3,9})\3\d{2,4})([T ].*)?|\d\d?:\d\d:\d\d.*"
)
_LETTER_CODE_PATTERN = re.compile(r"[0-9]+[A-Za-z]")  # such as 4G
_FRACTION_PATTERN = re.compile(r"\d[.,]\d")
_ZERO_PADDED_PATTERN = re.compile(r"0[0-9]+")


class ColumnType(enum.StrEnum):
    NUMBER = "number"
    DURATION = "duration"
    CATEGORY = "category"
    IDENTIFIER = "identifier"
    DATETIME = "date or time"
    CONSTANT = "constant"
    NESTED = "nested"
    IGNORED = "ignored"

    @property
    def is_numeric(self) -> bool:
        return self in (ColumnType.NUMBER, ColumnType.DURATION)

    @property
    def is_used(self) -> bool:
        """Whether a column of this type yields features."""
        return self.is_numeric or self is ColumnType.CATEGORY


def infer_column_types(
    frame: pd.DataFrame,
    *,
    categorical: Iterable[Any] = (),
    numeric: Iterable[Any] = (),
    ignore: Iterable[Any] = (),
    notation: Notation | None = None,
    max_levels: int = DEFAULT_MAX_LEVELS,
) -> list[ColumnType]:
    """Return the type of each column of `frame`. `categorical`, `numeric` and `ignore` override it by name.

    A column with more than `max_levels` distinct texts, and fewer than two rows for each, is an identifier.
    """
    actual_names = [str(name) for name in frame.columns]
    names_by_type = {ColumnType.CATEGORY: categorical, ColumnType.NUMBER: numeric, ColumnType.IGNORED: ignore}
    overrides: dict[int, ColumnType] = {}
    for column_type, names in names_by_type.items():
        expected_names = [names] if isinstance(names, str) else map(str, names)
        overrides |= dict.fromkeys(find_columns(expected_names, actual_names).values(), column_type)
    return [
        overrides.get(index) or _infer_column_type(column, notation or Notation(), max_levels)
        for index, (_, column) in enumerate(frame.items())
    ]


def compute_min_level_rows(row_count: int, sampled_proportion: float = 1.0) -> int:
    """Return the count from which a level gets its own feature, in a table of `row_count` rows or a sample of it."""
    return max(2, round(sampled_proportion * min(row_count // 100, 10)))


def _infer_column_type(raw_column: pd.Series, notation: Notation, max_levels: int) -> ColumnType:
    column = notation.normalize_column(raw_column)
    if column.dtype.kind == "m":
        return ColumnType.DURATION
    if column.dtype.kind == "M":
        return ColumnType.DATETIME
    if column.dtype.kind != "b" and not cells.is_categorical(column):
        if cells.is_nested(column):
            return ColumnType.NESTED
        if column.dtype.kind in "iuf" or has_only_plain_numbers(column):
            return _infer_numeric_type(column.name, NumberParser().parse_column(column, Notation()))
        if (text_type := _infer_text_type(column, raw_column, notation)) is not ColumnType.CATEGORY:
            return text_type
    return _infer_categorical_type(column, max_levels)


def _infer_categorical_type(column: pd.Series, max_levels: int) -> ColumnType:
    counts = cells.count_texts(column)
    has_frequent_level = max(counts.values(), default=0) >= compute_min_level_rows(len(column))
    if not has_frequent_level or len(counts) > max(len(column) / 2, max_levels):
        return ColumnType.IDENTIFIER
    return ColumnType.CONSTANT if len(counts) == 1 else ColumnType.CATEGORY


def _infer_numeric_type(name: object, values: np.ndarray) -> ColumnType:
    """A column without a string `name`, as in an array, is never an identifier or a date."""
    finite_values = values[np.isfinite(values)]
    if len(finite_values) == 0 or (len(finite_values) == len(values) and np.ptp(finite_values) == 0):
        return ColumnType.CONSTANT
    if not isinstance(name, str) or (finite_values != finite_values.round()).any():
        return ColumnType.NUMBER
    if _are_dates(name, finite_values):
        return ColumnType.DATETIME
    return ColumnType.IDENTIFIER if _are_identifiers(name, finite_values) else ColumnType.NUMBER


def _are_dates(name: str, values: np.ndarray) -> bool:
    """Match integers that start with yyyymmdd, and timestamps in a column that is named like a date."""
    is_in_timestamp_range = any(low < values.min() and values.max() < high for low, high in _TIMESTAMP_RANGES)
    if is_in_timestamp_range and _DATE_NAME_PATTERN.search(name):
        return True
    time_digit_count = max(0, len(str(int(values.max()))) - 8)
    dates = values // 10**time_digit_count
    year = dates // 10_000
    month = dates // 100 % 100
    day = dates % 100
    return bool(((year >= 1900) & (year <= 2100) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all())


def _are_identifiers(name: str, values: np.ndarray) -> bool:
    row_count = len(values)
    distinct_count = len(np.unique(values))
    if _ID_NAME_PATTERN.search(name):
        return distinct_count > max(row_count / 2, _MAX_CODE_VALUES)
    expected_collisions = row_count**2 / (2 * (np.ptp(values) + 1))
    return distinct_count == row_count and expected_collisions > _MIN_EXPECTED_COLLISIONS


def _compute_proportion(texts: Iterable[str], counts: Counter[str]) -> float:
    return sum(counts[text] for text in texts) / max(counts.total(), 1)


def _infer_text_type(column: pd.Series, raw_column: pd.Series, notation: Notation) -> ColumnType:
    counts = Counter({text: n for text, n in cells.count_texts(column).items() if not cells.is_missing_word(text)})
    duration_proportion = _compute_proportion(filter(DURATION_PATTERN.fullmatch, counts), counts)
    has_days = any("day" in text for text in counts)  # otherwise 01:30:00 may be a time of day
    if has_days and duration_proportion > 1 - _MAX_STRAY_PROPORTION:
        return ColumnType.DURATION
    if _compute_proportion(filter(_DATE_PATTERN.fullmatch, counts), counts) > _MIN_DATE_PROPORTION:
        return ColumnType.DATETIME
    unit = quantities.infer_unit(counts)
    words = _find_words(counts, unit)
    if _are_codes(counts, words, unit):
        return ColumnType.CATEGORY
    remedies = ". Otherwise pass ", Option("categorical", [column.name]), " or ", Option("ignore", [column.name])
    if words:
        codes, texts = cells.factorize_texts(column)
        is_word = np.array([text in words for text in texts])[codes]
        description = describe_invalid_numbers(raw_column, is_word, unit, notation.decimal)
        raise InputError(f"column {column.name!r} looks like numbers, but ", *description, *remedies)
    try:
        values = NumberParser(unit=unit).parse_column(raw_column, notation)
    except InputError as error:
        raise InputError(*error.args, *remedies) from None
    return _infer_numeric_type(None if unit else column.name, values)


def _find_words(counts: Counter[str], unit: str) -> set[str]:
    """Return the texts that are not numbers. Many distinct suffixes, as in addresses, are words rather than units."""
    parsed = {text: quantities.split_quantity(text) for text in counts if not cells.NUMBER_PATTERN.fullmatch(text)}
    units = {quantity.unit for quantity in parsed.values() if quantity}
    if len(units) > _MAX_STRAY_WORDS:
        units = {"", unit, *filter(quantities.is_currency, units)}
    return {text for text, quantity in parsed.items() if quantity is None or quantity.unit not in units}


def _has_common_unit(counts: Counter[str], unit: str) -> bool:
    """Return whether every text is a number in `unit` or without a unit."""
    if not unit or all(map(_LETTER_CODE_PATTERN.fullmatch, counts)):
        return False
    return all(quantity and quantity.unit in ("", unit) for quantity in map(quantities.split_quantity, counts))


def _are_codes(counts: Counter[str], words: set[str], unit: str) -> bool:
    """Return whether the texts are category levels, as opposed to numbers that may have some invalid cells."""
    if _has_common_unit(counts, unit):
        return False
    numerals = [text for text in counts if text not in words]
    has_fractions = any(map(_FRACTION_PATTERN.search, numerals))
    zero_padded_proportion = _compute_proportion(filter(_ZERO_PADDED_PATTERN.fullmatch, counts), counts)
    if zero_padded_proportion > (_MAX_ZERO_PADDED_PROPORTION if has_fractions else 0):
        return True
    is_measurement = has_fractions or len(numerals) > _MAX_CODE_VALUES
    if not is_measurement and all(re.search(r"\d|^(True|False)$", text) for text in words):
        return True  # such as 1, 2 and 3+
    if _compute_proportion(words, counts) <= _MAX_STRAY_PROPORTION:
        return False
    return not is_measurement or len(words) > _MAX_STRAY_WORDS or len(words) >= len(numerals)
