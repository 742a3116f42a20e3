"""The cache of the objective's input checks."""

import pytest
import torch

from pft3a_fast import ops
from pft3a_fast.ops import plan

LOGITS = torch.zeros(8, 2)
FEATURES = torch.zeros(8, 4)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setattr(plan, "_plans", {})


def test_plan_is_reused_for_equal_metadata():
    assert plan.get_plan(LOGITS, FEATURES, 5) is plan.get_plan(LOGITS + 1, FEATURES + 1, 5)


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (FEATURES[:5], ValueError, "features must have 8 rows"),
        (FEATURES.long(), TypeError, "features must be torch.float32"),
        (FEATURES.to("meta"), ValueError, "features must be on cpu"),
        (FEATURES.to_sparse(), TypeError, "features must be a dense tensor"),
        (1.0, TypeError, "features must be a tensor"),
    ],
)
def test_cached_plan_does_not_hide_invalid_input(features, error, message):
    ops.objective(LOGITS, FEATURES)
    with pytest.raises(error, match=message):
        ops.objective(LOGITS, features)


def test_plan_is_not_cached_for_unverified_device(monkeypatch):
    monkeypatch.setattr(plan, "is_verified", lambda device: False)
    assert plan.get_plan(LOGITS, FEATURES, 5) is not plan.get_plan(LOGITS, FEATURES, 5)


def test_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(plan, "_MAX_CACHED_PLANS", 3)
    for row_count in range(8):
        plan.get_plan(LOGITS[:row_count], FEATURES[:row_count], 5)
    assert 0 < len(plan._plans) <= 3
