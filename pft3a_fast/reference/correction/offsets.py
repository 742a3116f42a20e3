"""The correction on the output's scale, with what delayed labels have shown, and the accuracy that it expects."""

import math

from torch import Tensor

from pft3a_fast.correction.fields import constants
from pft3a_fast.reference.correction.step import TINY, Step, compute_variance, ramp


def _get_log_ratios(step: Step) -> Tensor:
    log_ratios = step.state.strength * step.state.shift
    log_ratios[1] += step.state.fallback
    return log_ratios


def _compute_output_factor(step: Step, bias: Tensor, direction: Tensor) -> Tensor | float:
    if step.source.has_calibrated_output:
        return 1.0
    agreement = (1 + direction @ bias / (direction @ direction + TINY)).clamp(0, 1)
    return agreement / step.source.calibration_scale.clamp_min(constants.MIN_CALIBRATION_SCALE)


def _detect_unfair_labels(step: Step) -> bool:
    state = step.state
    class_count = step.sizes.class_count
    mean = step.mean_probabilities
    traffic_variance = step.select_classes(step.variance)
    traffic_shares = mean.lerp(state.target_shares, state.confidence)
    label_variance = compute_variance(state.label_mean, state.label_mean_square)
    noise = state.label_noise + state.sampling_noise
    gap_variance = traffic_variance.maximum(label_variance) * noise
    gap = state.label_mean - mean
    spread_gap = (state.label_mean_square - state.label_mean**2 + gap**2 - traffic_variance) / mean.maximum(1 - mean)
    chi_square = (gap.square().maximum(spread_gap.square()) / gap_variance).max()
    is_only_class = state.label_shares > 1 - 1e-9
    deviance = -2 * (traffic_shares[is_only_class] + TINY).log().sum() / state.label_noise
    expected_gap = step.explained_variance * (state.label_shares - traffic_shares)
    log_odds = (expected_gap * (gap - expected_gap / 2) / gap_variance).mean() * (class_count - 1)
    critical_value = constants.UNFAIR_CHI_SQUARE + 2 * math.log(class_count)
    share_variance = traffic_shares * (1 - traffic_shares) * noise + TINY
    share_chi_square = ((state.label_shares - traffic_shares) ** 2 / share_variance).max()
    is_selected_by_outcome = share_chi_square > critical_value and log_odds > constants.MAX_SELECTION_LOG_ODDS
    return bool(chi_square.maximum(deviance) > critical_value or is_selected_by_outcome)


def choose_correction(step: Step) -> None:
    state = step.state
    if state.window_rows:
        factor = _compute_output_factor(step, state.class_weight_bias, state.shift - state.shift.mean())
        log_ratios = _get_log_ratios(step)
        state.unsupervised_correction.copy_(bool(step.max_cost) * factor * (log_ratios - log_ratios.mean()))
    freshness = ramp(state.clock - state.label_clock, constants.LABEL_HORIZON, 0) ** 2
    has_labels = bool(state.window_rows and state.label_noise and freshness)
    is_unfair = has_labels and _detect_unfair_labels(step)
    state.set_fields({"is_label_sample_unfair": is_unfair, "correction": state.unsupervised_correction})
    if has_labels and not is_unfair and not state.is_unpredictable and step.max_cost:
        fresh_weight = state.label_weight * freshness
        weight = state.label_probability * fresh_weight / (fresh_weight + 1 - state.label_weight)
        factor = _compute_output_factor(step, step.source.calibration_bias, state.label_target)
        state.correction.lerp_(factor * state.label_target, weight)


def estimate_accuracy(step: Step) -> None:
    state = step.state
    logits = step.sample_logits()
    if not step.source.has_labels or not len(logits):
        return
    calibrated = step.calibrate_logits(logits)
    outputs = (calibrated if step.source.has_calibrated_output else logits) + state.correction
    probabilities = (calibrated + _get_log_ratios(step)).softmax(1)
    state.estimated_accuracy.lerp_(probabilities.gather(1, outputs.argmax(1, keepdim=True)).mean(), state.blend_rate)
