"""The two passes over a batch's rows: its statistics, and the corrected output."""

import torch
from torch import Tensor, nn

from pft3a_fast.correction.fields import PackedTensorViews, constants
from pft3a_fast.correction.logits import expand_logits, find_finite_rows
from pft3a_fast.reference.correction.step import Step
from pft3a_fast.reference.correction.window import detect_ended_shift

_WORD_MASK = 0xFFFFFFFF


def _hash_rows(columns: Tensor) -> Tensor:
    bits = columns.contiguous().view(torch.int32).long() & _WORD_MASK
    mixed = ((bits ^ bits >> 16) + torch.arange(columns.shape[1]) * 0x9E3779B9) * 0x85EBCA6B & _WORD_MASK
    hashes = ((mixed ^ mixed >> 13) * 0xC2B2AE35).sum(1) & _WORD_MASK
    return hashes ^ hashes >> 16


def _compute_column_terms(source: PackedTensorViews, columns: Tensor, last_probabilities: Tensor) -> Tensor:
    """Return [sums, n, c], in the order of the kernels' ColumnSum."""
    standardized = (columns.double() - source.center.float()) / source.scale
    if source.sizes.has_source_rows:
        is_present = standardized.float().isfinite()
        u = standardized / (1 + (standardized / constants.MOMENT_BOUND) ** 2).sqrt()
    else:
        is_present = standardized.abs() < constants.MAX_STANDARDIZED_CELL
        u = standardized
    missing_u, missing_u2 = source.mean[: 2 * columns.shape[1]].view(2, columns.shape[1])
    u2 = u.square().where(is_present, missing_u2)
    u = u.where(is_present, missing_u)
    terms = [u, u2, ~is_present, u2**2, last_probabilities[:, None] * u]
    if not source.sizes.has_source_rows:
        terms += [is_present & mask for mask in (standardized > 0, standardized < 0, standardized.abs() > 1.001)]
        terms.append(columns.isfinite() & (columns != columns.round()))
    return torch.stack(terms)


def accumulate_statistics(
    source: PackedTensorViews,
    state: PackedTensorViews,
    columns: Tensor,
    logits: Tensor,
    row_count: Tensor | None,
    excluded_columns: Tensor | None,
    statistics: PackedTensorViews,
) -> None:
    logits = expand_logits(logits[:row_count])
    is_finite = find_finite_rows(logits)
    probabilities = (source.calibration_scale * logits + source.calibration_bias).softmax(1)
    hashes = _hash_rows(columns[:row_count])
    repeat_count = ((hashes.diff() == 0) & (probabilities[:, -1].diff() == 0)).sum()
    finite_count = int(is_finite.sum())
    statistics.flat.zero_()
    if finite_count < constants.MIN_BATCH_ROWS or repeat_count > constants.MAX_REPEATED_FRACTION * finite_count:
        return

    probabilities = probabilities[is_finite]
    hashes = hashes[is_finite]
    factors = 1 + state.shift_expm1
    weights = 1 / (probabilities @ factors)[:, None]
    posteriors = weights**2 * probabilities * factors
    is_predicted = nn.functional.one_hot(logits[is_finite].argmax(1), len(factors))
    class_terms = [probabilities, probabilities**2, is_predicted, weights * probabilities, posteriors]
    column_terms = _compute_column_terms(source, columns[:row_count][is_finite], probabilities[:, -1])
    signs = 1 - 2 * (hashes >> 31).double()
    statistics.set_fields(
        {
            "row_count": finite_count,
            "repeat_count": repeat_count,
            "squared_weight_sum": weights.square().sum(),
            "hash_sums": (hashes % constants.HASH_BUCKETS).bincount(signs, constants.HASH_BUCKETS),
            "class_sums": torch.stack(class_terms).sum(1),
            "column_sums": column_terms.sum(1),
            "excluded_counts": 0 if excluded_columns is None else finite_count * (excluded_columns != 0),
        }
    )
    if len(state.shift_covariance):  # moment matching
        statistics.posterior_sums.copy_(posteriors.T @ torch.cat([column_terms[0], column_terms[1]], 1))
        statistics.shift_sums.copy_(finite_count * state.shift)


def apply_correction(
    source: PackedTensorViews,
    state: PackedTensorViews,
    logits: Tensor,
    row_count: Tensor | None,
    is_counted: bool,
    output: Tensor,
) -> None:
    is_finite = find_finite_rows(logits)
    scale = source.calibration_scale if source.has_calibrated_output else 1
    is_withheld = is_counted and detect_ended_shift(
        Step(source, state, PackedTensorViews(state.sizes, "statistics"), logits[:row_count], 0)
    )
    offset = (not is_withheld) * state.correction + source.has_calibrated_output * source.calibration_bias
    corrected = scale * logits.double() + (offset if logits.shape[1] > 1 else offset.diff())
    output.copy_(corrected.where(is_finite[:, None], logits))
    if is_counted:
        state.rows.add_(len(is_finite[:row_count]))
        state.bad_rows.add_((~is_finite[:row_count]).sum())
