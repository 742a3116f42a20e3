"""Tasks derived from another task's source rows, for the streams that need a differently trained model."""

import torch
from torch import Tensor

from pft3a_fast.datasets.task import Split, Task
from pft3a_fast.shifts import order_by_quartile, rank_numeric_columns

_POSITIVE_RATE = 0.05
_MIN_POSITIVE_COUNT = 10  # in each split; with fewer, recall is mostly noise


def derive_growing_task(task: Task) -> Task | None:
    """Return a task in which a column has outgrown the source's range, with real rows and labels.

    The source is the rows up to the median of the most predictive numeric column. The chronological split is the rows
    above it, by ascending quartile. A column is skipped if its lower half lacks a class; None means that all were.
    """
    source_splits = [task.train, task.validation, task.unshifted]
    all_rows = Split(*map(torch.cat, zip(*source_splits, strict=True)))
    for column in rank_numeric_columns(*task.train):
        median = task.train.x[:, column].median()
        lower_splits = [split.select_rows(split.x[:, column] <= median) for split in source_splits]
        upper = all_rows.select_rows(all_rows.x[:, column] > median).shuffle_rows(0)
        if all(len(split.y) for split in [*lower_splits, upper]) and task.compute_prior(lower_splits[0]).all():
            upper = upper.select_rows(order_by_quartile(upper.x[:, column]))
            train, validation, unshifted, shifted = _standardize_splits([*lower_splits, upper])
            name = f"{task.name} (growing column)"
            return Task(name, train, validation, unshifted, shifted, task.one_hot_groups, chronological=shifted)
    return None


def derive_rare_positive_task(task: Task) -> Task | None:
    """Return the binary task of the rarest class against the others, with balanced class weights for training.

    Rows are subsampled to `_POSITIVE_RATE`, and in the shifted split to three times that rate. None means that a
    split would have too few positives.
    """
    positive_class = task.compute_prior(task.train).argmin()
    rates = [_POSITIVE_RATE] * 3 + [3 * _POSITIVE_RATE]
    splits = [
        _subsample_to_rate(Split(x, (y == positive_class).long()), rate)
        for (x, y), rate in zip([task.train, task.validation, task.unshifted, task.unshifted], rates, strict=True)
    ]
    if min(split.y.sum() for split in splits) < _MIN_POSITIVE_COUNT:
        return None
    train, validation, unshifted, shifted = _standardize_splits(splits)
    class_weights = (0.5 / (1 - _POSITIVE_RATE), 0.5 / _POSITIVE_RATE)
    name = f"{task.name} (rare positives)"
    return Task(name, train, validation, unshifted, shifted, task.one_hot_groups, class_weights=class_weights)


def _subsample_to_rate(split: Split, positive_rate: float) -> Split:
    """Return the largest random subset of `split`, in its order, in which `positive_rate` of the labels are 1."""
    order = torch.randperm(len(split.y), generator=torch.Generator().manual_seed(0))
    positives = order[split.y[order] == 1]
    negatives = order[split.y[order] == 0]
    odds = positive_rate / (1 - positive_rate)
    indices = torch.cat([positives[: round(len(negatives) * odds)], negatives[: round(len(positives) / odds)]])
    return split.select_rows(indices.sort().values)


def _standardize_splits(splits: list[Split]) -> list[Split]:
    """Standardize the columns on the first split, as an encoder fitted on it would. Columns of 0 and 1 are kept."""
    train_x = splits[0].x
    deviation, mean = torch.std_mean(train_x, 0, correction=0)
    is_unchanged: Tensor = ((train_x == 0) | (train_x == 1)).all(0) | (deviation == 0)
    return [Split(x.where(is_unchanged, (x - mean) / deviation), y) for x, y in splits]
