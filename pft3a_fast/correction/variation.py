"""Measures how much the source's own batches vary, if its rows are in arrival order."""

import torch
from torch import Tensor

from pft3a_fast.correction.fields import constants

_LONG_BATCH_COUNT = 16
_MAX_LONG_BATCH_ROWS = 4096  # about the window's size
_MIN_DEGREES_OF_FREEDOM = 3
_ORDER_CRITICAL_OFFSET = 4.5  # chi-square(dof) exceeds (sqrt(dof) + 4.5)^2 with a probability of about 1e-8
_TOLERANCE_STDS = 3


def select_source_rows(row_count: int, labels: Tensor | None = None) -> Tensor:
    """Return the indices of the source rows to measure: all, or evenly spaced runs, which keep the batches intact.

    If `labels` [row_count] are grouped by class, runs would misstate the shares, so the rows are evenly spaced instead.
    """
    max_count = _LONG_BATCH_COUNT * _MAX_LONG_BATCH_ROWS
    if row_count <= max_count:
        return torch.arange(row_count, device="cpu")
    if labels is not None and len(labels.unique_consecutive()) <= 2 * len(labels.unique()):
        return torch.arange(max_count, device="cpu") * row_count // max_count
    run_indices = torch.arange(_LONG_BATCH_COUNT, device="cpu")
    starts = run_indices * (row_count - _MAX_LONG_BATCH_ROWS) // (_LONG_BATCH_COUNT - 1)
    return (starts[:, None] + torch.arange(_MAX_LONG_BATCH_ROWS, device="cpu")).flatten()


class BatchVariation:
    """Divides the source's rows into consecutive batches of two sizes. `probabilities` [n, K] are the model's."""

    def __init__(self, probabilities: Tensor) -> None:
        self._short_rows = constants.SHORT_BATCH_ROWS
        self._long_rows = min(len(probabilities) // _LONG_BATCH_COUNT, _MAX_LONG_BATCH_ROWS)
        self._has_long_batches = self._long_rows >= 2 * self._short_rows
        self.long_batch_noise = 1 / self._long_rows if self._has_long_batches else 0.0
        # A constant and K - 1 mean probabilities span the batch means' variation under changing class shares.
        means = _compute_batch_means(probabilities, self._short_rows)
        regressors = torch.cat([means.new_ones(len(means), 1), means[:, 1:]], 1)
        has_spare_batches = len(means) - regressors.shape[1] >= _MIN_DEGREES_OF_FREEDOM
        self._basis = torch.linalg.qr(regressors if has_spare_batches else regressors[:, :1]).Q

    def detect_order(self, values: Tensor) -> bool:
        """Return whether the batch means of `values` [n, m] vary by more than sampling noise and class shares explain.

        A file that was sorted by label is then not taken for traffic that varies.
        """
        means = _compute_batch_means(values, self._short_rows)
        degrees_of_freedom = len(means) - self._basis.shape[1]
        if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
            return False
        residuals = means - self._basis @ (self._basis.T @ means)
        chi_square = residuals.square().sum(0) / (_compute_variances(values) / self._short_rows + constants.TINY)
        return bool((chi_square > (degrees_of_freedom**0.5 + _ORDER_CRITICAL_OFFSET) ** 2).any())

    def compute_tolerances(self, values: Tensor) -> Tensor:
        """Return [2, m]: how far a short and a long batch's mean of `values` [n, m] may lie beyond sampling noise."""
        row_variances = _compute_variances(values)
        excess_variances = [
            _compute_variances(_compute_batch_means(values, batch_rows)) - row_variances / batch_rows
            for batch_rows in (self._short_rows, self._long_rows if self._has_long_batches else self._short_rows)
        ]
        return _TOLERANCE_STDS * torch.stack(excess_variances).clamp_min(0).sqrt()


def _compute_batch_means(values: Tensor, batch_rows: int) -> Tensor:
    batch_count = len(values) // batch_rows
    return values[: batch_count * batch_rows].reshape(batch_count, batch_rows, values.shape[1]).mean(1)


def _compute_variances(values: Tensor) -> Tensor:
    """Return each column's sample variance, or 0 for fewer than two rows."""
    return (values - values.mean(0)).square().sum(0) / max(len(values) - 1, 1)
