"""Exponentially weighted moments of the traffic, which restart after an abrupt change."""

import torch
from torch import Tensor

from pft3a_fast.correction.fields import constants
from pft3a_fast.reference.correction.step import Step, compute_variance, find_max, square_excess


def _compute_batch_means(step: Step) -> dict[str, Tensor]:
    """Return the batch's own value for each field of the state that is a running mean."""
    sums = step.statistics
    u, u2, missing, u4, last_class_u = sums.column_sums[:5] / sums.row_count
    probabilities, squared_probabilities, predicted = sums.class_sums[:3] / sums.row_count
    return {
        "mean": torch.cat([u, u2, missing, probabilities]),
        "mean_square": torch.cat([u2, u4, missing, squared_probabilities]),
        "predicted_shares": predicted,
        "last_class_covariance": last_class_u - probabilities[-1] * u,
        "cell_fractions": sums.column_sums[5:] / sums.row_count,
        "hash_means": sums.hash_sums / sums.row_count,
    }


def _detect_changes(step: Step, batch: dict[str, Tensor]) -> tuple[bool, bool]:
    """Return whether the scores have changed abruptly, and whether a column has."""
    state = step.state
    if not state.window_rows:
        return False, False
    batch_noise = 1 / step.statistics.row_count
    variance = compute_variance(batch["mean"], batch["mean_square"]).maximum(step.variance)
    variance = variance.maximum(step.sizes.has_source_rows * step.source.variance)
    excess = square_excess(batch["mean"] - state.mean, step.get_tolerance(batch_noise))
    chi_squares = excess / (variance * (batch_noise + state.sampling_noise)) / constants.DESIGN_EFFECT
    score_chi_square = step.select_classes(chi_squares).mean() * (step.sizes.class_count - 1)
    is_included = step.statistics.excluded_counts == 0
    has_returned = step.sizes.has_source_rows and bool(state.is_excluded[is_included].any())
    column_chi_square = find_max(step.select_columns(chi_squares)[:, is_included])
    have_columns_changed = has_returned or bool(column_chi_square > constants.COLUMN_CRITICAL_VALUE)
    return bool(score_chi_square > step.critical_value), have_columns_changed


def _track_reversals(step: Step, batch: dict[str, Tensor], have_scores_changed: bool) -> None:
    state = step.state
    change = step.select_classes(batch["mean"] - state.mean)
    if have_scores_changed and change @ state.last_change <= 0:
        interval = state.steps - state.reversal_step
        recurs = bool(state.reversal_step and interval <= constants.MAX_REVERSAL_INTERVAL)
        if recurs:
            timeout = constants.REVERSAL_TIMEOUT * (interval.maximum(state.reversal_interval) + 1)
            state.resume_step.copy_(state.steps + timeout)
        state.set_fields({"reversal_interval": recurs * interval, "reversal_step": state.steps})
    if have_scores_changed:
        state.last_change.copy_(change)
    state.is_unpredictable.copy_(state.steps < state.resume_step)


def _estimate_repeat_noise(step: Step) -> Tensor:
    state = step.state
    natural_noise = state.sampling_noise + constants.TIE_GROWTH * step.source.tie_rate
    excess = (state.hash_means.square().sum() - natural_noise).clamp_min(0)
    bound = constants.TIE_GROWTH * (state.sampling_noise + 1 / step.source.row_count)
    return excess if step.sizes.has_source_rows else excess.minimum(bound)


def detect_ended_shift(step: Step) -> bool:
    """Return whether the batch's own scores fall short of the drift that is being corrected."""
    state = step.state
    if not (state.strength or state.fallback) or len(step.logits) < constants.MIN_WINDOW_ROWS:
        return False
    class_count = step.sizes.class_count
    drift = step.mean_probabilities - state.source_shares
    shortfall = (step.mean_probabilities - step.calibrate_logits(step.sample_logits()).softmax(1).mean(0)) @ drift
    variance = class_count / (class_count - 1) * drift**2 @ step.select_classes(step.variance)
    standard_error = (variance * (1 / step.sampled_row_count + state.sampling_noise)).sqrt()
    noise_bound = (1 + constants.CRITICAL_OFFSET) * standard_error
    return bool(shortfall > noise_bound.maximum(constants.MAX_SHORTFALL * drift @ drift))


def update_window(step: Step) -> None:
    state = step.state
    row_count = step.statistics.row_count
    if not row_count:
        state.set_fields({"is_usable": 0, "weight_gate": 0})
        state.unusable_batches.add_(1)
        return
    batch = _compute_batch_means(step)
    have_scores_changed, have_columns_changed = _detect_changes(step, batch)
    _track_reversals(step, batch, have_scores_changed)
    decay = (-row_count / constants.WINDOW_ROWS).exp() / (1 + (state.last_step / constants.LINEAR_RANGE) ** 2)
    state.window_rows.mul_(0 if have_scores_changed or have_columns_changed else decay).add_(row_count)
    rate = row_count / state.window_rows
    state.set_fields({name: state.views[name].lerp(value, rate) for name, value in batch.items()})
    state.set_fields(
        {
            "blend_rate": rate,
            "sampling_noise": (1 - rate) ** 2 * state.sampling_noise + rate**2 / row_count,
            "clock": state.clock + row_count + have_scores_changed * constants.LABEL_HORIZON,
            "is_usable": 1,
            "steps": state.steps + 1,
            "is_excluded": step.statistics.excluded_counts > 0,
        }
    )
    state.repeat_noise.copy_(_estimate_repeat_noise(step))
