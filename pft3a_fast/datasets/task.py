"""A task: labelled rows of a source domain to train on, and two streams to adapt to."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


def move_classes_to_front(indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Reorder `indices` so that one row of each class comes first, and truncating them loses no class."""
    first_indices = np.unique(labels[indices], return_index=True)[1]
    return np.concatenate([indices[first_indices], np.delete(indices, first_indices)])


class Split(NamedTuple):
    x: Tensor  # float32 [n, d]
    y: Tensor  # int64 [n]

    @classmethod
    def of(cls, x: Any, y: Any) -> Self:
        """Convert arrays or frames. Labels may be integral floats, as TableShift's are."""
        labels = np.array(y, np.float64)
        invalid_labels = labels[~np.isfinite(labels) | (labels < 0) | (labels != labels.round())]
        if len(invalid_labels):
            raise ValueError(f"labels must be class indices 0, 1, ..., got {invalid_labels[0]}")
        return cls(torch.from_numpy(np.array(x, np.float32, order="C")), torch.from_numpy(labels).long())

    def select_rows(self, indices: Tensor) -> Self:
        return type(self)(self.x[indices], self.y[indices])

    def shuffle_rows(self, seed: int) -> Self:
        return self.select_rows(self._draw_permutation(seed))

    def sample_rows(self, max_rows: int) -> Self:
        """Return a deterministic sample of at most `max_rows` rows, in their order, with every class if possible."""
        if len(self.y) <= max_rows:
            return self
        indices = move_classes_to_front(self._draw_permutation(0).numpy(), self.y.numpy())[:max_rows]
        return self.select_rows(torch.from_numpy(np.sort(indices)))

    def _draw_permutation(self, seed: int) -> Tensor:
        return torch.randperm(len(self.y), generator=torch.Generator().manual_seed(seed))


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    train: Split
    validation: Split  # of the source: for early stopping, and as the methods' source rows
    unshifted: Split  # of the source, held out
    shifted: Split  # of the target
    one_hot_groups: Sequence[Sequence[int]] = ()
    group: str = "tasks"  # the report has a section for each group
    chronological: Split | None = None  # of the target, in time order; never shuffled or sampled
    class_weights: Sequence[float] | None = None  # of the training loss

    def __post_init__(self) -> None:
        for name, (x, y) in self.splits.items():
            if x.ndim != 2 or not len(x) or y.shape != (len(x),) or x.shape[1] != self.n_features:
                raise ValueError(
                    f"{self.name}: the {name} split must have rows [n, {self.n_features}] and labels [n], with n > 0, "
                    f"got {list(x.shape)} and {list(y.shape)}"
                )
            if not x.isfinite().all():
                row, column = (~x.isfinite()).nonzero()[0].tolist()
                raise ValueError(f"{self.name}: row {row}, column {column} of the {name} split is {x[row, column]}")
        if self.class_weights is not None and len(self.class_weights) != self.n_classes:
            raise ValueError(f"{self.name}: class_weights must have {self.n_classes} entries, got {self.class_weights}")
        if not (self.n_classes > 1 and self.compute_prior(self.train).all()):
            raise ValueError(
                f"{self.name}: the train split must hold every class, and at least two, "
                f"but of 0 to {self.n_classes - 1} it has {self.train.y.unique().tolist()}"
            )

    @property
    def splits(self) -> dict[str, Split]:
        names = ("train", "validation", "unshifted", "shifted", "chronological")
        return {name: split for name in names if (split := getattr(self, name)) is not None}

    @property
    def n_features(self) -> int:
        return self.train.x.shape[-1]

    @property
    def n_classes(self) -> int:
        return 1 + max(int(split.y.max()) for split in self.splits.values())

    def compute_prior(self, split: Split) -> Tensor:
        """Return the proportion of each class in `split`."""
        return split.y.bincount(minlength=self.n_classes) / len(split.y)

    def compute_sample_weight(self, split: Split) -> Tensor | None:
        """Return the class weight of each row of `split`, or None if the task has no `class_weights`."""
        return None if self.class_weights is None else torch.tensor(self.class_weights)[split.y]

    def sample_rows(self, max_rows: int) -> Self:
        """Return the task with at most `max_rows` rows in each split but `chronological`."""
        splits: dict[str, Any] = {name: split.sample_rows(max_rows) for name, split in self.splits.items()}
        splits["chronological"] = self.chronological
        return dataclasses.replace(self, **splits)
