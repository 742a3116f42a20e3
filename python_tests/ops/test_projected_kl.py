import math

import pytest
import torch
from support.operator_oracle import DTYPES, assert_matches_reference, skip_in_emulation

from pft3a_fast import ops


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("n", "d", "m"), [(9, 1, 1), (50, 3, 7), (101, 35, 16), (30, 130, 5), skip_in_emulation(20_000, 100, 6)]
)
def test_projected_kl_matches_reference(device, dtype, n, d, m):
    mask = torch.arange(n, device=device) % 3 > 0
    x = (torch.randn(n, d, device=device) * (1 + mask[:, None]) + 3).to(dtype)
    basis = torch.randn(d, m, device=device)
    floor = torch.tensor(0.3, device=device)
    assert_matches_reference("projected_kl", x, mask, basis, floor, finish=lambda kl: [kl * 1024])


def test_projected_kl_matches_worked_example(device):
    x = torch.tensor([[-1.0], [1.0], [1.0], [5.0]], device=device)  # N(0, 1) and N(3, 4)
    kl = ops.projected_kl(x, torch.arange(4, device=device) < 2, torch.ones(1, 1, device=device), 1.0)
    assert kl.item() == pytest.approx((math.log(5 / 2) + (9 + 2) / 5 - 1) / 2)


def test_projected_kl_is_accurate_with_large_offset(device):
    x = torch.randn(200, 9, device=device) + 1e4
    mask = torch.rand(200, device=device) < 0.7
    x[mask] += 1
    assert_matches_reference("projected_kl", x, mask, torch.randn(9, 3, device=device), 0.01)


@pytest.mark.parametrize(("n", "selected"), [(0, 0), (6, 0), (6, 1), (6, 5), (6, 6)])
def test_projected_kl_is_zero_below_two_rows_per_set(device, n, selected):
    x, basis, floor = leaves = [torch.rand(shape, device=device, requires_grad=True) for shape in [(n, 4), (4, 2), ()]]
    kl = ops.projected_kl(x, torch.arange(n, device=device) < selected, basis, floor)
    assert kl == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(kl, leaves))
