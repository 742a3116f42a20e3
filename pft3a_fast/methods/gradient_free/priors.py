"""The methods that reweight the classes, using the source prior or labeled source rows."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pft3a_fast.methods.base import (
    MIN_PROBABILITY,
    Inputs,
    PeerMethod,
    Prior,
    ScoredBatch,
    cast_source_prior,
    normalize_sum,
    parse_source_prior,
)
from pft3a_fast.utils.validation import check_integer

_PSEUDO_ROW_COUNT = 16  # pseudo-counts from the source distribution, which stabilize the first estimates
_MAX_ITERATION_COUNT = 100
_TOLERANCE = 1e-6
_MAX_CONDITION_NUMBER = 1e3


class DivideByPrior(PeerMethod):
    """The control: probabilities / source prior, which assumes a balanced target and ignores the stream."""

    def __init__(self, model: nn.Module, source_prior: Prior, **model_options: Any) -> None:
        super().__init__(model, **model_options)
        self.source_prior = parse_source_prior(source_prior)

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        return scored.logits - cast_source_prior(self.source_prior, scored.logits).log()


def run_em_iteration(likelihood_ratios: Tensor, prior: Tensor) -> Tensor:
    """Return the next estimate of `prior`. `likelihood_ratios` [n, K] are probabilities / source prior."""
    return prior * (likelihood_ratios.T @ (likelihood_ratios @ prior).reciprocal()) / len(likelihood_ratios)


class EM(PeerMethod):
    """Saerens et al., 2002: the maximum-likelihood target prior, given the last `window` rows.

    The best `source_prior` is the mean predicted probability on source rows: an unshifted stream is then unchanged.
    """

    target_prior: Tensor

    def __init__(self, model: nn.Module, source_prior: Prior, *, window: int = 8192, **model_options: Any) -> None:
        super().__init__(model, **model_options)
        self.source_prior = parse_source_prior(source_prior)
        self.window = check_integer("window", window, 1)
        self.reset()

    def _reset_state(self) -> None:
        self.target_prior = self.source_prior
        self._likelihood_ratios = self.source_prior.new_empty(0, len(self.source_prior))

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        logits = scored.logits.double()
        source_prior = cast_source_prior(self.source_prior, logits)
        ratios = torch.cat([self._likelihood_ratios.to(logits), logits.softmax(1) / source_prior])[-self.window :]
        self._likelihood_ratios = ratios
        shrinkage = _PSEUDO_ROW_COUNT / (_PSEUDO_ROW_COUNT + len(ratios))
        prior = self.target_prior.to(logits)
        for _ in range(_MAX_ITERATION_COUNT):
            previous = prior
            prior = run_em_iteration(ratios, prior).lerp(source_prior, shrinkage)
            if (prior - previous).abs().max() <= _TOLERANCE:
                break
        self.target_prior = prior
        return logits + (prior / source_prior).log()


class BBSE(PeerMethod):
    """Lipton et al., 2018: inverts the model's confusion matrix on labeled source rows.

    `soft` sums probabilities in place of predicted classes, which also suits a model that never predicts some class.
    """

    def __init__(
        self, model: nn.Module, source_rows: Inputs, source_labels: Tensor, *, soft: bool = False, **model_options: Any
    ) -> None:
        super().__init__(model, **model_options)
        self.soft = soft
        self._confusion_matrix = self._run_exclusively(self._compute_confusion_matrix, source_rows, source_labels)
        self._is_invertible = bool(torch.linalg.cond(self._confusion_matrix) < _MAX_CONDITION_NUMBER)
        if not self._is_invertible:
            warnings.warn("the confusion matrix cannot be inverted, so BBSE will change nothing", stacklevel=2)
        self.reset()

    def diagnostics(self) -> dict[str, Any]:
        return {"target_prior": normalize_sum(self.compute_class_weights() * self._confusion_matrix.sum(0)).tolist()}

    def compute_class_weights(self) -> Tensor:
        """Return target prior / source prior."""
        if not self._is_invertible:
            return torch.ones_like(self._prediction_counts)
        weights = torch.linalg.solve(self._confusion_matrix, normalize_sum(self._prediction_counts))
        return weights.clamp_min(MIN_PROBABILITY)

    def _compute_confusion_matrix(self, source_rows: Inputs, source_labels: Tensor) -> Tensor:
        """Return the joint distribution [predicted class, true class], on the CPU."""
        scored, labels = self._score_labeled_source(source_rows, source_labels)
        one_hot_labels = F.one_hot(labels, scored.class_count).double()
        return (self._encode_predictions(scored).T @ one_hot_labels).cpu() / len(labels)

    def _encode_predictions(self, scored: ScoredBatch) -> Tensor:
        predictions = scored.logits.softmax(1) if self.soft else F.one_hot(scored.logits.argmax(1), scored.class_count)
        return predictions.double()

    def _reset_state(self) -> None:
        self._prediction_counts = _PSEUDO_ROW_COUNT * self._confusion_matrix.sum(1)

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        self._prediction_counts = self._prediction_counts + self._encode_predictions(scored).sum(0).cpu()
        return scored.logits + self.compute_class_weights().log().to(scored.logits)
