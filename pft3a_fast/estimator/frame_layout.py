"""Maps a wrapped classifier's input to the matrix that the adapter monitors, and repaired cells back."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from pft3a_fast.estimator.monitored_columns import CategoricalColumn, NumericColumn
from pft3a_fast.estimator.table_access import CellEdits, convert_to_table
from pft3a_fast.tables import Notation, NumberParser


@dataclasses.dataclass(frozen=True)
class FrameLayout:
    """The features are the numeric columns, followed by the indicators of the categorical ones."""

    input_column_count: int
    numeric_columns: list[NumericColumn]
    categorical_columns: list[CategoricalColumn]
    notation: Notation

    @functools.cached_property
    def feature_names(self) -> list[str]:
        indicator_names = [name for column in self.categorical_columns for name in column.feature_names]
        return [column.name for column in self.numeric_columns] + indicator_names

    @functools.cached_property
    def _numeric_indices(self) -> np.ndarray:
        return np.array([column.index for column in self.numeric_columns], np.intp)

    def iterate_categorical_features(self) -> Iterator[tuple[CategoricalColumn, slice]]:
        start = len(self.numeric_columns)
        for column in self.categorical_columns:
            stop = start + len(column.feature_names)
            yield column, slice(start, stop)
            start = stop

    def read_features(self, X: Any) -> np.ndarray:
        """Return float32 [n, features]."""
        table = convert_to_table(X)
        if table.shape[1] != self.input_column_count:
            raise ValueError(f"X must have {self.input_column_count} columns, got {table.shape[1]}")
        if issparse(table):
            return self._convert_matrix(table[:, self._numeric_indices].toarray())
        if isinstance(table, np.ndarray) and not self.categorical_columns:
            return self._convert_matrix(table.take(self._numeric_indices, 1))
        frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
        columns = [column for _, column in frame.items()]
        features = np.zeros((len(frame), len(self.feature_names)), np.float32)
        for index, numeric in enumerate(self.numeric_columns):
            features[:, index] = numeric.parse_values(columns[numeric.index], self.notation)
        for categorical, span in self.iterate_categorical_features():
            categorical.write_features(columns[categorical.index], self.notation, features[:, span])
        return features

    def _convert_matrix(self, matrix: np.ndarray) -> np.ndarray:
        features = np.ascontiguousarray(matrix, np.float32)
        if self.notation.missing:
            features[np.isin(features, self.notation.marker_values.astype(np.float32))] = np.nan
        return features

    def find_edits(self, features: np.ndarray, repaired: np.ndarray) -> dict[int, CellEdits]:
        """Return the cells in which `repaired` differs from `features`, by index of the input column."""
        if repaired is features:
            return {}
        is_changed = ((repaired != features) & ~np.isnan(repaired))[:, : len(self.numeric_columns)]
        edits = {}
        for index in np.flatnonzero(is_changed.any(0)):
            row_indices = np.flatnonzero(is_changed[:, index])
            edits[self.numeric_columns[index].index] = CellEdits(
                row_indices, repaired[row_indices, index].astype(float)
            )
        return edits

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        numeric_columns = [
            NumericColumn(**column | {"parser": NumberParser(**column["parser"])})
            for column in state["numeric_columns"]
        ]
        categorical_columns = [CategoricalColumn(**column) for column in state["categorical_columns"]]
        return cls(state["input_column_count"], numeric_columns, categorical_columns, Notation(**state["notation"]))
