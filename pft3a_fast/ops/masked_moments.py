"""The mean and covariance of the rows in a mask."""

from typing import Any

import torch
from torch import Tensor

from pft3a_fast import reference
from pft3a_fast.backend import native
from pft3a_fast.common.precision import get_real_dtype
from pft3a_fast.ops.checks import check_masked_rows, has_kernel
from pft3a_fast.ops.registry import allocate_gradient, define_operator


def _allocate_outputs(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    feature_count = x.shape[1]
    mean = x.new_empty(feature_count, dtype=get_real_dtype(x))
    return mean, mean.new_empty(feature_count, feature_count)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    mean, _ = output
    ctx.save_for_backward(*inputs, mean)


def _fill_gradient(
    x: Tensor, mask: Tensor, mean: Tensor, grad_mean: Tensor, grad_covariance: Tensor, grad_x: Tensor
) -> None:
    """Write `((x - mean) (G + G^T) + grad_mean) / count` to the masked rows of `grad_x`, for G = `grad_covariance`."""
    count = mask.count_nonzero()
    result = grad_x if grad_x.dtype == mean.dtype else torch.empty_like(x, dtype=mean.dtype)
    # Autocast does not apply to a product with `out=`.
    torch.addmm(grad_mean / count, x - mean, (grad_covariance + grad_covariance.t()) / count, out=result)
    result.masked_fill_(mask.logical_not().unsqueeze_(1), 0)
    if result is not grad_x:
        grad_x.copy_(result)


_backward_operator = define_operator(
    "masked_moments_backward(Tensor x, Tensor mask, Tensor mean, Tensor grad_mean, Tensor grad_covariance) -> Tensor",
    allocate=allocate_gradient,
    fill=_fill_gradient,
)
masked_moments_operator = define_operator(
    "masked_moments(Tensor x, Tensor mask) -> (Tensor mean, Tensor covariance)",
    allocate=_allocate_outputs,
    fill=native.masked_moments,
    save=_save_for_backward,
    backward=lambda ctx, *grads: (_backward_operator(*ctx.saved_tensors, *grads), None),
)


def masked_moments(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean `[d]` and covariance `[d, d]` of the rows of `x` `[n, d]` that the boolean `mask` selects.

    The covariance is divided by the count. Both are zero for an empty mask. Other rows may hold anything, NaN included.
    """
    check_masked_rows(x, mask)
    if not has_kernel(x, feature_count=x.shape[1]):
        return reference.masked_moments(x, mask)
    return masked_moments_operator(x, mask)
