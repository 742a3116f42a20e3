"""The results of the objective and of its first stage."""

from typing import NamedTuple

from torch import Tensor

from pft3a_fast.backend import native

# The values of `groups`.
TARGET: int = native.TARGET
SOURCE: int = native.SOURCE
EXCLUDED: int = native.EXCLUDED


class Split(NamedTuple):
    """The rows, divided by entropy into confident, source-like ones and the target-like rest."""

    entropy: Tensor  # [n]; NaN for excluded rows
    groups: Tensor  # uint8 [n]: TARGET, SOURCE or EXCLUDED
    counts: Tensor  # int32 [2]: target rows, source rows
    threshold: Tensor  # []


class Objective(NamedTuple):
    """The loss, and statistics that carry no gradient."""

    loss: Tensor  # []: kl_weight * kl + entropy_weight * mean_entropy
    kl: Tensor
    mean_entropy: Tensor
    entropy: Tensor  # this and the next three are as in Split
    groups: Tensor
    counts: Tensor
    threshold: Tensor
    eigenvalues: Tensor  # [m], descending; without a subspace [1], the largest source variance
    basis: Tensor | None  # [d, m]; None without a subspace
