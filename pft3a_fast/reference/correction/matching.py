"""The shift's estimate without source rows: the tests of what moment matching has fitted."""

from torch import Tensor

from pft3a_fast.correction.fields import constants
from pft3a_fast.reference.correction import matching_fit
from pft3a_fast.reference.correction.step import TINY, Step, find_max, gate_softly, ramp


def compute_scaling_evidence(step: Step) -> tuple[Tensor, Tensor]:
    """Return the drift of the columns' medians, and their reshaping, each as a multiple of its minimum."""
    state = step.state
    precision = step.select_columns(state.precision)[0]
    is_tested = precision > 0
    majority = state.cell_fractions[:2, is_tested].amax(0)
    noise = state.weighted_noise + 1 / step.source.row_count
    median_drift = (2 * majority - 1).clamp_min(0).square().sum() / (noise * is_tested.sum().clamp_min(1)) + TINY
    log_std_change = step.select_columns(step.variance)[0, is_tested].clamp_min(1e-6).log().abs().sum() / 2
    reshaping = log_std_change / (step.select_columns(step.drift)[0].abs() @ precision.sqrt() + TINY) + TINY
    return median_drift / constants.MIN_MEDIAN_DRIFT, reshaping / constants.MIN_RESHAPING


def _estimate_class_weight_bias(step: Step) -> Tensor:
    class_count = step.sizes.class_count
    mean = step.state.source_shares
    prior = step.source.prior
    if prior.any():
        relative_shares = class_count * prior
        weighted_mean = (1 + step.explained_variance * (relative_shares - 1)) / class_count
        is_weighted = (mean - weighted_mean).norm() < (mean - prior).norm()
    else:
        relative_shares = 1 + (class_count * mean - 1) / step.explained_variance
        is_weighted = relative_shares.min() > constants.MIN_WEIGHTED_SHARE
    return is_weighted * relative_shares.clamp_min(constants.MIN_WEIGHTED_SHARE).log()


def _compute_plausibility(step: Step, spare_count: Tensor) -> Tensor:
    state = step.state
    squared_covariance = (state.slope.square().sum(0) * state.precision[: len(state.intercept)]).chunk(2)[0].sum()
    overlap = squared_covariance / step.select_classes(step.variance).sum() * (1 - step.explained_variance)
    test_count = spare_count.clamp_min(0) / overlap.clamp_min(1)
    emptiness = ramp(step.sizes.class_count * state.target_shares, constants.NEARLY_EMPTY_SHARE, 0)
    emptied_share = (state.source_shares * emptiness).max()
    plausibility = ramp(test_count, 0, constants.MIN_INDEPENDENT_TESTS) * ramp(emptied_share, 0.5, 0)
    if not step.source.assumes_standardized:
        return plausibility
    median_drift, reshaping = compute_scaling_evidence(step)
    reshaping = reshaping + test_count / constants.CONCLUSIVE_TESTS
    return plausibility * gate_softly(1 / median_drift) * gate_softly(1 / reshaping)


def _find_max_column_drift(step: Step, tested_drifts: Tensor) -> Tensor:
    is_untested = step.select_columns(step.state.precision)[0] == 0
    is_compared = is_untested & ~matching_fit.find_far_off_columns(step) & (step.state.is_excluded == 0)
    return find_max(tested_drifts).maximum(find_max(matching_fit.square_baseline_drift(step)[is_compared]))


def match_moments(step: Step) -> None:
    state = step.state
    class_count = step.sizes.class_count
    matching_fit.select_columns(step)
    if class_count > constants.MAX_MATCHED_CLASSES:
        return
    matching_fit.blend_linearization(step)
    matching_fit.solve_shift(step)
    state.class_weight_bias.copy_(_estimate_class_weight_bias(step))

    moment_count = len(state.precision)
    noise = matching_fit.get_matching_noise(step)
    drifts = step.drift[:moment_count] ** 2 * state.precision
    residual = (state.fitted_moments - step.source.mean[:moment_count]) ** 2 @ state.precision
    tested_count = state.precision.count_nonzero().double()
    spare_count = tested_count - (class_count - 1)
    tested_variance = step.variance[:moment_count] @ state.precision
    expected_residual = noise * tested_variance * spare_count.clamp_min(1) / tested_count.clamp_min(1)
    max_residual = (constants.MAX_MISFIT * expected_residual).minimum(constants.MAX_UNEXPLAINED * drifts.sum())
    probability_drift = (step.mean_probabilities - state.source_shares).square().sum()
    score_drift = (class_count - 1) * probability_drift / step.select_classes(step.variance).sum() + TINY
    significant_drift = (drifts.sum() - residual).clamp_min(TINY).minimum(score_drift)
    jacobian = state.target_shares.diag() - state.target_shares.outer(state.target_shares)
    share_variance = noise * (jacobian @ state.shift_covariance @ jacobian).trace()
    step.set_confidence(
        significance=step.critical_value * step.drift_noise / significant_drift,
        sufficiency=_find_max_column_drift(step, drifts) / score_drift,
        misfit=residual / (max_residual + TINY),
        reliability=_compute_plausibility(step, spare_count),
        relative_variance=share_variance / constants.MATCHING_HALF_STRENGTH_ERROR**2,
    )
