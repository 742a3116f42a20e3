"""What the predictors of the user's own fitted models share."""

import abc
from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np

from pft3a_fast.correction import MIN_SOURCE_ROWS
from pft3a_fast.estimator.boosters import wrap_booster
from pft3a_fast.estimator.inputs import get_column_names, get_fitted_column_names
from pft3a_fast.estimator.labels import Labels, align_labels, resolve_classes
from pft3a_fast.estimator.parameters import EstimatorParameters
from pft3a_fast.estimator.protocol import FitResult, Predictor
from pft3a_fast.utils.files import PathLike


class WrappedPredictor(abc.ABC):
    """`fit` trains nothing: it measures its rows as the source."""

    encoder = None

    def __init__(self, parameters: EstimatorParameters, classes: np.ndarray) -> None:
        self.model = parameters.model
        self.preprocessor = parameters.preprocessor
        self.classes = classes
        self.column_names: list[str] | None = None

    @abc.abstractmethod
    def measure_source(
        self, parameters: EstimatorParameters, X: Any, targets: np.ndarray | None, prior: np.ndarray | None
    ) -> None:
        """Record the source from the rows `X`, and their class indices or else the class proportions, if known."""

    @classmethod
    def fit(cls, parameters: EstimatorParameters, X: Any, labels: Labels, sample_weight: Any) -> FitResult:
        if sample_weight is not None:
            raise ValueError("sample_weight applies to training, so it must be None with model=")
        labels = align_labels(labels, wrap_booster(parameters.model))
        prior = labels.compute_prior()
        predictor = cls._create(parameters, labels.classes, X)
        if len(labels.targets) >= MIN_SOURCE_ROWS:
            predictor.measure_source(parameters, X, labels.targets, prior)
        return FitResult(cast(Predictor[Any], predictor), labels.classes, prior)

    @classmethod
    def fit_unlabelled(
        cls, parameters: EstimatorParameters, X: Any, classes: Sequence[Any] | None, prior: Sequence[float] | None
    ) -> FitResult:
        """Use the unlabelled `X` as the source, which is unknown if `X` is None."""
        class_array = resolve_classes(classes, wrap_booster(parameters.model))
        if prior is not None and len(prior) != len(class_array):
            raise ValueError(f"source_prior must have {len(class_array)} entries, one per class, got {prior}")
        prior_array = None if prior is None else np.asarray(prior, float)
        predictor = cls._create(parameters, class_array, X)
        if X is not None:
            predictor.measure_source(parameters, X, None, prior_array)
        return FitResult(cast(Predictor[Any], predictor), class_array, prior_array)

    @classmethod
    def _create(cls, parameters: EstimatorParameters, classes: np.ndarray, X: Any) -> Self:
        """Take the column names from the model or its preprocessor, or else from the source `X`."""
        if parameters.class_weight is not None:
            raise ValueError(
                f"class_weight applies to training, so it must be None with model=, got {parameters.class_weight!r}"
            )
        predictor = cls(parameters, classes)
        first_stage = wrap_booster(parameters.model) if parameters.preprocessor is None else parameters.preprocessor
        predictor.column_names = get_fitted_column_names(first_stage) or get_column_names(X)
        return predictor

    def save_model(self, path: PathLike) -> None:
        raise ValueError("save writes only a backbone that fit trained; save a wrapped model with its own library")

    def get_fitted_state(self) -> dict[str, Any]:
        return {"classes": self.classes, "column_names": self.column_names}
