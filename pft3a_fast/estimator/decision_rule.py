"""A classifier's decision rule, modelled as argmax(log probabilities + offsets), so that it can follow a correction.

With two classes, an offset is a probability threshold. With more, offsets are per-class costs.
"""

import numpy as np
from scipy.special import expit, logit

_MIN_PROBABILITY = 1e-12
_MAX_SWEEP_COUNT = 10
_THRESHOLD_TOLERANCE = 1e-9  # a probability that equals the threshold is positive, in spite of rounding


def convert_threshold_to_offsets(positive_index: int, threshold: float) -> np.ndarray:
    offsets = np.zeros(2)
    offsets[positive_index] = _THRESHOLD_TOLERANCE - _compute_logit(threshold)
    return offsets


def apply_offsets(probabilities: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return class indices [n]."""
    return (probabilities * np.exp(offsets)).argmax(1)


def fit_offsets(probabilities: np.ndarray, decisions: np.ndarray, initial_offsets: np.ndarray) -> np.ndarray:
    """Return offsets that select each class as often as `decisions` [n] do, which are -1 where unknown.

    A class keeps its initial offset if that already does so.
    """
    is_valid = (decisions >= 0) & np.isfinite(probabilities).all(1)
    probabilities = np.maximum(probabilities[is_valid], _MIN_PROBABILITY)
    expected_counts = np.bincount(decisions[is_valid], minlength=len(initial_offsets))
    offsets = initial_offsets.copy()
    for _ in range(_MAX_SWEEP_COUNT):
        counts = np.bincount(apply_offsets(probabilities, offsets), minlength=len(offsets))
        for index in np.flatnonzero(counts != expected_counts):
            scores = probabilities * np.exp(offsets)
            margins = scores[:, index] / (scores[:, index] + np.delete(scores, index, 1).max(1))  # 0.5 is the boundary
            offsets[index] -= _compute_logit(_find_boundary(margins, int(expected_counts[index])))
    return offsets


def _find_boundary(margins: np.ndarray, count: int) -> float:
    """Return a value that `count` of `margins` exceed: 0.5 if possible, or else the middle of the gap."""
    ordered = np.concatenate([[1], np.sort(margins)[::-1], [0]])
    upper, lower = ordered[count : count + 2]
    if lower < 0.5 < upper:
        return 0.5
    if count in (0, len(margins)):  # the gap has one end, so move just past it
        return expit(_compute_logit(lower) + 1e-3 if count == 0 else _compute_logit(upper) - 1e-3)
    return (lower + upper) / 2


def _compute_logit(probability: float) -> float:
    return float(logit(np.clip(probability, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)))


def revise_decisions(
    decisions: np.ndarray, model_probabilities: np.ndarray, adapted_probabilities: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the model's `decisions`, except in rows that the correction moves across the boundary of `offsets`."""
    adapted_decisions = apply_offsets(adapted_probabilities, offsets)
    is_unchanged = adapted_decisions == apply_offsets(model_probabilities, offsets)
    return np.where(is_unchanged & (decisions >= 0), decisions, adapted_decisions)
