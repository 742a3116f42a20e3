"""A real shift with no download: income in the 1994 US census, learned from people without a bachelor's degree."""

import csv
import dataclasses
import gzip
from importlib import resources

import numpy as np
import torch
from torch import Tensor, nn

from pft3a_fast import backbones

type LabelledRows = tuple[Tensor, Tensor]

_NUMERIC_COLUMNS = ("age", "capital-gain", "capital-loss", "hours-per-week")
_BACHELORS_LEVEL = 13  # in education-num
_TRAINING_PROPORTION = 0.8
_SOURCE_ROW_COUNT = 1024
_SHIFTED_POSITIVE_PROPORTION = 0.6  # of high earners under the label shift; 0.16 in training
_MEAN_AGE_IN_DEVIATIONS = 2.8  # the mean age, 38, over its standard deviation


@dataclasses.dataclass
class Demo:
    model: nn.Module
    unshifted: LabelledRows  # held-out people from the training population
    shifted: LabelledRows  # graduates

    @property
    def source(self) -> LabelledRows:
        """The first batch of `unshifted`, which serves as the validation set."""
        rows, labels = self.unshifted
        return rows[:_SOURCE_ROW_COUNT], labels[:_SOURCE_ROW_COUNT]

    def build_streams(self) -> dict[str, LabelledRows]:
        """Return four labelled streams, which exclude the rows of `source`."""
        x, y = (tensor[_SOURCE_ROW_COUNT:] for tensor in self.unshifted)
        shifted_prior = torch.tensor([1 - _SHIFTED_POSITIVE_PROPORTION, _SHIFTED_POSITIVE_PROPORTION])
        row_weights = (shifted_prior / y.bincount())[y]
        indices = torch.multinomial(row_weights, len(y), replacement=True, generator=torch.Generator().manual_seed(0))
        age_in_months = 12 * x[:, :1] + 11 * _MEAN_AGE_IN_DEVIATIONS  # as a standard score of the age in years
        return {
            "no shift": (x, y),
            "label shift": (x[indices], y[indices]),
            "age in months": (torch.cat([age_in_months, x[:, 1:]], 1), y),
            "graduates": self.shifted,
        }


def read_adult() -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the shuffled table's columns as text, and a mask of the target rows: people with a bachelor's degree."""
    compressed = resources.files("pft3a_fast").joinpath("data/adult.csv.gz").read_bytes()
    header, *records = csv.reader(gzip.decompress(compressed).decode().splitlines())
    cells = np.array(records)[np.random.default_rng(0).permutation(len(records))]
    columns = dict(zip(header, cells.T, strict=True))
    is_graduate = columns.pop("education-num").astype(int) >= _BACHELORS_LEVEL
    return columns, is_graduate


def load() -> Demo:
    """Encode the table and train a small MLP on it, in a few seconds."""
    columns, is_graduate = read_adult()
    labels = (columns.pop("income") == ">50K").astype(np.int64)
    source_indices = np.flatnonzero(~is_graduate)
    training, held_out = np.split(source_indices, [int(_TRAINING_PROPORTION * len(source_indices))])

    numeric = np.stack([columns.pop(name).astype(float) for name in _NUMERIC_COLUMNS], 1)
    numeric = (numeric - numeric[training].mean(0)) / numeric[training].std(0)
    one_hot = [column[:, None] == np.unique(column[training]) for column in columns.values()]
    rows = np.hstack([numeric, *one_hot]).astype(np.float32)

    model = backbones.build("mlp", rows.shape[1], 2)
    backbones.train(model, rows[training], labels[training], seed=0, epochs=5)
    unshifted = (torch.from_numpy(rows[held_out]), torch.from_numpy(labels[held_out]))
    shifted = (torch.from_numpy(rows[is_graduate]), torch.from_numpy(labels[is_graduate]))
    return Demo(model, unshifted, shifted)
