"""The entropy of each row's softmax."""

import math

import torch
from torch import Tensor

from pft3a_fast.common.precision import get_real_dtype


def entropy(logits: Tensor) -> Tensor:
    logits = logits.to(get_real_dtype(logits))
    logits = logits[:, None] if logits.ndim == 1 else logits
    is_valid = logits.amax(1).isfinite()  # false for NaN, +inf or only -inf
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    log_p = logits.where(is_valid[:, None], 0).log_softmax(1).clamp_min(-1e4)
    return -(log_p.exp() * log_p).sum(1).where(is_valid, math.nan)
