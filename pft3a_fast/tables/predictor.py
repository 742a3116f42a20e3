"""Runs a torch model on any number of rows in batches, with or without adaptation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pft3a_fast import PFT3A
from pft3a_fast.wrapper import Batch, ModelRunner, compute_log_probabilities

type BatchCallback = Callable[[int], None]  # receives the row count of each finished batch

_BATCHES_PER_TRANSFER = 32  # each host-to-device copy synchronizes


def find_blank_rows(is_known: np.ndarray) -> np.ndarray:
    """Return the mask [n] of rows without a known cell in `is_known` [n, columns]."""
    return np.asarray(~is_known.any(1))


class Predictor:
    """Computes class probabilities [n, K]. `adapter_options` go to `PFT3A`."""

    def __init__(self, model: nn.Module, device: torch.device, batch_size: int, **adapter_options: Any) -> None:
        self.device = device
        self.batch_size = batch_size
        self.adapter = PFT3A(model, **adapter_options).to(device)
        self._source_runner = ModelRunner(model, adapter_options.get("head"), adapter_options.get("scores")).to(device)

    def predict_adapted(
        self, rows: Batch, is_blank: np.ndarray | None = None, on_batch: BatchCallback | None = None
    ) -> np.ndarray:
        """Blank rows carry no evidence of a shift, so they bypass the adapter."""
        if is_blank is None or not is_blank.any():
            return self._predict_batches(self.adapter.predict_proba, rows, on_batch)
        blank_probabilities = self.predict_unadapted(rows.map(lambda tensor: tensor[is_blank]))
        probabilities = np.empty((rows.row_count, blank_probabilities.shape[1]), blank_probabilities.dtype)
        probabilities[is_blank] = blank_probabilities
        if not is_blank.all():
            other_rows = rows.map(lambda tensor: tensor[~is_blank])
            probabilities[~is_blank] = self._predict_batches(self.adapter.predict_proba, other_rows, on_batch)
        return probabilities

    def predict_unadapted(self, rows: Batch) -> np.ndarray:
        return self._predict_batches(self._compute_source_probabilities, rows)

    def feedback(self, rows: Batch, *, labels: Tensor) -> None:
        args, kwargs = rows.map(lambda tensor: tensor.to(self.device)).build_arguments()
        self.adapter.feedback(*args, labels=labels.to(self.device), **kwargs)

    def _compute_source_probabilities(self, *args: Any, **kwargs: Any) -> Tensor:
        result = self._source_runner.run_model(self._source_runner.parse_call(args, kwargs))
        return compute_log_probabilities(result.logits).exp()

    def _predict_batches(
        self, predict_batch: Callable[..., Tensor], rows: Batch, on_batch: BatchCallback | None = None
    ) -> np.ndarray:
        probabilities = []
        for block in rows.split(_BATCHES_PER_TRANSFER * self.batch_size):
            for batch in block.map(lambda tensor: tensor.to(self.device)).split(self.batch_size):
                args, kwargs = batch.build_arguments()
                probabilities.append(predict_batch(*args, **kwargs))
                if on_batch is not None:
                    on_batch(batch.row_count)
        return torch.cat(probabilities).cpu().numpy()
