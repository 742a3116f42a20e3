"""The shift's estimate with source rows: a regression of the class shares, and three tests."""

from torch import Tensor

from pft3a_fast.correction.fields import constants
from pft3a_fast.reference.correction.step import TINY, Step, find_max, ramp, square_excess


def _estimate_shares(step: Step, squared_scores: Tensor) -> Tensor:
    """Set the shares and the shift, and return the sum of the shares' posterior variances."""
    source = step.source
    state = step.state
    noise = step.drift_noise.maximum(constants.DESIGN_EFFECT * (state.sampling_noise + 1 / source.row_count))
    prior_variance = squared_scores / source.correlations.square().sum()
    posterior_variances = 1 / (1 / prior_variance + source.correlations**2 / noise)
    change = (posterior_variances * source.correlations * state.scores / noise) @ source.share_basis
    source_shares = step.select_classes(source.mean)
    shares = (source_shares + change).maximum(constants.MIN_SHARE_RATIO * source_shares)
    shares = shares / shares.sum()
    state.set_fields({"source_shares": source_shares, "target_shares": shares, "shift": (shares / source_shares).log()})
    return source.basis_norms @ posterior_variances


def _compute_excess_fraction(step: Step) -> Tensor:
    excess = step.select_classes(step.square_excess_drift(constants.SHIFT_TOLERANCE) / step.source.variance).sum()
    drift = step.select_classes(step.drift**2 / step.source.variance).sum()
    return (excess / (drift + TINY)).sqrt()


def _test_mixture_fit(step: Step, is_tested: Tensor) -> Tensor:
    source = step.source
    state = step.state
    shares = state.target_shares
    state.fitted_moments.copy_(shares @ source.class_means)
    errors = state.mean[: len(is_tested)] - state.fitted_moments
    residual = square_excess(errors, step.get_tolerance(state.sampling_noise)[: len(is_tested)])[is_tested].sum()
    expected = (shares * step.window_noise + shares**2 / source.class_row_counts) @ source.class_variances
    variance = source.variance[: len(is_tested)]
    max_misfit = constants.MAX_MISFIT if source.has_labels else constants.MAX_UNLABELLED_MISFIT
    max_residual = max_misfit * expected * variance[is_tested].sum() / (variance.sum() + TINY)
    if state.is_excluded.any():
        drift = step.square_excess_drift()[: len(is_tested)][is_tested].sum()
        max_residual = max_residual.minimum(constants.MAX_UNEXPLAINED * drift)
    return residual / max_residual if max_residual > 0 else residual.new_ones(())


def fit_mixture(step: Step) -> None:
    source = step.source
    state = step.state
    precision = (1 - state.is_excluded) / step.select_columns(source.variance.maximum(step.variance))
    score_variances = step.select_classes(step.variance) @ source.whitening**2 / source.whitening_norms
    state.set_fields(
        {
            "precision": precision.flatten(),
            "scores": step.select_classes(step.drift) @ source.whitening,
            "score_variances": score_variances.clamp_min(1),
            "class_weight_bias": source.class_weight_bias,
        }
    )
    squared_scores = state.scores.square().sum() + TINY
    share_variance = _estimate_shares(step, squared_scores)
    column_drift = find_max(step.select_columns(step.square_excess_drift() / source.variance)[precision > 0])
    growth = (state.target_shares - state.source_shares).clamp_min(0)
    uncovered = growth @ ramp(source.class_row_counts, constants.RELIABLE_CLASS_ROWS, 0) / (growth.sum() + TINY)
    excess_fraction = _compute_excess_fraction(step)
    studentized = (state.scores**2 / state.score_variances).sum()
    step.set_confidence(
        significance=step.critical_value * step.drift_noise / (studentized * excess_fraction**2 + TINY),
        sufficiency=column_drift / squared_scores,
        misfit=_test_mixture_fit(step, state.precision > 0),
        reliability=(1 - uncovered) * (1 - (1 - excess_fraction) ** 2),
        relative_variance=share_variance / constants.HALF_STRENGTH_ERROR**2,
    )
