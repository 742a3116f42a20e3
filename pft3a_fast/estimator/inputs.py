"""Selects rows and columns of the estimator's X, and converts it to a frame or to tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from scipy.sparse import issparse
from sklearn.utils import check_array
from torch import Tensor, nn

from pft3a_fast.tables import convert_to_frame, find_columns
from pft3a_fast.wrapper import Batch


def is_frame(X: Any) -> bool:
    """Return whether `X` is a pandas or Polars frame, or an Arrow table."""
    return isinstance(X, pd.DataFrame) or (hasattr(X, "to_pandas") and hasattr(X, "columns"))


def count_rows(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def take_rows(X: Any, indices: slice | np.ndarray) -> Any:
    if isinstance(X, list | tuple) and not isinstance(indices, slice):
        return [X[index] for index in indices]
    if hasattr(X, "iloc"):
        return X.iloc[indices]
    return X.tocsr()[indices] if issparse(X) else X[indices]


def get_fitted_column_names(fitted: Any) -> list[str] | None:
    """Return the names of the columns that a model or a preprocessor was fitted on."""
    catboost_names = getattr(fitted, "feature_names_", None)
    return _filter_generated_names(getattr(fitted, "feature_names_in_", catboost_names))


def get_column_names(X: Any) -> list[str] | None:
    return _filter_generated_names(X.column_names if isinstance(X, pa.Table) else getattr(X, "columns", None))


def _filter_generated_names(names: Sequence[Any] | None) -> list[str] | None:
    """Return None for the names that libraries generate for an array: 0, 1, ... or Column_0, Column_1, ..."""
    if names is None or all(str(name).removeprefix("Column_") == str(index) for index, name in enumerate(names)):
        return None
    return list(map(str, names))


def select_columns(X: Any, names: list[str] | None) -> Any:
    """Return the columns `names` of a frame, in that order. Without names on both sides, return `X` unchanged."""
    X = X.to_pandas() if isinstance(X, pa.Table) else X
    if names is None or not hasattr(X, "columns"):
        return X
    actual_names = list(map(str, X.columns))
    if actual_names == names:
        return X
    indices = list(find_columns(names, actual_names).values())
    selected = X.iloc[:, indices] if isinstance(X, pd.DataFrame) else X[:, indices]
    selected.columns = [
        label if str(label) == name else name for label, name in zip(selected.columns, names, strict=True)
    ]
    return selected


def apply_preprocessor(preprocessor: Any, X: Any) -> Any:
    return X if preprocessor is None else getattr(preprocessor, "transform", preprocessor)(X)


def convert_to_backbone_frame(X: Any, min_row_count: int = 1) -> pd.DataFrame:
    if is_frame(X):
        return convert_to_frame(X)
    dense = X.toarray() if issparse(X) else X
    array = check_array(dense, dtype=None, ensure_all_finite=False, ensure_min_samples=min_row_count)
    return pd.DataFrame(array, copy=False)


def convert_to_batch(value: Any, model: nn.Module) -> Batch:
    """Return a call of `model`. A tuple holds its arguments, and any other `value` is its only argument."""
    float_dtypes = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    dtype = next(float_dtypes, torch.float32)
    if isinstance(value, tuple):
        return Batch.from_call(*(_convert_to_tensors(argument, dtype) for argument in value))
    return Batch.from_call(_convert_to_tensors(value, dtype, is_only_input=True))


def _convert_to_tensors(value: Any, dtype: torch.dtype, is_only_input: bool = False) -> Any:
    """Convert arrays to tensors of `dtype`. An integer array holds indices, unless it is the model's only input."""
    if isinstance(value, dict):
        return {name: _convert_to_tensors(item, dtype) for name, item in value.items()}
    value = value.toarray() if issparse(value) else value
    if isinstance(value, Tensor) or not (isinstance(value, np.ndarray | list) or hasattr(value, "columns")):
        return value
    if not is_only_input and np.asarray(value).dtype.kind in "iu":
        return torch.tensor(np.asarray(value, np.int64))
    return torch.tensor(check_array(value, ensure_all_finite=False, ensure_min_samples=0, order="C"), dtype=dtype)
