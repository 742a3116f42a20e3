"""A user's classifier with its preprocessor, as functions from X to probabilities and to decisions."""

from typing import Any, get_args

import numpy as np
import pandas as pd

from pft3a_fast.estimator import decision_rule, introspection
from pft3a_fast.estimator.boosters import wrap_booster
from pft3a_fast.estimator.inputs import apply_preprocessor, count_rows
from pft3a_fast.estimator.scores import convert_to_probabilities
from pft3a_fast.wrapper import ScoreKind


class WrappedClassifier:
    def __init__(self, model: Any, preprocessor: Any, classes: np.ndarray, score_kind: ScoreKind | None) -> None:
        self._model = wrap_booster(model)
        if not hasattr(self._model, "predict_proba"):
            raise TypeError(
                f"model must be a torch module or a native booster, or have predict_proba, got {type(model).__name__}. "
                "CalibratedClassifierCV(FrozenEstimator(model)) adds predict_proba to a scikit-learn classifier"
            )
        if score_kind not in (None, *get_args(ScoreKind)):
            raise ValueError(f"scores must be one of {get_args(ScoreKind)} or None, got {score_kind!r}")
        self._preprocessor = preprocessor
        self._score_kind = score_kind or introspection.find_score_kind(self._model)
        model_classes = np.asarray(getattr(self._model, "classes_", classes))
        self._class_names = [model_classes, classes] if len(model_classes) == len(classes) else [classes]
        self._class_index = pd.Index(self._class_names[0].tolist(), object)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return float64 [n, K]."""
        if not (row_count := count_rows(X)):  # most libraries reject an empty table
            return np.empty((0, len(self._class_index)))
        output = self._model.predict_proba(apply_preprocessor(self._preprocessor, X))
        probabilities = convert_to_probabilities(output, self._score_kind, self._class_names)
        if len(probabilities) != row_count:
            raise ValueError(f"predict_proba must return a row for each of {row_count} rows, got {len(probabilities)}")
        return probabilities

    def predict_class_indices(self, X: Any) -> np.ndarray:
        """Return the model's own predictions [n] as class indices, with -1 where it predicts no class."""
        row_count = count_rows(X)
        if row_count and hasattr(self._model, "predict"):
            predictions = np.asarray(self._model.predict(apply_preprocessor(self._preprocessor, X)))
            if predictions.shape in ((row_count,), (row_count, 1)):
                return self._class_index.get_indexer(pd.Index(predictions.ravel(), object))
        return np.full(row_count, -1)

    def get_declared_offsets(self) -> np.ndarray:
        """Return the offsets of `decision_rule` for the model's declared threshold, or zeros."""
        threshold = introspection.find_decision_threshold(self._model)
        return (
            np.zeros(len(self._class_index))
            if threshold is None
            else decision_rule.convert_threshold_to_offsets(*threshold)
        )

    def find_dropped_columns(self) -> list[int]:
        return introspection.find_dropped_columns(self._model if self._preprocessor is None else self._preprocessor)
