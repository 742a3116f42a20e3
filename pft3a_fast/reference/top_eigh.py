"""The largest eigenpairs of a symmetric matrix."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pft3a_fast.common.precision import get_real_dtype, matmul


class _TopEigh(torch.autograd.Function):
    """The backward pass of `torch.linalg.eigh` divides by every gap; this one only by those of returned pairs."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
        # In float32, LAPACK fails to converge on some singular covariances of real features.
        matrix64 = (matrix.cpu() if matrix.is_mps else matrix).double()
        is_finite = matrix64.isfinite().all()
        values, vectors = torch.linalg.eigh(matrix64.where(is_finite, 0))
        values = values.flip(-1).where(is_finite, math.nan).to(matrix.dtype).to(matrix.device)
        vectors = vectors.flip(-1).where(is_finite, math.nan).to(matrix.dtype).to(matrix.device)
        ctx.save_for_backward(values, vectors)
        return values[:k].clone(), vectors[:, :k].contiguous().clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_values: Tensor, grad_vectors: Tensor) -> tuple[Tensor, None]:
        values, vectors = ctx.saved_tensors
        k = len(grad_values)
        gaps = values[:k] - values[:, None]  # [d, k]
        is_tied = gaps.abs() <= 8 * torch.finfo(values.dtype).eps * values.abs().max()
        weights = (matmul(vectors.T, grad_vectors) / gaps).masked_fill(is_tied, 0)
        weights.diagonal().copy_(grad_values)
        return matmul(matmul(vectors, weights), vectors[:, :k].T), None


def top_eigh(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    half = matrix.to(get_real_dtype(matrix)) / 2
    return _TopEigh.apply(half + half.T, k)
