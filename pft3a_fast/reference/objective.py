"""The objective, in the two stages that the kernels have."""

import math

import torch
from torch import Tensor

from pft3a_fast.common.precision import get_real_dtype, matmul
from pft3a_fast.common.results import EXCLUDED, SOURCE, TARGET, Objective, Split
from pft3a_fast.common.subspace import compute_eigenpairs_from_gram, compute_variance_floor
from pft3a_fast.reference.entropy import entropy
from pft3a_fast.reference.percentile_threshold import percentile_threshold
from pft3a_fast.reference.projected_kl import compute_gaussian_kl
from pft3a_fast.reference.top_eigh import top_eigh


def split(logits: Tensor, features: Tensor, zeta: float, row_count: Tensor | None = None) -> Split:
    entropies = entropy(logits.detach().to(get_real_dtype(logits, features)))
    is_included = features.isfinite().all(1) & ~entropies.isnan()
    if row_count is not None:
        is_included &= torch.arange(len(features), device=features.device) < row_count
    entropies = entropies.where(is_included, math.nan)
    threshold, is_source = percentile_threshold(entropies, zeta)
    groups = is_source.to(torch.uint8).masked_fill(~is_included, EXCLUDED)
    counts = torch.stack([(groups == TARGET).sum(), is_source.sum()]).int()
    return Split(entropies, groups, counts, threshold)


def _fit_subspace(rows: Tensor, direction_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean of `rows`, and the top eigenvalues and eigenvectors of their covariance."""
    row_count = max(len(rows), 1)
    mean = rows.sum(0) / row_count
    centered = rows - mean
    if row_count < rows.shape[1]:
        return mean, *compute_eigenpairs_from_gram(centered / math.sqrt(row_count), direction_count, top_eigh)
    return mean, *top_eigh(matmul(centered.T, centered) / row_count, direction_count)


def compute_objective_from_split(
    logits: Tensor,
    features: Tensor,
    row_split: Split,
    subspace_dim: int | None,
    kl_weight: float,
    entropy_weight: float,
    differentiate_basis: bool = False,
) -> Objective:
    dtype = get_real_dtype(logits, features)
    is_included = row_split.groups != EXCLUDED
    is_source = row_split.groups[is_included] == SOURCE
    logits = logits[is_included].to(dtype)
    features = features[is_included].to(dtype)
    source_rows = (features if differentiate_basis else features.detach())[is_source]
    if subspace_dim is None:
        variances = source_rows.var(0, correction=0) if len(source_rows) else features.new_zeros(1)
        eigenvalues = variances.max()[None]
        projected = features
        basis = None
    else:
        mean, eigenvalues, basis = _fit_subspace(source_rows, min(subspace_dim, features.shape[1]))
        projected = matmul(features - mean.detach(), basis)
        basis = basis.detach()
    kl = compute_gaussian_kl(projected[is_source], projected[~is_source], compute_variance_floor(eigenvalues))
    mean_entropy = entropy(logits).sum() / max(len(logits), 1)
    loss = kl_weight * kl + entropy_weight * mean_entropy
    return Objective(loss, kl.detach(), mean_entropy.detach(), *row_split, eigenvalues.detach(), basis)


def objective(
    logits: Tensor,
    features: Tensor,
    zeta: float = 0.7,
    subspace_dim: int | None = 5,
    kl_weight: float = 1.0,
    entropy_weight: float = 0.1,
    *,
    differentiate_basis: bool = False,
) -> Objective:
    row_split = split(logits, features, zeta)
    return compute_objective_from_split(
        logits, features, row_split, subspace_dim, kl_weight, entropy_weight, differentiate_basis
    )
