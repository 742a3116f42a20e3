"""What the repair knows of the source: each column's valid range, quantiles and moments."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from pft3a_fast.repair.layout import CONSTANTS, FLOAT32_MAX, SOURCE_FIELDS

RANGE_QUANTILE = 0.0025  # the range ignores 2 outliers per tail in 1,024 source rows
RANGE_MARGIN = 0.1  # of the range's width, per side: absorbs unseen tail values and the error of a fit
FAR_RADIUS = 2.0  # a far cell is more than this many half-widths from the center of the valid range
MAX_CODE_LEVEL_COUNT = 32  # whole numbers with at most this many distinct values may be category codes
MIN_RELEVANCE = 0.01  # a column's squared correlation with a class probability
MIN_FINITE_CELL_COUNT = 16  # a column with fewer has no known range

_BLOCK_COLUMN_COUNT = 256  # bounds the memory of the measurement
_COLUMN_FIELDS = [*(name for name in SOURCE_FIELDS if name != "is_realigned"), "median"]


@dataclasses.dataclass(frozen=True, eq=False)
class SourceRanges:
    """Per-column statistics of the source, on the CPU."""

    fields: dict[str, Tensor]  # float64 [c] each
    quantiles: Tensor  # float32 [c, source_quantile_count], in units in which the valid range is [-1, 1]

    @property
    def column_count(self) -> int:
        return len(self.quantiles)

    @property
    def has_ranges(self) -> bool:
        """False if only moments are known. Then no column is repaired unless it is realigned."""
        return bool(self.fields["has_quantiles"].any())

    @property
    def can_realign(self) -> Tensor:
        """bool [c]: false for codes, flags and constants."""
        return self.fields["std"] > 0

    @classmethod
    def from_rows(cls, columns: Tensor, *, is_code: Tensor, logits: Tensor | None = None) -> Self:
        """Measures `columns` [n, c]. Those marked in `is_code`, bool [c], are never rewritten.

        The model's `logits` on these rows, [n, K] or [n, 1], show which columns are relevant. Without them, all are.
        """
        if columns.ndim != 2 or not len(columns) or is_code.shape != columns.shape[1:]:
            raise ValueError(
                "columns and is_code must have shapes [n, c] and [c] with n > 0, "
                f"got {list(columns.shape)} and {list(is_code.shape)}"
            )
        if logits is not None and (logits.ndim != 2 or len(logits) != len(columns)):
            raise ValueError(f"logits must have shape [{len(columns)}, K], got {list(logits.shape)}")
        column_blocks = columns.detach().cpu().split(_BLOCK_COLUMN_COUNT, dim=1)
        code_blocks = is_code.cpu().bool().split(_BLOCK_COLUMN_COUNT)
        blocks = [_measure_columns(*block) for block in zip(column_blocks, code_blocks, strict=True)]
        tensors = {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
        if logits is not None:
            logits = logits.detach().cpu().double()
            probabilities = _standardize_columns(logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1))
            correlations = torch.cat(
                [_standardize_columns(block.double()).T @ probabilities for block in column_blocks]
            )
            tensors["is_relevant"] = correlations.square().amax(1) > MIN_RELEVANCE
        return cls.from_tensors(tensors)

    @classmethod
    def from_column_moments(cls, mean: Tensor, std: Tensor, *, is_assumed: bool = False) -> Self:
        """For columns of which only `mean` and `std` [c] are known. A column whose `std` is 0 is never realigned.

        With `is_assumed`, the moments are a guess, and a column of whole numbers is taken for a flag or a code.
        """
        if mean.ndim != 1 or std.shape != mean.shape:
            raise ValueError(f"mean and std must both have shape [c], got {list(mean.shape)} and {list(std.shape)}")
        mean = mean.detach().cpu().double()
        std = std.detach().cpu().double()
        is_known = mean.isfinite() & std.isfinite() & (std > 0)
        fields = _build_unknown_fields(len(mean))
        fields["mean"] = mean.where(is_known, 0)
        fields["std"] = std.where(is_known, 0)
        fields["level_proportion"] = torch.full_like(mean, is_assumed)
        return cls(fields, mean.new_zeros(len(mean), CONSTANTS.source_quantile_count, dtype=torch.float32))

    def to_tensors(self) -> dict[str, Tensor]:
        return self.fields | {"quantiles": self.quantiles}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        if absent_names := [name for name in (*_COLUMN_FIELDS, "quantiles") if name not in tensors]:
            raise ValueError(f"the source ranges must have the tensors {absent_names}, got only {list(tensors)}")
        column_count = tensors["low"].numel()
        expected_shapes = {name: [column_count] for name in _COLUMN_FIELDS}
        expected_shapes["quantiles"] = [column_count, CONSTANTS.source_quantile_count]
        for name, shape in expected_shapes.items():
            if list(tensors[name].shape) != shape:
                raise ValueError(
                    f"the source ranges' {name!r} must have shape {shape}, got {list(tensors[name].shape)}"
                )
        fields = {name: tensors[name].to("cpu", torch.float64).contiguous() for name in _COLUMN_FIELDS}
        return cls(fields, tensors["quantiles"].to("cpu", torch.float32).contiguous())


def compute_robust_moments(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and standard deviation of the finite float64 `cells` [c, n], reweighted by Tukey's biweight."""
    is_finite = cells.isfinite()
    cells = cells.where(is_finite, 0)
    weights = is_finite.double()
    for _ in range(CONSTANTS.biweight_round_count + 1):
        total = weights.sum(1, keepdim=True)
        mean = (weights * cells).sum(1, keepdim=True) / total
        std = ((weights * (cells - mean) ** 2).sum(1, keepdim=True) / total).sqrt()
        std = std.where(std > CONSTANTS.constant_tolerance * mean.abs(), 0)
        complement = 1 - ((cells - mean) / (CONSTANTS.biweight_cutoff * std)) ** 2
        weights = (is_finite * complement.clamp_min(0) ** 2).where(std > 0, weights)
    return mean[:, 0], std[:, 0]


def _standardize_columns(values: Tensor) -> Tensor:
    """Returns `values` [n, c] with centered columns of norm 1. Missing cells and constant columns become 0."""
    finite = values.where(values.isfinite(), math.nan)
    centered = (finite - finite.nanmean(0)).nan_to_num()
    return (centered / centered.norm(dim=0)).nan_to_num()


def _build_unknown_fields(column_count: int) -> dict[str, Tensor]:
    """Every finite cell is in range, and no missing rate is a surprise."""
    values = dict.fromkeys(_COLUMN_FIELDS, 0.0)
    values |= dict.fromkeys(("low", "far_low", "minimum"), -FLOAT32_MAX)
    values |= dict.fromkeys(("high", "far_high", "maximum"), FLOAT32_MAX)
    values["missing_rate"] = 1.0
    return {
        name: torch.full([column_count], value, dtype=torch.float64, device="cpu") for name, value in values.items()
    }


def _round_outward(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the smallest enclosing interval with float32 bounds, so that both dtypes compare alike."""

    def round_up(values: Tensor) -> Tensor:
        rounded = values.float()
        rounded = rounded.where(rounded >= values, rounded.nextafter(torch.full_like(rounded, math.inf)))
        return rounded.clamp(-FLOAT32_MAX, FLOAT32_MAX).double()

    return -round_up(-low), round_up(high)


def _measure_columns(columns: Tensor, is_code: Tensor) -> dict[str, Tensor]:
    is_finite = columns.T.isfinite()
    finite_count = is_finite.sum(1)
    cells = columns.T.where(is_finite, math.inf).contiguous().sort(1).values.double()  # [c, n], missing cells last
    last_index = (finite_count - 1).clamp_min(0)[:, None]
    minimum = cells[:, 0]
    maximum = cells.gather(1, last_index)[:, 0]

    ranks = torch.linspace(
        RANGE_QUANTILE, 1 - RANGE_QUANTILE, CONSTANTS.source_quantile_count, dtype=torch.float64, device="cpu"
    )
    positions = ranks * last_index
    quantiles = cells.gather(1, positions.floor().long()).lerp(cells.gather(1, positions.ceil().long()), positions % 1)

    level_count = 1 + ((cells[:, 1:] != cells[:, :-1]) & cells[:, 1:].isfinite()).sum(1)
    is_whole = (cells == cells.round()).all(1)
    is_flag = is_whole & (minimum >= 0) & (maximum <= 1)
    is_discrete = is_code | (level_count <= 2) | (is_whole & (level_count <= MAX_CODE_LEVEL_COUNT))
    is_measurement = ~is_discrete & (quantiles[:, -1] > quantiles[:, 0])

    # The range of any other column serves only to report it, and includes every value of the source.
    lower = quantiles[:, 0].where(is_measurement, minimum).where(~is_flag, 0)
    upper = quantiles[:, -1].where(is_measurement, maximum).where(~is_flag, 1)
    margin = RANGE_MARGIN * (upper - lower)
    low, high = _round_outward(lower - margin, upper + margin)
    center = (low + high) / 2
    radius = (high - low) / 2
    far_low, far_high = _round_outward(center - FAR_RADIUS * radius, center + FAR_RADIUS * radius)

    # A shifted column of many whole numbers, such as an age, also stays on the source's values. So those count as
    # levels only if they are few, or if one of them fills most rows.
    median = cells.gather(1, last_index // 2)
    has_levels = (level_count <= MAX_CODE_LEVEL_COUNT) | (2 * (cells == median).sum(1) > finite_count)
    is_repeated = (quantiles[:, 1:] == quantiles[:, :-1]) & has_levels[:, None]
    mean, std = compute_robust_moments(cells)
    measured = {
        "low": low,
        "high": high,
        "far_low": far_low,
        "far_high": far_high,
        "minimum": minimum,
        "maximum": maximum,
        "median": median[:, 0],
        "has_quantiles": torch.ones_like(low),
        "is_relevant": torch.ones_like(low),
        "is_measurement": is_measurement.double(),
        "missing_rate": (~is_finite).double().mean(1),
        "mean": mean,
        "std": std.where(~(is_code | is_flag), 0),
        "level_proportion": is_repeated.double().mean(1).where(~is_discrete, 1),
    }
    is_known = (finite_count >= MIN_FINITE_CELL_COUNT) & (lower > -FLOAT32_MAX) & (upper < FLOAT32_MAX)
    is_known &= mean.isfinite() & std.isfinite()
    fields = {name: measured[name].where(is_known, value) for name, value in _build_unknown_fields(len(cells)).items()}
    normalized = (quantiles - center[:, None]) / radius[:, None]
    return fields | {"quantiles": normalized.where((is_known & (radius > 0))[:, None], 0).float()}
