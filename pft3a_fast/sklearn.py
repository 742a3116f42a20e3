"""A scikit-learn classifier that adapts as it predicts."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from pft3a_fast import PFT3A
from pft3a_fast.compat import estimator_pickles
from pft3a_fast.estimator import factory
from pft3a_fast.estimator.backbone_predictor import BackbonePredictor
from pft3a_fast.estimator.inputs import select_columns
from pft3a_fast.estimator.labels import check_class_count, encode_labels, find_class_indices
from pft3a_fast.estimator.last_call_cache import LastCallCache
from pft3a_fast.estimator.parameters import EstimatorParameters, StreamOptions
from pft3a_fast.estimator.prediction import Prediction
from pft3a_fast.estimator.probability_adapter import ProbabilityAdapter
from pft3a_fast.estimator.protocol import FitResult
from pft3a_fast.estimator.serialization import PICKLE_VERSION, decode_tensors, encode_tensors
from pft3a_fast.tables import TableEncoder, TableModel
from pft3a_fast.utils.files import PathLike

__all__ = ["PFT3AClassifier"]
__getattr__ = estimator_pickles.resolve_removed_class


class PFT3AClassifier(ClassifierMixin, BaseEstimator, EstimatorParameters):
    """Trains a backbone on a DataFrame or array, or wraps a trained model, and adapts it to the rows that it predicts.

    Calls form one stream until `reset` or `fit`. Two consecutive calls with the same rows, such as `predict` and
    `predict_proba`, enter the stream once and use the same probabilities.

    Parameters
    ----------
    backbone : "mlp", "tab_transformer" or "ft_transformer"
    model : a trained classifier to use instead: a torch module, a native XGBoost, LightGBM or CatBoost model, or
        anything with `predict_proba`. `fit` then only measures its rows as the source. `from_fitted` needs no data.
    preprocessor : for `model`, a fitted transformer or a function from X to the model's input. For a torch model that
        is an array or tensor, or a tuple of arguments, or a dict that is the only argument.
    categorical, numeric, ignore : column names, or indices in an array, to read with that type or to exclude.
    missing, decimal : numbers or strings that denote a missing cell, and the decimal mark of numbers stored as text.
        For a wrapped classifier, these five affect what is monitored and repaired, not what the model receives.
    class_weight : "balanced" or a weight for each class, in training.
    adapt : False returns the unadapted model's predictions. "frozen" applies the adapter's state without updating it.
    batch_size : rows per adaptation step.
    epochs : the maximum; training stops when the loss on a held-out tenth of the rows stops improving.
    backbone_options, training_options, adapter_options : keywords for `backbones.build`, `backbones.train`, `PFT3A`.
    device : None selects the GPU if there is one.

    Attributes
    ----------
    classes_, source_prior_ : the classes, and their proportions in the source.
    model_, encoder_ : the unadapted model, and its `TableEncoder` (None for a wrapped model).
    adapter_ : the `PFT3A`. For a model that is not a torch module, an object with the same `diagnostics`,
        `get_metrics`, `frozen`, `save` and `load`.
    """

    @classmethod
    def from_fitted(
        cls,
        model: Any,
        preprocessor: Any = None,
        *,
        classes: Sequence[Any] | None = None,
        source_prior: Sequence[float] | None = None,
        source_rows: Any = None,
        **parameters: Any,
    ) -> Self:
        """Wrap `model` without labels. `source_rows` is an unlabelled X from the training distribution.

        `classes`, by default the model's, and `source_prior` are in the order of the model's outputs.
        """
        estimator = cls(model=model, preprocessor=preprocessor, **parameters)
        predictor_class = factory.select_wrapped_predictor_class(model)
        return estimator._set_fit_result(predictor_class.fit_unlabelled(estimator, source_rows, classes, source_prior))

    @classmethod
    def load(cls, path: PathLike, **parameters: Any) -> Self:
        """Load a model that `save` or `pft3a fit` wrote."""
        table_model = TableModel.load(path)
        estimator = cls(table_model.architecture["name"], **parameters)
        estimator.n_features_in_ = len(table_model.columns)
        has_names = table_model.columns != [str(index) for index in range(len(table_model.columns))]
        if has_names:
            estimator.feature_names_in_ = np.array(table_model.columns, object)
        predictor = BackbonePredictor(table_model, table_model.columns if has_names else None)
        prior = np.asarray(table_model.source_prior, float)
        return estimator._set_fit_result(FitResult(predictor, np.asarray(table_model.classes), prior))

    def save(self, path: PathLike) -> None:
        """Write the backbone, without pickle, for `load` or `pft3a predict`. `adapter_.save` writes the state."""
        check_is_fitted(self)
        self._predictor.save_model(path)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the backbone. With `model`, pass held-out rows from its training distribution instead."""
        labels = encode_labels(y)
        check_consistent_length(X, labels.targets)
        result = factory.select_predictor_class(self.model).fit(self, X, labels, sample_weight)
        validate_data(self, select_columns(X, result.predictor.column_names), skip_check_array=True)
        return self._set_fit_result(result)

    def _set_fit_result(self, result: FitResult) -> Self:
        self._start_stream(result, self._build_stream_options())
        return self

    def reset(self) -> Self:
        """Start a new stream, with the current `batch_size`, `adapter_options` and `device`."""
        check_is_fitted(self)
        return self._set_fit_result(FitResult(self._predictor, self.classes_, self.source_prior_))

    def _build_stream_options(self) -> StreamOptions:
        return StreamOptions(self.batch_size, dict(self.adapter_options or {}))

    def _start_stream(self, result: FitResult, options: StreamOptions) -> None:
        result.predictor.start_stream(self, options, result.source_prior)
        self._predictor = result.predictor
        self._stream_options = options
        self._last_call_cache = LastCallCache()
        self.classes_ = result.classes
        self.source_prior_ = result.source_prior

    @property
    def model_(self) -> Any:
        return self._predictor.model

    @property
    def encoder_(self) -> TableEncoder | None:
        return self._predictor.encoder

    @property
    def adapter_(self) -> PFT3A | ProbabilityAdapter:
        return self._predictor.adapter

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities [rows, classes], in the order of `classes_`."""
        scores = self._predict_rows(self._prepare_rows(X)).scores
        return scores / (scores @ np.ones((len(self.classes_), 1)))  # the product sums in float64

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, which is -inf for a probability of 0."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class, or apply a wrapped classifier's own decision rule, such as a threshold."""
        rows = self._prepare_rows(X)
        prediction = self._predict_rows(rows)
        nan_indices = np.flatnonzero(np.isnan(prediction.scores).any(1))
        if len(nan_indices):
            raise ValueError(f"the model returned NaN for {len(nan_indices)} rows, first for row {nan_indices[0]} of X")
        return self.classes_[self._predictor.select_classes(rows, prediction)]

    def feedback(self, X: Any, y: Any) -> Self:
        """Learn from delayed labels. `adapter_.diagnostics()["feedback"]` then reports whether adapting helps."""
        check_is_fitted(self)
        targets = find_class_indices(y, self.classes_)
        check_consistent_length(X, targets)
        if len(targets):
            self._predictor.add_feedback(self._prepare_rows(X), targets)
        return self

    def _prepare_rows(self, X: Any) -> Any:
        if not self.__sklearn_is_fitted__():  # check_is_fitted builds the tags, which is slow
            check_is_fitted(self)
        if self.adapt not in (True, False, "frozen"):
            raise ValueError(f"adapt must be True, False or 'frozen', got {self.adapt!r}")
        return self._predictor.prepare_rows(self, X)

    def _predict_rows(self, rows: Any) -> Prediction:
        if self.adapt:
            with self.adapter_.frozen() if self.adapt == "frozen" else contextlib.nullcontext():
                prediction = self._last_call_cache.predict_adapted(self._predictor, rows)
        else:
            prediction = self._predictor.predict_unadapted(rows)
        check_class_count(prediction.scores, len(self.classes_))
        return prediction

    def __getstate__(self) -> dict[str, Any]:
        """Return the parameters and plain values, so that a pickle names no other class of this package."""
        state = dict(super().__getstate__(), _version=PICKLE_VERSION)
        if self.__sklearn_is_fitted__():
            del state["_predictor"], state["_stream_options"], state["_last_call_cache"]
            fitted = {
                "predictor_kind": factory.get_predictor_kind(self._predictor),
                "predictor": self._predictor.get_fitted_state(),
                "adapter": self.adapter_.state_dict(),
            }
            state["_fitted"] = encode_tensors(fitted) | {"stream_options": dict(vars(self._stream_options))}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = estimator_pickles.upgrade_state(dict(state))
        if (version := state.pop("_version")) > PICKLE_VERSION:
            raise ValueError(f"the pickle has format version {version}, but this release reads up to {PICKLE_VERSION}")
        fitted = decode_tensors(state.pop("_fitted", None))
        super().__setstate__(state)
        if fitted is not None:
            predictor_class = factory.PREDICTOR_CLASSES[fitted["predictor_kind"]]
            predictor = predictor_class.from_fitted_state(self, fitted["predictor"])
            result = FitResult(predictor, self.classes_, self.source_prior_)
            self._start_stream(result, StreamOptions(**fitted["stream_options"]))
            self.adapter_.load_state_dict(fitted["adapter"])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def __sklearn_clone__(self) -> Self:
        """Share `model` and `preprocessor` with the clone, since cloning them would discard their fit."""
        parameters = self.get_params(deep=False)
        fitted = {name: parameters.pop(name) for name in ("model", "preprocessor")}
        return type(self)(**copy.deepcopy(parameters), **fitted)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.sparse = True
        return tags
