"""The fit of moment matching: one Gauss-Newton step on the weighted stream's moments."""

import torch
from torch import Tensor

from pft3a_fast.correction.fields import constants
from pft3a_fast.reference.correction.step import Step


def find_far_off_columns(step: Step) -> Tensor:
    mean, _, missing_rate = step.select_columns(step.state.mean)
    variance = step.select_columns(step.variance)[0]
    is_displaced = mean**2 > constants.FAR_MEAN**2 * variance.clamp_min(1)
    return (missing_rate > 0.5) | (variance > constants.FAR_STD**2) | is_displaced


def square_baseline_drift(step: Step) -> Tensor:
    """Return each column's largest squared standardized drift from the stream's own first rows."""
    state = step.state
    if not state.baseline_rows:
        return torch.zeros_like(state.drift_scores)
    change = step.select_columns(state.mean) - step.select_columns(state.baseline_mean)
    return (change**2 / step.select_columns(step.variance).maximum(step.select_columns(state.baseline_variance))).amax(
        0
    )


def get_matching_noise(step: Step) -> Tensor:
    return step.state.weighted_noise + step.state.repeat_noise + 1 / step.source.row_count


def select_columns(step: Step) -> None:
    state = step.state
    is_far_off = find_far_off_columns(step)
    if step.source.assumes_standardized:
        _, is_negative, is_wide, is_fractional = state.cell_fractions > constants.MIN_CELL_FRACTION
        is_signed = is_fractional & is_negative
        is_known = is_signed & (3 * (is_signed & is_wide).sum() >= is_fractional.sum())
    else:
        is_known = step.source.is_numeric > 0
        state.is_excluded[is_known & is_far_off] = 1
    positive = state.cell_fractions[0].clamp(0.002, 0.998)
    skewed_variance = (constants.SKEWED_VARIANCE / (positive * (1 - positive)) ** 2).clamp_min(2)
    variance = step.select_columns(step.variance)[:2].maximum(torch.stack([torch.ones_like(positive), skewed_variance]))
    step.select_columns(state.precision)[:2] = (is_known & ~is_far_off & (state.is_excluded == 0)) / variance


def blend_linearization(step: Step) -> None:
    state = step.state
    sums = step.statistics
    weight_sum = sums.class_sums[3].sum()
    weighted_probabilities, weighted_posteriors = sums.class_sums[3:] / weight_sum
    weighted_means = sums.posterior_sums.sum(0) / weight_sum
    slope = weighted_posteriors[:, None] * weighted_means - sums.posterior_sums / weight_sum
    intercept = weighted_means - sums.shift_sums / sums.row_count @ slope
    batch = {"slope": slope, "intercept": intercept, "source_shares": weighted_probabilities}
    rate = state.blend_rate
    state.set_fields({name: state.views[name].lerp(value, rate) for name, value in batch.items()})
    state.weighted_noise.mul_((1 - rate) ** 2).add_(rate**2 * sums.squared_weight_sum / weight_sum**2)


def solve_shift(step: Step) -> None:
    state = step.state
    moment_count = len(state.intercept)
    weighted_slope = state.slope * state.precision[:moment_count]
    ridge = torch.full_like(state.shift, get_matching_noise(step).item() / constants.SHIFT_PRIOR_STD**2)
    covariance = torch.linalg.inv(weighted_slope @ state.slope.T + ridge.diag())
    start = step.statistics.shift_sums / step.statistics.row_count
    change = covariance @ weighted_slope @ (step.source.mean[:moment_count] - state.intercept) - start
    change = change / (change.abs().max() / constants.SHIFT_PRIOR_STD).clamp_min(1)
    shift = (start + change).clamp(-constants.MAX_SHIFT, constants.MAX_SHIFT)
    shares = state.source_shares * shift.exp()
    state.set_fields({"shift_covariance": covariance, "shift": shift, "shift_expm1": shift.expm1()})
    state.set_fields({"target_shares": shares / shares.sum(), "last_step": change.abs().max()})
    state.fitted_moments[:moment_count] = state.intercept + shift @ state.slope
