"""The whole objective as one differentiable operator."""

from typing import Any

import torch
from torch import Tensor

from pft3a_fast import reference
from pft3a_fast.backend import native
from pft3a_fast.common.precision import get_real_dtype
from pft3a_fast.common.results import EXCLUDED, SOURCE, Objective, Split
from pft3a_fast.common.subspace import compute_eigenpairs_from_gram, compute_variance_floor
from pft3a_fast.ops.checks import unsqueeze_single_logit
from pft3a_fast.ops.entropy import entropy_operator
from pft3a_fast.ops.masked_moments import masked_moments_operator
from pft3a_fast.ops.plan import get_plan
from pft3a_fast.ops.projected_kl import projected_kl_operator
from pft3a_fast.ops.registry import allocate_gradient, define_operator
from pft3a_fast.ops.stages import allocate_split
from pft3a_fast.ops.top_eigh import top_eigh_operator
from pft3a_fast.utils.validation import check_integer, check_number

_MAX_FEATURES_WITHOUT_GRAM = 512  # up to this width, the covariance is cheap however few rows there are
_SPLIT_SCHEMA = "Tensor entropy, Tensor groups, Tensor counts, Tensor threshold"

_split_operator = define_operator(
    f"split(Tensor logits, Tensor features, float zeta) -> ({_SPLIT_SCHEMA})",
    allocate=lambda logits, features, zeta: allocate_split(features, get_real_dtype(features)),
    fill=lambda logits, features, zeta, *outputs: native.split(logits, features, None, zeta, *outputs),
    constant_count=4,
)
_backward_operator = define_operator(
    "objective_backward(Tensor logits, Tensor features, Tensor groups, Tensor counts, Tensor basis, Tensor projected, "
    "Tensor slopes, Tensor grad_loss, float kl_weight, float entropy_weight) "
    "-> (Tensor grad_logits, Tensor grad_features)",
    allocate=lambda logits, features, *_: (allocate_gradient(logits), allocate_gradient(features)),
    fill=native.objective_backward,
)


def allocate_alignment(features: Tensor, direction_count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return eigenvalues, basis, projected and slopes, uninitialized, as csrc/common/operators.h describes them."""
    row_count, feature_count = features.shape
    eigenvalues = features.new_empty(direction_count or 1, dtype=get_real_dtype(features))
    basis = eigenvalues.new_empty(feature_count, direction_count)
    projected = eigenvalues.new_empty(row_count, direction_count)
    slopes = eigenvalues.new_empty(2, direction_count or feature_count, 3)
    return eigenvalues, basis, projected, slopes


def _allocate_outputs(logits: Tensor, features: Tensor, zeta: float, direction_count: int, *_: float) -> tuple:
    alignment = allocate_alignment(features, direction_count)
    split = allocate_split(features, alignment[0].dtype)
    scalar = split[-1]
    return torch.empty_like(scalar), torch.empty_like(scalar), torch.empty_like(scalar), *split, *alignment


def _save_for_backward(ctx: Any, inputs: tuple, output: tuple) -> None:
    logits, features, _, _, ctx.kl_weight, ctx.entropy_weight = inputs
    *_, groups, counts, _, _, basis, projected, slopes = output
    ctx.save_for_backward(logits, features, groups, counts, basis, projected, slopes)


def _compute_gradients(ctx: Any, grad_loss: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    grad_logits, grad_features = _backward_operator(*ctx.saved_tensors, grad_loss, ctx.kl_weight, ctx.entropy_weight)
    return grad_logits, grad_features, None, None, None, None


_objective_operator = define_operator(
    "objective(Tensor logits, Tensor features, float zeta, int directions, float kl_weight, float entropy_weight) "
    f"-> (Tensor loss, Tensor kl, Tensor mean_entropy, {_SPLIT_SCHEMA}, "
    "Tensor eigenvalues, Tensor basis, Tensor projected, Tensor slopes)",
    allocate=_allocate_outputs,
    fill=native.objective_forward,
    save=_save_for_backward,
    backward=_compute_gradients,
    constant_count=10,
)


def _compute_differentiable_basis(features: Tensor, split: Split, direction_count: int) -> tuple[Tensor, Tensor]:
    """Return the top eigenpairs of the source-like rows' covariance."""
    row_count, feature_count = features.shape
    is_source = split.groups == SOURCE
    if feature_count <= _MAX_FEATURES_WITHOUT_GRAM or row_count >= feature_count:
        _, covariance = masked_moments_operator(features, is_source)
        return top_eigh_operator(covariance, direction_count)
    source_count = split.counts[SOURCE].clamp_min(1).to(split.entropy.dtype)
    mean = features.where(is_source[:, None], 0).sum(0, dtype=source_count.dtype) / source_count
    centered = (features - mean).where(is_source[:, None], 0)
    return compute_eigenpairs_from_gram(centered / source_count.sqrt(), direction_count, top_eigh_operator)


def _compose_objective(
    logits: Tensor, features: Tensor, zeta: float, direction_count: int, kl_weight: float, entropy_weight: float
) -> Objective:
    """Compute the objective from the single operators, so that the gradient also passes through the basis."""
    split = Split(*_split_operator(logits.detach(), features.detach(), zeta))
    is_included = split.groups != EXCLUDED
    features = features.where(is_included[:, None], 0)
    eigenvalues, basis = _compute_differentiable_basis(features, split, direction_count)
    kl, *_ = projected_kl_operator(features, split.groups, basis, compute_variance_floor(eigenvalues))
    mean_entropy = entropy_operator(logits).where(is_included, 0).sum() / split.counts.sum().clamp_min(1)
    loss = kl_weight * kl + entropy_weight * mean_entropy
    return Objective(loss, kl.detach(), mean_entropy.detach(), *split, eigenvalues.detach(), basis.detach())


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
    """Compute PFT3A's loss on one batch: `kl_weight * KL + entropy_weight * mean entropy`.

    KL compares the features of the source-like and the target-like rows along the top principal directions of the
    source-like ones. A row whose entropy is NaN, or with a feature that is not finite, enters no statistic and gets
    zero gradients.

    Args:
        logits: `[n, K]`, or `[n]` or `[n, 1]` for one logit per row.
        features: `[n, d]`, the input of the model's final linear layer.
        zeta: the proportion of rows, those with the lowest entropy, that are source-like. The rest are target-like.
        subspace_dim: the number of directions, of which at most d are used. None compares the d features themselves.
        differentiate_basis: whether the gradient also passes through the directions and the variance floor, which
            otherwise count as constants.
    """
    zeta = check_number("zeta", zeta, 0, 1)
    kl_weight = check_number("kl_weight", kl_weight)
    entropy_weight = check_number("entropy_weight", entropy_weight)
    if subspace_dim is not None:
        subspace_dim = check_integer("subspace_dim", subspace_dim, 1)
    elif differentiate_basis:
        raise ValueError("differentiate_basis needs a basis, got subspace_dim=None")
    logits = unsqueeze_single_logit(logits)
    plan = get_plan(logits, features, subspace_dim, differentiate_basis)
    if not plan.has_kernel:
        return reference.objective(
            logits, features, zeta, subspace_dim, kl_weight, entropy_weight, differentiate_basis=differentiate_basis
        )
    if plan.needs_promotion:
        logits = logits.double()
        features = features.double()
    if differentiate_basis:
        return _compose_objective(logits, features, zeta, plan.direction_count, kl_weight, entropy_weight)
    loss, kl, mean_entropy, entropy, groups, counts, threshold, eigenvalues, basis, _, _ = _objective_operator(
        logits, features, zeta, plan.direction_count, kl_weight, entropy_weight
    )
    if subspace_dim is None:
        basis = None
    return Objective(loss, kl, mean_entropy, entropy, groups, counts, threshold, eigenvalues, basis)
