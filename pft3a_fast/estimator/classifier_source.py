"""What the adapter knows of a wrapped classifier's source. It holds statistics and levels, and none of the rows."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pft3a_fast.correction import select_source_rows
from pft3a_fast.estimator.frame_layout import FrameLayout
from pft3a_fast.estimator.layout_fitting import SourceFeatures
from pft3a_fast.online import SourceProfile, compute_row_fingerprint

_MIN_PROBABILITY = 1e-7  # trees return exact zeros, which the correction would read as masked classes
_MEMORIZATION_EFFECT_SIZE = 0.35  # in standard deviations of one row
_TRAINING_ROWS_WARNING = (
    "the model is more accurate on these rows than its probabilities imply, as on its own training rows. "
    "If they are, pass held-out rows to fit instead, so that label shifts are corrected in full. "
    "Otherwise the model is underconfident, which the correction allows for"
)


def clip_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return np.maximum(probabilities, _MIN_PROBABILITY)


def convert_to_logits(probabilities: np.ndarray) -> Tensor:
    return torch.from_numpy(np.log(clip_probabilities(probabilities), dtype=np.float32, order="C"))


@dataclasses.dataclass(frozen=True)
class ClassifierSource:
    """The last two fields identify the rows and the model in a saved state, whatever the order of the rows."""

    layout: FrameLayout
    profile: SourceProfile
    row_fingerprint: str
    mean_square_probabilities: list[float]  # [K]; not a hash, since a forest's threads sum in any order

    @classmethod
    def measure(
        cls,
        source: SourceFeatures,
        is_code: np.ndarray,
        probabilities: np.ndarray,
        targets: np.ndarray | None,
        prior: np.ndarray | None,
    ) -> Self:
        """`probabilities` [n, K] and `targets` [n] belong to `source.features`, in arrival order."""
        features = torch.from_numpy(source.features)
        logits = convert_to_logits(probabilities)
        labels = None if targets is None else torch.tensor(targets)
        if labels is not None and _is_memorized(logits, labels):
            warnings.warn(_TRAINING_ROWS_WARNING, stacklevel=5)
        indices = torch.from_numpy(source.measured_indices)
        indices = indices[select_source_rows(len(indices), None if labels is None else labels[indices])]
        profile = SourceProfile.from_rows(
            features[indices],
            logits[indices],
            torch.from_numpy(is_code),
            None if labels is None else labels[indices],
            None if prior is None else prior.tolist(),
        )
        mean_squares = np.nanmean(probabilities**2, 0).tolist()
        return cls(source.layout, profile, compute_row_fingerprint(features, labels), mean_squares)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"layout": self.layout.to_dict(), "profile": self.profile.to_tensors()}

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        layout = FrameLayout.from_dict(state["layout"])
        return cls(**{**state, "layout": layout, "profile": SourceProfile.from_tensors(state["profile"])})


def _is_memorized(logits: Tensor, labels: Tensor) -> bool:
    """On new rows, a calibrated model's log loss equals its entropy. On training rows it is far lower."""
    excess_loss = F.nll_loss(logits, labels, reduction="none") + (logits.exp() * logits).sum(1)
    std, mean = torch.std_mean(excess_loss)
    return bool(mean < -_MEMORIZATION_EFFECT_SIZE * std)
