"""Converts a column of any dtype to float64, or raises an error that names the cell and a remedy."""

import dataclasses
import math
import re
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pft3a_fast.tables import cells, quantities
from pft3a_fast.tables.notation import AMBIGUOUS_POINT_ADVICE, INTEGER_OR_GROUPED_PATTERN, Notation
from pft3a_fast.utils.errors import InputError, Message, Option

DURATION_PATTERN = re.compile(r"(?=.)(?:(-?[0-9]+) days?,? ?\+?)?(?:([0-9]+):([0-9]{2}):([0-9]{2}(?:\.[0-9]+)?))?")

_SECONDS_PER_DURATION_GROUP = (86400, 3600, 60, 1)
_DURATION_SAMPLE_ROWS = 100
_MAX_SUGGESTED_MARKERS = 12
_MISSING_WORD_ARRAY = pa.array(cells.MISSING_WORDS)


@dataclasses.dataclass(frozen=True)
class NumberParser:
    """The format of one numeric column, as inferred from the training table."""

    is_duration: bool = False
    unit: str = ""  # the currency, percent sign or suffix of its cells

    @classmethod
    def fit(cls, column: pd.Series, notation: Notation) -> Self:
        column = notation.normalize_column(column)
        if _cast_numbers(column) is not None:
            return cls()
        if _has_durations(column):
            return cls(is_duration=True)
        return cls(unit=quantities.infer_unit(cells.count_texts(column)))

    def parse_column(self, column: pd.Series, notation: Notation) -> np.ndarray:
        """Return float64 [n], with NaN for missing cells and durations in seconds.

        A cell may omit `unit`, unless that is a percentage or a multiplier. Without `unit`, one currency is accepted.
        """
        normalized = notation.normalize_column(column, is_numeric=True)
        if self.is_duration:
            return _parse_durations(normalized)
        if not quantities.is_scaled(self.unit) and (cast_values := _cast_numbers(normalized)) is not None:
            return cast_values
        codes, texts = cells.factorize_texts(normalized)
        unit = self.unit or _find_currency(texts)
        values = [_parse_text(text, unit, notation.decimal) for text in texts]
        if None in values:
            is_invalid = np.array([value is None for value in values])[codes]
            raise InputError(
                f"column {column.name!r} must hold numbers{f' in {unit!r}' if unit else ''}, but ",
                *describe_invalid_numbers(column, is_invalid, unit, notation.decimal),
            )
        if notation.decimal is None and quantities.may_have_decimal_comma(unit):
            _reject_ambiguous_points(column, texts)
        result = np.array(values, np.float64)
        result[np.isin(result, notation.marker_values)] = np.nan  # as in "-999 kg"
        return result[codes]


def has_only_plain_numbers(column: pd.Series) -> bool:
    """Return whether every cell is a number or missing. Booleans and codes with leading zeros are not numbers."""
    if _cast_numbers(column) is None and None in map(cells.parse_plain_number, cells.factorize_texts(column)[1]):
        return False
    return not column.astype(cells.TEXT_DTYPE).str.contains(r"(?i)^\s*(?:0[0-9]+|true|false)\s*$").any()


def _has_durations(column: pd.Series) -> bool:
    if column.dtype.kind != "O":
        return column.dtype.kind == "m"
    sample = column.dropna().head(_DURATION_SAMPLE_ROWS)
    return any(DURATION_PATTERN.fullmatch(cells.normalize_cell(cell)) for cell in sample)


def _cast_numbers(column: pd.Series) -> np.ndarray | None:
    """The vectorized path. Return None if the column needs parsing cell by cell."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    texts = pc.ascii_trim_whitespace(pa.array(column))
    is_missing = pc.is_in(pc.ascii_lower(texts), _MISSING_WORD_ARRAY)
    try:
        return np.asarray(pc.if_else(is_missing, None, texts).cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _find_currency(texts: list[str]) -> str:
    unit = quantities.infer_unit(dict.fromkeys(texts, 1))
    return unit if quantities.is_currency(unit) else ""


def _parse_text(text: str, unit: str, decimal: str | None) -> float | None:
    """Return None if `text` is not a number in `unit`."""
    value = cells.parse_plain_number(text)
    if value is None:
        quantity = quantities.split_quantity(text)
        if quantity is None or quantity.unit not in ("", unit):
            return None
        value = quantity.parse_value(decimal)
        if quantity.unit:
            return value
    is_ambiguous = value and math.isfinite(value) and quantities.is_scaled(unit)  # 0 is the same on every scale
    return None if is_ambiguous else value


def _reject_ambiguous_points(column: pd.Series, texts: list[str]) -> None:
    """1.234 € is ambiguous, unless another cell is valid only with a decimal point."""
    if all(re.match(INTEGER_OR_GROUPED_PATTERN, text) for text in texts):
        for text in filter(re.compile(r"\d\.\d").search, texts):
            raise InputError(f"column {column.name!r} holds {text!r}, which is ambiguous. ", *AMBIGUOUS_POINT_ADVICE)


def _parse_durations(column: pd.Series) -> np.ndarray:
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    codes, texts = cells.factorize_texts(column)
    seconds = np.full(len(texts), np.nan)
    is_invalid = np.zeros(len(texts), bool)
    for index, text in enumerate(texts):
        if match := DURATION_PATTERN.fullmatch(text):
            seconds[index] = np.dot([float(group or 0) for group in match.groups()], _SECONDS_PER_DURATION_GROUP)
        else:
            is_invalid[index] = not cells.is_missing_word(text)
    if is_invalid.any():
        raise InputError(
            f"column {column.name!r} must hold durations such as '2 days 01:30:00', but ",
            *_describe_invalid_cells(column[is_invalid[codes]], "Write a duration there"),
        )
    return seconds[codes]


def describe_invalid_numbers(column: pd.Series, is_invalid: np.ndarray, unit: str, decimal: str | None) -> Message:
    """Name the first cell in the mask `is_invalid` [n], and a remedy."""
    invalid_cells = column[is_invalid]
    quantity = quantities.split_quantity(cells.normalize_cell(invalid_cells.iloc[0]))
    if quantity and quantity.unit != unit and (quantity.unit or quantities.is_scaled(unit)):
        remedy = f"Convert it to {unit!r} and write that unit" if unit else "Convert it to the column's own unit"
        return _describe_invalid_cells(invalid_cells, remedy if unit else f"{remedy} and remove {quantity.unit!r}")
    marks = [mark for mark in _find_valid_decimals(column) if mark != decimal] if quantity else []
    if not marks:
        return _describe_invalid_cells(invalid_cells, "Write a number there")
    alternative = (" or ", Option("decimal", marks[1])) if len(marks) > 1 else ()
    message = _describe_invalid_cells(invalid_cells, "If that is a number, name its decimal mark: ")
    return *message, Option("decimal", marks[0]), *alternative


def _find_valid_decimals(column: pd.Series) -> list[str]:
    """Return the decimal marks under which every formatted number in `column` is valid."""
    candidates = list(filter(None, map(quantities.split_quantity, cells.count_texts(column))))
    return [mark for mark in ",." if all(quantity.parse_value(mark) is not None for quantity in candidates)]


def _describe_invalid_cells(invalid_cells: pd.Series, remedy: str) -> Message:
    texts = [str(cell).strip() for cell in invalid_cells.unique()[:_MAX_SUGGESTED_MARKERS]]
    description = f"row {invalid_cells.index[0]} holds {texts[0][:60]!r}. {remedy}"
    # A text with a digit may hold a value, unless it is a spreadsheet error such as #DIV/0!.
    markers = [text for text in texts if text.startswith("#") or not re.search(r"\d", text)]
    if texts[0] not in markers:
        return (description,)
    return description, ", or read it as an empty cell with ", Option("missing", markers)
