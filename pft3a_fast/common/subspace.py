"""The objective's subspace, in differentiable PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pft3a_fast.backend import native
from pft3a_fast.common.precision import matmul

_RELATIVE_VARIANCE_FLOOR = native.RELATIVE_VARIANCE_FLOOR
_ABSOLUTE_VARIANCE_FLOOR = native.ABSOLUTE_VARIANCE_FLOOR

EigenSolver = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # with the signature of `top_eigh`


def compute_variance_floor(eigenvalues: Tensor) -> Tensor:
    """Return the term that is added to every projected variance. `eigenvalues` are in descending order."""
    return _RELATIVE_VARIANCE_FLOOR * eigenvalues[0] + _ABSOLUTE_VARIANCE_FLOOR


def compute_eigenpairs_from_gram(rows: Tensor, k: int, solver: EigenSolver) -> tuple[Tensor, Tensor]:
    """Return the top `k` eigenpairs of `rows.T @ rows` from `rows @ rows.T`, which is smaller if n < d."""
    if len(rows) < k:
        rows = F.pad(rows, (0, 0, 0, k - len(rows)))
    values, weights = solver(matmul(rows, rows.T), k)
    # Past the rank of `rows`, any direction that is orthogonal to the earlier ones is an eigenvector.
    arbitrary_directions = torch.arange(rows.shape[1] * k, device=rows.device).view(-1, k).square().remainder(1009)
    is_past_rank = values <= torch.finfo(values.dtype).eps * values[0]
    directions = torch.where(is_past_rank, arbitrary_directions, matmul(rows.T, weights))
    return values, torch.linalg.qr(directions.cpu() if rows.is_mps else directions).Q.to(rows.device)
