"""A table's decimal mark and missing-value markers."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pft3a_fast.tables import cells
from pft3a_fast.utils.errors import InputError, Message, Option

# Regular expressions by decimal mark, for both `re` and Arrow.
SEPARATOR_PATTERNS = {".": "[,' \u00a0\u202f\u2019]", ",": "[.' \u00a0\u202f\u2019]"}
NUMBER_PATTERNS = {
    decimal: rf"^[-+]?([1-9]\d{{0,2}}({separator}\d{{3}})+|\d*)([{decimal}]\d+)?([eE][-+]?\d+)?$"
    for decimal, separator in SEPARATOR_PATTERNS.items()
}
INTEGER_OR_GROUPED_PATTERN = r"^\D*(\d{0,3}|[1-9]\d{0,2}\.\d{3})\D*$"  # valid under either decimal mark
AMBIGUOUS_POINT_ADVICE: Message = (
    "If the point separates thousands, pass ",
    Option("decimal", ","),
    ", and otherwise ",
    Option("decimal", "."),
)


@dataclasses.dataclass(frozen=True)
class Notation:
    decimal: str | None = None  # "." or ","; if set, the other mark may separate thousands
    missing: Sequence[Any] = ()  # markers of empty cells; a numeric marker matches by value, in any format or dtype

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.decimal!r}")
        markers = self.missing if pd.api.types.is_list_like(self.missing) else [self.missing]
        marker_texts = (self._format_cell(marker).strip() for marker in markers)
        object.__setattr__(self, "missing", tuple(dict.fromkeys(marker_texts)))

    @functools.cached_property
    def _marker_texts(self) -> pa.Array:
        return self._normalize_decimals(pa.array(self.missing, pa.string()))

    @functools.cached_property
    def marker_values(self) -> np.ndarray:
        """The numeric markers among `missing`, as float64."""
        return np.asarray(pc.drop_null(_cast_valid_numbers(self._marker_texts)))

    def normalize_column(self, column: pd.Series, is_numeric: bool = False) -> pd.Series:
        """Rewrite 1.234,5 or 1,234.5 as 1234.5, and replace missing-value markers with nulls.

        With `is_numeric` and a decimal comma, a cell with a decimal point raises an error.
        """
        if not (self.decimal or self.missing) or column.dtype.kind in "bmM" or cells.is_nested(column):
            return column
        if column.dtype.kind in "iuf":
            return self._mask_numeric_markers(column)
        raw_texts = self._format_column(column)
        texts = self._normalize_decimals(raw_texts)
        if self.missing:
            matches_value = pc.is_in(_cast_valid_numbers(texts), pa.array(self.marker_values))
            texts = pc.if_else(pc.or_(pc.is_in(texts, self._marker_texts), matches_value), None, texts)
        if is_numeric and self.decimal == ",":
            _reject_decimal_points(column, raw_texts, texts)
        result = pd.Series(texts, column.index, cells.TEXT_DTYPE, column.name)
        return result.astype("category") if cells.is_categorical(column) else result

    def _mask_numeric_markers(self, column: pd.Series) -> pd.Series:
        if column.dtype.kind == "f":  # compare in the column's precision: float32's 0.1 is not float64's
            values = column.to_numpy(na_value=np.nan)
            is_marker = np.isin(values, self.marker_values.astype(values.dtype))
            return pd.Series(np.where(is_marker, np.nan, values), column.index, name=column.name)
        is_marker = np.isin(column.to_numpy(np.float64, na_value=np.nan), self.marker_values)
        return column.convert_dtypes().mask(is_marker) if is_marker.any() else column

    def _format_cell(self, cell: Any) -> str:
        return str(cell).replace(".", self.decimal or ".") if isinstance(cell, numbers.Number) else str(cell)

    def _format_column(self, column: pd.Series) -> pa.Array:
        if not isinstance(column.dtype, pd.StringDtype):
            column = column.map(self._format_cell, na_action="ignore")
        return pc.utf8_trim_whitespace(pa.array(column.astype(cells.TEXT_DTYPE))).cast(pa.string())

    def _normalize_decimals(self, texts: pa.Array) -> pa.Array:
        if not self.decimal:
            return texts
        ungrouped = pc.replace_substring_regex(texts, SEPARATOR_PATTERNS[self.decimal], "")
        is_number = pc.match_substring_regex(texts, NUMBER_PATTERNS[self.decimal])
        return pc.if_else(is_number, pc.replace_substring(ungrouped, self.decimal, "."), texts)


def _reject_decimal_points(column: pd.Series, raw_texts: pa.Array, texts: pa.Array) -> None:
    is_fraction = pc.match_substring_regex(raw_texts, r"^[-+]?\d*\.\d+([eE][-+]?\d+)?$")
    has_decimal_point = pc.and_(is_fraction, pc.equal(texts, raw_texts))
    row_index = pc.index(has_decimal_point, True).as_py()
    if row_index >= 0:
        raise InputError(
            f"column {column.name!r} is read with a decimal comma, but row {column.index[row_index]} holds "
            f"{raw_texts[row_index].as_py()[:60]!r}. If this table has decimal points, pass ",
            Option("decimal", "."),
        )


def _cast_valid_numbers(texts: pa.Array) -> pa.Array:
    """Return float64, with null where the text is not a number."""
    is_number = pc.match_substring_regex(texts, f"^({cells.NUMBER_PATTERN.pattern})$", ignore_case=True)
    return pc.if_else(is_number, texts, None).cast(pa.float64())
