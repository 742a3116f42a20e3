"""Converts the estimator's y to class indices, in the order of the model's outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

_MIN_REFUTING_Z_SCORE = 6


class Labels(NamedTuple):
    classes: np.ndarray  # [K]
    targets: np.ndarray  # [n], indices into `classes`
    name: str

    def compute_prior(self) -> np.ndarray:
        return np.bincount(self.targets, minlength=len(self.classes)) / len(self.targets)


def encode_labels(y: Any) -> Labels:
    """Return `y` as indices into its sorted classes."""
    if y is None:
        raise ValueError("PFT3AClassifier requires y to be passed, but the target y is None")
    values = column_or_1d(y.to_numpy() if isinstance(y, pd.Series) else y, warn=True)
    if missing_count := pd.isna(values).sum():
        raise ValueError(f"y must label every row, but {missing_count} are NaN or missing; drop those rows")
    check_classification_targets(values)
    classes, targets = np.unique(values, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y must contain at least 2 classes, got {len(classes)} class")
    return Labels(classes, targets, str(getattr(y, "name", None) or "label"))


def find_class_indices(y: Any, classes: np.ndarray) -> np.ndarray:
    """Return the index in `classes` of each label in `y`."""
    values = pd.Series(column_or_1d(np.asarray(y, object)), dtype=object)
    indices = pd.Index(classes, object).get_indexer(values)
    if (indices < 0).any():
        raise ValueError(f"y must contain only the classes {classes.tolist()}, got {values[indices < 0].iloc[0]!r}")
    return indices


def align_labels(labels: Labels, model: Any) -> Labels:
    """Return `labels` in the order of `model.classes_`. A model trained on class indices keeps the sorted order."""
    model_classes = np.asarray(getattr(model, "classes_", labels.classes))
    indices = pd.Index(model_classes).get_indexer(labels.classes)
    if indices.min() >= 0:
        return labels._replace(classes=model_classes, targets=indices[labels.targets])
    if model_classes.tolist() != list(range(len(labels.classes))):
        raise ValueError(f"y must contain the model's classes, {model_classes.tolist()}, got {labels.classes.tolist()}")
    return labels


def resolve_classes(classes: Sequence[Any] | None, model: Any) -> np.ndarray:
    """Return `from_fitted`'s `classes`, which default to `model.classes_` and may rename but not reorder them."""
    model_classes = getattr(model, "classes_", classes)
    if model_classes is None:
        raise ValueError("classes must list the model's classes, since it has no classes_, got None")
    if classes is None:
        return np.asarray(model_classes)
    if list(model_classes) != list(classes) and set(model_classes) == set(classes):
        raise ValueError(f"classes must be in the model's order, {np.asarray(model_classes).tolist()}, got {classes}")
    return np.asarray(classes)


def is_class_order_assumed(classes: np.ndarray, model: Any) -> bool:
    """Return whether `classes` are neither the model's `classes_` nor the indices of its outputs."""
    return classes.tolist() != np.asarray(getattr(model, "classes_", range(len(classes)))).tolist()


def check_class_count(probabilities: np.ndarray, class_count: int) -> None:
    if probabilities.ndim != 2:
        raise ValueError(f"predict_proba must return [rows, classes], got the shape {list(probabilities.shape)}")
    if probabilities.shape[1] != class_count:
        raise ValueError(f"the model must score {class_count} classes, got {probabilities.shape[1]} scores per row")


def check_class_order(probabilities: np.ndarray, targets: np.ndarray, classes: np.ndarray) -> None:
    """Raise if a class correlates negatively with its own column of `probabilities`, and positively with another."""
    check_class_count(probabilities, len(classes))
    is_finite = np.isfinite(probabilities).all(1)
    scores = probabilities[is_finite]
    indicators = np.eye(len(classes), dtype=np.float32)[targets[is_finite]]
    indicators -= indicators.mean(0)
    standard_errors = np.outer(indicators.std(0), scores.std(0)) * len(indicators) ** 0.5 + 1e-9
    z_scores = indicators.T @ (scores - scores.mean(0)) / standard_errors  # [class, output]
    is_misplaced = (z_scores.diagonal() < -_MIN_REFUTING_Z_SCORE) & (z_scores.max(1) > _MIN_REFUTING_Z_SCORE)
    if is_misplaced.any():
        index = is_misplaced.argmax()
        raise ValueError(
            f"the model must score the classes in the order {classes.tolist()}, but {classes.tolist()[index]!r} "
            f"matches its output {z_scores[index].argmax()}. Pass y as the indices of its outputs, "
            "or call from_fitted with classes= in their order and source_rows=X"
        )
