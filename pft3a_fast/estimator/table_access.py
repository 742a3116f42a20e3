"""Reads, compares and edits the tables that a wrapped classifier may take, whatever their type."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from pft3a_fast import tables
from pft3a_fast.estimator.inputs import is_frame


class CellEdits(NamedTuple):
    """New values for some cells of one column."""

    row_indices: np.ndarray
    values: np.ndarray


def convert_to_table(X: Any) -> Any:
    """Return a pandas frame, a numeric 2-D array or a CSR matrix."""
    if _is_numeric_matrix(X):
        return X
    if issparse(X):
        return X.tocsr()
    if is_frame(X):
        return tables.convert_to_frame(X)
    cells = np.asarray(X, object)  # 1-D for documents or dicts
    return pd.DataFrame(cells).infer_objects() if cells.ndim == 2 else pd.Series(list(cells), dtype=object).to_frame()


def _is_numeric_matrix(X: Any) -> bool:
    return isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "biuf"


def hash_rows(table: Any) -> np.ndarray:
    """Return a pseudo-random key [n] that depends only on a row's cells and on how many equal rows precede it."""
    if issparse(table):
        table = table @ np.random.default_rng(0).random((table.shape[1], 1))
    hashes = pd.util.hash_pandas_object(pd.DataFrame(table), index=False, categorize=False).reset_index(drop=True)
    keys = pd.DataFrame({"hash": hashes, "occurrence": hashes.groupby(hashes).cumcount()})
    return pd.util.hash_pandas_object(keys, index=False).to_numpy()


def edit_cells(X: Any, edits: Mapping[int, CellEdits]) -> Any:
    """Return a copy of `X`, of the same type, with `edits` by column index. Every other cell keeps its exact value."""
    if not edits:
        return X
    if isinstance(X, pd.DataFrame):
        frame = X.copy()
        for index, (row_indices, values) in edits.items():
            cells = _copy_cells(X.iloc[:, index])
            cells[row_indices] = values
            frame.isetitem(index, cells)
        return frame
    if issparse(X):
        matrix = X.astype(_get_float_dtype(X.dtype)).tolil()
        for index, (row_indices, values) in edits.items():
            matrix[row_indices, np.full_like(row_indices, index)] = values
        return matrix.asformat(X.format)
    if hasattr(X, "with_columns"):  # Polars
        return X.with_columns(
            X[:, index].cast(float, strict=False).clone().scatter(*edit) for index, edit in edits.items()
        )
    array = np.array(X, _get_float_dtype(X.dtype) if _is_numeric_matrix(X) else object)
    for index, (row_indices, values) in edits.items():
        array[row_indices, index] = values
    return array


def _get_float_dtype(dtype: Any) -> type:
    return np.float32 if dtype == np.float32 else np.float64


def _copy_cells(column: pd.Series) -> np.ndarray:
    """Return a writable array that can hold fractions."""
    if column.dtype.kind in "iuf":
        return column.to_numpy(_get_float_dtype(column.dtype), copy=True, na_value=np.nan)
    return column.to_numpy(object, copy=True)


class TableKey:
    """A copy of a table that compares by value."""

    def __init__(self, X: Any) -> None:
        self._table = copy.deepcopy(convert_to_table(X))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TableKey):
            return NotImplemented
        left = self._table
        right = other._table
        if type(left) is not type(right) or left.shape != right.shape:
            return False
        if isinstance(left, np.ndarray):  # the first row usually decides
            return left[:1].tobytes() == right[:1].tobytes() and np.array_equal(left, right, equal_nan=True)
        return bool(left.equals(right) if isinstance(left, pd.DataFrame) else (left != right).nnz == 0)
