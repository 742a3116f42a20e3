"""FTAT, as its published code runs, extended to any number of classes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pft3a_fast.methods.base import (
    MAX_PAIRWISE_ROW_COUNT,
    MIN_PROBABILITY,
    Prior,
    ScoredBatch,
    cast_source_prior,
    normalize_sum,
    parse_source_prior,
)
from pft3a_fast.methods.gradient_based.base import GradientMethod, clone_as_parameters, compute_entropy
from pft3a_fast.utils.tensors import copy_tensors
from pft3a_fast.utils.validation import check_integer, check_number

_MIN_AGREEMENT = 0.7  # the proportion of a row's neighbors that must have its label
_MIN_CONFIDENCE = 0.7
_PRIOR_LR = 0.1


class FTAT(GradientMethod):
    """Zhou et al., 2025: an ensemble with one member per learning rate, corrected by target prior / source prior.

    Without `source_prior`, the source is assumed to be balanced.
    """

    max_row_count = MAX_PAIRWISE_ROW_COUNT
    batch_statistics = False

    def __init__(
        self,
        model: nn.Module,
        source_prior: Prior | None = None,
        *,
        lrs: Sequence[float] = (1e-5, 5e-4, 1e-4),
        **model_options: Any,
    ) -> None:
        super().__init__(model, "all", **model_options)
        check_integer("len(lrs)", len(lrs), 1)
        self.lrs = [check_number(f"lrs[{index}]", lr, 0) for index, lr in enumerate(lrs)]
        self.source_prior = None if source_prior is None else parse_source_prior(source_prior)
        self.further_members = nn.ModuleList(clone_as_parameters(self.weights, requires_grad=True) for _ in lrs[1:])
        self.reset()

    @property
    def members(self) -> list[Any]:
        """The weights of each member."""
        return [self.weights, *self.further_members]

    def _create_optimizer(self) -> torch.optim.Optimizer:
        groups = [{"params": member, "lr": lr} for member, lr in zip(self.members, self.lrs, strict=True)]
        return torch.optim.SGD(groups)

    def _reset_state(self) -> None:
        super()._reset_state()
        self.target_prior = None
        for member in self.members:
            copy_tensors(member, self.source_weights)

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        if self.source_prior is None:
            source_prior = normalize_sum(torch.ones_like(scored.logits[0]))
        else:
            source_prior = cast_source_prior(self.source_prior, scored.logits)
        logits = [scored.logits, *(self._score_batch(scored.batch, member).logits for member in self.members[1:])]
        probabilities = torch.stack(logits).softmax(2)  # [members, n, K]
        # The published code takes the entropy of softmax(probabilities). It is scaled to the range of two classes.
        entropies = compute_entropy(probabilities.flatten(0, 1)).view(probabilities.shape[:2])
        losses = entropies / torch.tensor(scored.class_count).log2() * (probabilities.amax(2) - probabilities.amin(2))
        mixture = torch.einsum("m,mnk->nk", normalize_sum(1 - losses.mean(1)), probabilities).detach()

        is_selected = _agrees_with_neighbors(scored.read_columns(), mixture.argmax(1))
        if is_selected.any():
            self._minimize_loss(losses[:, is_selected].mean(1).sum())

        prior = source_prior if self.target_prior is None else self.target_prior.to(source_prior)
        self.target_prior = _update_prior(prior, normalize_sum(mixture * prior / source_prior))
        return mixture.clamp_min(MIN_PROBABILITY).log() + (self.target_prior / source_prior).log()


def _agrees_with_neighbors(columns: Tensor, labels: Tensor) -> Tensor:
    distances = torch.cdist(columns, columns).fill_diagonal_(0)
    is_neighbor = distances <= distances.mean()
    return (is_neighbor & (labels == labels[:, None])).sum(1) >= _MIN_AGREEMENT * is_neighbor.sum(1)


def _update_prior(prior: Tensor, probabilities: Tensor) -> Tensor:
    confidences, labels = probabilities.max(1)
    membership = F.one_hot(labels, len(prior)).to(probabilities).T  # [K, n]
    class_means = normalize_sum(membership) @ probabilities
    # With a class that has no rows, or without a confident row, a mean is NaN and the prior is unchanged.
    step = torch.linalg.solve_ex(class_means, probabilities[confidences > _MIN_CONFIDENCE].mean(0)).result
    return (prior - _PRIOR_LR * step).softmax(0).clamp_min(MIN_PROBABILITY) if step.isfinite().all() else prior
