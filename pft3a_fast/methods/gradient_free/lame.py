"""LAME, which makes the predictions of rows with similar features agree."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pft3a_fast.methods.base import MAX_PAIRWISE_ROW_COUNT, PeerMethod, ScoredBatch
from pft3a_fast.utils.validation import check_integer, check_number

_MAX_ITERATION_COUNT = 100
_RELATIVE_TOLERANCE = 1e-8


class LaplacianSmoother:
    """LAME's iteration, on a Gaussian affinity whose bandwidth is the mean distance to the nearest `neighbours`.

    `pull` is the mean row sum to which the affinity is scaled. None leaves it as published, where the sums grow with
    the batch size until they dominate the model's logits and every row gets the same class.
    """

    def __init__(self, neighbours: int, pull: float | None) -> None:
        self.neighbours = check_integer("neighbours", neighbours, 1)
        self.pull = None if pull is None else check_number("pull", pull, 0)

    @torch.no_grad()
    def smooth_logits(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return log-probabilities [n, K]."""
        affinity = self._compute_affinity(features)
        log_probabilities = logits.log_softmax(1)
        smoothed = log_probabilities
        previous_energy = torch.inf
        for iteration in range(_MAX_ITERATION_COUNT):
            potentials = log_probabilities + affinity @ smoothed.exp()
            smoothed = potentials.log_softmax(1)
            energy = (smoothed.exp() * (smoothed - potentials)).sum().item()
            if iteration >= 2 and abs(energy - previous_energy) <= _RELATIVE_TOLERANCE * abs(previous_energy):
                break
            previous_energy = energy
        return smoothed

    def _compute_affinity(self, features: Tensor) -> Tensor:
        directions = F.normalize(features.double(), dim=1)  # in float32, the Gram matrix would lose small distances
        distances = torch.cdist(directions, directions).fill_diagonal_(0).to(features.dtype)
        nearest = distances.topk(min(self.neighbours, len(features)), largest=False).values  # includes the row itself
        exponents = (distances / nearest[:, -1].mean().clamp_min(1e-6)).square_().div_(-2)
        affinity = exponents.clamp_min_(-40).exp_()  # subnormal numbers would slow each iteration down
        return affinity if self.pull is None else affinity.mul_(self.pull * len(features) / affinity.sum())


class LAME(PeerMethod):
    """Boudiaf et al., 2022: smooths each batch's predictions over its features. It has no state."""

    max_row_count = MAX_PAIRWISE_ROW_COUNT
    needs_features = True

    def __init__(
        self, model: nn.Module, *, neighbours: int = 5, pull: float | None = 0.3, **model_options: Any
    ) -> None:
        super().__init__(model, **model_options)
        self.smoother = LaplacianSmoother(neighbours, pull)

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        return self.smoother.smooth_logits(scored.logits, scored.features)
