"""What the predictors of a trained backbone and of a wrapped torch model share."""

from typing import NamedTuple

import numpy as np
import torch

from pft3a_fast import PFT3A, tables
from pft3a_fast.estimator.prediction import Prediction
from pft3a_fast.utils.files import hash_tensors
from pft3a_fast.wrapper import Batch


class TensorRows(NamedTuple):
    batch: Batch
    is_blank: np.ndarray | None = None  # [n]: rows without a known cell, which stay out of the stream


class TorchPredictor:
    _batch_predictor: tables.Predictor  # set by start_stream

    @property
    def adapter(self) -> PFT3A:
        return self._batch_predictor.adapter

    def compute_cache_key(self, rows: TensorRows) -> str:
        batch = rows.batch
        other_tensors = {name: leaf for name, leaf in batch.other_leaves.items() if isinstance(leaf, torch.Tensor)}
        return hash_tensors(batch.tensors | other_tensors, repr([batch.treespec, batch.other_leaves]))

    def predict_adapted(self, rows: TensorRows) -> Prediction:
        return Prediction(self._batch_predictor.predict_adapted(rows.batch, rows.is_blank))

    def predict_unadapted(self, rows: TensorRows) -> Prediction:
        return Prediction(self._batch_predictor.predict_unadapted(rows.batch))

    def select_classes(self, rows: TensorRows, prediction: Prediction) -> np.ndarray:
        return prediction.scores.argmax(1)

    def add_feedback(self, rows: TensorRows, targets: np.ndarray) -> None:
        self._batch_predictor.feedback(rows.batch, labels=torch.from_numpy(targets))
