"""What the peer methods share: excluding non-finite rows, splitting large batches, and reading source data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pft3a_fast.correction import check_prior
from pft3a_fast.wrapper import Adapter, Batch, ColumnLayout, ForwardResult, get_autocast_dtype

type Prior = Tensor | Sequence[float]
type Inputs = Tensor | tuple[Any, ...]  # one tensor, or the model's positional arguments

MAX_PAIRWISE_ROW_COUNT = 4096  # a matrix over all pairs of rows then takes 64 MiB
MIN_PROBABILITY = 1e-10  # replaces a probability of zero under a logarithm
_SOURCE_BATCH_SIZE = 1024
_MASKED_LOGIT_GAP = 80  # a logit of -inf is moved this far below the largest, which keeps 0 * inf out of the losses


class ScoredBatch(NamedTuple):
    """A batch with the model's logits and features."""

    batch: Batch
    logits: Tensor  # [n, K] with K >= 2, in float32 or float64
    features: Tensor  # [n, d]

    @classmethod
    def from_result(cls, batch: Batch, result: ForwardResult) -> "ScoredBatch":
        logits = result.logits.to(torch.promote_types(result.logits.dtype, torch.float32))
        logits = logits.where(~logits.isneginf(), logits.detach().amax(1, keepdim=True) - _MASKED_LOGIT_GAP)
        return cls(batch, F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits, result.features.to(logits.dtype))

    @property
    def class_count(self) -> int:
        return self.logits.shape[1]

    def select_rows(self, indices: Tensor) -> "ScoredBatch":
        return ScoredBatch(self.batch.map(lambda tensor: tensor[indices]), self.logits[indices], self.features[indices])

    def compute_finite_mask(self) -> Tensor:
        return self.logits.isfinite().all(1) & self.features.isfinite().all(1)

    def read_columns(self) -> Tensor:
        """Return the model's inputs as one finite matrix [n, columns]."""
        return ColumnLayout.from_batch(self.batch).read_columns(self.batch).to(self.logits).nan_to_num(0, 0, 0)


class PeerMethod(Adapter):
    """A subclass implements `_adapt_batch`, and passes its `model_options`, `head` and `scores`, to this class.

    A row with non-finite logits or features keeps the model's own output. So does its whole batch, if that is not
    separable.
    """

    max_row_count: float = math.inf  # a larger batch is split into equal chunks, which are adapted to in turn
    needs_gradients = False
    needs_features = False
    target_prior: Tensor | None = None  # the estimate, if the method has one
    _autocast_dtype: torch.dtype | None = None  # the caller's, which applies to the model alone

    def reset(self) -> None:
        """Return to the state before the first call."""
        self._run_exclusively(self._reset_state)

    def diagnostics(self) -> dict[str, Any]:
        return {} if self.target_prior is None else {"target_prior": self.target_prior.tolist()}

    def _reset_state(self) -> None:
        """Set the state with which a stream begins."""

    def _adapt_batch(self, scored: ScoredBatch) -> Tensor:
        """Adapt to one or more finite rows, and return their adapted logits [n, K]."""
        raise NotImplementedError

    def _adapt_chunk(self, scored: ScoredBatch, is_whole_batch: bool) -> Tensor:
        return self._adapt_batch(scored)

    def _predict_batch(self, batch: Batch, returns_probabilities: bool) -> Any:
        if self.needs_features and batch.spec.non_trainable_reason:
            raise ValueError(f"{type(self).__name__} needs the model's features, but {batch.spec.non_trainable_reason}")
        with torch.set_grad_enabled(self.needs_gradients):
            result = self.network(batch)
        self._autocast_dtype = get_autocast_dtype(batch.device)
        scored = ScoredBatch.from_result(batch, result)
        logits = scored.logits.detach().clone()
        with torch.autocast(batch.device.type, enabled=False):
            for indices in self._split_finite_rows(scored):
                is_whole_batch = len(indices) == batch.row_count
                chunk = scored if is_whole_batch else scored.select_rows(indices)
                logits[indices] = self._adapt_chunk(chunk, is_whole_batch).detach().to(logits)
        if result.logits.shape[1] == 1:
            logits = logits[:, 1:] - logits[:, :1]
        return result.build_output(logits.masked_fill(result.logits.isneginf(), -math.inf), returns_probabilities)

    def _split_finite_rows(self, scored: ScoredBatch) -> Sequence[Tensor]:
        """Return the row indices of each chunk to adapt to."""
        indices = scored.compute_finite_mask().nonzero()[:, 0]
        if not len(indices):
            return []
        if not scored.batch.is_separable:
            return [indices] if len(indices) == scored.batch.row_count else []
        return indices.tensor_split(max(1, math.ceil(len(indices) / self.max_row_count)))

    def _parse_source_rows(self, source_rows: Inputs) -> Batch:
        batch = self.network.parse_call(source_rows if isinstance(source_rows, tuple) else (source_rows,), {})
        if not batch.row_count:
            raise ValueError("source_rows must hold at least one row, got none")
        return batch

    @torch.no_grad()
    def _score_labeled_source(self, source_rows: Inputs, source_labels: Tensor) -> tuple[ScoredBatch, Tensor]:
        """Validate both arguments, and return the scored rows and their int64 labels."""
        batch = self._parse_source_rows(source_rows)
        chunks = [ScoredBatch.from_result(chunk, self.network(chunk)) for chunk in batch.split(_SOURCE_BATCH_SIZE)]
        logits = torch.cat([chunk.logits for chunk in chunks])
        scored = ScoredBatch(batch, logits, torch.cat([chunk.features for chunk in chunks]))
        labels = torch.as_tensor(source_labels, device=batch.device)
        class_indices = torch.arange(scored.class_count, device=batch.device)
        if labels.shape != (batch.row_count,) or not torch.isin(labels, class_indices).all():
            raise ValueError(
                f"source_labels must be {batch.row_count} class indices below {scored.class_count}, "
                f"got shape {list(labels.shape)} with values {labels.unique()[:12].tolist()}"
            )
        if non_finite_count := int((~scored.compute_finite_mask()).sum()):
            raise ValueError(
                f"the model's output must be finite on source_rows, got {non_finite_count} non-finite rows"
            )
        return scored, labels.long()


def normalize_sum(values: Tensor) -> Tensor:
    """Scale `values` so that they sum to 1 along the last axis."""
    return values / values.sum(-1, keepdim=True)


def parse_source_prior(source_prior: Prior) -> Tensor:
    proportions = check_prior(source_prior)
    if not all(proportions):
        raise ValueError(f"source_prior is a divisor, so it must be positive for every class, got {proportions}")
    return torch.tensor(proportions, dtype=torch.float64)


def cast_source_prior(source_prior: Tensor, logits: Tensor) -> Tensor:
    """Return `source_prior` in the dtype and on the device of `logits`, whose class count it must have."""
    if len(source_prior) != logits.shape[1]:
        raise ValueError(f"source_prior must have {logits.shape[1]} entries, one per class, got {len(source_prior)}")
    return source_prior.to(logits)
