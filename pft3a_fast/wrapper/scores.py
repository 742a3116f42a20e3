"""Converts between a model's class scores, of any kind, and logits [n, K], where K = 1 is a single logit."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pft3a_fast.wrapper.pytree import Leaves

ScoreKind = Literal["logits", "probabilities", "log_probabilities"]
DerivedKind = ScoreKind | Literal["labels", "positive_probability", "top_probability"]

_MIN_PROBABILITY = 1e-30  # a probability that was rounded to 0 or 1 must not make its row's logits infinite


class OutputSpec(NamedTuple):
    """How to read a model's output. Pickles store the fields by position."""

    score_name: str = "output"  # the leaf that holds the class scores
    kind: ScoreKind = "logits"
    row_shape: tuple[int, ...] = ()  # of one row's scores
    has_classes_first: bool = False  # [n, K, positions], as a convolution returns them
    derived_outputs: tuple[tuple[str, DerivedKind], ...] = ()  # leaves that are functions of the scores
    head_name: str | None = None  # the module whose input is the features
    non_trainable_reason: str = ""  # why the weights cannot adapt
    is_plain_logits: bool = False  # the scores are the logits [n, K] or [n]

    @property
    def class_count(self) -> int:
        return max([2, *(self.row_shape[:1] if self.has_classes_first else self.row_shape[-1:])])

    def check_class_count(self, leaves: Leaves) -> None:
        shape = leaves[self.score_name].shape
        if len(shape) > len(self.row_shape) and self._replace(row_shape=shape[1:]).class_count != self.class_count:
            raise ValueError(
                f"the model must score the same {self.class_count} classes on every call, but for this input "
                f"a row's scores have shape {list(shape[1:])}"
            )

    def reshape_scores(self, leaf: Tensor) -> Tensor:
        """Return [n, K], or an ensemble's [n, members, K]. A model's `squeeze()` drops the row axis of a single row."""
        if len(self.row_shape) < 2:
            return leaf.reshape(-1, self.row_shape[0] if self.row_shape else 1)
        if leaf.ndim <= len(self.row_shape):
            leaf = leaf.reshape(1, *self.row_shape)
        if not self.has_classes_first:
            return leaf
        has_positions = any(size > 1 for size in self.row_shape[1:])
        return leaf.flatten(2).transpose(1, 2) if has_positions else leaf.flatten(1)

    def compute_logits(self, leaves: Leaves) -> Tensor:
        logits = _convert_to_logits(self.reshape_scores(leaves[self.score_name]), self.kind)
        return logits if logits.ndim == 2 else _pool_members(logits)

    def compute_probabilities(self, leaves: Leaves) -> Tensor:
        """Return [n, max(K, 2)]."""
        probabilities = compute_log_probabilities(self.compute_logits(leaves)).exp()
        if self.kind == "logits":
            return probabilities
        return probabilities.masked_fill(probabilities < 2 * _MIN_PROBABILITY, 0)

    def write_logits(self, leaves: Leaves, logits: Tensor) -> None:
        """Replace the scores and the derived outputs in `leaves` with the values that `logits` give."""
        for name, kind in ((self.score_name, self.kind), *self.derived_outputs):
            leaves[name] = self.compute_leaf(leaves[name], kind, logits)

    def compute_leaf(self, leaf: Tensor, kind: DerivedKind, logits: Tensor) -> Tensor:
        """Return the output of type `kind` for `logits`, with the shape and dtype of the model's `leaf`."""
        if kind == "labels":
            values = logits.argmax(1) if logits.shape[1] > 1 else logits > 0
        elif kind == "positive_probability":
            values = compute_log_probabilities(logits).exp()[:, 1]
        elif kind == "top_probability":
            values = compute_log_probabilities(logits).exp().amax(1)
        else:
            values = self._compute_scores(leaf, kind, logits)
        return values.reshape_as(leaf).to(leaf.dtype)

    def _compute_scores(self, leaf: Tensor, kind: ScoreKind, logits: Tensor) -> Tensor:
        scores = leaf.reshape(logits.shape) if leaf.numel() == logits.numel() else self.reshape_scores(leaf)
        values = logits
        if scores.ndim == 3:  # each member of an ensemble gets the same offset
            member_logits = _convert_to_logits(scores, kind)
            values = member_logits + (logits - _pool_members(member_logits)).nan_to_num(0, 0, 0)[:, None]
        if kind != "logits":
            values = compute_log_probabilities(values)[..., -logits.shape[1] :]
            masked_score = -torch.inf
            if kind == "probabilities":
                values = values.exp()
                masked_score = 0.0
            values = values.masked_fill(scores == masked_score, masked_score)  # a masked class stays masked
        return values.transpose(1, 2) if self.has_classes_first and values.ndim > 2 else values


def compute_log_probabilities(logits: Tensor) -> Tensor:
    """Map [..., K] to [..., max(K, 2)], in float32 or float64."""
    logits = logits if logits.dtype == torch.float64 else logits.float()
    return logits.log_softmax(-1) if logits.shape[-1] > 1 else F.logsigmoid(torch.cat([-logits, logits], -1))


def _convert_to_logits(scores: Tensor, kind: ScoreKind) -> Tensor:
    if kind == "logits" or (kind == "log_probabilities" and scores.shape[-1] > 1):
        return scores
    scores = scores if scores.dtype == torch.float64 else scores.float()
    probabilities = scores.exp() if kind == "log_probabilities" else scores
    log_probabilities = probabilities.clamp_min(_MIN_PROBABILITY).log()
    if scores.shape[-1] > 1:
        return log_probabilities
    return log_probabilities - (1 - probabilities).clamp_min(_MIN_PROBABILITY).log()


def _pool_members(logits: Tensor) -> Tensor:
    """Map an ensemble's logits [n, members, K] to the logits [n, K] of its mean probability."""
    log_probabilities = compute_log_probabilities(logits)
    is_masked = (log_probabilities == -torch.inf).all(1, keepdim=True)  # logsumexp would give a NaN gradient
    pooled = log_probabilities.masked_fill(is_masked, 0).logsumexp(1).masked_fill(is_masked[:, 0], -torch.inf)
    return pooled if logits.shape[-1] > 1 else pooled[:, 1:] - pooled[:, :1]
