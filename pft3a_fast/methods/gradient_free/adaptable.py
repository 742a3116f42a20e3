"""AdapTable."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pft3a_fast.backbones.randomness import seed_generators
from pft3a_fast.methods.base import MIN_PROBABILITY, Inputs, PeerMethod, ScoredBatch, normalize_sum
from pft3a_fast.utils.validation import check_integer

_HIDDEN_SIZE = 128
_PRIOR_MOMENTUM = 0.1  # the weight of the previous estimate of the target prior
_MAX_SHARPENING = 10.0  # the published formula gives 1.5 million for a balanced source
_MAX_CALIBRATION_ROW_COUNT = 2048


class Calibrator(nn.Module):
    """Predicts each row's temperature from its logits, and from a graph convolution over the batch's columns."""

    means: Tensor

    def __init__(self, column_means: Tensor, class_count: int, batch_size: int) -> None:
        super().__init__()
        self.register_buffer("means", column_means)
        self.convolution = nn.Linear(batch_size, _HIDDEN_SIZE)
        self.output = nn.Linear(class_count + _HIDDEN_SIZE, 1)

    def aggregate_columns(self, columns: Tensor) -> Tensor:
        """Return each column's offsets from its source mean, mixed with those of correlated columns."""
        directions = F.normalize(columns - columns.mean(0), dim=0)
        adjacency = (directions.T @ directions).abs().fill_diagonal_(1)
        scale = adjacency.sum(1, keepdim=True).rsqrt()
        nodes = F.pad((columns - self.means).T, (0, self.convolution.in_features - len(columns)))
        return scale * (adjacency @ (scale * nodes))

    def forward(self, logits: Tensor, nodes: Tensor) -> Tensor:
        """Return calibrated log-probabilities. `nodes` is the result of `aggregate_columns`."""
        summary = self.convolution(nodes).relu().mean(0).expand(len(logits), -1)
        temperature = F.softplus(self.output(torch.cat([logits, summary], 1)), beta=1.1)
        return (logits / temperature.clamp_min(1e-3)).log_softmax(1)

    def fit(self, logits: Tensor, columns: Tensor, labels: Tensor, class_weights: Tensor, epoch_count: int) -> None:
        index_batches = torch.randperm(len(labels))[:_MAX_CALIBRATION_ROW_COUNT].split(self.convolution.in_features)
        batches = [
            (logits[indices], self.aggregate_columns(columns[indices]), labels[indices]) for indices in index_batches
        ]
        optimizer = torch.optim.Adam(self.parameters(), 1e-3, weight_decay=5e-3, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count)
        for _ in range(epoch_count):
            for batch in batches:
                self._compute_loss(*batch, class_weights).backward()
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()

    def _compute_loss(self, logits: Tensor, nodes: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
        log_probabilities = self(logits, nodes)
        log_likelihoods = log_probabilities.gather(1, labels[:, None])[:, 0]
        margins = _compute_top_margin(log_probabilities.exp())
        focal_losses = -class_weights[labels] * (1 - log_likelihoods.exp()).square() * log_likelihoods
        calibration_losses = torch.where(logits.argmax(1) == labels, 1 - margins, margins)
        return (focal_losses + 0.1 / logits.shape[1] * calibration_losses).mean()


class AdapTable(PeerMethod):
    """Kim et al., 2024: sharpens the most confident quarter of the rows, flattens the least, and corrects the prior.

    The calibrator that ranks the rows is trained here, on labeled source rows, for chunks of `batch_rows` rows. Each
    one-hot column is a node of its own. `epochs=0` is a variant that ranks by the model's own confidence.
    """

    target_prior: Tensor
    calibrator: Calibrator | None

    def __init__(
        self,
        model: nn.Module,
        source_rows: Inputs,
        source_labels: Tensor,
        *,
        batch_rows: int = 64,
        epochs: int = 20,
        seed: int = 0,
        **model_options: Any,
    ) -> None:
        super().__init__(model, **model_options)
        self.max_row_count = check_integer("batch_rows", batch_rows, 1)
        self._run_exclusively(self._fit_source, source_rows, source_labels, check_integer("epochs", epochs, 0), seed)
        self.reset()

    def apply_temperatures(self, scored: ScoredBatch) -> Tensor:
        """Return probabilities [n, K]. No row's predicted class changes."""
        calibrated = scored.logits
        if self.calibrator is not None:
            self.calibrator.to(scored.logits)
            calibrated = self.calibrator(scored.logits, self.calibrator.aggregate_columns(scored.read_columns()))
        uncertainty = 1 / _compute_top_margin(calibrated.softmax(1)).clamp_min(MIN_PROBABILITY)
        exponents = torch.where(uncertainty >= uncertainty.quantile(0.75), -1, 0)
        exponents = torch.where(uncertainty <= uncertainty.quantile(0.25), 1, exponents)
        return (scored.logits * self.sharpening ** exponents[:, None]).softmax(1)

    def _fit_source(self, source_rows: Inputs, source_labels: Tensor, epoch_count: int, seed: int) -> None:
        scored, labels = self._score_labeled_source(source_rows, source_labels)
        class_counts = labels.bincount(minlength=scored.class_count).clamp_min(1).to(scored.logits)
        self.source_prior = normalize_sum(class_counts)
        imbalance = (class_counts.max() / class_counts.min()).item()
        self.sharpening = min(1.5 * imbalance / (imbalance - 1 + 1e-6), _MAX_SHARPENING)
        self.calibrator = None
        if epoch_count:
            with seed_generators(seed):
                columns = scored.read_columns()
                self.calibrator = Calibrator(columns.mean(0), scored.class_count, int(self.max_row_count)).to(columns)
                self.calibrator.fit(scored.logits, columns, labels, normalize_sum(1 / class_counts), epoch_count)

    def _reset_state(self) -> None:
        self.target_prior = normalize_sum(torch.ones_like(self.source_prior))

    @torch.no_grad()
    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        source_prior = self.source_prior.to(scored.logits)
        previous_prior = self.target_prior.to(scored.logits)
        prior = normalize_sum(scored.logits.softmax(1) / source_prior).mean(0).lerp(previous_prior, _PRIOR_MOMENTUM)
        tempered = self.apply_temperatures(scored)
        probabilities = (tempered + normalize_sum(tempered * prior / source_prior)) / 2
        self.target_prior = probabilities.mean(0).lerp(previous_prior, _PRIOR_MOMENTUM)
        return probabilities.clamp_min(MIN_PROBABILITY).log()


def _compute_top_margin(probabilities: Tensor) -> Tensor:
    """Return each row's largest probability minus its second largest."""
    first, second = probabilities.topk(2).values.unbind(1)
    return first - second
