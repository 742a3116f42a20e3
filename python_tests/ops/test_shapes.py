"""Seeded random sizes, which reach the partial last tile and vector of every kernel."""

import math
import random

import pytest
import torch
from support.operator_oracle import assert_matches_reference, assert_objective, skip_in_emulation

from pft3a_fast.utils.synthetic import synthetic


@pytest.mark.parametrize("seeds", [range(4), skip_in_emulation(range(4, 120))], ids=["few", "many"])
def test_operators_match_reference_at_random_shapes(device, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        torch.manual_seed(seed)
        n, d, class_count = (rng.randint(1, rng.choice(limits)) for limits in [(20, 500), (20, 150), (3, 40)])
        logits, features = (tensor.to(device) for tensor in synthetic(n, d, class_count, rng.choice([0, 2]), seed))
        features[:, torch.rand(d) < rng.choice([0, 0.5])] = 1
        assert_matches_reference("masked_moments", features, torch.rand(n, device=device) < 0.8)
        features[torch.rand(n) < rng.choice([0, 0.1]), -1] = math.nan
        m = rng.choice([None, *range(1, 17)])
        assert_objective(logits, features, rng.uniform(0.3, 0.8), m, unique_basis=m is None)
