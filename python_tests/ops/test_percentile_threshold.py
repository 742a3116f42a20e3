import math

import pytest
import torch
from support.operator_oracle import DTYPES, assert_matches_reference, assert_near, skip_in_emulation

from pft3a_fast import ops, reference


@pytest.mark.parametrize(
    "n", [0, 1, 2, 11, 91, 101, 171, 1024, 1025, skip_in_emulation(65_537), skip_in_emulation(1_000_000)]
)
def test_percentile_threshold_selects_rank_at_any_size(device, n):
    values = torch.randperm(n, device=device).float() - n // 3
    assert_matches_reference("percentile_threshold", values, 0.7, tolerance=0)
    threshold, mask = ops.percentile_threshold(values, 0.7)
    assert mask.sum() == (7 * (n - 1) // 10 + 1 if n else 0)
    assert threshold.isnan() == (n == 0)


@pytest.mark.parametrize(
    ("values", "q", "threshold", "mask"),
    [
        ([3, 0, 2, 1], 0.7, 2, [0, 1, 1, 1]),
        ([3, 0, 2, 1], 0, 0, [0, 1, 0, 0]),
        ([3, 0, 3, 1], 1, 3, [1, 1, 1, 1]),
        ([1, 1, 1, 2], 0.4, 1, [1, 1, 1, 0]),
        ([2, 1, 2, 2], 0.7, 2, [0, 1, 0, 0]),
        ([5, 5, 5], 0.5, 5, [0, 0, 0]),
        ([-0.0, 0.0, -1, 1], 0.4, 0, [1, 1, 1, 0]),
        ([math.nan, -math.inf, 4, math.inf], 0.5, 4, [0, 1, 1, 0]),
        ([math.nan, math.nan], 0.5, math.nan, [0, 0]),
    ],
)
@pytest.mark.parametrize("module", [ops, reference])
def test_percentile_threshold_matches_worked_examples(device, module, values, q, threshold, mask):
    leaf = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    actual = module.percentile_threshold(leaf, q)
    actual[0].backward()
    assert leaf.grad.nonzero().flatten().tolist() == [values.index(threshold)]
    assert_near(actual[0], torch.tensor(float(threshold)), 0)
    assert actual[1].tolist() == mask


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ["random", "sorted", "few levels"])
def test_percentile_threshold_matches_reference_on_ties_with_nans(device, dtype, order):
    values = torch.randn(1500)
    values = {"random": values, "sorted": values.sort().values, "few levels": values.round()}[order]
    values[::17] = math.nan
    for q in (0.1, 0.7):
        assert_matches_reference("percentile_threshold", values.to(device, dtype), q, tolerance=0)
