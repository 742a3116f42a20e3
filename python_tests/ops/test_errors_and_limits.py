import warnings

import pytest
import torch
from support.operator_oracle import assert_all_near

from pft3a_fast import backend, ops, reference
from pft3a_fast.ops import checks, stages

X = torch.zeros(8, 4)
MASK = torch.ones(8, dtype=torch.bool)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.entropy([1.0]), TypeError, "logits must be a tensor, got list"),
        (lambda: ops.entropy(X.long()), TypeError, "logits must be torch.float32 or .* got torch.int64"),
        (lambda: ops.entropy(X.to_sparse()), TypeError, "logits must be a dense tensor"),
        (lambda: ops.entropy(X[None]), ValueError, r"logits must have shape \[n\] or \[n, K\], got \[1, 8, 4\]"),
        (lambda: ops.entropy(X[:, :0]), ValueError, "logits must have at least one column"),
        (lambda: ops.percentile_threshold(X[0], 70), ValueError, "q must be from 0 to 1, got 70"),
        (lambda: ops.masked_moments(X, MASK.float()), TypeError, "mask must be torch.bool, got torch.float32"),
        (lambda: ops.masked_moments(X, MASK[:5]), ValueError, r"mask must have 8 rows .* got shape \[5\]"),
        (lambda: ops.masked_moments(X, MASK.to("meta")), ValueError, "mask must be on cpu like x, got meta"),
        (lambda: ops.top_eigh(X, 2), ValueError, r"matrix must be square, got shape \[8, 4\]"),
        (lambda: ops.top_eigh(X[:4], 5), ValueError, "k must be at most the matrix's size, 4, got 5"),
        (lambda: ops.top_eigh(X[:4], 0), ValueError, "k must be at least 1, got 0"),
        (lambda: ops.projected_kl(X, MASK, X, 0.1), ValueError, "basis must have 4 rows"),
        (lambda: ops.projected_kl(X, MASK, X[:4], -1), ValueError, "floor must be at least 0, got -1"),
        (lambda: ops.projected_kl(X, MASK, X[:4], X[0]), ValueError, r"floor must have shape \[\], got \[4\]"),
        (lambda: ops.objective(X[:5], X), ValueError, "features must have 5 rows"),
        (lambda: ops.objective(X, X, zeta=float("nan")), ValueError, "zeta must be from 0 to 1, got nan"),
        (lambda: ops.objective(X, X, zeta=None), TypeError, "zeta must be a number, got None"),
        (lambda: ops.objective(X, X, kl_weight=X.sum()), TypeError, "kl_weight must be a number, got tensor"),
        (lambda: ops.objective(X, X, subspace_dim=2.5), TypeError, "subspace_dim must be an integer, got 2.5"),
        (lambda: ops.objective(X, X, 0.7, None, differentiate_basis=True), ValueError, "needs a basis"),
        (lambda: stages.split(X, X[:5], 0.7), ValueError, r"features must have 8 rows .* got shape \[5, 4\]"),
        (
            lambda: torch.ops.pft3a_fast.split(X, X[:5], 0.7),
            ValueError,
            r"features must have shape \[8, any\], got \[5, 4\]",
        ),
        (lambda: stages.split(X, X, 0.7, torch.tensor(3)), TypeError, "row_count must be int32"),
        (lambda: torch.ops.pft3a_fast.top_eigh(torch.eye(20), 17), ValueError, "directions must be from 1 to 16"),
        (lambda: torch.ops.pft3a_fast.entropy(torch.zeros(2, 1001)), ValueError, "classes must be from 1 to 1000"),
        (lambda: torch.ops.pft3a_fast.masked_moments(X, MASK[:3]), ValueError, r"mask must have shape \[8\]"),
    ],
)
def test_operator_error_names_invalid_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.fixture
def recorded_warnings():
    backend.warn_reference_fallback.cache_clear()
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        yield records


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("d", "class_count", "m", "limit"),
    [(8193, 1, 4, " features"), (6, 1001, 3, "1000 classes"), (20, 1, 17, "16 directions")],
)
def test_objective_falls_back_past_limit_with_one_warning(device, recorded_warnings, d, class_count, m, limit):
    logits = torch.randn(60, class_count).to(device).requires_grad_()
    features = torch.randn(60, d).to(device).requires_grad_()
    expected = reference.objective(logits, features, subspace_dim=m).loss
    assert ops.objective(logits, features, subspace_dim=m).loss == expected
    with torch.inference_mode():
        copies = logits.clone(), features.clone()
        terms, *gradients = stages.objective_gradients(*copies, stages.split(*copies, 0.7), m, 1.0, 0.1)
    assert_all_near([terms[0], *gradients], [expected, *torch.autograd.grad(expected, (logits, features))], 1e-6)
    assert [limit in str(warning.message) for warning in recorded_warnings] == [True]


@pytest.mark.not_emulated
def test_single_operators_fall_back_past_limits(device, recorded_warnings):
    x = torch.randn(20, 8193, device=device)
    mask = torch.arange(20, device=device) < 12
    for name, arguments in [
        ("entropy", [x]),
        ("top_eigh", [x[:, :20], 17]),
        ("projected_kl", [x, mask, x.T[:, :3], 0.1]),
    ]:
        torch.testing.assert_close(getattr(ops, name)(*arguments), getattr(reference, name)(*arguments))
    assert len(recorded_warnings) == 3


@pytest.mark.not_emulated
def test_masked_moments_falls_back_past_limit(device, recorded_warnings, monkeypatch):
    monkeypatch.setattr(checks, "MAX_FEATURES", 1024)  # the real limit's covariance takes 268 MB
    x = torch.randn(20, 1025, device=device)
    mask = torch.arange(20, device=device) < 12
    torch.testing.assert_close(ops.masked_moments(x, mask), reference.masked_moments(x, mask))
    assert len(recorded_warnings) == 1


@pytest.mark.not_emulated
def test_objective_uses_kernels_at_limits(device, recorded_warnings):
    ops.objective(torch.randn(40, 1000, device=device), torch.randn(40, 8192, device=device), subspace_dim=16)
    assert not recorded_warnings
