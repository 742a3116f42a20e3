"""More features than rows, where the directions come from the rows' Gram matrix."""

import math

import pytest
import torch
from support.operator_oracle import (
    DTYPES,
    assert_all_near,
    assert_matches_reference,
    assert_near,
    assert_objective,
    assert_top_pairs,
    to_cpu_float64,
)

from pft3a_fast import ops, reference
from pft3a_fast.common.subspace import compute_variance_floor
from pft3a_fast.utils.synthetic import synthetic

pytestmark = [pytest.mark.not_emulated, pytest.mark.filterwarnings("ignore:pft3a_fast runs its slower")]


def generate_hidden_layer(n, d):
    """Return logits, and the output of a ReLU layer with some units that are always zero."""
    x = torch.randn(n, 12) / torch.arange(1, 13) ** 0.5
    return x[:, :2] * 3, (x @ torch.randn(12, d) + 2 * torch.randn(d)).relu()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize(("n", "d", "m"), [(50, 601, 5), (203, 777, 16)])
def test_wide_objective_matches_reference(device, dtype, n, d, m):
    logits, features = (tensor.to(device, dtype) for tensor in generate_hidden_layer(n, d))
    features[3, -1] = math.nan
    assert_objective(logits, features, subspace_dim=m, upstream=1024)


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize(("n", "rank"), [(0, 3), (2, 3), (4, 9), (40, 0), (40, 1), (40, 3)])
def test_wide_basis_is_orthonormal_past_row_rank(device, module, n, rank):
    features = (torch.randn(n, rank) @ torch.randn(rank, 450)).to(device)
    result = module.objective(torch.randn(n, device=device), features)
    covariance = reference.masked_moments(to_cpu_float64(features), result.groups.cpu() == ops.SOURCE)[1]
    assert_top_pairs(covariance, result.eigenvalues, result.basis)
    assert result.loss.isfinite()


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_wide_objective_is_accurate_with_large_offset_at_any_scale(scale):
    logits, features = synthetic(60, 500, decay=1)
    assert_objective(logits, (100 * features + 1e3) * scale, kl_weight=0 if scale < 1 else 1)


def test_wide_objective_is_nan_on_gram_overflow():
    assert ops.objective(torch.randn(30), torch.randn(30, 500) * 1e30).loss.isnan()


@pytest.mark.parametrize("m", [5, None])
@pytest.mark.parametrize("d", [1025, 8192])
def test_wide_objective_matches_reference_up_to_feature_limit(device, d, m):
    """Compares only with the reference, because the covariance's eigenvalues would take minutes."""
    results = []
    inputs = generate_hidden_layer(90, d)
    for module, module_inputs in (
        (ops, [tensor.to(device) for tensor in inputs]),
        (reference, map(to_cpu_float64, inputs)),
    ):
        leaves = [tensor.detach().requires_grad_() for tensor in module_inputs]
        loss = module.objective(*leaves, subspace_dim=m).loss
        results.append((loss, *torch.autograd.grad(loss, leaves)))
    assert_all_near(*results, 1e-4)


@pytest.mark.slow
def test_operators_match_reference_on_tall_input_past_1024_features(device):
    logits, features = (tensor.to(device) for tensor in generate_hidden_layer(1700, 1100))
    assert_objective(logits, features)
    matrix = features.T.cov()
    assert_matches_reference("top_eigh", matrix, 2, tolerance=1e-4, finish=lambda values, v: (values, v * v))


def test_wide_basis_gradient_matches_covariance_gradient(device):
    logits, features = generate_hidden_layer(40, 520)
    leaf = features.to(device).requires_grad_()
    actual = ops.objective(logits.to(device), leaf, differentiate_basis=True)
    x = to_cpu_float64(features).requires_grad_()
    is_source = actual.groups.cpu() == ops.SOURCE
    values, basis = reference.top_eigh(reference.masked_moments(x, is_source)[1], 5)
    kl = reference.projected_kl(x, is_source, basis, compute_variance_floor(values))
    assert_near(actual.kl, kl, 1e-5)
    assert_near(*torch.autograd.grad(actual.loss, leaf), *torch.autograd.grad(kl, x), 1e-4)


@pytest.mark.parametrize("rank", [0, 2])
def test_wide_basis_gradient_is_finite_past_row_rank(device, rank):
    features = (torch.randn(40, rank) @ torch.randn(rank, 520)).to(device).requires_grad_()
    ops.objective(torch.randn(40, device=device), features, differentiate_basis=True).loss.backward()
    assert features.grad.isfinite().all()
