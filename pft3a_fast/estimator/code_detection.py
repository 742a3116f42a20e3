"""Finds the features of a wrapped classifier that may be category codes, which a repair must never rewrite."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from pft3a_fast.estimator.frame_layout import FrameLayout
from pft3a_fast.estimator.inputs import take_rows
from pft3a_fast.estimator.table_access import CellEdits, convert_to_table, edit_cells

type PredictProba = Callable[[Any], np.ndarray]

_PROBE_ROW_COUNT = 256
_MIN_PROBE_DISTANCE = 1000


def find_codes(layout: FrameLayout, features: np.ndarray, X: Any, predict_proba: PredictProba) -> np.ndarray:
    """Return a mask [features] for the source rows `X` and their `features`.

    It marks indicators, columns with two values, numbers stored as text or durations, for which the model may not
    accept a float, and integers that the model reads as categories.
    """
    is_code = np.ones(features.shape[1], bool)
    if issparse(X):
        return is_code
    X = take_rows(X, slice(_PROBE_ROW_COUNT))
    frame = pd.DataFrame(convert_to_table(X))
    expected = predict_proba(X)
    for index, column in enumerate(layout.numeric_columns):
        values = np.unique(features[np.isfinite(features[:, index]), index]).astype(np.float64)
        if len(values) > 2 and _stores_numbers(frame.iloc[:, column.index]):
            is_integer = (values == values.round()).all()
            is_code[index] = is_integer and _is_read_as_category(X, column.index, values, expected, predict_proba)
    return is_code


def _stores_numbers(column: pd.Series) -> bool:
    numeric_types = "integer", "floating", "mixed-integer-float", "decimal", "empty"
    return column.dtype.kind in "iuf" or pd.api.types.infer_dtype(column.to_numpy(object)) in numeric_types


def _is_read_as_category(
    X: Any, column_index: int, values: np.ndarray, expected: np.ndarray, predict_proba: PredictProba
) -> bool:
    """Return whether the model rejects a value above all `values`, or treats it like one below them."""

    def predict_with_value(value: float) -> np.ndarray | None:
        edits = CellEdits(np.arange(len(expected)), np.full(len(expected), value))
        # Each library raises its own error for an unknown category.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return predict_proba(edit_cells(X, {column_index: edits}))
        return None

    distance = _MIN_PROBE_DISTANCE + np.ptp(values)
    above = predict_with_value(values[-1] + distance)
    if above is None:
        return True
    below = predict_with_value(values[0] - distance)
    return below is not None and not np.allclose(above, expected) and np.allclose(above, below)
