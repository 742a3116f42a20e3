import math

import pytest
import torch
from support.operator_oracle import DTYPES, assert_matches_reference, assert_near, skip_in_emulation, to_cpu_float64

from pft3a_fast import ops


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("n", "d"), [(0, 3), (5, 1), (150, 17), (40, 70), skip_in_emulation(700, 300), skip_in_emulation(40_000, 24)]
)
def test_masked_moments_matches_reference(device, dtype, n, d):
    x = torch.randn(n, d).to(device, dtype)
    mask = torch.rand(n, device=device) < 0.7
    x[:, 1::3] = 2.5
    x[~mask] = math.nan
    assert_matches_reference("masked_moments", x, mask, finish=lambda *moments: [moment * 64 for moment in moments])
    covariance = ops.masked_moments(x, mask)[1]
    assert torch.equal(covariance, covariance.T)
    assert not covariance[1::3].any()


@pytest.mark.parametrize("selected", [0, 1])
def test_masked_moments_covariance_is_zero_below_two_rows(device, selected):
    x = torch.randn(6, 4, device=device)
    mask = torch.arange(6, device=device) < selected
    assert_matches_reference("masked_moments", x, mask)
    assert not ops.masked_moments(x, mask)[1].any()


def test_masked_moments_is_accurate_with_large_offset(device):
    x = torch.randn(300, 9, device=device) + 1e4
    mask = torch.rand(300, device=device) < 0.7
    assert_near(ops.masked_moments(x, mask)[1], to_cpu_float64(x)[mask.cpu()].T.cov(correction=0), 1e-6)


def test_masked_moments_propagates_nan_from_selected_row(device):
    x = torch.zeros(9, 5, device=device)
    x[4, 2] = math.nan
    mean, covariance = ops.masked_moments(x, torch.ones(9, dtype=torch.bool, device=device))
    assert mean.isnan().tolist() == [False, False, True, False, False]
    assert covariance[2, 2].isnan()
