import dataclasses
import itertools

import pytest
import torch

from pft3a_fast.datasets import Split, Task
from pft3a_fast.datasets.derived import derive_growing_task, derive_rare_positive_task


def make_split(row_count):
    """Return a noise column, a predictive column and a flag, and three classes of which 2 is the rarest."""
    y = torch.multinomial(torch.tensor([0.5, 0.3, 0.2]), row_count, replacement=True)
    x = torch.stack([torch.randn(row_count), torch.randn(row_count) + y, torch.randint(2, (row_count,))], 1)
    return Split(x, y)


@pytest.fixture
def task():
    return Task("toy", *map(make_split, (2000, 1000, 1000, 100)))


def test_growing_stream_ascends_above_source_range(task):
    derived = derive_growing_task(task)
    values = derived.chronological.x[:, 1]
    assert all(earlier.max() <= later.min() for earlier, later in itertools.pairwise(values.tensor_split(4)))
    assert values.min() > max(derived.train.x[:, 1].max(), derived.validation.x[:, 1].max())


def test_growing_task_partitions_source_rows(task):
    derived = derive_growing_task(task)
    actual = torch.cat([derived.train.y, derived.validation.y, derived.unshifted.y, derived.chronological.y])
    expected = torch.cat([task.train.y, task.validation.y, task.unshifted.y])
    assert torch.equal(actual.bincount(), expected.bincount())


def test_growing_task_skips_column_that_would_lose_class(task):
    x, y = task.train
    x[y == 2, 1] += 100
    derived = derive_growing_task(task)
    assert derived.chronological.x[:, 0].min() > derived.train.x[:, 0].max()


def test_growing_task_needs_numeric_column(task):
    flag_splits = {name: Split(x[:, 2:], y) for name, (x, y) in task.splits.items()}
    assert derive_growing_task(dataclasses.replace(task, **flag_splits)) is None


def test_rare_positive_task_triples_rate_in_shifted_split(task):
    rates = [split.y.double().mean().item() for split in derive_rare_positive_task(task).splits.values()]
    assert rates == pytest.approx([0.05, 0.05, 0.05, 0.15], abs=0.001)


def test_rare_positive_task_balances_class_weights(task):
    derived = derive_rare_positive_task(task)
    class_totals = derived.train.y.bincount(derived.compute_sample_weight(derived.train))
    assert class_totals[0].item() == pytest.approx(class_totals[1].item(), rel=0.01)


def test_rare_positive_task_needs_enough_positives(task):
    assert derive_rare_positive_task(task.sample_rows(100)) is None


@pytest.mark.parametrize("derive_task", [derive_growing_task, derive_rare_positive_task])
def test_derived_task_standardizes_numeric_columns(task, derive_task):
    x = derive_task(task).train.x
    deviation, mean = torch.std_mean(x[:, :2], 0, correction=0)
    assert [*mean.tolist(), *deviation.tolist()] == pytest.approx([0, 0, 1, 1], abs=1e-5)
    assert x[:, 2].unique().tolist() == [0, 1]
