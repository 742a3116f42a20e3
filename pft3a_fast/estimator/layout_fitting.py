"""Decides which columns of a wrapped classifier's input the adapter monitors, and through which features."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from pft3a_fast import tables
from pft3a_fast.correction import MIN_SOURCE_ROWS
from pft3a_fast.estimator.frame_layout import FrameLayout
from pft3a_fast.estimator.monitored_columns import CategoricalColumn, Level, NumericColumn, count_levels
from pft3a_fast.estimator.table_access import convert_to_table, hash_rows
from pft3a_fast.tables import ColumnType, Notation, NumberParser

_MAX_FLAGGED_LEVEL_COUNT = 16  # per column
_MIN_FLAGGED_PROPORTION = 0.01  # in a column with more levels than that
_MAX_SPARSE_COLUMN_COUNT = 256
_MAX_SELECTION_ROW_COUNT = 1024
_MAX_SELECTION_PROPORTION = 0.25


class ColumnOptions(NamedTuple):
    """The estimator's parameters of the same names. Columns are given by name, which in an array is the index."""

    categorical: Sequence[str]
    numeric: Sequence[str]
    ignore: Sequence[str]
    notation: Notation
    dropped_indices: Sequence[int]  # of columns that the model does not read

    def find_indices(self, names: list[str]) -> dict[str, list[int]]:
        """Return the listed columns among `names`, by parameter name."""
        listed = {"categorical": self.categorical, "numeric": self.numeric, "ignore": self.ignore}
        indices = {
            key: list(tables.find_columns(value, names, required=False).values()) for key, value in listed.items()
        }
        indices["ignore"] += self.dropped_indices
        return indices


class SourceFeatures(NamedTuple):
    layout: FrameLayout
    features: np.ndarray  # [n, features]
    measured_indices: np.ndarray  # of the rows that had no part in selecting the features


def get_table_names(table: Any) -> list[str]:
    return list(map(str, getattr(table, "columns", range(table.shape[1]))))


def fit_source_layout(X: Any, options: ColumnOptions) -> SourceFeatures:
    """Type the columns of the source `X` as a backbone would, and read its features.

    The commonest of many levels are overrepresented in the rows that selected them, which would look like a shift.
    So some rows are set aside for selection, if there is any to do.
    """
    table = convert_to_table(X)
    if issparse(table):
        needs_selection = table.shape[1] > _MAX_SPARSE_COLUMN_COUNT
        selection_indices, measured_indices = _split_rows(table, needs_selection)
        layout = _fit_sparse_layout(table[selection_indices], options)
        return SourceFeatures(layout, layout.read_features(table), measured_indices)

    frame = pd.DataFrame(table)
    names = get_table_names(frame)
    notation = options.notation
    listed: dict[str, Any] = {
        key: [names[index] for index in indices] for key, indices in options.find_indices(names).items()
    }
    column_types = tables.infer_column_types(frame, **listed, notation=notation)
    numeric_columns = [
        NumericColumn(index, names[index], NumberParser.fit(frame.iloc[:, index], notation))
        for index, column_type in enumerate(column_types)
        if column_type.is_numeric
    ]
    level_counts = {
        index: count_levels(frame.iloc[:, index], notation)
        for index, column_type in enumerate(column_types)
        if column_type is ColumnType.CATEGORY
    }
    needs_selection = any(len(counts) > _MAX_FLAGGED_LEVEL_COUNT for counts in level_counts.values())
    is_used = [column_type.is_used for column_type in column_types]
    selection_indices, measured_indices = _split_rows(frame.iloc[:, is_used], needs_selection)
    categorical_columns = []
    leave_one_out_columns = []  # a level with one source row is unseen for that row
    for index, counts in level_counts.items():
        repeated_levels = [level for level, count in counts.items() if count > 1]
        flagged_levels = repeated_levels
        if len(counts) > _MAX_FLAGGED_LEVEL_COUNT:
            flagged_levels = _select_common_levels(frame.iloc[selection_indices, index], notation)
        column = CategoricalColumn(index, names[index], flagged_levels, list(counts))
        categorical_columns.append(column)
        leave_one_out_columns.append(dataclasses.replace(column, source_levels=repeated_levels))
    layout = FrameLayout(len(names), numeric_columns, categorical_columns, notation)
    leave_one_out_layout = dataclasses.replace(layout, categorical_columns=leave_one_out_columns)
    return SourceFeatures(layout, leave_one_out_layout.read_features(table), measured_indices)


def fit_stream_layout(X: Any, options: ColumnOptions) -> FrameLayout:
    """Without a source, monitor the columns that have a numeric dtype. One call is too small to infer other types."""
    table = convert_to_table(X)
    if issparse(table):
        return _fit_sparse_layout(table, options)
    names = get_table_names(table)
    listed = options.find_indices(names)
    indices = {index for index, dtype in enumerate(pd.DataFrame(table).dtypes) if dtype.kind in "biuf"}
    indices = indices.union(listed["numeric"]).difference(listed["categorical"], listed["ignore"])
    return FrameLayout(
        len(names), [NumericColumn(index, names[index]) for index in sorted(indices)], [], options.notation
    )


def _fit_sparse_layout(matrix: Any, options: ColumnOptions) -> FrameLayout:
    """Monitor the densest columns."""
    names = get_table_names(matrix)
    order = np.argsort(-np.ravel((matrix != 0).sum(0)), kind="stable")
    indices = order[~np.isin(order, options.find_indices(names)["ignore"])][:_MAX_SPARSE_COLUMN_COUNT]
    columns = [NumericColumn(index, names[index]) for index in sorted(indices.tolist())]
    return FrameLayout(len(names), columns, [], options.notation)


def _split_rows(table: Any, needs_selection: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows for selection and those for measurement. The split does not depend on the order of the rows."""
    row_count = table.shape[0]
    indices = np.arange(row_count)
    if not needs_selection:
        return indices[:0], indices
    count = min(int(_MAX_SELECTION_PROPORTION * row_count), _MAX_SELECTION_ROW_COUNT, row_count - MIN_SOURCE_ROWS)
    selection_indices = hash_rows(table).argsort()[: max(count, 0)]
    return selection_indices, np.delete(indices, selection_indices)


def _select_common_levels(column: pd.Series, notation: Notation) -> list[Level]:
    min_count = max(2, _MIN_FLAGGED_PROPORTION * len(column))
    return [
        level
        for level, count in count_levels(column, notation).most_common(_MAX_FLAGGED_LEVEL_COUNT)
        if count >= min_count
    ]
