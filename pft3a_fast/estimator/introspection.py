"""Reads what a fitted classifier declares: its kind of scores, its decision threshold and the columns that it drops."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from pft3a_fast.estimator.boosters import BoosterClassifier, is_instance_of
from pft3a_fast.wrapper import ScoreKind


def _walk_estimators(estimator: Any, pipeline_index: int) -> Iterator[Any]:
    """Yield `estimator` and the fitted estimators that it delegates to, following one step of each pipeline."""
    while estimator is not None:
        yield estimator
        if isinstance(estimator, FrozenEstimator):
            estimator = estimator.estimator
        elif isinstance(estimator, Pipeline):
            estimator = estimator.steps[pipeline_index][1]
        elif isinstance(estimator, FixedThresholdClassifier | TunedThresholdClassifierCV):
            estimator = getattr(estimator, "estimator_", estimator.estimator)
        else:
            estimator = getattr(estimator, "best_estimator_", None)


def find_score_kind(model: Any) -> ScoreKind:
    """Return "logits" if the final estimator's objective makes `predict_proba` return raw margins."""
    *_, final = _walk_estimators(model, -1)
    if isinstance(final, BoosterClassifier):
        if final.score_kind is None:
            raise ValueError(
                f"the booster must have a classification objective, got {final.objective!r}. "
                'If it predicts the margins of a custom objective, pass adapter_options={"scores": "logits"}'
            )
        return final.score_kind
    if is_instance_of(final, "xgboost", "XGBModel") and final.objective == "binary:logitraw":
        return "logits"
    if is_instance_of(final, "lightgbm", "LGBMModel") and callable(final.objective_):
        return "logits"
    return "probabilities"


def find_decision_threshold(model: Any) -> tuple[int, float] | None:
    """Return the index of the positive class and the probability from which a scikit-learn classifier predicts it."""
    for estimator in _walk_estimators(model, -1):
        if isinstance(estimator, FixedThresholdClassifier | TunedThresholdClassifierCV):
            threshold = getattr(estimator, "best_threshold_", None) or getattr(estimator, "threshold", "auto")
            if threshold == "auto" or estimator.response_method == "decision_function":
                return None
            positive_class = getattr(estimator, "pos_label", None)
            return 1 if positive_class is None else list(estimator.classes_).index(positive_class), float(threshold)
    return None


def find_dropped_columns(first_stage: Any) -> list[int]:
    """Return the indices of the input columns that a leading `ColumnTransformer` passes to no transformer."""
    *_, first = _walk_estimators(first_stage, 0)
    if not isinstance(first, ColumnTransformer):
        return []
    indices = pd.DataFrame([range(first.n_features_in_)], columns=getattr(first, "feature_names_in_", None))
    is_used = np.zeros(first.n_features_in_, bool)
    for _, transformer, selection in first.transformers_:
        if transformer != "drop":
            is_used[np.asarray(_safe_indexing(indices, selection, axis=1), int).ravel()] = True
    return np.flatnonzero(~is_used).tolist()
