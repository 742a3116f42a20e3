"""The published correction and its cost cap, in plain PyTorch."""

import torch
from torch import Tensor, nn

from pft3a_fast.common.results import SOURCE, TARGET

PRIOR_STEP = 0.1
MIN_PRIOR = 1e-6
SCALE_STEP_COUNT = 16  # the cap tries the scales 0, 1/16, ..., 1


class PaperRule:
    """The running class priors of one stream, and the correction that follows from them."""

    def __init__(self, max_accuracy_cost: float | None = None) -> None:
        self.max_accuracy_cost = max_accuracy_cost
        self.priors: tuple[Tensor, Tensor] | None = None  # the source's, and the target's

    def step(self, logits: Tensor, groups: Tensor) -> Tensor:
        """Update the priors from `logits` `[n, K]` and their split's `groups`. Return the offsets `[K]` to add."""
        has_single_logit = logits.shape[1] == 1
        if has_single_logit:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        source_prior, target_prior = self._update_priors(logits.softmax(1), groups)
        correction = torch.log(target_prior.clamp_min(MIN_PRIOR) / source_prior.clamp_min(MIN_PRIOR))
        correction = self._cap_correction(logits, correction - correction.mean())
        return correction[1:] - correction[0] if has_single_logit else correction

    def _update_priors(self, probabilities: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        class_count = probabilities.shape[1]
        source_mean = probabilities[groups == SOURCE].mean(0)
        source_prior, target_prior = self.priors or (source_mean, probabilities[groups == TARGET].mean(0))
        predictions = nn.functional.one_hot(probabilities.argmax(1), class_count).to(probabilities)
        counts = predictions.sum(0)[:, None]
        identity = torch.eye(class_count).to(probabilities)
        confusion = torch.where(counts > 0, predictions.T @ probabilities / counts, identity)
        updated = target_prior - PRIOR_STEP * torch.linalg.solve_ex(confusion, source_mean).result
        self.priors = source_prior, torch.where(updated.isfinite().all(), updated.softmax(0), target_prior)
        return self.priors

    def _cap_correction(self, logits: Tensor, correction: Tensor) -> Tensor:
        if self.max_accuracy_cost is None:
            return correction
        probabilities = logits.softmax(1)
        confidence = probabilities.amax(1)
        scales = torch.linspace(0, 1, SCALE_STEP_COUNT + 1).to(logits)
        predictions = (logits + scales[:, None, None] * correction).argmax(2)  # [scales, n]
        costs = (confidence - probabilities.T.gather(0, predictions)).mean(1)
        max_cost = ((1 - confidence).mean() / 2).clamp_max(self.max_accuracy_cost)
        return correction * (scales * (costs <= max_cost)).max()
