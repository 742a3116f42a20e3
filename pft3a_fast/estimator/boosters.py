"""Gives the native models of XGBoost, LightGBM and CatBoost the attributes of a scikit-learn classifier."""

import json
import re
import sys
from typing import Any, ClassVar

import numpy as np

from pft3a_fast.wrapper import ScoreKind


def is_instance_of(value: Any, module_name: str, class_name: str) -> bool:
    """`isinstance` for an optional library, without importing it."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))


class BoosterClassifier:
    """`predict_proba` returns scores of `score_kind`, which is None if `objective` is not for classification."""

    objective: str
    score_kind: ScoreKind | None
    classes_: np.ndarray
    feature_names_in_: list[str] | None


class XGBoostClassifier(BoosterClassifier):
    SCORE_KINDS: ClassVar[dict[str, ScoreKind]] = {
        "binary:logistic": "probabilities",
        "reg:logistic": "probabilities",
        "multi:softprob": "probabilities",
        "binary:logitraw": "logits",
        "multi:softmax": "logits",
    }

    def __init__(self, booster: Any) -> None:
        self._booster = booster
        config = json.loads(booster.save_config())["learner"]
        self.objective = config["objective"]["name"]  # a custom objective is recorded as reg:squarederror
        self.score_kind = self.SCORE_KINDS.get(self.objective)
        self.classes_ = np.arange(max(2, int(config["learner_model_param"]["num_class"])))
        self.feature_names_in_ = booster.feature_names

    def predict_proba(self, X: Any) -> np.ndarray:
        import xgboost

        matrix = X if isinstance(X, xgboost.DMatrix) else xgboost.DMatrix(X, enable_categorical=True)
        return self._booster.predict(
            matrix, output_margin=self.score_kind == "logits", validate_features=matrix.feature_names is not None
        )


class LightGBMClassifier(BoosterClassifier):
    SCORE_KINDS: ClassVar[dict[str, ScoreKind]] = {
        "binary": "probabilities",
        "cross_entropy": "probabilities",
        "multiclass": "probabilities",
        "multiclassova": "probabilities",
        "custom": "logits",
    }

    def __init__(self, booster: Any) -> None:
        self._booster = booster
        # The model file has the objective's canonical name, whereas `params` has the user's alias.
        match = re.search(r"^objective=(\w+)", booster.model_to_string(num_iteration=1), re.MULTILINE)
        self.objective = match[1] if match else "custom"
        self.score_kind = self.SCORE_KINDS.get(self.objective)
        self.classes_ = np.arange(max(2, booster.num_model_per_iteration()))
        self.feature_names_in_ = booster.feature_name()

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._booster.predict(X)


class CatBoostClassifier(BoosterClassifier):
    def __init__(self, booster: Any) -> None:
        self._booster = booster
        self.objective = booster.get_all_params()["loss_function"]
        self.score_kind = "probabilities" if len(booster.classes_) else None
        self.classes_ = booster.classes_ if len(booster.classes_) else np.arange(2)
        self.feature_names_in_ = booster.feature_names_

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._booster.predict(X, prediction_type="Probability" if self.score_kind else "RawFormulaVal")


def wrap_booster(model: Any) -> Any:
    """Return a `BoosterClassifier` for a native model, and any other `model` unchanged."""
    if is_instance_of(model, "xgboost", "Booster"):
        return XGBoostClassifier(model)
    if is_instance_of(model, "lightgbm", "Booster"):
        return LightGBMClassifier(model)
    if is_instance_of(model, "catboost", "CatBoost") and not hasattr(model, "predict_proba"):
        return CatBoostClassifier(model)
    return model
