"""What is known of the source: moments of its columns and of the model's scores, and none of its rows."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from pft3a_fast.correction.calibration import fit_calibration
from pft3a_fast.correction.config import CorrectionConfig, check_class_count, check_prior
from pft3a_fast.correction.fields import PackedTensorViews, Sizes, constants
from pft3a_fast.correction.logits import check_labels, expand_logits, find_finite_rows
from pft3a_fast.correction.mixture import compute_class_weights, describe_scores
from pft3a_fast.correction.variation import measure_batch_variation

MIN_SOURCE_ROWS = 32

_STANDARDIZED_ROW_COUNT = 2048  # a scaler's moments count as no surer than this many rows make them
_RUNNING_ROW_COUNT = 512  # about the memory of a BatchNorm with momentum 0.1 and batches of 32
_WINSORIZED_FRACTION = 0.01  # at each end
_CONSTANT_COLUMN_SCALE = 1e-6  # relative; any other value of a constant column is then at the bound
_LARGE_INPUT = 100
_BLOCK_CELLS = 1 << 20  # columns are measured in blocks, which bounds the memory


@dataclasses.dataclass(frozen=True, eq=False)
class SourceStatistics:
    """`PFT3A(source_rows=...)` takes one in place of the rows. The tensors are float64, on the CPU."""

    tensors: dict[str, Tensor]

    @classmethod
    def from_rows(
        cls,
        columns: Tensor,
        logits: Tensor,
        *,
        is_code: Tensor | None = None,
        labels: Any = None,
        prior: Sequence[float] | None = None,
    ) -> Self:
        """Measure `columns` [n, c] and the model's `logits` [n, K] on them, with the rows in arrival order.

        `is_code` [c] marks category codes. `labels` [n] calibrate the model; without them, `prior` [K] does.
        """
        class_count = max(logits.shape[1], 2)
        prior = None if prior is None else check_prior(prior)
        check_class_count(class_count, prior)
        logits = expand_logits(logits)
        is_finite = find_finite_rows(logits)
        if labels is not None:
            labels = check_labels("source_labels", labels, len(logits), class_count)[is_finite]
        logits = logits[is_finite]
        if len(logits) < MIN_SOURCE_ROWS:
            raise ValueError(f"source_rows must have at least {MIN_SOURCE_ROWS} finite rows, got {len(logits)}")
        columns = columns.detach().cpu().float()[is_finite]

        calibration = fit_calibration(logits, labels, prior)
        probabilities = calibration.compute_probabilities(logits)
        averaging, class_row_counts = compute_class_weights(probabilities, labels)
        blocks = columns.split(max(1, _BLOCK_CELLS // len(columns)), 1)
        parts = [_measure_columns(block.double(), averaging, labels) for block in blocks]
        tensors = {name: torch.cat([part[name] for part in parts], -1) for name in parts[0]}
        tensors |= describe_scores(calibration, probabilities, averaging)
        if is_code is not None:
            tensors["is_numeric"] &= ~is_code.cpu()

        within_class = None if labels is None else probabilities - (averaging @ probabilities)[labels]
        probability_tolerances, are_scores_ordered = measure_batch_variation(probabilities, within_class)
        is_ordered = tensors.pop("is_ordered").any() | are_scores_ordered.any()
        tensors |= {
            "column_tolerances": tensors["column_tolerances"] * is_ordered,
            "probability_tolerances": probability_tolerances * is_ordered,
            "class_variances": tensors["class_variances"].sum(1),
            "class_row_counts": class_row_counts,
            "row_count": logits.new_tensor(len(logits)),
            "tie_rate": _compute_tie_rate(columns),
            "has_labels": logits.new_tensor(labels is not None),
        }
        return cls.from_tensors(tensors)

    @classmethod
    def from_column_moments(cls, mean: Tensor, variance: Tensor, row_count: int = _RUNNING_ROW_COUNT) -> Self:
        """Describe columns of which only `mean` [c] and `variance` [c] are known, such as an input BatchNorm's.

        A column whose variance is 0 or NaN is not tested. `row_count` is the sample size behind the moments.
        """
        mean = mean.detach().cpu().double()
        variance = variance.detach().cpu().double()
        is_known = mean.isfinite() & variance.isfinite() & (variance > 0)
        tensors = {
            "is_numeric": is_known,
            "center": mean.where(is_known, 0),
            "scale": variance.where(is_known, 1).sqrt(),
            "row_count": mean.new_tensor(row_count),
        }
        return cls.from_tensors(tensors)

    @classmethod
    def from_standardized_columns(cls, is_standardized: Tensor) -> Self:
        """Describe columns of which those marked in `is_standardized` [c] have mean 0 and variance 1."""
        return cls.from_column_moments(torch.zeros_like(is_standardized), is_standardized, _STANDARDIZED_ROW_COUNT)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls({name: tensor.cpu().double().contiguous() for name, tensor in tensors.items()})

    def to_tensors(self) -> dict[str, Tensor]:
        return dict(self.tensors)

    @property
    def has_rows(self) -> bool:
        return "whitening" in self.tensors

    @property
    def has_labels(self) -> bool:
        return self.has_rows and bool(self.tensors["has_labels"])


def pack_source(
    statistics: SourceStatistics | None, config: CorrectionConfig, class_count: int, column_count: int
) -> PackedTensorViews:
    """Return the source as the kernels read it. With nothing known, they assume that the columns were standardized."""
    known = statistics or SourceStatistics.from_standardized_columns(torch.ones(column_count, device="cpu"))
    tensors = known.tensors
    source_class_count = len(tensors["calibration_bias"]) if known.has_rows else class_count
    if (len(tensors["center"]), source_class_count) != (column_count, class_count):
        raise ValueError(
            f"the call must have {len(tensors['center'])} input columns and {source_class_count} classes like "
            f"source_rows, got {column_count} and {class_count}"
        )
    source = PackedTensorViews(Sizes(class_count, column_count, known.has_rows), "source")
    fields: dict[str, Tensor | float] = {
        "calibration_scale": 1,
        "assumes_standardized": statistics is None,
        "has_large_inputs": (tensors["center"].abs() + tensors["scale"] > _LARGE_INPUT).any(),
        "has_calibrated_output": config.output == "calibrated",
        "prior": source.prior.new_tensor(config.source_prior or 0),
    }
    fields |= {name: tensor for name, tensor in tensors.items() if name in source.views}
    if known.has_rows:
        fields |= _pack_mixture(tensors)
    else:
        source.mean[column_count : 2 * column_count] = 1
    source.set_fields(fields)
    return source


def _pack_mixture(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tolerances = torch.cat([tensors["column_tolerances"].flatten(1), tensors["probability_tolerances"]], 1)
    # One pseudo-row at the end of the range bounds the variance of a column that is constant in the source.
    column_variance = tensors["column_variance"].flatten() + constants.MOMENT_BOUND**4 / tensors["row_count"]
    return {
        "mean": torch.cat([tensors["column_mean"].flatten(), tensors["probability_mean"]]),
        "variance": torch.cat([column_variance, tensors["probability_variance"]]),
        "short_tolerance": tolerances[0],
        "long_tolerance": tolerances[1],
        "class_means": tensors["column_class_means"].flatten(1),
        "basis_norms": tensors["share_basis"].square().sum(1),
        "whitening_norms": tensors["probability_variance"] @ tensors["whitening"].square(),
    }


def _measure_columns(cells: Tensor, averaging: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
    """Return fields whose last dimension is the columns. The one before it holds u, u^2 and the missing indicator."""
    is_present = cells.isfinite()
    center, scale = _compute_winsorized_moments(cells.where(is_present, torch.nan))
    standardized = ((cells - center) / scale).where(is_present, torch.nan)
    bounded = standardized / (1 + (standardized / constants.MOMENT_BOUND) ** 2).sqrt()
    moments = torch.stack([bounded, bounded**2, (~is_present).double()], 1)  # [n, 3, c]
    mean = moments.nanmean(0).nan_to_num()
    moments = moments.where(moments.isfinite(), mean).flatten(1)

    class_means = averaging @ moments
    tolerances, is_ordered = measure_batch_variation(moments, None if labels is None else moments - class_means[labels])
    fields = {
        "column_variance": moments.var(0),
        "column_class_means": class_means,
        "class_variances": (averaging @ moments**2 - class_means**2).clamp_min(0),
        "column_tolerances": tolerances,
    }
    fields = {name: tensor.unflatten(-1, mean.shape) for name, tensor in fields.items()}
    return fields | {
        "class_variances": fields["class_variances"].sum(1),
        "column_mean": mean,
        "center": center,
        "scale": scale,
        "is_numeric": ((cells != 0) & (cells != 1) & is_present).any(0),
        "is_ordered": is_ordered,
    }


def _compute_winsorized_moments(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and standard deviation, without its NaN cells and with its tails clamped."""
    ordered = cells.sort(0).values  # NaN sorts last
    last_index = ((~cells.isnan()).sum(0, keepdim=True) - 1).clamp_min(0)
    tail_length = (_WINSORIZED_FRACTION * last_index).round().long()
    low = ordered.gather(0, tail_length)[0]
    high = ordered.gather(0, last_index - tail_length)[0]
    winsorized = cells.clamp(low, high)
    center = winsorized.nanmean(0).nan_to_num().float().double()  # the kernels subtract it in float32
    std = (winsorized - center).square().nanmean(0).sqrt()
    return center, std.where(high > low, _CONSTANT_COLUMN_SCALE * center.abs().clamp_min(1))


def _compute_tie_rate(columns: Tensor) -> Tensor:
    """Return the fraction of pairs of rows that are equal. A random projection of their bits tells them apart."""
    generator = torch.Generator().manual_seed(0)
    multipliers = torch.randint(1 << 62, columns.shape[1:], generator=generator, device="cpu")
    hashes = (columns.contiguous().view(torch.int32) * multipliers).sum(1)
    counts = hashes.unique(return_counts=True)[1].double()
    return counts @ (counts - 1) / (len(columns) * (len(columns) - 1))
