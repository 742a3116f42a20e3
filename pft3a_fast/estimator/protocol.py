"""The interface between `PFT3AClassifier` and each kind of model."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from pft3a_fast import PFT3A
from pft3a_fast.estimator.labels import Labels
from pft3a_fast.estimator.parameters import EstimatorParameters, StreamOptions
from pft3a_fast.estimator.prediction import Prediction
from pft3a_fast.estimator.probability_adapter import ProbabilityAdapter
from pft3a_fast.tables import TableEncoder
from pft3a_fast.utils.files import PathLike


class FitResult(NamedTuple):
    predictor: "Predictor[Any]"
    classes: np.ndarray
    source_prior: np.ndarray | None


class Predictor[Rows](Protocol):
    """A fitted model with its source statistics and its adapter. `Rows` is the input that the adapter takes."""

    column_names: list[str] | None  # None if the columns of X are matched by position

    @property
    def model(self) -> Any: ...

    @property
    def encoder(self) -> TableEncoder | None: ...

    @property
    def adapter(self) -> PFT3A | ProbabilityAdapter:
        """The adapter that the last `start_stream` created."""

    @classmethod
    def fit(cls, parameters: EstimatorParameters, X: Any, labels: Labels, sample_weight: Any) -> FitResult: ...

    def start_stream(
        self, parameters: EstimatorParameters, options: StreamOptions, source_prior: np.ndarray | None
    ) -> None:
        """Replace the adapter with one that has seen no rows."""

    def prepare_rows(self, parameters: EstimatorParameters, X: Any) -> Rows: ...

    def compute_cache_key(self, rows: Rows) -> object:
        """Return a key that equals another only if their rows were equal, even after `rows` is modified."""

    def predict_adapted(self, rows: Rows) -> Prediction:
        """Predict `rows`, and add them to the stream."""

    def predict_unadapted(self, rows: Rows) -> Prediction: ...

    def select_classes(self, rows: Rows, prediction: Prediction) -> np.ndarray:
        """Apply the model's decision rule to `prediction`, and return class indices [n]."""

    def add_feedback(self, rows: Rows, targets: np.ndarray) -> None: ...

    def save_model(self, path: PathLike) -> None: ...

    def get_fitted_state(self) -> dict[str, Any]:
        """Return what `fit` computed, as built-in containers, scalars and tensors."""

    @classmethod
    def from_fitted_state(cls, parameters: EstimatorParameters, state: Mapping[str, Any]) -> Self: ...
