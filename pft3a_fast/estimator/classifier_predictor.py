"""The predictor of a wrapped classifier that is not a torch module."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from pft3a_fast import tables
from pft3a_fast.estimator import decision_rule
from pft3a_fast.estimator.classifier_source import ClassifierSource
from pft3a_fast.estimator.code_detection import find_codes
from pft3a_fast.estimator.inputs import get_column_names, select_columns
from pft3a_fast.estimator.labels import check_class_order, is_class_order_assumed
from pft3a_fast.estimator.layout_fitting import ColumnOptions, fit_source_layout, get_table_names
from pft3a_fast.estimator.parameters import EstimatorParameters, StreamOptions
from pft3a_fast.estimator.prediction import Prediction
from pft3a_fast.estimator.probability_adapter import ProbabilityAdapter
from pft3a_fast.estimator.table_access import TableKey, convert_to_table, edit_cells
from pft3a_fast.estimator.wrapped_classifier import WrappedClassifier
from pft3a_fast.estimator.wrapped_predictor import WrappedPredictor


class ClassifierPredictor(WrappedPredictor):
    adapter: ProbabilityAdapter  # set by start_stream

    def __init__(self, parameters: EstimatorParameters, classes: np.ndarray) -> None:
        super().__init__(parameters, classes)
        self._set_score_kind((parameters.adapter_options or {}).get("scores"))
        self._source: ClassifierSource | None = None
        self._decision_offsets: np.ndarray | None = None  # fitted on the source rows, or else on each call

    def _set_score_kind(self, score_kind: Any) -> None:
        self._score_kind = score_kind
        self._classifier = WrappedClassifier(self.model, self.preprocessor, self.classes, score_kind)

    def _build_column_options(self, parameters: EstimatorParameters) -> ColumnOptions:
        return ColumnOptions(
            _list_names(parameters.categorical),
            _list_names(parameters.numeric),
            _list_names(parameters.ignore),
            tables.Notation(parameters.decimal, parameters.missing),
            self._classifier.find_dropped_columns(),
        )

    def measure_source(
        self, parameters: EstimatorParameters, X: Any, targets: np.ndarray | None, prior: np.ndarray | None
    ) -> None:
        options = self._build_column_options(parameters)
        names = get_column_names(X) or get_table_names(convert_to_table(X))
        tables.find_columns([*options.categorical, *options.numeric, *options.ignore], names)  # raises for a typo
        X = self.prepare_rows(parameters, X)
        source = fit_source_layout(X, options)
        probabilities = self._classifier.predict_proba(X)
        decisions = self._classifier.predict_class_indices(X)
        if targets is not None and is_class_order_assumed(self.classes, self.model):
            check_class_order(probabilities, targets, self.classes)
        if not hasattr(self.model, "classes_") and (decisions >= 0).all():  # predict may reveal the order
            check_class_order(probabilities, decisions, self.classes)
        is_code = find_codes(source.layout, source.features, X, self._classifier.predict_proba)
        self._source = ClassifierSource.measure(source, is_code, probabilities, targets, prior)
        self._decision_offsets = self._fit_decision_offsets(probabilities, decisions)

    def _fit_decision_offsets(self, probabilities: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        return decision_rule.fit_offsets(probabilities, decisions, self._classifier.get_declared_offsets())

    def start_stream(
        self, parameters: EstimatorParameters, options: StreamOptions, source_prior: np.ndarray | None
    ) -> None:
        keywords = options.name_realigned_columns(self.column_names).merge_source_options(
            {"source_prior": source_prior}
        )
        if (score_kind := keywords.pop("scores", None)) != self._score_kind:
            raise ValueError(f"scores must stay {self._score_kind!r} until the next fit, got {score_kind!r}")
        self.adapter = ProbabilityAdapter(
            self._classifier.predict_proba,
            len(self.classes),
            options.batch_size,
            self._source,
            self._build_column_options(parameters),
            **keywords,
        )

    def prepare_rows(self, parameters: EstimatorParameters, X: Any) -> Any:
        return select_columns(X, self.column_names)

    def compute_cache_key(self, rows: Any) -> TableKey:
        return TableKey(rows)

    def predict_adapted(self, rows: Any) -> Prediction:
        return self.adapter.predict_scores(rows)

    def predict_unadapted(self, rows: Any) -> Prediction:
        return Prediction(self._classifier.predict_proba(rows))

    def select_classes(self, rows: Any, prediction: Prediction) -> np.ndarray:
        scores = prediction.scores
        probabilities = scores if prediction.model_probabilities is None else prediction.model_probabilities
        offsets = self._decision_offsets
        if self.adapter.is_calibrated and prediction.model_probabilities is not None:
            if offsets is None or not offsets.any():  # the model has no threshold
                return scores.argmax(1)
            scores = self.adapter.remove_calibration(scores)
        decisions = self._classifier.predict_class_indices(edit_cells(rows, prediction.edits))
        if offsets is None:
            offsets = self._fit_decision_offsets(probabilities, decisions)
        return decision_rule.revise_decisions(decisions, probabilities, scores, offsets)

    def add_feedback(self, rows: Any, targets: np.ndarray) -> None:
        self.adapter.feedback(rows, labels=torch.from_numpy(targets))

    def get_fitted_state(self) -> dict[str, Any]:
        return super().get_fitted_state() | {
            "score_kind": self._score_kind,
            "source": self._source and self._source.to_dict(),
            "decision_offsets": self._decision_offsets,
        }

    @classmethod
    def from_fitted_state(cls, parameters: EstimatorParameters, state: Mapping[str, Any]) -> Self:
        predictor = cls(parameters, state["classes"])
        predictor.column_names = state["column_names"]
        predictor._set_score_kind(state["score_kind"])
        predictor._source = state["source"] and ClassifierSource.from_dict(state["source"])
        predictor._decision_offsets = state["decision_offsets"]
        return predictor


def _list_names(columns: Any) -> list[str]:
    return [columns] if isinstance(columns, str) else list(map(str, columns))
