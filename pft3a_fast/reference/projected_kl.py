"""The KL divergence between two sets of rows, along given directions."""

import torch
from torch import Tensor

from pft3a_fast.common.precision import get_real_dtype, matmul


def compute_gaussian_kl(source: Tensor, target: Tensor, floor: Tensor | float) -> Tensor:
    """Return KL(source || target) of Gaussians fitted to each column, averaged over the columns."""
    if len(source) < 2 or len(target) < 2:
        return source[:0].sum() + 0 * floor  # zero, and still part of the autograd graph
    source_variance, source_mean = torch.var_mean(source, 0, correction=0)
    target_variance, target_mean = torch.var_mean(target, 0, correction=0)
    source_variance = source_variance + floor
    target_variance = target_variance + floor
    log_ratio = (target_variance / source_variance).log()
    return (log_ratio + ((source_mean - target_mean) ** 2 + source_variance) / target_variance - 1).mean() / 2


def projected_kl(x: Tensor, mask: Tensor, basis: Tensor, floor: Tensor | float) -> Tensor:
    dtype = get_real_dtype(x)
    x = x.to(dtype)
    projected = matmul(x - x.detach().mean(0), basis.to(dtype))  # centered, so that an offset costs no precision
    return compute_gaussian_kl(projected[mask], projected[~mask], floor).to(dtype)
