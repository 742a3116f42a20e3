"""The predictor of a wrapped torch model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from pft3a_fast import tables
from pft3a_fast.adapter.source import Source
from pft3a_fast.compat import estimator_states
from pft3a_fast.correction import select_source_rows
from pft3a_fast.estimator.inputs import apply_preprocessor, convert_to_batch, select_columns
from pft3a_fast.estimator.labels import check_class_order, is_class_order_assumed
from pft3a_fast.estimator.parameters import EstimatorParameters, StreamOptions
from pft3a_fast.estimator.torch_predictor import TensorRows, TorchPredictor
from pft3a_fast.estimator.wrapped_predictor import WrappedPredictor
from pft3a_fast.utils.devices import choose_device
from pft3a_fast.utils.modes import run_single_threaded
from pft3a_fast.wrapper import ModelRunner, compute_log_probabilities


class ModulePredictor(TorchPredictor, WrappedPredictor):
    def __init__(self, parameters: EstimatorParameters, classes: np.ndarray) -> None:
        super().__init__(parameters, classes)
        self._source: Source | None = None
        for name in ("categorical", "numeric", "ignore", "missing", "decimal"):
            value = getattr(parameters, name)
            if value is not None and np.size(value):
                raise ValueError(
                    f"{name} must be empty with a torch model, got {value!r}. The adapter monitors the model's input "
                    "tensors, so select, parse and impute columns in preprocessor=. Integer tensors are never repaired"
                )

    def measure_source(
        self, parameters: EstimatorParameters, X: Any, targets: np.ndarray | None, prior: np.ndarray | None
    ) -> None:
        options = parameters.adapter_options or {}
        device = choose_device(parameters.device)
        runner = ModelRunner(self.model, options.get("head"), options.get("scores")).to(device)
        batch = self.prepare_rows(parameters, X).batch.map(lambda tensor: tensor.to(device))
        arguments = batch.build_arguments()[0]
        if targets is not None and is_class_order_assumed(self.classes, self.model):
            indices = select_source_rows(batch.row_count)
            logits = runner.run_model(runner.parse_call(arguments, {}).map(lambda tensor: tensor[indices])).logits
            probabilities = compute_log_probabilities(logits).exp().numpy(force=True)
            check_class_order(probabilities, targets[indices.numpy()], self.classes)
        source = run_single_threaded(Source.from_rows, runner, arguments, targets, prior)
        self._source = dataclasses.replace(source, compat_data=estimator_states.summarize_module_source(batch))

    def start_stream(
        self, parameters: EstimatorParameters, options: StreamOptions, source_prior: np.ndarray | None
    ) -> None:
        keywords = options.merge_source_options(
            {"source_rows": self._source, "source_prior": source_prior, "column_names": self._get_feature_names()}
        )
        device = choose_device(parameters.device)
        self._batch_predictor = tables.Predictor(self.model, device, options.batch_size, **keywords)

    def _get_feature_names(self) -> list[str] | None:
        """Return the names of the model's input columns."""
        if self.preprocessor is None:
            return self.column_names
        try:
            return list(self.preprocessor.get_feature_names_out())
        except (AttributeError, ValueError):  # a function, or a transformer that does not name its output
            return None

    def prepare_rows(self, parameters: EstimatorParameters, X: Any) -> TensorRows:
        features = apply_preprocessor(self.preprocessor, select_columns(X, self.column_names))
        return TensorRows(convert_to_batch(features, self.model))

    def get_fitted_state(self) -> dict[str, Any]:
        return super().get_fitted_state() | {"source": self._source and self._source.to_dict()}

    @classmethod
    def from_fitted_state(cls, parameters: EstimatorParameters, state: Mapping[str, Any]) -> Self:
        predictor = cls(parameters, state["classes"])
        predictor.column_names = state["column_names"]
        predictor._source = state["source"] and Source.from_dict(state["source"])
        return predictor
