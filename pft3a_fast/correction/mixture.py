"""The source's mixture model: what the scores and the column moments are in each class."""

import torch
from torch import Tensor, nn

from pft3a_fast.correction.calibration import Calibration

_MIN_SHARE = 1e-9
_MIN_CORRELATION = 1e-6


def compute_class_weights(probabilities: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return weights [K, n] that average the rows of each class, and each class's row count [K].

    Without labels, a row belongs to each class with the model's probability. One pooled pseudo-row per class defines
    the means of a class that has no rows.
    """
    row_count, class_count = probabilities.shape
    membership = probabilities if labels is None else nn.functional.one_hot(labels, class_count).double()
    membership = membership + 1 / row_count
    class_row_counts = membership.sum(0)
    return (membership / class_row_counts).T, class_row_counts


def describe_scores(calibration: Calibration, probabilities: Tensor, averaging: Tensor) -> dict[str, Tensor]:
    """Return the source's fields that describe the scores. `averaging` comes from `compute_class_weights`.

    A canonical correlation analysis of the probabilities and the labels diagonalizes the regression of the shares.
    """
    row_count, class_count = probabilities.shape
    shares = probabilities.mean(0).clamp_min(_MIN_SHARE)
    deviations = probabilities - shares
    root_shares = shares.sqrt()
    contrasts = torch.linalg.svd(root_shares[:, None]).U[:, 1:]  # orthogonal to root_shares, so the shares sum to 1
    projection = contrasts / root_shares[:, None]
    variances, axes = torch.linalg.eigh(projection.T @ (deviations.T @ deviations / row_count) @ projection)
    # With few rows per class the smallest eigenvalues are too small. Shrinkage keeps new rows' scores near unit size.
    variances = variances.clamp_min(0) + variances.mean() * (class_count - 1) / row_count + _MIN_SHARE
    whitening = projection @ axes / variances.sqrt()
    class_scores = averaging @ deviations @ whitening
    left, correlations, right = torch.linalg.svd(class_scores.T * root_shares @ contrasts)
    return {
        "calibration_scale": calibration.scale,
        "calibration_bias": calibration.bias,
        "class_weight_bias": calibration.class_weight_bias,
        "probability_mean": shares,
        "probability_variance": deviations.square().mean(0) + _MIN_SHARE,
        "whitening": whitening @ left,
        "share_basis": right @ contrasts.T * root_shares,
        "correlations": correlations.clamp_min(_MIN_CORRELATION),
    }
