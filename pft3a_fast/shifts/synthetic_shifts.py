"""The kinds of stream, and the shifts that are synthesized from held-out source rows."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MIN_CLASS_ROW_COUNT = 10  # a rarer class is not made common, since that would repeat a few rows many times
_SENSOR_FAULT_COLUMN_PROPORTION = 0.2
_FAULTY_ROW_PROPORTION = 0.2
_SENTINEL_SCORE = -100  # about where -999 lies in a column of ages


class StreamKind(enum.StrEnum):
    SHIFTED = "shifted"
    UNSHIFTED = "unshifted"
    LABEL_SHIFT = "label_shift"
    WRONG_UNIT = "wrong_unit"
    SENSOR_FAULT = "sensor_fault"
    NOISE = "noise"
    PARTIAL_FAULT = "partial_fault"
    SENTINEL = "sentinel"
    CHRONOLOGICAL = "chronological"
    SEASONAL = "seasonal"
    GROWING = "growing"
    SELECTED = "selected"
    RARE_UNSHIFTED = "rare_unshifted"
    RARE_TRIPLED = "rare_tripled"


# Streams whose batches differ systematically from each other.
ORDERED_STREAMS = frozenset({StreamKind.CHRONOLOGICAL, StreamKind.SEASONAL, StreamKind.GROWING})
# Streams of a class-weighted model with rare positives. They are scored at a fixed threshold, not by accuracy.
RARE_POSITIVE_STREAMS = frozenset({StreamKind.RARE_UNSHIFTED, StreamKind.RARE_TRIPLED})


class Stream(NamedTuple):
    x: Tensor  # [n, d]
    y: Tensor  # [n]
    clean_x: Tensor  # x without the injected fault


def _find_numeric_columns(x: Tensor) -> Tensor:
    """Return a mask [d] of the columns of `x` that have three or more distinct values."""
    return ((x > x.amin(0)) & (x < x.amax(0))).any(0)


def rank_numeric_columns(x: Tensor, y: Tensor) -> list[int]:
    """Return the numeric columns of `x`, sorted by the proportion of their variance that the class `y` explains."""
    columns = _find_numeric_columns(x).nonzero()[:, 0]
    centred = x[:, columns] - x[:, columns].mean(0)
    counts = y.bincount()
    class_sums = centred.new_zeros(len(counts), len(columns)).index_add(0, y, centred)
    explained = (class_sums.square() / counts.clamp_min(1)[:, None]).sum(0) / centred.square().sum(0)
    return columns[explained.argsort(descending=True, stable=True)].tolist()


def order_by_quartile(values: Tensor) -> Tensor:
    """Return the indices of `values` [n] by ascending quartile.

    Within a quartile they keep their order: a drifting column is not monotonic from row to row, as a sorted one is.
    """
    return torch.cat([quartile.sort().values for quartile in values.argsort(stable=True).tensor_split(4)])


def resample_classes(x: Tensor, y: Tensor, generator: np.random.Generator) -> Stream:
    """Draw as many rows again, with replacement, to random class proportions."""
    counts = y.bincount().numpy()
    proportions = 0.9 * generator.dirichlet(np.ones(len(counts))) + 0.1 / len(counts)
    row_weights = proportions / counts.clip(_MIN_CLASS_ROW_COUNT)  # by class
    indices = torch.from_numpy(generator.choice(len(y), len(y), p=row_weights[y.numpy()] / (row_weights @ counts)))
    return Stream(x[indices], y[indices], x[indices])


def inject_wrong_unit(x: Tensor, y: Tensor, generator: np.random.Generator) -> Stream:
    """Multiply one numeric column's standard deviation by 10, and raise its mean by 15 standard deviations."""
    return Stream(_corrupt_columns(x, generator, 0, lambda z: 10 * z + 15), y, x)


def inject_sensor_fault(x: Tensor, y: Tensor, generator: np.random.Generator) -> Stream:
    """Give a fifth of the numeric columns, and at least one, a random gain and offset each."""
    log_gain, offset = torch.from_numpy(generator.normal(size=(2, x.shape[1])))

    def miscalibrate_scores(z: Tensor) -> Tensor:
        return z * (0.5 * log_gain).exp() + 1.5 * offset

    return Stream(_corrupt_columns(x, generator, _SENSOR_FAULT_COLUMN_PROPORTION, miscalibrate_scores), y, x)


def inject_noise(x: Tensor, y: Tensor, generator: np.random.Generator) -> Stream:
    """Add Gaussian noise of half its column's standard deviation to every numeric cell."""

    def add_noise(z: Tensor) -> Tensor:
        return z + 0.5 * torch.from_numpy(generator.normal(size=z.shape))

    return Stream(_corrupt_columns(x, generator, 1, add_noise), y, x)


def inject_partial_fault(x: Tensor, y: Tensor, generator: np.random.Generator) -> Stream:
    """Inject the wrong unit into a random fifth of the rows."""
    return Stream(_mix_rows(inject_wrong_unit(x, y, generator).x, x, generator), y, x)


def inject_sentinel(x: Tensor, y: Tensor, generator: np.random.Generator) -> Stream:
    """Replace one numeric column by a constant far below its range, in a random fifth of the rows."""
    corrupted = _corrupt_columns(x, generator, 0, lambda z: torch.full_like(z, _SENTINEL_SCORE))
    return Stream(_mix_rows(corrupted, x, generator), y, x)


def arrange_in_seasons(x: Tensor, y: Tensor, generator: np.random.Generator) -> Stream:
    """Order the rows by quartile of the most predictive numeric column, so that a batch covers part of its range."""
    indices = order_by_quartile(_standardize_predictive_column(x, y, generator))
    return Stream(x[indices], y[indices], x[indices])


def select_by_column(x: Tensor, y: Tensor, generator: np.random.Generator) -> Stream:
    """Keep the half of the rows with the highest score: the most predictive numeric column, plus as much noise.

    The class proportions change, but P(y | x) does not, so a label-shift correction is wrong here.
    """
    scores = _standardize_predictive_column(x, y, generator) + torch.from_numpy(generator.normal(size=len(x)))
    is_selected = scores >= scores.median()
    return Stream(x[is_selected], y[is_selected], x[is_selected])


def _standardize_predictive_column(x: Tensor, y: Tensor, generator: np.random.Generator) -> Tensor:
    """Return the standard scores [n] of the most predictive numeric column with a random sign, or else zeros."""
    columns = rank_numeric_columns(x, y)
    if not columns:
        return x.new_zeros(len(x))
    values = x[:, columns[0]]
    return int(generator.choice([-1, 1])) * (values - values.mean()) / values.std()


def _mix_rows(corrupted: Tensor, clean: Tensor, generator: np.random.Generator) -> Tensor:
    is_faulty = torch.from_numpy(generator.random((len(clean), 1)) < _FAULTY_ROW_PROPORTION)
    return corrupted.where(is_faulty, clean)


def _corrupt_columns(
    x: Tensor, generator: np.random.Generator, column_proportion: float, transform: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply `transform` to the standard scores of a random `column_proportion` of the numeric columns.

    At least one column is chosen, unless `x` has no numeric column.
    """
    is_numeric = _find_numeric_columns(x)
    draws = torch.from_numpy(generator.random(x.shape[1])).where(is_numeric, torch.inf)
    is_chosen = is_numeric & ((draws < column_proportion) | (draws == draws.min()))
    deviation, mean = torch.std_mean(x, 0, correction=0)
    corrupted = (mean + deviation * transform((x - mean) / deviation)).to(x)
    return corrupted.where(is_chosen, x)


SYNTHETIC_SHIFTS: dict[StreamKind, Callable[[Tensor, Tensor, np.random.Generator], Stream]] = {
    StreamKind.LABEL_SHIFT: resample_classes,
    StreamKind.WRONG_UNIT: inject_wrong_unit,
    StreamKind.SENSOR_FAULT: inject_sensor_fault,
    StreamKind.NOISE: inject_noise,
    StreamKind.PARTIAL_FAULT: inject_partial_fault,
    StreamKind.SENTINEL: inject_sentinel,
    StreamKind.SEASONAL: arrange_in_seasons,
    StreamKind.SELECTED: select_by_column,
}
