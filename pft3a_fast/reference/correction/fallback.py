"""The cautious offset towards equal shares, for two classes under a shift that fails the tests."""

from torch import Tensor

from pft3a_fast.correction.fields import constants
from pft3a_fast.reference.correction.matching import compute_scaling_evidence
from pft3a_fast.reference.correction.step import TINY, Step, gate_significance, gate_softly, ramp


def _gate_column_dominance(drifts: Tensor, tested_count: int) -> Tensor:
    fraction = (tested_count > 2) * drifts.max() / (drifts.sum() + TINY)
    return gate_softly((drifts.max() / constants.FAULT_DRIFT).maximum(fraction / constants.DOMINANT_FRACTION))


def _propose_fallback(step: Step) -> tuple[Tensor, Tensor] | None:
    """Return an offset to the log odds of class 1, and the cap on its expected cost."""
    state = step.state
    precision = step.select_columns(state.precision)[0]
    drift = step.select_columns(step.square_excess_drift().sqrt().copysign(step.drift))[0]
    weights = step.source.is_numeric * precision
    numeric_count = int(weights.count_nonzero())
    if numeric_count < 2:
        return None
    total_drift = weights @ drift**2 + TINY
    leverage = weights @ state.last_class_covariance**2 + TINY
    projection = weights @ (state.last_class_covariance * drift)
    residual_variance = (total_drift - projection**2 / leverage) / (numeric_count - 1)
    imbalance = step.mean_probabilities[0] - step.mean_probabilities[1]
    if projection * imbalance <= 0 or state.shift.diff() * imbalance <= 0:
        return None

    offset = projection / (leverage + residual_variance / 2) * gate_significance(state.significance_ratio)
    offset *= ramp(1 - residual_variance * numeric_count / total_drift, 0, constants.FALLBACK_EXPLAINED)
    offset *= gate_softly(constants.MIN_IMBALANCE / imbalance.abs())
    offset *= _gate_column_dominance(drift**2 * precision, int(precision.count_nonzero()))
    if step.source.assumes_standardized:
        median_drift, reshaping = compute_scaling_evidence(step)
        offset *= gate_softly(2 / median_drift.minimum(reshaping)) / 2
    weakness = gate_softly(step.explained_variance / constants.STRONG_MODEL)
    max_cost = step.max_cost * weakness * ramp(total_drift / numeric_count, 0, constants.LARGE_DRIFT) ** 2
    return offset, max_cost.minimum(step.mean_probabilities.min() / 2)


def _find_max_fraction(step: Step, offset: Tensor, max_cost: Tensor) -> Tensor | float:
    log_odds = step.calibrate_logits(step.sample_logits()).diff()[:, 0]
    losses = (2 * log_odds.sigmoid() - 1).abs()
    previous_cost = offset.new_zeros(())
    for index in range(constants.COST_GRID_SIZE):
        is_flipped = (log_odds > 0) != (log_odds + offset * (index + 1) / constants.COST_GRID_SIZE > 0)
        cost = (losses * is_flipped).mean().nan_to_num(1)
        if cost > max_cost:
            return (index + (max_cost - previous_cost) / (cost - previous_cost)) / constants.COST_GRID_SIZE
        previous_cost = cost
    return 1.0


def compute_fallback(step: Step) -> None:
    state = step.state
    state.fallback.zero_()
    is_unconfirmed = state.significance_ratio < 1 and state.confidence < 1
    if step.sizes.class_count > 2 or not (step.is_window_predictive and is_unconfirmed and step.max_cost):
        return
    if proposal := _propose_fallback(step):
        offset = proposal[0] * _find_max_fraction(step, *proposal)
        confirmed = state.strength * state.shift.diff()[0].abs()
        state.fallback.copy_((1 - state.confidence) * (offset.abs() - confirmed).clamp_min(0).copysign(offset))
