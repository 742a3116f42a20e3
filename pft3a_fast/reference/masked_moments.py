"""The mean and covariance of the rows in a mask."""

from torch import Tensor

from pft3a_fast.common.precision import get_real_dtype, matmul


def masked_moments(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    rows = x[mask].to(get_real_dtype(x))
    row_count = max(len(rows), 1)
    mean = rows.sum(0) / row_count
    centered = rows - mean
    return mean, matmul(centered.T, centered) / row_count
