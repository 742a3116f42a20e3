"""The smallest inputs that reach each path of the CUDA kernels. The tests run on any device, emulated or real."""

import math

import pytest
import torch
from support import real_streams
from support.operator_oracle import (
    assert_matches_reference,
    assert_near,
    assert_objective,
    assert_top_pairs,
    to_cpu_float64,
)

from pft3a_fast import ops, reference
from pft3a_fast.selfcheck import adapter_cases
from pft3a_fast.utils.synthetic import synthetic

LARGE = [pytest.mark.not_emulated, pytest.mark.slow]


def make_batch(device, *sizes, **options):
    return [tensor.to(device) for tensor in synthetic(*sizes, **options)]


def make_clustered_matrix(d):
    """Returns a `d` x `d` matrix whose top eigenvalues are so close that Lanczos needs all `d` steps."""
    rotation = torch.linalg.qr(torch.randn(d, d, dtype=torch.float64)).Q
    matrix = (rotation * (2 - torch.linspace(0, 1, d, dtype=torch.float64) ** 3) @ rotation.T).float()
    return (matrix + matrix.T) / 2


@pytest.mark.parametrize(
    ("sizes", "eigenpair_counts"),
    [
        ((*range(1, 18), *range(55, 67)), (1, 5, 16)),
        ((120, 121, 124, 127, 128, 129), (2, 16)),
        ((249, 256), (5,)),
        pytest.param((248, 255, 257, 504, 505, 511, 512, 513, 1016, 1017, 1023, 1024), (1, 16), marks=LARGE),
    ],
    ids=["64", "128", "256", "larger"],
)
def test_top_eigh_converges_at_solver_size_boundaries(device, sizes, eigenpair_counts):
    for matrix in map(make_clustered_matrix, sizes):
        for k in eigenpair_counts:
            assert_top_pairs(matrix, *ops.top_eigh(matrix.to(device), min(k, len(matrix))))


@pytest.mark.parametrize(
    ("d", "varying_count", "m"),
    [
        (256, 3, 5),  # Jacobi, with constant columns among the vectors
        (200, 3, 12),
        (130, 64, 5),  # each size of single-block Lanczos
        (256, 65, 5),
        (256, 129, 5),
        (200, 170, 9),
        (256, 256, 5),
        (600, 100, 5),  # eight blocks are launched, and one is used
        (257, 257, 5),  # eight blocks
        (512, 390, 16),
        (513, 513, 5),  # eight blocks that reload the matrix
        (1024, 800, 3),
        (1025, 1025, 5),  # the implicit covariance
        (1100, 300, 16),
        (1100, 2, 5),
    ],
)
def test_objective_matches_reference_for_each_eigensolver(device, d, varying_count, m):
    logits, features = make_batch(device, 48, varying_count)
    wide = torch.full((48, d), 0.3, device=device)
    wide[:, torch.randperm(d)[:varying_count]] = features
    assert_objective(logits, wide, subspace_dim=m, unique_basis=m <= min(varying_count, 5))


@pytest.mark.parametrize(("d", "k"), [(120, 2), (200, 5), (256, 16), (270, 3)])
def test_top_eigh_finds_repeated_eigenvalue_in_flat_spectrum(device, d, k):
    """Lanczos converges before it finds the second copy, and no norm bound excludes one, so the probe must find it."""
    spectrum = 2 - torch.linspace(0, 1, d, dtype=torch.float64).sqrt()
    spectrum[k - 2 : k] = spectrum[k] + 0.003
    rotation = torch.linalg.qr(torch.randn(d, d, dtype=torch.float64)).Q
    matrix = (rotation * spectrum @ rotation.T).float().to(device)
    assert_top_pairs((matrix + matrix.T) / 2, *ops.top_eigh(matrix, k))


def make_wide_batch(device, spectrum, d=1030):
    """Returns pairs of opposite source rows whose covariance has the eigenvalues `spectrum`, and some target rows."""
    rank = len(spectrum)
    half = torch.linalg.qr(torch.randn(d, rank, dtype=torch.float64)).Q.T * (rank * spectrum[:, None]).sqrt()
    features = torch.cat([half, -half, 0.1 * torch.randn(rank // 2, d)]).float()
    return torch.where(torch.arange(len(features)) < 2 * rank, 5.0, 0.1)[:, None].to(device), features.to(device)


@pytest.mark.parametrize("distribution", ["repeated", "clustered", "zero"])
def test_wide_objective_handles_degenerate_spectra(device, distribution):
    spectrum = 2 - torch.linspace(0, 1, 120, dtype=torch.float64).sqrt()
    spectrum[:2] = spectrum[2] + 0.003
    spectrum = {"repeated": spectrum, "clustered": 2 - torch.linspace(0, 1, 40) ** 3, "zero": torch.zeros(8)}[
        distribution
    ]
    assert_objective(*make_wide_batch(device, spectrum), zeta=0.5, subspace_dim=2, unique_basis=False)


@pytest.mark.parametrize(("dtype", "scale", "offset"), [(torch.bfloat16, 1, 0), (torch.float32, 1e12, 1e13)])
def test_wide_objective_matches_reference_for_dtype_or_scale(device, dtype, scale, offset):
    logits, features = make_batch(device, 70, 1030)
    features[3, -1] = math.nan
    assert_objective(logits, (scale * features + offset).to(dtype))


def test_wide_objective_is_nan_on_covariance_overflow(device):
    logits, features = make_batch(device, 20, 1030)
    assert ops.objective(logits, 1e30 * features).loss.isnan()


def test_single_operators_match_reference_on_wide_rows(device):
    x = torch.randn(40, 1100, device=device)
    mask = torch.rand(40, device=device) < 0.7
    assert_matches_reference("masked_moments", x, mask)
    assert_matches_reference("projected_kl", x, mask, torch.randn(1100, 9, device=device), 0.1)


@pytest.mark.parametrize("q", [0, 0.7, 1])
@pytest.mark.parametrize("distribution", ["spread", "ties and zeros", "last bits", "all tied", "all NaN"])
def test_radix_select_matches_reference(device, distribution, q):
    values = torch.randn(4097)
    values = {
        "spread": (values * (20 * torch.randn(4097)).exp()).where(values < 2.5, math.inf).where(values > -2, math.nan),
        "ties and zeros": (values / 2).round(),
        "last bits": 1 + 1e-6 * values,
        "all tied": torch.ones(4097),
        "all NaN": values * math.nan,
    }[distribution].to(device)
    actual = ops.percentile_threshold(values, q)
    expected = reference.percentile_threshold(values, q)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if distribution != "all NaN":
        gradient = torch.autograd.grad(ops.percentile_threshold(values.requires_grad_(), q)[0], values)[0]
        assert gradient.argmax() == (values == expected[0]).nonzero()[0]


@pytest.mark.parametrize(("n", "d"), [(45_100, 65), (9100, 257), (820_000, 2)])
def test_masked_moments_match_reference_on_long_splits(device, n, d):
    """Covers squares of four tiles, with an even and an odd tile count per side, and intermediate flushes."""
    x = torch.randn(n, d, device=device) + 5
    mask = torch.rand(n, device=device) < 0.02
    mask[: n // 3] = False
    mask[-600:] = True
    assert_matches_reference("masked_moments", x, mask)


def test_objective_finds_pivots_late_in_batch(device):
    logits, features = make_batch(device, 9000, 10)
    order = logits[:, 0].abs().argsort(descending=True)
    assert_objective(logits[order], features[order])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_objective_accepts_element_aligned_inputs(device, dtype):
    def misalign(tensor):
        return torch.cat([tensor[0, :1], tensor.flatten()]).to(dtype)[1:].view(tensor.shape)

    assert_objective(*map(misalign, make_batch(device, 64, 32, 4)))


def test_masked_moments_are_accurate_with_outlier_pivots(device):
    x = torch.randn(4000, 8, device=device)
    mask = torch.ones(4000, dtype=torch.bool, device=device)
    x[0] = x[1] = x[-1] = 1e4
    assert_near(ops.masked_moments(x, mask)[1], reference.masked_moments(to_cpu_float64(x), mask.cpu())[1], 2e-6)


def test_objective_is_accurate_with_distant_target(device):
    logits, features = make_batch(device, 300, 64)
    features += 300 * (ops.objective(logits, features).groups == ops.TARGET)[:, None]
    assert_objective(logits, features, unique_basis=False)


def test_objective_matches_reference_on_real_features(device, data_dir):
    task = real_streams.load(data_dir / "streams" / "heloc_mlp.npz")
    with torch.no_grad():
        features = task.model[:-1](task.shifted[0][:1024].float())
        logits = task.model[-1](features)
    assert_objective(logits.to(device), features.to(device))


@pytest.mark.parametrize("max_accuracy_cost", [None, 0.01])
@pytest.mark.parametrize(
    ("row_count", "class_count"),
    [
        (300, 1),
        (2500, 2),
        (9000, 3),
        (300, 16),
        (100, 17),
        (300, 33),
        (256, 125),
        pytest.param(5000, 1000, marks=LARGE),
    ],
)
def test_paper_rule_matches_reference_on_each_path(device, row_count, class_count, max_accuracy_cost):
    """One tile of rows, several, and several blocks; a lane or a warp per row; a block or a grid for the solve."""
    device = torch.empty(0, device=device).device
    actual = adapter_cases.run_paper_rule(device, row_count, class_count, max_accuracy_cost)
    expected = adapter_cases.run_paper_rule(None, row_count, class_count, max_accuracy_cost)
    for name, value in expected.items():
        assert_near(actual[name], value, 1e-4)
