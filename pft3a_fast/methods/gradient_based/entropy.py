"""The methods that minimize entropy. Each returns the logits of the forward pass before its step."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pft3a_fast.methods.base import Inputs, ScoredBatch
from pft3a_fast.methods.gradient_based.base import (
    GradientMethod,
    clone_as_parameters,
    compute_dense_gradients,
    compute_entropy,
    compute_total_norm,
)
from pft3a_fast.utils.validation import check_number

_SGD_MOMENTUM = 0.9
_RUNNING_MEAN_RATE = 0.1
_FISHER_ROW_COUNT = 2000
_FISHER_BATCH_SIZE = 64


class TENT(GradientMethod):
    """Wang et al., 2021: one Adam step on the batch's mean entropy."""

    def __init__(self, model: nn.Module, *, lr: float | None = None, **options: Any) -> None:
        super().__init__(model, **options)
        self.lr = self._resolve_adam_lr(lr)
        self.reset()

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        self._minimize_loss(compute_entropy(scored.logits).mean())
        return scored.logits


class _FilteredEntropyMethod(GradientMethod):
    """SGD with momentum on the reliable rows, whose entropy is below `margin` ln K."""

    def __init__(self, model: nn.Module, lr: float, margin: float, **options: Any) -> None:
        super().__init__(model, **options)
        self.lr = check_number("lr", lr, 0)
        self.margin = check_number("margin", margin, 0)

    def diagnostics(self) -> dict[str, Any]:
        return super().diagnostics() | {"rows_used": self._used_row_count}

    def _create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.weights, self.lr, _SGD_MOMENTUM)

    def _reset_state(self) -> None:
        super()._reset_state()
        self._used_row_count = 0

    def _reset_weights(self) -> None:
        super()._reset_weights()
        self._running_mean: Tensor | None = None

    def _update_running_mean(self, value: Tensor) -> Tensor:
        value = value.detach()
        previous = self._running_mean
        self._running_mean = value if previous is None else previous.to(value).lerp(value, _RUNNING_MEAN_RATE)
        return self._running_mean

    def _compute_entropy_threshold(self, scored: ScoredBatch) -> float:
        return self.margin * math.log(scored.class_count)


class EATA(_FilteredEntropyMethod):
    """Niu et al., 2022: weighted entropy of the reliable rows that are unlike the running mean prediction.

    With unlabeled `source_rows`, a Fisher penalty holds the weights near the source's; without, this is their ETA.
    `max_cosine` defaults to 0.4 sqrt(10 / K), since the published 0.05 admits no row of a two-class model.
    """

    def __init__(
        self,
        model: nn.Module,
        source_rows: Inputs | None = None,
        *,
        lr: float = 2.5e-4,
        margin: float = 0.4,
        max_cosine: float | None = None,
        fisher_weight: float = 2000.0,
        **options: Any,
    ) -> None:
        super().__init__(model, lr, margin, **options)
        self.max_cosine = None if max_cosine is None else check_number("max_cosine", max_cosine, 0)
        self.fisher_weight = check_number("fisher_weight", fisher_weight, 0)
        self.reset()
        fisher = [] if source_rows is None else self._run_exclusively(self._estimate_fisher, source_rows)
        self.fisher = clone_as_parameters(fisher)

    def compute_penalty(self) -> Tensor | float:
        """Return the Fisher penalty, which is 0 without source rows."""
        terms = zip(self.fisher, self.weights, self.source_weights, strict=False)
        return self.fisher_weight * sum((fisher * (weight - source).square()).sum() for fisher, weight, source in terms)

    def _estimate_fisher(self, source_rows: Inputs) -> list[Tensor]:
        source = self._parse_source_rows(source_rows).map(lambda tensor: tensor[:_FISHER_ROW_COUNT])
        batches = source.split(_FISHER_BATCH_SIZE)
        fisher = [torch.zeros_like(weight) for weight in self.weights]
        for batch in batches:
            logits = self._score_batch(batch).logits
            gradients = compute_dense_gradients(F.cross_entropy(logits, logits.argmax(1)), self.weights)
            for total, gradient in zip(fisher, gradients, strict=True):
                total += gradient.square() / len(batches)
        if not (norm := compute_total_norm(fisher)).isfinite():
            raise ValueError(f"source_rows must give finite gradients, got a Fisher information of norm {norm.item()}")
        return fisher

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        entropies = compute_entropy(scored.logits)
        probabilities = scored.logits.detach().softmax(1)
        threshold = self._compute_entropy_threshold(scored)
        is_selected = entropies < threshold
        if self._running_mean is not None:
            max_cosine = 0.4 * math.sqrt(10 / scored.class_count) if self.max_cosine is None else self.max_cosine
            is_selected &= F.cosine_similarity(probabilities, self._running_mean.to(probabilities)[None]) < max_cosine
        if is_selected.any():
            self._update_running_mean(probabilities[is_selected].mean(0))
            self._used_row_count += int(is_selected.sum())
            loss = ((threshold - entropies.detach()).exp() * entropies)[is_selected].mean()
            self._minimize_loss(loss + self.compute_penalty())
        return scored.logits


class SAR(_FilteredEntropyMethod):
    """Niu et al., 2023: sharpness-aware steps of radius `rho` on the reliable rows' entropy.

    The source weights are restored when the running loss falls below `collapse` ln K. That is the published 0.2 at
    1,000 classes; 0.2 itself would restore a two-class model after every batch.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float = 1e-3,
        margin: float = 0.4,
        rho: float = 0.05,
        collapse: float = 0.029,
        **options: Any,
    ) -> None:
        super().__init__(model, lr, margin, **options)
        self.rho = check_number("rho", rho, 0)
        self.collapse = check_number("collapse", collapse, 0)
        self.reset()

    def _perturb_weights(self, loss: Tensor) -> list[Tensor]:
        """Return the weights, moved a distance `rho` along the gradient of `loss`."""
        gradients = compute_dense_gradients(loss, self.weights)
        scale = self.rho / (compute_total_norm(gradients) + 1e-12)
        return [weight + scale * gradient for weight, gradient in zip(self.weights, gradients, strict=True)]

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        entropies = compute_entropy(scored.logits)
        threshold = self._compute_entropy_threshold(scored)
        is_selected = entropies < threshold
        if is_selected.any():
            perturbed_weights = self._perturb_weights(entropies[is_selected].mean())
            entropies = compute_entropy(self._score_batch(scored.batch, perturbed_weights).logits)
            is_selected = is_selected & (entropies < threshold)
        if is_selected.any():
            loss = entropies[is_selected].mean()
            self._used_row_count += int(is_selected.sum())
            self._minimize_loss(loss)
            if self._update_running_mean(loss) < self.collapse * math.log(scored.class_count):
                self._reset_weights()
        return scored.logits
