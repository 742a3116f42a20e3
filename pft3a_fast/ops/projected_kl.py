"""The KL divergence between two sets of rows, along given directions."""

from typing import Any

import torch
from torch import Tensor

from pft3a_fast import reference
from pft3a_fast.backend import native
from pft3a_fast.common.precision import get_real_dtype
from pft3a_fast.ops.checks import check_device_and_rows, check_masked_rows, check_tensor, has_kernel
from pft3a_fast.ops.registry import allocate_gradient, define_operator
from pft3a_fast.utils.validation import check_number


def _allocate_outputs(x: Tensor, mask: Tensor, basis: Tensor, floor: Tensor) -> tuple[Tensor, ...]:
    direction_count = basis.shape[1]
    kl = basis.new_empty(())
    floor_slope = basis.new_empty(())
    return kl, floor_slope, basis.new_empty(x.shape[0], direction_count), basis.new_empty(2, direction_count, 3)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    _, floor_slope, projected, slopes = output
    ctx.save_for_backward(*inputs, floor_slope, projected, slopes)


def _allocate_gradients(x: Tensor, mask: Tensor, basis: Tensor, with_basis: bool, *_: Tensor) -> tuple[Tensor, ...]:
    return allocate_gradient(x), basis.new_empty(basis.shape if with_basis else 0), basis.new_empty(())


def _fill_gradients(
    x: Tensor,
    mask: Tensor,
    basis: Tensor,
    with_basis: bool,
    floor: Tensor,  # unused; it is an input so that a second derivative with respect to it is rejected too
    floor_slope: Tensor,
    projected: Tensor,
    slopes: Tensor,
    grad_kl: Tensor,
    grad_x: Tensor,
    grad_basis: Tensor,
    grad_floor: Tensor,
) -> None:
    grad_projected = allocate_gradient(projected) if with_basis else None
    native.projected_kl_backward(mask, basis, projected, slopes, grad_kl, grad_projected, grad_x)
    torch.mul(floor_slope, grad_kl, out=grad_floor)
    if grad_projected is not None:
        # Each column of grad_projected sums to zero, so centering x changes only the rounding.
        torch.mm((x - x.mean(0, dtype=basis.dtype)).T, grad_projected, out=grad_basis)


_backward_operator = define_operator(
    "projected_kl_backward(Tensor x, Tensor mask, Tensor basis, bool with_basis, Tensor floor, Tensor floor_slope, "
    "Tensor projected, Tensor slopes, Tensor grad_kl) -> (Tensor grad_x, Tensor grad_basis, Tensor grad_floor)",
    allocate=_allocate_gradients,
    fill=_fill_gradients,
)


def _compute_gradients(ctx: Any, grad_kl: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    x, mask, basis, *other_tensors = ctx.saved_tensors
    with_basis = ctx.needs_input_grad[2]
    grad_x, grad_basis, grad_floor = _backward_operator(x, mask, basis, with_basis, *other_tensors, grad_kl)
    return grad_x, None, grad_basis if with_basis else None, grad_floor


# `mask` may also be the `groups` of a split.
projected_kl_operator = define_operator(
    "projected_kl(Tensor x, Tensor mask, Tensor basis, Tensor floor) "
    "-> (Tensor kl, Tensor floor_slope, Tensor projected, Tensor slopes)",
    allocate=_allocate_outputs,
    fill=native.projected_kl,
    save=_save_for_backward,
    backward=_compute_gradients,
    constant_count=3,
)


def projected_kl(x: Tensor, mask: Tensor, basis: Tensor, floor: Tensor | float) -> Tensor:
    """Return KL(masked rows || other rows) of Gaussians fitted along each column of `basis` `[d, m]`, averaged.

    `x` is `[n, d]` and the boolean `mask` is `[n]`. `floor` is added to every variance. The result is zero when either
    set has fewer than two rows. It is differentiable in `x`, `basis` and `floor`.
    """
    check_masked_rows(x, mask)
    check_tensor("basis", basis, "[d, m]", 2)
    check_device_and_rows("basis", basis, "x", x, x.shape[1])
    dtype = get_real_dtype(x)
    if isinstance(floor, Tensor):
        check_tensor("floor", floor, "[]", 0)
        floor = floor.to(x.device, dtype)
    else:
        floor = x.new_full((), check_number("floor", floor, 0), dtype=dtype)
    if not has_kernel(x, feature_count=x.shape[1], direction_count=basis.shape[1]):
        return reference.projected_kl(x, mask, basis, floor)
    kl, *_ = projected_kl_operator(x, mask, basis.to(dtype), floor)
    return kl
