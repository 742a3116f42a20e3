"""Converts the output of a classifier's `predict_proba` to probabilities, in the order of the classes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from pft3a_fast.estimator.labels import check_class_count
from pft3a_fast.wrapper import ScoreKind

_ROUNDING_TOLERANCE = 1e-4


def convert_to_probabilities(output: Any, kind: ScoreKind, class_names: Sequence[np.ndarray]) -> np.ndarray:
    """Return float64 [n, K] whose rows sum to 1 or are NaN.

    `class_names` holds alternative names [K] for the classes, by which `output` may label its columns.
    """
    if isinstance(output, list) and output and isinstance(output[0], Mapping):  # as ONNX's ZipMap returns
        output = pd.DataFrame(output)
    scores = np.asarray(output)
    if scores.ndim == 1:
        scores = scores[:, None]
    class_count = len(class_names[0])
    if hasattr(output, "columns") and (indices := _match_columns(output.columns, class_names)) is not None:
        scores = scores[:, indices]
    if class_count == 2 and scores.shape[1:] == (1,):
        scores = _add_negative_class(scores, kind)
        if hasattr(output, "columns") and _is_named(output.columns, [names[0] for names in class_names]):
            scores = scores[:, ::-1]
    check_class_count(scores, class_count)
    if kind == "logits" and class_count == 2 and (scores[:, 0] == 1 - scores[:, 1]).all():
        scores = _add_negative_class(scores[:, 1:], kind)  # XGBoost returns [1 - margin, margin]
    scores = scores.astype(np.float64)
    if kind != "probabilities" or _are_log_probabilities(scores):
        return softmax(scores, axis=1)
    return _normalize_probabilities(scores)


def _add_negative_class(scores: np.ndarray, kind: ScoreKind) -> np.ndarray:
    """[n, 1] -> [n, 2]"""
    scores = scores.astype(np.float64)
    if kind == "logits":
        return np.hstack([np.zeros_like(scores), scores])
    if kind == "log_probabilities":
        with np.errstate(divide="ignore"):
            return np.hstack([np.log(-np.expm1(scores)), scores])
    return np.hstack([1 - scores, scores])


def _is_named(columns: Sequence[Any], names: Sequence[Any]) -> bool:
    """Return whether the only column is labelled with one of `names`."""
    return not isinstance(columns, pd.RangeIndex) and any(_find_column([str(columns[0])], name) == 0 for name in names)


def _find_column(labels: list[str], class_name: Any) -> int:
    """Return the index of the label that is `class_name`, or else of the shortest that ends with it, or -1."""
    name = str(int(class_name) if isinstance(class_name, float) and class_name.is_integer() else class_name)
    pattern = re.compile(rf"(.*[\s_:=(\[])?{re.escape(name)}(\.0)?[)\]]?")  # churn, probability_churn, P(churn)
    matches = [index for index, label in enumerate(labels) if pattern.fullmatch(label)]
    return min(matches, key=lambda index: len(labels[index]), default=-1)


def _match_columns(columns: Sequence[Any], class_names: Sequence[np.ndarray]) -> list[int] | None:
    """Return the index of each class's column, or None if `columns` do not name the classes."""
    if isinstance(columns, pd.RangeIndex) or len(columns) != len(class_names[0]):
        return None
    labels = list(map(str, columns))
    candidates = []
    for names in class_names:
        if labels == list(map(str, names.tolist())):
            return None
        indices = [_find_column(labels, name) for name in names.tolist()]
        if sorted(indices) == list(range(len(labels))):
            return indices
        candidates.append(indices)
    # Some other naming scheme, such as p_1 and p_2 for the classes 0 and 1, is positional. A class name is not.
    for names, indices in zip(class_names, candidates, strict=True):
        if names.dtype.kind in "OU" and any(index not in (-1, position) for position, index in enumerate(indices)):
            raise ValueError(f"predict_proba must name its columns after the classes {names.tolist()}, got {labels}")
    return None


def _are_log_probabilities(scores: np.ndarray) -> bool:
    if not (scores < 0).any() or (scores > _ROUNDING_TOLERANCE).any():
        return False
    return not (np.abs(np.exp(scores).sum(1) - 1) > _ROUNDING_TOLERANCE).any()


def _normalize_probabilities(scores: np.ndarray) -> np.ndarray:
    """Accept values from 0 to 1, as one-versus-rest models return, and percentages or votes with a constant sum."""
    sums = scores @ np.ones((scores.shape[1], 1))
    valid_sums = sums[~np.isnan(sums)]
    is_negative = (scores < -_ROUNDING_TOLERANCE).any()
    is_unbounded = (scores > 1 + _ROUNDING_TOLERANCE).any() and not np.allclose(valid_sums, valid_sums[:1], rtol=0.01)
    if is_negative or is_unbounded:
        raise ValueError(
            f"predict_proba must return probabilities, got values from {np.nanmin(scores):.3g} to "
            f'{np.nanmax(scores):.3g}. If they are raw margins, pass adapter_options={{"scores": "logits"}}'
        )
    with np.errstate(invalid="ignore"):  # a row of zeros becomes NaN
        return np.maximum(scores, 0) / sums
