"""Checks the objective's logits and features, and decides how to run on them. Eager calls cache the result."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from pft3a_fast.backend import is_verified
from pft3a_fast.common.precision import get_real_dtype
from pft3a_fast.ops.checks import check_device_and_rows, check_logits, check_tensor, has_kernel
from pft3a_fast.ops.registry import is_plain_eager

_MAX_CACHED_PLANS = 4096  # each batch size has an entry


class ObjectivePlan(NamedTuple):
    has_kernel: bool  # if not, the reference runs
    needs_promotion: bool  # to float64: the kernels take any two dtypes, except float64 with a narrower one
    real_dtype: torch.dtype
    direction_count: int  # the columns of the basis; 0 without a subspace


_plans: dict[Hashable, ObjectivePlan] = {}


def get_plan(
    logits: Tensor, features: Tensor, subspace_dim: int | None, differentiate_basis: bool = False
) -> ObjectivePlan:
    """Return the plan for `logits` `[n, K]` and `features` `[n, d]`, or raise if they are invalid."""
    if not (isinstance(logits, Tensor) and isinstance(features, Tensor) and is_plain_eager((logits, features))):
        return _create_plan(logits, features, subspace_dim, differentiate_basis)
    # Everything that `_create_plan` reads.
    cache_key = (
        (logits.shape, logits.dtype, logits.device, logits.layout),
        (features.shape, features.dtype, features.device, features.layout),
        subspace_dim,
        differentiate_basis,
    )
    plan = _plans.get(cache_key)
    if plan is None:
        plan = _create_plan(logits, features, subspace_dim, differentiate_basis)
        if plan.has_kernel and is_verified(features.device):
            if len(_plans) >= _MAX_CACHED_PLANS:
                _plans.clear()
            _plans[cache_key] = plan
    return plan


def _create_plan(
    logits: Tensor, features: Tensor, subspace_dim: int | None, differentiate_basis: bool
) -> ObjectivePlan:
    check_logits(logits)
    check_tensor("features", features, "[n, d]", 2)
    check_device_and_rows("features", features, "logits", logits, logits.shape[0])
    direction_count = 0 if subspace_dim is None else min(subspace_dim, features.shape[1])
    is_native = has_kernel(
        logits if logits.dtype == torch.float64 else features,
        feature_count=features.shape[1],
        class_count=logits.shape[1],
        direction_count=direction_count,
        matrix_size=min(features.shape) if differentiate_basis else 1,
    )
    needs_promotion = get_real_dtype(logits) != get_real_dtype(features)
    return ObjectivePlan(is_native, needs_promotion, get_real_dtype(logits, features), direction_count)
