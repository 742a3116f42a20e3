"""Converts the source moments in the model files and pickles of earlier releases."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pft3a_fast.compat.correction_0_2 import convert_source
from pft3a_fast.online import SourceProfile
from pft3a_fast.repair import SourceRanges
from pft3a_fast.utils.files import hash_tensors


def load_source_profile(tensors: Mapping[str, Tensor], prior: Sequence[float] | None) -> SourceProfile:
    """Return the profile for the tensors of any release. `prior` is the `source_prior` that goes with them.

    Release 0.2.0 kept no valid ranges, so with its moments only realigned columns are repaired.
    """
    if "centre" not in tensors:
        return SourceProfile.from_tensors(tensors)
    statistics = convert_source(tensors, prior)
    ranges = SourceRanges.from_column_moments(tensors["centre"], tensors["unit"] * statistics.tensors["is_numeric"])
    return SourceProfile(statistics, ranges, hash_tensors(tensors))  # the fingerprint in that release's states


def build_moment_tensors(is_known: Tensor, mean: Tensor | None = None, std: Tensor | None = None) -> dict[str, Tensor]:
    """Return release 0.2.0's tensors for columns of which only `mean` and `std` [c] are known, by default 0 and 1."""
    zeros = torch.zeros_like(is_known, dtype=torch.float64)
    return {
        "numeric": zeros + is_known,
        "centre": zeros if mean is None else zeros + mean.where(is_known, 0),
        "unit": zeros + 1 if std is None else zeros + std.where(is_known, 1),
    }
