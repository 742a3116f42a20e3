"""What the study measures: the quality of a stream's predictions, and the size of a task's shift."""

import statistics
from typing import Any

import numpy as np
import torch
from sklearn import config_context, metrics
from sklearn.calibration import calibration_curve
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score
from torch import Tensor

from pft3a_fast.datasets import Task
from pft3a_fast.utils.priors import compute_prior_offset

FALSE_NEGATIVE_COST = 5  # of missing a row of the last class; any other error costs 1
_THRESHOLD_MARGIN = 1e-4  # in logits; rounding must not decide the rows that tie with the threshold
_DOMAIN_CLASSIFIER_ROW_COUNT = 2000  # from each domain
_DOMAIN_CLASSIFIER_FOLD_COUNT = 2


@config_context(assume_finite=True, skip_parameter_validation=True)
def compute_metrics(log_probabilities: Tensor, labels: Tensor) -> dict[str, float | None]:
    """Return the metrics in percent, except for the log loss and the Brier score.

    With two classes, F1 and AUC are those of class 1. Means over classes omit those that `labels` lacks.
    """
    probabilities = log_probabilities.exp().numpy()
    predictions = probabilities.argmax(1)
    y = labels.numpy()
    classes = np.arange(probabilities.shape[1])
    present_classes = np.unique(y)
    scored_classes = [1] if len(classes) == 2 else present_classes.tolist()
    _, recall, f1, _ = metrics.precision_recall_fscore_support(
        y, predictions, labels=classes, average=None, zero_division=0
    )
    auc = None
    if len(present_classes) > 1:
        scores = log_probabilities.clamp_min(-1e30)
        auc = 100 * statistics.fmean(metrics.roc_auc_score(y == k, scores[:, k]) for k in scored_classes)
    bin_accuracy, bin_confidence = calibration_curve(
        predictions == y, probabilities.max(1), n_bins=10, strategy="quantile"
    )
    class_costs = np.where(classes == classes[-1], FALSE_NEGATIVE_COST, 1)
    min_cost_predictions = (probabilities * class_costs).argmax(1)
    return {
        "accuracy": 100 * metrics.accuracy_score(y, predictions),
        "balanced_accuracy": 100 * recall[present_classes].mean(),
        "f1": 100 * f1[scored_classes].mean(),
        "auc": auc,
        "log_loss": metrics.log_loss(y, probabilities, labels=classes),
        "brier": len(classes) * metrics.mean_squared_error(y[:, None] == classes, probabilities),
        "calibration_error": 100 * metrics.mean_absolute_error(bin_accuracy, bin_confidence),
        "cost": 100 * np.mean(class_costs[y] * (min_cost_predictions != y)),
    }


def compute_batch_accuracies(log_probabilities: Tensor, labels: Tensor, batch_size: int) -> list[float]:
    """Return the accuracy of each batch, in percent. A final partial batch counts only if it is the only one."""
    batches = log_probabilities.argmax(1).eq(labels).double().split(batch_size)
    return [100 * batch.mean().item() for batch in batches[: max(1, len(labels) // batch_size)]]


def _compute_log_odds(log_probabilities: Tensor) -> Tensor:
    return log_probabilities[:, 1] - log_probabilities[:, 0]


def choose_threshold(log_probabilities: Tensor, labels: Tensor) -> float:
    """Return the log-odds threshold with the lowest cost on these rows, among those that flag at least one.

    It lies midway between two scores, so that a negligible offset does not flip all the rows that share one.
    """
    scores, indices = _compute_log_odds(log_probabilities).unique(return_inverse=True)
    savings = indices.bincount(torch.where(labels == 1, FALSE_NEGATIVE_COST, -1))  # from flagging each distinct score
    best_rank = int(savings.flip(0).cumsum(0).argmax())
    return scores.flip(0)[best_rank : best_rank + 2].mean().item() - _THRESHOLD_MARGIN


def compute_threshold_metrics(log_probabilities: Tensor, labels: Tensor, threshold: float) -> dict[str, float]:
    """Return the recall in percent, and the cost per 100 rows, of flagging the rows with log-odds above `threshold`."""
    is_flagged = _compute_log_odds(log_probabilities) > threshold
    _, false_positives, false_negatives, true_positives = (2 * labels + is_flagged).bincount(minlength=4).tolist()
    return {
        "threshold_recall": 100 * true_positives / (true_positives + false_negatives),
        "threshold_cost": 100 * (FALSE_NEGATIVE_COST * false_negatives + false_positives) / len(labels),
    }


def apply_prior_ratio(log_probabilities: Tensor, labels: Tensor, source_prior: list[float]) -> Tensor:
    """Add log(class proportions of `labels` / `source_prior`), which preserves a class-weighted model's scale."""
    prior = labels.bincount(minlength=len(source_prior)) / len(labels)
    return (log_probabilities + (prior / torch.tensor(source_prior)).log()).log_softmax(1)


def match_true_prior(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    """Add the per-class offset that makes the mean probabilities equal the class proportions of `labels`."""
    prior = labels.bincount(minlength=log_probabilities.shape[1]) / len(labels)
    return (log_probabilities + compute_prior_offset(log_probabilities, prior)).log_softmax(1)


def describe_task(task: Task) -> dict[str, Any]:
    """Return the sizes of `task` and of its shift.

    `label_shift` is the total variation between the priors. `feature_shift` is the AUC of a domain classifier, where
    0.5 is no shift. `mean_shift` is the columns' mean displacement, in the source's standard deviations.
    """
    source_prior = task.compute_prior(task.train)
    target_prior = task.compute_prior(task.shifted)
    deviation, mean = torch.std_mean(task.train.x, 0, correction=0)
    displacements = ((task.shifted.x.mean(0) - mean).abs() / deviation)[deviation > 0]
    return {
        "task": task.name,
        "features": task.n_features,
        **{f"{name}_rows": len(split.y) for name, split in task.splits.items()},
        "source_prior": source_prior.tolist(),
        "target_prior": target_prior.tolist(),
        "label_shift": (source_prior - target_prior).abs().sum().item() / 2,
        "feature_shift": _compute_domain_auc(task),
        "mean_shift": displacements.mean().item() if len(displacements) else None,
    }


def _compute_domain_auc(task: Task) -> float | None:
    source_rows = task.train.sample_rows(_DOMAIN_CLASSIFIER_ROW_COUNT).shuffle_rows(0).x
    target_rows = task.shifted.sample_rows(_DOMAIN_CLASSIFIER_ROW_COUNT).shuffle_rows(0).x
    if min(len(source_rows), len(target_rows)) < _DOMAIN_CLASSIFIER_FOLD_COUNT:
        return None
    classifier = HistGradientBoostingClassifier(max_iter=50, random_state=0)
    rows = torch.cat([source_rows, target_rows]).numpy()
    is_target = np.arange(len(rows)) >= len(source_rows)
    fold_aucs = cross_val_score(classifier, rows, is_target, cv=_DOMAIN_CLASSIFIER_FOLD_COUNT, scoring="roc_auc")
    return float(fold_aucs.mean())
