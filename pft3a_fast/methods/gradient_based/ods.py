"""ODS."""

from typing import Any

import torch
from torch import Tensor, nn

from pft3a_fast.methods.base import MAX_PAIRWISE_ROW_COUNT, ScoredBatch, normalize_sum
from pft3a_fast.methods.gradient_based.entropy import TENT
from pft3a_fast.methods.gradient_free.lame import LaplacianSmoother

_QUEUE_SIZE_PER_CLASS = 20


class ODS(TENT):
    """Zhou et al., 2023, on top of TENT: LAME on the source model tracks the prior, and rare classes weigh more.

    The output is the geometric mean of the tracker's and the adapted model's probabilities.
    """

    max_row_count = MAX_PAIRWISE_ROW_COUNT

    def __init__(self, model: nn.Module, *, neighbours: int = 5, pull: float | None = 0.3, **options: Any) -> None:
        super().__init__(model, **options)
        self.smoother = LaplacianSmoother(neighbours, pull)

    def _reset_state(self) -> None:
        super()._reset_state()
        self.label_queue = torch.empty(0, dtype=torch.long)
        self.target_prior = None

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        source_logits = self._score_batch(scored.batch, self.source_weights).logits
        tracker_logits = self.smoother.smooth_logits(source_logits, scored.features)
        labels = torch.cat([self.label_queue, tracker_logits.argmax(1).cpu()])
        self.label_queue = labels[-_QUEUE_SIZE_PER_CLASS * scored.class_count :]
        self.target_prior = normalize_sum(self.label_queue.bincount(minlength=scored.class_count).to(scored.logits))
        log_probabilities = scored.logits.log_softmax(1)
        self._minimize_loss(compute_weighted_entropy(log_probabilities, self.target_prior))
        return (tracker_logits + log_probabilities) / 2


def compute_weighted_entropy(log_probabilities: Tensor, prior: Tensor) -> Tensor:
    """Return the mean entropy, with each class's term weighted in proportion to 1 - `prior`."""
    return -(normalize_sum(1 - prior) * log_probabilities.exp() * log_probabilities).sum(1).mean()
