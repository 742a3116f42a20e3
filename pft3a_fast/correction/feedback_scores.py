"""Scores the adapted and the unadapted outputs on labelled rows. Dimensions of size 2 hold those two, in that order."""

from typing import Any

import torch
from torch import Tensor

NORMAL_QUANTILE = 1.96  # of a two-sided 95% interval

_MAX_LOG_LOSS = 16.0  # of one row, so that a probability of 0 does not decide alone


def compute_log_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the log losses [n, v] of `logits` [n, v, K]."""
    log_probabilities = logits.log_softmax(2).gather(2, labels.view(-1, 1, 1).expand(-1, logits.shape[1], 1))
    return (-log_probabilities[..., 0]).clamp_max(_MAX_LOG_LOSS)


def score_rows(outputs: Tensor, labels: Tensor) -> Tensor:
    """Return [n, 2, 2] for `outputs` [n, 2, K]: whether each prediction is correct, and then each log loss."""
    is_correct = outputs.argmax(2) == labels[:, None]
    return torch.stack([is_correct.double(), compute_log_losses(outputs, labels)], 1)


def sum_scores(scores: Tensor) -> Tensor:
    """Return [7]: the row count, the sums of the four `scores`, and the two differences' sums of squares."""
    squared_differences = (scores[..., 0] - scores[..., 1]).square().sum(0)
    return torch.cat([scores.new_tensor([len(scores)]), scores.sum(0).flatten(), squared_differences])


def count_outcomes(predictions: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return [2, 3, K]: each class's correct predictions, predictions and labels. A prediction of -1 is unknown."""
    counts = []
    for predicted in predictions.T:
        is_known = predicted >= 0
        selections = (labels[predicted == labels], predicted[is_known], labels[is_known])
        counts.append(torch.stack([classes.bincount(minlength=class_count) for classes in selections]))
    return torch.stack(counts)


def summarize_scores(totals: Tensor, outcome_counts: Tensor) -> dict[str, Any] | None:
    """Return the diagnostics for the results of `sum_scores` and `count_outcomes`, or None if there are no rows."""
    row_count, *sums = totals.tolist()
    if not row_count:
        return None
    summary: dict[str, Any] = {"rows": int(row_count)}
    for index, name in enumerate(("accuracy", "log_loss")):
        summary[name] = sums[2 * index] / row_count
        summary[f"unadapted_{name}"] = sums[2 * index + 1] / row_count
        change = summary[name] - summary[f"unadapted_{name}"]
        # One pseudo-disagreement keeps the interval of a few rows from closing.
        variance = max(sums[4 + index] / row_count - change**2, 0) + 1 / row_count
        half_width = NORMAL_QUANTILE * (variance / row_count) ** 0.5
        summary[f"{name}_change_interval"] = [change - half_width, change + half_width]
    for prefix, (correct, predicted, actual) in zip(("", "unadapted_"), outcome_counts.tolist(), strict=True):
        summary[f"{prefix}precision"] = _divide_counts(correct, predicted)
        summary[f"{prefix}recall"] = _divide_counts(correct, actual)
    return summary


def _divide_counts(numerators: list[int], denominators: list[int]) -> list[float | None]:
    return [count / total if total else None for count, total in zip(numerators, denominators, strict=True)]
