"""The statistics of a table model's source rows. No other module in this package knows their format."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from pft3a_fast.compat import source_profiles
from pft3a_fast.correction import MIN_SOURCE_ROWS, SourceStatistics
from pft3a_fast.online import SourceProfile
from pft3a_fast.repair import SourceRanges
from pft3a_fast.tables.encoder import TableEncoder


def measure_source(
    encoder: TableEncoder, features: Tensor, logits: Tensor, labels: Tensor, is_source: Tensor
) -> dict[str, Tensor]:
    """Measure the training rows, which are in file order. Return nothing if there are too few.

    The correction's statistics come from the rows in the mask `is_source`, and the repair's ranges from all rows.
    """
    if is_source.sum() < MIN_SOURCE_ROWS:
        return {}
    is_code = torch.ones(encoder.feature_count, dtype=torch.bool)
    for feature_index in encoder.numeric_columns:
        is_code[feature_index] = len(features[:, feature_index].unique()) <= 2
    statistics = SourceStatistics.from_rows(
        features[is_source], logits[is_source], is_code=is_code, labels=labels[is_source]
    )
    return SourceProfile(statistics, SourceRanges.from_rows(features, is_code=is_code, logits=logits)).to_tensors()


def build_source_profile(encoder: TableEncoder, tensors: Mapping[str, Tensor], prior: Sequence[float]) -> SourceProfile:
    """Restore the result of `measure_source`. Without one, all that is known is that the numbers were standardized."""
    if not tensors:
        is_standardized = torch.zeros(encoder.feature_count, dtype=torch.bool)
        for feature_index, column in encoder.numeric_columns.items():
            is_standardized[feature_index] = not column.has_missing_indicator
        tensors = source_profiles.build_moment_tensors(is_standardized)
    return source_profiles.load_source_profile(tensors, prior)
