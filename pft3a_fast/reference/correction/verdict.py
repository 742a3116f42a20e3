"""Each column's drift, the verdict, and whether the weights may be updated."""

import torch
from torch import Tensor

from pft3a_fast.correction.fields import constants
from pft3a_fast.reference.correction.matching_fit import find_far_off_columns, square_baseline_drift
from pft3a_fast.reference.correction.step import Step


def _compute_source_chi_squares(step: Step) -> Tensor:
    if step.sizes.has_source_rows:
        precision = 1 / step.select_columns(step.source.variance.maximum(step.variance))
    else:
        precision = step.select_columns(step.state.precision).clone()
        precision[1] *= step.select_columns(step.state.mean)[1] > 1
    return (step.select_columns(step.square_excess_drift()) * precision).amax(0) / step.drift_noise


def _compare_with_baseline(step: Step) -> tuple[Tensor, Tensor]:
    """Return each column's chi-square against the stream's first rows, and whether it has moved far from them."""
    state = step.state
    if not state.baseline_rows:
        return torch.zeros_like(state.drift_scores), torch.zeros_like(state.drift_scores, dtype=torch.bool)
    change = step.select_columns(state.mean) - step.select_columns(state.baseline_mean)
    variance = step.select_columns(step.variance)
    baseline_variance = step.select_columns(state.baseline_variance)
    chi_squares = square_baseline_drift(step) / (step.window_noise + 1 / state.baseline_rows)
    is_displaced = change[0] ** 2 > constants.FAR_MEAN**2 * baseline_variance[0]
    is_spread = variance[0] > constants.FAR_STD**2 * baseline_variance[0]
    return chi_squares, find_far_off_columns(step) & (is_displaced | is_spread | (change[2] > 0.5))


def _choose_verdict(step: Step, source_chi_squares: Tensor, has_left_baseline: Tensor) -> int:
    state = step.state
    has_source_rows = step.sizes.has_source_rows
    has_moved = state.drift_scores > 1
    if state.confidence:
        return constants.LABEL_SHIFT
    if state.is_excluded.any() or (has_moved & has_left_baseline).any():
        return constants.BROKEN_COLUMNS
    if not step.is_window_large:
        return constants.UNKNOWN
    is_significant = has_source_rows and state.significance_ratio < 1
    if has_moved.any() or state.fallback or (is_significant and step.select_classes(step.square_excess_drift()).any()):
        return constants.OTHER
    is_standardized = state.precision.any() and (source_chi_squares <= constants.COLUMN_CRITICAL_VALUE).all()
    return constants.NONE if has_source_rows or is_standardized else constants.UNKNOWN


def classify_shift(step: Step) -> None:
    source = step.source
    state = step.state
    source_chi_squares = _compute_source_chi_squares(step)
    baseline_chi_squares, has_left_baseline = _compare_with_baseline(step)
    chi_squares = baseline_chi_squares.maximum((1 - source.assumes_standardized) * source_chi_squares)
    state.drift_scores.copy_((chi_squares / constants.COLUMN_CRITICAL_VALUE).sqrt())
    verdict = _choose_verdict(step, source_chi_squares, has_left_baseline)
    has_alarm = verdict not in (constants.UNKNOWN, constants.NONE)
    has_far_off_column = state.is_excluded.any() or (
        not step.sizes.has_source_rows and find_far_off_columns(step).any()
    )
    is_safe = step.is_window_predictive and not has_far_off_column and not source.has_large_inputs
    state.set_fields(
        {"verdict": verdict, "weight_gate": is_safe and verdict in (constants.LABEL_SHIFT, constants.OTHER)}
    )

    row_count = 1 / step.window_noise
    if (
        not step.sizes.has_source_rows
        and not has_alarm
        and state.baseline_rows < min(constants.BASELINE_ROWS, row_count)
    ):
        state.baseline_mean.copy_(step.select_columns(state.mean).flatten())
        state.baseline_variance.copy_(step.select_columns(step.variance).flatten())
        state.baseline_rows.copy_(row_count)
