"""Encodes a table as the float32 matrix that a network takes."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from pft3a_fast.compat import table_models
from pft3a_fast.tables.column_encoders import CategoryColumn, NumberColumn
from pft3a_fast.tables.column_types import DEFAULT_MAX_LEVELS, ColumnType, compute_min_level_rows, infer_column_types
from pft3a_fast.tables.columns import find_columns, format_names
from pft3a_fast.tables.notation import Notation
from pft3a_fast.tables.number_parser import NumberParser
from pft3a_fast.utils.errors import InputError, Message, Option

LEFT_OUT_ADVICE: Message = (
    "To use one, derive numbers from it, such as a weekday, and list it as in ",
    Option("numeric", ["NAME"]),
)


class TableEncoder:
    """Standardizes numbers and one-hot encodes categories, in the training table's column order.

    Columns are matched by name. Identifiers, dates, lists and constants are left out; `left_out_` maps each such
    column to the reason.

    Args:
        categorical, numeric: Columns to read as that type, overriding inference.
        ignore: Columns to leave out.
        max_levels: The maximum number of levels per column that get their own feature.
        decimal: The decimal mark of numbers that are stored as text.
        missing: Texts or numbers that mark a missing cell.
    """

    columns_: list[NumberColumn | CategoryColumn]
    left_out_: dict[str, str]

    def __init__(
        self,
        categorical: Iterable[Any] = (),
        numeric: Iterable[Any] = (),
        ignore: Iterable[Any] = (),
        max_levels: int = DEFAULT_MAX_LEVELS,
        decimal: str | None = None,
        missing: Sequence[Any] = (),
    ) -> None:
        self.categorical = categorical
        self.numeric = numeric
        self.ignore = ignore
        self.max_levels = max_levels
        self.notation = Notation(decimal, missing)

    def fit(self, frame: pd.DataFrame, y: object = None) -> Self:
        column_types = infer_column_types(frame, notation=self.notation, **self._get_type_options())
        self.columns_ = []
        self.left_out_ = {}
        for (name, column), column_type in zip(frame.items(), column_types, strict=True):
            result = self._fit_column(column, column_type)
            if isinstance(result, ColumnType):
                self.left_out_[str(name)] = result.value
            else:
                self.columns_.append(result)
        if not self.columns_:
            reasons = format_names([f"{name} ({reason})" for name, reason in self.left_out_.items()])
            details = (f"{reasons}. ", *LEFT_OUT_ADVICE) if reasons else ("it has only the label",)
            raise InputError("the table has no column to learn from: ", *details)
        self._find_input_columns(frame)  # rejects duplicate names
        return self

    def _fit_column(self, column: pd.Series, column_type: ColumnType) -> NumberColumn | CategoryColumn | ColumnType:
        """Return the fitted column, or the type that explains why it yields no features."""
        if column_type.is_numeric:
            return NumberColumn.fit(column, self.notation) or ColumnType.CONSTANT
        if column_type is not ColumnType.CATEGORY:
            return column_type
        category = CategoryColumn.fit(column, self.notation, self.max_levels, compute_min_level_rows(len(column)))
        if len(category.feature_names) > 1:
            return category
        return ColumnType.IDENTIFIER if category.has_rare_feature else ColumnType.CONSTANT

    @property
    def has_rare_levels(self) -> bool:
        return any(isinstance(column, CategoryColumn) and column.has_rare_feature for column in self.columns_)

    def reselect_levels(self, frame: pd.DataFrame, is_selected: np.ndarray) -> None:
        """Choose the frequent levels again, from the rows of the training table `frame` in the mask `is_selected`.

        Levels are overrepresented in the rows that selected them. The other rows then give unbiased frequencies.
        """
        input_indices = self._find_input_columns(frame)
        min_level_rows = compute_min_level_rows(len(frame), is_selected.mean())
        for index, column in enumerate(self.columns_):
            if isinstance(column, CategoryColumn) and column.has_rare_feature:
                sample = frame.iloc[is_selected, input_indices[column.name]]
                levels = CategoryColumn.fit(sample, self.notation, self.max_levels, min_level_rows).levels
                self.columns_[index] = CategoryColumn(column.name, levels or column.levels, has_rare_feature=True)

    def _get_type_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("categorical", "numeric", "ignore", "max_levels")}

    def _find_input_columns(self, frame: pd.DataFrame) -> dict[str, int]:
        return find_columns(self.names, [str(name) for name in frame.columns])

    def with_notation(self, decimal: str | None, missing: Sequence[Any]) -> Self:
        """Return an encoder for a table with another decimal mark or additional missing-value markers."""
        decimal = decimal or self.notation.decimal
        encoder = copy.copy(self)
        encoder.notation = Notation(decimal, [*self.notation.missing, *Notation(decimal, missing).missing])
        return encoder

    @property
    def names(self) -> list[str]:
        """The columns that `transform` requires."""
        return [column.name for column in self.columns_]

    @property
    def one_hot_groups(self) -> list[list[int]]:
        """The feature indices of each categorical column."""
        spans = (span for column, span in self._iterate_spans() if isinstance(column, CategoryColumn))
        return [list(range(span.start, span.stop)) for span in spans]

    @property
    def numeric_columns(self) -> dict[int, NumberColumn]:
        """The numeric columns, by the feature index of their z-score. All other features are 0 or 1."""
        return {span.start: column for column, span in self._iterate_spans() if isinstance(column, NumberColumn)}

    @property
    def feature_count(self) -> int:
        return sum(len(column.feature_names) for column in self.columns_)

    def _iterate_spans(self) -> Iterator[tuple[NumberColumn | CategoryColumn, slice]]:
        start = 0
        for column in self.columns_:
            stop = start + len(column.feature_names)
            yield column, slice(start, stop)
            start = stop

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        return np.array([name for column in self.columns_ for name in column.feature_names], object)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Return float32 [rows, features]."""
        return self.encode(frame)[0]

    def fit_transform(self, frame: pd.DataFrame, y: object = None) -> np.ndarray:
        return self.fit(frame).transform(frame)

    def encode(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the features, and the mask [rows, columns] of known cells: not missing, rare or unseen."""
        input_indices = self._find_input_columns(frame)
        features = np.zeros((len(frame), self.feature_count), np.float32)
        is_known = np.empty((len(self.columns_), len(frame)), bool)
        for index, (column, span) in enumerate(self._iterate_spans()):
            input_column = frame[frame.columns[input_indices[column.name]]]
            is_known[index] = column.write_features(input_column, self.notation, features[:, span])
        return features, is_known.T

    def to_dict(self) -> dict[str, Any]:
        """Return the fitted state as JSON-serializable values."""
        return {
            "columns": [dataclasses.asdict(column) for column in self.columns_],
            "left_out": self.left_out_,
            "notation": dataclasses.asdict(self.notation),
        }

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        encoder = cls()
        encoder._load_fitted_state(state)
        return encoder

    def _load_fitted_state(self, state: Mapping[str, Any]) -> None:
        state = table_models.upgrade_encoder_state(state)
        self.notation = Notation(**state["notation"])
        self.columns_ = [_build_column(fields) for fields in state["columns"]]
        self.left_out_ = state["left_out"]

    def __copy__(self) -> Self:
        """Share the fitted columns, which the default copy would rebuild through `__setstate__`."""
        encoder = object.__new__(type(self))
        vars(encoder).update(vars(self))
        return encoder

    def __getstate__(self) -> dict[str, Any]:
        """Return plain values, so that a pickle names no internal class."""
        return {
            "options": self._get_type_options(),
            "notation": dataclasses.asdict(self.notation),
            "fitted": self.to_dict() if hasattr(self, "columns_") else None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = table_models.upgrade_encoder_pickle(state)
        TableEncoder.__init__(self, **state["options"], **state["notation"])
        if state["fitted"] is not None:
            self._load_fitted_state(state["fitted"])


def _build_column(fields: dict[str, Any]) -> NumberColumn | CategoryColumn:
    if "levels" in fields:
        return CategoryColumn(**fields)
    arguments: dict[str, Any] = fields | {"parser": NumberParser(**fields["parser"])}
    return NumberColumn(**arguments)
