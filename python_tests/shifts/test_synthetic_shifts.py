import numpy as np
import pytest
import torch

from pft3a_fast.shifts import SYNTHETIC_SHIFTS, StreamKind, order_by_quartile

FAULTS = [
    StreamKind.WRONG_UNIT,
    StreamKind.SENSOR_FAULT,
    StreamKind.NOISE,
    StreamKind.PARTIAL_FAULT,
    StreamKind.SENTINEL,
]


@pytest.fixture
def x():
    """Three numeric columns in raw units, a flag and a constant."""
    rows = torch.randn(4000, 5) * torch.tensor([1, 50, 0.01, 1, 0]) + torch.tensor([0, 1000, 0, 0, 7])
    rows[:, 3] = rows[:, 3] > 0
    return rows


def compute_labels(x):
    return (x[:, 0] > 1).long()


def build_stream(kind, x, seed=0):
    return SYNTHETIC_SHIFTS[kind](x, compute_labels(x), np.random.default_rng(seed))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", FAULTS)
def test_fault_changes_only_numeric_columns(x, kind, seed):
    stream = build_stream(kind, x, seed)
    assert torch.equal(stream.clean_x, x)
    assert torch.equal(stream.y, compute_labels(x))
    assert torch.equal(stream.x[:, 3:], x[:, 3:])
    assert not torch.equal(stream.x, x)


@pytest.mark.parametrize("seed", range(4))
def test_wrong_unit_rescales_one_column(x, seed):
    corrupted = build_stream(StreamKind.WRONG_UNIT, x, seed).x
    is_changed = (corrupted != x).any(0)
    assert is_changed.sum() == 1
    deviation, mean = torch.std_mean(x[:, is_changed])
    scores = (corrupted[:, is_changed] - mean) / deviation
    assert [scores.std().item(), scores.mean().item()] == pytest.approx([10, 15], abs=0.01)


def test_noise_has_half_the_column_deviation(x):
    noise = build_stream(StreamKind.NOISE, x).x - x
    assert (noise.std(0) / x.std(0))[:3].tolist() == pytest.approx([0.5] * 3, rel=0.05)


def test_label_shift_changes_only_class_proportions(x):
    proportions = []
    for seed in range(20):
        stream = build_stream(StreamKind.LABEL_SHIFT, x, seed)
        assert torch.equal(stream.y, compute_labels(stream.x))
        assert abs(stream.x[stream.y == 1, 0].mean() - x[compute_labels(x) == 1, 0].mean()) < 0.1
        proportions.append(stream.y.double().mean().item())
    assert 0.03 < min(proportions) < 0.25
    assert 0.75 < max(proportions) < 0.97


@pytest.mark.parametrize("kind", [StreamKind.PARTIAL_FAULT, StreamKind.SENTINEL])
def test_row_fault_changes_fifth_of_one_column(x, kind):
    changed_proportions = (build_stream(kind, x).x != x).double().mean(0)
    assert sorted(changed_proportions.tolist()) == pytest.approx([0, 0, 0, 0, 0.2], abs=0.02)


def test_sentinel_is_one_value_below_column_range(x):
    corrupted = build_stream(StreamKind.SENTINEL, x).x
    is_changed = corrupted != x
    (sentinel,) = corrupted[is_changed].unique()
    assert sentinel < x[:, is_changed.any(0)].min()


def test_seasonal_stream_serves_quartiles_of_predictive_column(x):
    stream = build_stream(StreamKind.SEASONAL, x)
    seasons = stream.x[:, 0].view(4, -1)
    ascending = seasons if seasons[0, 0] < seasons[-1, 0] else seasons.flip(0)
    assert torch.equal(ascending.sort().values.flatten(), x[:, 0].sort().values)
    assert torch.equal(stream.y, compute_labels(stream.x))


def test_quartile_order_is_not_sorted_within_quartile():
    assert order_by_quartile(torch.tensor([8, 2, 1, 7, 4, 3, 6, 5])).tolist() == [1, 2, 4, 5, 6, 7, 0, 3]


def test_selected_stream_shifts_only_predictive_column(x):
    stream = build_stream(StreamKind.SELECTED, x)
    displacements = ((stream.x.mean(0) - x.mean(0)) / x.std(0)).abs()
    assert displacements[:4].tolist() == pytest.approx([1 / np.pi**0.5, 0, 0, 0], abs=0.06)
    assert torch.equal(stream.y, compute_labels(stream.x))


@pytest.mark.parametrize("kind", SYNTHETIC_SHIFTS)
def test_shift_changes_no_cell_without_numeric_columns(x, kind):
    flags = x[:, 3:]
    stream = SYNTHETIC_SHIFTS[kind](flags, compute_labels(x), np.random.default_rng(0))
    assert len(stream.x) >= len(flags) // 2
    assert torch.equal(stream.x, stream.clean_x)
