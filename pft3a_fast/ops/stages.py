"""The objective in two stages, for a caller that predicts after the first and runs its own backward pass.

They record no autograd graph. On the kernels they never synchronize the device, so a CUDA graph can capture them.
"""

import torch
from torch import Tensor

from pft3a_fast import reference
from pft3a_fast.backend import native
from pft3a_fast.common.results import Split
from pft3a_fast.ops.plan import get_plan
from pft3a_fast.ops.registry import allocate_gradient

__all__ = ["Split", "objective_gradients", "split"]


def allocate_split(features: Tensor, real_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the fields of a `Split`, uninitialized."""
    row_count = features.shape[0]
    entropy = features.new_empty(row_count, dtype=real_dtype)
    groups = features.new_empty(row_count, dtype=torch.uint8)
    counts = features.new_empty(2, dtype=torch.int32)
    return entropy, groups, counts, entropy.new_empty(())


def split(logits: Tensor, features: Tensor, zeta: float, row_count: Tensor | None = None) -> Split:
    """Split the rows of `logits` `[n, K]` and `features` `[n, d]` at the `zeta` quantile of their entropy.

    Rows that are not finite are excluded, and so are those from `row_count` (int32 `[]`, on the device) onwards.
    """
    plan = get_plan(logits, features, None)
    if not plan.has_kernel:
        return reference.split(logits, features, zeta, row_count)
    if plan.needs_promotion:
        logits = logits.double()
        features = features.double()
    outputs = allocate_split(features, plan.real_dtype)
    native.split(logits, features, row_count, zeta, *outputs)
    return Split(*outputs)


def objective_gradients(
    logits: Tensor,
    features: Tensor,
    split: Split | float,
    subspace_dim: int | None,
    kl_weight: float,
    entropy_weight: float,
    row_count: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the terms `[3]` (loss, KL, mean entropy), and the loss's gradients for `logits` and for `features`.

    If `split` is the first stage's `zeta` instead of its result, both stages run in one call, with `row_count`.
    """
    plan = get_plan(logits, features, subspace_dim)
    if not plan.has_kernel:
        if not isinstance(split, Split):
            split = reference.split(logits, features, split, row_count)
        return _compute_reference_gradients(logits, features, split, subspace_dim, kl_weight, entropy_weight)
    if plan.needs_promotion:
        terms, grad_logits, grad_features = objective_gradients(
            logits.double(), features.double(), split, subspace_dim, kl_weight, entropy_weight, row_count
        )
        return terms, grad_logits.to(logits.dtype), grad_features.to(features.dtype)
    outputs = features.new_empty(3, dtype=plan.real_dtype), allocate_gradient(logits), allocate_gradient(features)
    native.objective_gradients(
        logits, features, split, row_count, plan.direction_count, kl_weight, entropy_weight, *outputs
    )
    return outputs


def _compute_reference_gradients(
    logits: Tensor, features: Tensor, split: Split, subspace_dim: int | None, kl_weight: float, entropy_weight: float
) -> tuple[Tensor, Tensor, Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        logits = logits.detach().clone().requires_grad_()
        features = features.detach().clone().requires_grad_()
        result = reference.compute_objective_from_split(
            logits, features, split, subspace_dim, kl_weight, entropy_weight
        )
        grad_logits, grad_features = torch.autograd.grad(result.loss, (logits, features))
    return torch.stack([result.loss.detach(), result.kl, result.mean_entropy]), grad_logits, grad_features
