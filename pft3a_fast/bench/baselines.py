"""Optimized plain PyTorch baselines.

Unlike the reference, they validate nothing: rows must be finite, both sets must have enough of them, and the matrix of
`top_eigh` must be positive semi-definite.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

type Solver = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def solve_by_eigh(matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return values[-k:].flip(0), vectors[:, -k:].flip(1)


def solve_by_subspace_iteration(matrix: Tensor, k: int, iteration_count: int) -> tuple[Tensor, Tensor]:
    """Approximate the top `k` eigenpairs from a block of 16 vectors, with a Rayleigh-Ritz projection."""
    block = matrix[:, matrix.diagonal().topk(min(16, len(matrix))).indices]
    for _ in range(iteration_count):
        block = torch.linalg.qr(matrix @ block).Q
    values, vectors = solve_by_eigh(block.T @ matrix @ block, k)
    return values, block @ vectors


def solve_by_repeated_squaring(matrix: Tensor, k: int, iteration_count: int) -> tuple[Tensor, Tensor]:
    """Approximate one eigenpair at a time from a high power of `matrix`. Unlike `eigh`, a CUDA graph can capture it."""
    values = []
    vectors = []
    for _ in range(k):
        power = matrix
        for iteration in range(iteration_count):
            if iteration % 3 == 0:  # often enough to stay within float32's range
                power = power / power.norm()
            power = power @ power
        vector = power.index_select(0, power.diagonal().argmax()[None])[0]
        vectors.append(vector / vector.norm())
        values.append(vectors[-1] @ matrix @ vectors[-1])
        matrix = matrix - values[-1] * vectors[-1].outer(vectors[-1])
    return torch.stack(values), torch.stack(vectors, 1)


class TorchBaseline:
    """The operators of `ops`, under the same names.

    With `static_shapes`, no shape depends on the data, so a compiler or a CUDA graph captures each whole. Without it,
    they select rows and drop constant columns, which saves arithmetic.
    """

    def __init__(self, static_shapes: bool, solver: Solver = solve_by_eigh) -> None:
        self.static_shapes = static_shapes
        self.solver = solver

    def entropy(self, logits: Tensor) -> Tensor:
        if logits.shape[1] == 1:
            magnitude = logits[:, 0].abs()
            return F.softplus(-magnitude) + magnitude * torch.sigmoid(-magnitude)
        log_p = logits.log_softmax(1)
        return -(log_p.exp() * log_p).sum(1)

    def percentile_threshold(self, values: Tensor, q: float) -> tuple[Tensor, Tensor]:
        rank = math.floor(q * (len(values) - 1) + 1e-9)
        threshold = values.sort().values[rank] if values.is_cuda else values.kthvalue(rank + 1).values
        return threshold, values <= threshold

    def masked_moments(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        mean, centred, row_count = self._centre_rows(x, mask)
        return mean, centred.T @ centred / row_count

    def _centre_rows(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor | int]:
        if self.static_shapes:
            weights = mask.to(x.dtype)
            row_count = mask.sum()
            mean = weights @ x / row_count
            return mean, (x - mean).mul_(weights[:, None]), row_count
        rows = torch.index_select(x, 0, mask.nonzero()[:, 0])
        mean = rows.mean(0)
        return mean, rows.sub_(mean), len(rows)

    def _find_active_columns(self, magnitudes: Tensor) -> Tensor | None:
        return None if self.static_shapes or magnitudes.all() else magnitudes.nonzero()[:, 0]

    def _pad_inactive_rows(self, vectors: Tensor, active_columns: Tensor | None, width: int) -> Tensor:
        if active_columns is None:
            return vectors
        return vectors.new_zeros(width, vectors.shape[1]).index_copy(0, active_columns, vectors)

    def top_eigh(self, matrix: Tensor, k: int) -> tuple[Tensor, Tensor]:
        active_columns = self._find_active_columns(matrix.diagonal())
        submatrix = matrix if active_columns is None else matrix[active_columns[:, None], active_columns]
        values, vectors = self.solver(submatrix, k)
        return values, self._pad_inactive_rows(vectors, active_columns, len(matrix))

    def projected_kl(self, x: Tensor, mask: Tensor, basis: Tensor, floor: Tensor) -> Tensor:
        projected = x @ basis
        projected = projected - projected.detach().mean(0)
        weights = torch.stack([mask, ~mask]).to(x.dtype)
        weights /= weights.sum(1, keepdim=True)
        means = weights @ projected
        source_mean, target_mean = means
        source_variance, target_variance = weights @ projected.square() - means.square() + floor
        squared_error = (source_mean - target_mean) ** 2 + source_variance
        return ((target_variance / source_variance).log() + squared_error / target_variance - 1).mean() / 2

    def objective(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return the loss, with the default settings."""
        entropy = self.entropy(logits)
        with torch.no_grad():
            _, source_mask = self.percentile_threshold(entropy, 0.7)
            _, centred, row_count = self._centre_rows(features, source_mask)
            active_columns = None if self.static_shapes else self._find_active_columns(centred.amax(0))
            centred = centred if active_columns is None else torch.index_select(centred, 1, active_columns)
            if len(centred) < centred.shape[1]:  # the rows' Gram matrix is the smaller problem
                values, weights = self.solver(centred @ centred.T / row_count, 5)
                basis = F.normalize(centred.T @ weights, dim=0)
            else:
                values, basis = self.solver(centred.T @ centred / row_count, 5)
            basis = self._pad_inactive_rows(basis, active_columns, features.shape[1])
        return self.projected_kl(features, source_mask, basis, 1e-3 * values[0] + 1e-12) + 0.1 * entropy.mean()
