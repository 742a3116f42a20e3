"""The predictor of a backbone that the estimator trains."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import check_random_state, compute_sample_weight
from sklearn.utils.validation import check_array, validate_data
from torch import nn

from pft3a_fast import tables
from pft3a_fast.estimator.inputs import convert_to_backbone_frame
from pft3a_fast.estimator.labels import Labels
from pft3a_fast.estimator.parameters import EstimatorParameters, StreamOptions
from pft3a_fast.estimator.prediction import Prediction
from pft3a_fast.estimator.protocol import FitResult
from pft3a_fast.estimator.torch_predictor import TensorRows, TorchPredictor
from pft3a_fast.tables import TableEncoder, TableModel
from pft3a_fast.utils.devices import choose_device
from pft3a_fast.utils.files import PathLike
from pft3a_fast.wrapper import Batch


class BackbonePredictor(TorchPredictor):
    def __init__(self, table_model: TableModel, column_names: list[str] | None) -> None:
        self.table_model = table_model
        self.column_names = column_names

    @property
    def model(self) -> nn.Module:
        return self.table_model.network

    @property
    def encoder(self) -> TableEncoder:
        return self.table_model.encoder

    @classmethod
    def fit(cls, parameters: EstimatorParameters, X: Any, labels: Labels, sample_weight: Any) -> FitResult:
        if parameters.preprocessor is not None:
            raise ValueError("preprocessor requires model=; to train after a preprocessor, put both in a Pipeline")
        frame = convert_to_backbone_frame(X)
        targets = labels.targets
        weights = compute_sample_weight(parameters.class_weight, labels.classes[targets])
        if sample_weight is not None:
            sample_weight = _check_sample_weight(sample_weight, len(targets))
            has_weight = sample_weight > 0
            frame = frame[has_weight]
            targets = targets[has_weight]
            weights = (weights * sample_weight)[has_weight]
        encoder = TableEncoder(
            parameters.categorical,
            parameters.numeric,
            parameters.ignore,
            decimal=parameters.decimal,
            missing=parameters.missing,
        )
        table_model = TableModel.fit(
            frame,
            targets,
            [name.item() if isinstance(name, np.generic) else name for name in labels.classes],
            encoder=encoder,
            label=labels.name,
            backbone=parameters.backbone,
            backbone_options=parameters.backbone_options,
            sample_weight=weights,
            device=parameters.device,
            seed=_draw_seed(parameters.random_state),
            **{"epochs": parameters.epochs, **(parameters.training_options or {})},
        )
        _warn_of_dropped_columns(table_model.encoder)
        predictor = cls(table_model, table_model.columns if hasattr(X, "columns") else None)
        return FitResult(predictor, labels.classes, np.asarray(table_model.source_prior, float))

    def start_stream(
        self, parameters: EstimatorParameters, options: StreamOptions, source_prior: np.ndarray | None
    ) -> None:
        options = options.name_realigned_columns(self.table_model.columns)
        keywords = options.merge_source_options(self.table_model.build_adapter_options())
        device = choose_device(parameters.device)
        self._batch_predictor = tables.Predictor(self.model, device, options.batch_size, **keywords)
        self._column_monitor = tables.ColumnMonitor(self.table_model)
        self._refit_advice = self.table_model.get_refit_advice()

    def prepare_rows(self, parameters: EstimatorParameters, X: Any) -> TensorRows:
        frame = convert_to_backbone_frame(X, min_row_count=0)
        if self.column_names is None or not hasattr(X, "columns"):  # without names on both sides, match by position
            validate_data(parameters, frame, skip_check_array=True, reset=False)
            frame = frame.set_axis(self.column_names or range(frame.shape[1]), axis=1)
        features, is_known = self.encoder.with_notation(parameters.decimal, parameters.missing).encode(frame)
        if parameters.adapt != "frozen" and not self.adapter.is_frozen:
            self._column_monitor.add_batch(features, is_known)
            self._column_monitor.emit_warnings()
        return TensorRows(Batch.from_call(torch.from_numpy(features)), tables.find_blank_rows(is_known))

    def predict_adapted(self, rows: TensorRows) -> Prediction:
        if advice := self._refit_advice:
            self._refit_advice = None
            warnings.warn(advice, stacklevel=5)
        return super().predict_adapted(rows)

    def save_model(self, path: PathLike) -> None:
        self.table_model.save(path)

    def get_fitted_state(self) -> dict[str, Any]:
        return {"table_model": self.table_model.export_state(), "column_names": self.column_names}

    @classmethod
    def from_fitted_state(cls, parameters: EstimatorParameters, state: Mapping[str, Any]) -> Self:
        return cls(TableModel.from_state(*state["table_model"]), state["column_names"])


def _check_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight")
    if weights.shape != (row_count,) or not weights.any():
        raise ValueError(f"sample_weight must be {row_count} weights, not all zero, got {weights!r}")
    return weights


def _draw_seed(random_state: int | np.random.RandomState | None) -> int:
    return random_state if isinstance(random_state, int) else int(check_random_state(random_state).randint(2**31 - 1))


def _warn_of_dropped_columns(encoder: TableEncoder) -> None:
    dropped = [
        f"{name} ({reason})" for name, reason in encoder.left_out_.items() if reason not in ("constant", "ignored")
    ]
    if dropped:
        advice = "".join(map(str, tables.LEFT_OUT_ADVICE))
        warnings.warn(
            f"PFT3AClassifier drops the columns {tables.format_names(dropped)}. "
            f"List them in ignore= to suppress this warning. {advice}",
            stacklevel=4,
        )
