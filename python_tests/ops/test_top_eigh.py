import math

import pytest
import torch
from support.operator_oracle import (
    assert_matches_reference,
    assert_near,
    assert_top_pairs,
    skip_in_emulation,
    to_cpu_float64,
)

from pft3a_fast import ops, reference


def create_matrix(spectrum):
    rotation = torch.linalg.qr(torch.randn(len(spectrum), len(spectrum), dtype=torch.float64)).Q
    matrix = rotation * spectrum @ rotation.T
    return (matrix + matrix.T) / 2


def create_ranks(d):
    return torch.arange(1, d + 1, dtype=torch.float64)


def create_tridiagonal(diagonal, coupling):
    return diagonal.diag() + coupling.diag(1) + coupling.diag(-1)


def create_repeated_spectrum(d):
    """Return a few repeated eigenvalues and a small tail. One Lanczos run finds only one copy of each."""
    return (0.5 ** (create_ranks(d) / torch.randint(2, 7, ())).floor()).where(
        create_ranks(d) <= 12, 1e-4 / create_ranks(d)
    )


def create_block_diagonal(d):
    """The largest eigenvalues lie in a block that is orthogonal to every Krylov space of the other block."""
    small = create_matrix(create_ranks(d - 3) ** -3)
    large = create_matrix(1 + torch.rand(3, dtype=torch.float64))
    return torch.block_diag(*((small, large) if torch.rand(()) < 0.5 else (large, small)))


def zero_random_columns(matrix):
    is_kept = torch.rand(len(matrix)) < torch.rand(())
    return matrix * is_kept * is_kept[:, None]


HARD_MATRICES = {
    "power law": lambda d: create_matrix(create_ranks(d) ** (-3 * torch.rand(()))),
    "geometric": lambda d: create_matrix(0.3 ** create_ranks(d)),
    "repeated": lambda d: create_matrix(create_repeated_spectrum(d)),
    "clustered": lambda d: create_matrix(
        create_repeated_spectrum(d) * (1 + 10 ** (-2 - 13 * torch.rand(())) * torch.randn(d).double())
    ),
    "low rank": lambda d: create_matrix(torch.rand(d).double() * (create_ranks(d) <= torch.randint(1, 7, ()))),
    "spike on a plateau": lambda d: create_matrix(1 + 1e3 * (create_ranks(d) <= 2)),
    "nearly the identity": lambda d: create_matrix(1 + 1e-5 * torch.rand(d).double()),
    "indefinite": lambda d: create_matrix(torch.randn(d).double()),
    "mostly negative": lambda d: create_matrix(
        (create_ranks(d) ** -2).where(create_ranks(d) % 2 == 0, -30 / create_ranks(d))
    ),
    "negative definite": lambda d: create_matrix(-(create_ranks(d) ** -1.5)),
    "zero trace": lambda d: create_matrix(create_repeated_spectrum(d)).fill_diagonal_(0),
    "block diagonal": create_block_diagonal,
    "diagonal": lambda d: create_repeated_spectrum(d)[torch.randperm(d)].diag(),
    "graded": lambda d: create_matrix(1 + create_ranks(d)) * 0.1 ** (create_ranks(d) + create_ranks(d)[:, None]),
    "wilkinson": lambda d: create_tridiagonal((create_ranks(d) - (d + 1) / 2).abs(), torch.ones(d - 1).double()),
    "glued": lambda d: create_tridiagonal(
        (create_ranks(d) % 7 - 3).abs(), torch.where(create_ranks(d - 1) % 7 == 6, 1e-9, 1.0).double()
    ),
    "zero columns": lambda d: zero_random_columns(create_matrix(create_repeated_spectrum(d))),
    "zero columns, negative": lambda d: zero_random_columns(create_matrix(-1 / create_ranks(d))),
}


@pytest.mark.parametrize("matrix_name", HARD_MATRICES)
@pytest.mark.parametrize(("sizes", "seed_count"), [((4, 48), 2), skip_in_emulation((4, 160), 40)])
def test_top_eigh_solves_hard_spectra(device, matrix_name, sizes, seed_count):
    for seed in range(seed_count):
        torch.manual_seed(seed)
        d = int(torch.randint(*sizes, ()))
        k = int(torch.randint(1, min(d, 16) + 1, ()))
        matrix = HARD_MATRICES[matrix_name](d).float().to(device).requires_grad_()
        values, vectors = ops.top_eigh(matrix, k)
        assert_top_pairs(matrix, values, vectors)
        (values.sum() + vectors[0].sum()).backward()
        assert matrix.grad.isfinite().all()


@pytest.mark.not_emulated
@pytest.mark.parametrize("matrix_name", HARD_MATRICES)
def test_top_eigh_solves_hard_spectra_in_float64(matrix_name):
    for seed in range(20):
        torch.manual_seed(seed)
        matrix = HARD_MATRICES[matrix_name](int(torch.randint(16, 120, ())))
        assert_top_pairs(matrix, *ops.top_eigh(matrix, int(torch.randint(1, 17, ()))), tolerance=1e-12)


@pytest.mark.not_emulated
@pytest.mark.parametrize("matrix_name", ["repeated", "indefinite"])
@pytest.mark.parametrize("d", [256, 513, 1024])
def test_top_eigh_solves_large_matrices(device, matrix_name, d):
    matrix = HARD_MATRICES[matrix_name](d).float().to(device)
    assert_top_pairs(matrix, *ops.top_eigh(matrix, 16))


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-12, 1e12, 1e30])
def test_top_eigh_is_accurate_at_any_scale(device, scale):
    for matrix in (create_matrix(create_ranks(9) - 4), torch.eye(9), torch.ones(9, 9), torch.ones(1, 1)):
        matrix = (matrix * scale).float().to(device)
        assert_top_pairs(matrix, *ops.top_eigh(matrix, min(4, len(matrix))))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("module", [ops, reference])
def test_top_eigh_is_nan_for_non_finite_matrix(device, module, value):
    matrix = torch.eye(20, device=device)
    matrix[3, 11] = value
    values, vectors = module.top_eigh(matrix.requires_grad_(), 3)
    assert values.isnan().all()
    assert vectors.isnan().all()
    assert torch.autograd.grad(values.sum(), matrix)[0].isnan().all()


def remove_signs(values, vectors):
    return values, vectors[:, None] * vectors


@pytest.mark.parametrize(("d", "k"), [(1, 1), (5, 5), (6, 2), (37, 5), (24, 16), skip_in_emulation(300, 5)])
@pytest.mark.parametrize("shift", [0, -0.6])
def test_top_eigh_gradients_match_reference(device, d, k, shift):
    matrix = create_matrix(create_ranks(d) ** -0.5 + shift).float().to(device)
    assert_matches_reference("top_eigh", matrix, k, tolerance=1e-4, finish=remove_signs)


def test_top_eigh_gradient_is_finite_when_unreturned_eigenvalues_repeat(device):
    matrix = torch.block_diag(create_matrix(1 / create_ranks(6)), torch.zeros(10, 10))
    leaf = matrix.clone().requires_grad_()
    torch.linalg.eigh(leaf).eigenvectors[0, -3:].square().sum().backward()
    assert leaf.grad.isnan().any()
    assert_matches_reference("top_eigh", matrix.float().to(device), 3, finish=remove_signs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_top_eigh_accepts_half_precision(device, dtype):
    assert_matches_reference("top_eigh", create_matrix(1 / create_ranks(12)).to(device, dtype), 3, finish=remove_signs)


def test_top_eigh_decomposes_symmetric_part(device):
    matrix = torch.randn(21, 21, device=device)
    assert_top_pairs(to_cpu_float64(matrix + matrix.T) / 2, *ops.top_eigh(matrix, 4))


def test_reference_top_eigh_gradient_matches_torch_eigh():
    matrix = create_matrix(create_ranks(8)).requires_grad_()
    torch_result = [part.flip(-1)[..., :3] for part in torch.linalg.eigh((matrix + matrix.T) / 2)]
    weights = torch.randn(8, 8, 3, dtype=torch.float64)
    pairs = (remove_signs(*reference.top_eigh(matrix, 3)), remove_signs(*torch_result))
    actual, expected = (
        torch.autograd.grad(values.prod() + (outer * weights).sum(), matrix)[0] for values, outer in pairs
    )
    assert_near(actual, expected, 1e-12)
