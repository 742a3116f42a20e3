"""Prior matching: the per-class logit offset that gives a set of rows a chosen mean probability."""

import torch
from torch import Tensor

_MAX_ITERATIONS = 100
_TOLERANCE = 1e-6  # on the largest step, in logits
_MAX_STEP = 1.0  # in logits; a class whose probabilities underflow would otherwise overshoot
_MIN_PROPORTION = 1e-6  # keeps the offset of an absent class finite


def compute_prior_offset(logits: Tensor, prior: Tensor, sample_weight: Tensor | None = None) -> Tensor:
    """Return the offset [K] for which the mean of `softmax(logits + offset)` over the rows equals `prior` [K].

    `logits` is [n, K], and `sample_weight` [n] weights the mean. The method is iterative proportional fitting. The
    offset is defined up to a constant, and has the dtype of `logits`.
    """
    row_weights = logits.new_ones(len(logits)) if sample_weight is None else sample_weight.to(logits)
    row_weights = row_weights / row_weights.sum()
    target = prior.to(logits).clamp_min(_MIN_PROPORTION)
    target = target / target.sum()
    offset = torch.zeros_like(target)
    for _ in range(_MAX_ITERATIONS):
        mean_probabilities = row_weights @ (logits + offset).softmax(1)
        step = (target / mean_probabilities).log().clamp(-_MAX_STEP, _MAX_STEP)
        offset += step
        if step.abs().max() < _TOLERANCE:
            break
    return offset
