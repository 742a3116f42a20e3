"""An order statistic, and the mask of the values up to it."""

import math

import torch
from torch import Tensor

from pft3a_fast.common.precision import get_real_dtype


def percentile_threshold(values: Tensor, q: float) -> tuple[Tensor, Tensor]:
    values = values.to(get_real_dtype(values))
    valid_values = values.detach()[~values.isnan()]
    if len(valid_values) == 0:
        return values[:1].sum() + math.nan, torch.zeros_like(values, dtype=torch.bool)
    rank = math.floor(q * (len(valid_values) - 1) + 1e-9)
    first_index = (values == valid_values.kthvalue(rank + 1).values).nonzero()[0, 0]
    threshold = values[first_index].clone()
    mask = values <= threshold
    if mask.sum() == len(valid_values) > rank + 1:  # ties alone would select every value
        mask = values < threshold
    return threshold, mask
