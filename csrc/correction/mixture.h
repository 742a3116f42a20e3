// estimate_shift with source rows. Under a label shift, every moment of the stream is the share-weighted mixture of its
// class-conditional source means. That is linear in the shares, so no iteration is needed.
#pragma once
#include "correction/window.h"

namespace pft3a::correction {

// Sets the window's scores and their variances. A row's scores would cost K^2, so each variance is approximated from
// those of the probabilities, which is exact for two classes. It is at least the source's, 1.
template <class Group> PFT3A_HOST_DEVICE void compute_scores(const Group& group, const Correction& call) {
  const Source source = call.source();
  const State state = call.state();
  const int class_count = call.sizes.class_count;
  const int score_count = call.sizes.score_count();
  const int first = call.sizes.column_moment_count();
  const double* whitening = source.whitening();
  sum_matrix_rows(group, class_count, score_count, state.scores(), [&](int64_t k, int s) {
    return (state.mean()[first + k] - source.mean()[first + k]) * whitening[k * score_count + s];
  });
  sum_matrix_rows(group, class_count, score_count, state.score_variances(), [&](int64_t k, int s) {
    return get_window_variance(state, first + int(k)) * square(whitening[k * score_count + s]);
  });
  for_each(group, score_count, [&](int s) {
    state.score_variances()[s] = maximum(state.score_variances()[s] / source.whitening_norms()[s], 1);
  });
}

// Sets the target shares to their Gaussian posterior mean, and returns the sum of their posterior variances. The prior
// variance of the change is estimated from the scores (empirical Bayes).
template <class Group>
PFT3A_HOST_DEVICE double estimate_shares(const Group& group, const Correction& call, double squared_scores) {
  const Source source = call.source();
  const State state = call.state();
  const int class_count = call.sizes.class_count;
  const int score_count = call.sizes.score_count();
  const double* correlations = source.correlations();
  const double* source_shares = source.mean() + call.sizes.column_moment_count();
  // The design effect already allows for some repeated rows.
  const double noise =
      maximum(kDesignEffect * (state.sampling_noise() + 1 / source.row_count()), get_drift_noise(call));
  const double prior_variance =
      squared_scores / sum_terms(group, score_count, [&](int s) { return square(correlations[s]); });
  const auto get_posterior_variance = [&](int64_t s) {
    return 1 / (1 / prior_variance + square(correlations[s]) / noise);
  };
  double* shares = state.target_shares();
  double* coefficients = state.shift();  // overwritten below
  for_each(group, score_count,
           [&](int s) { coefficients[s] = get_posterior_variance(s) * correlations[s] * state.scores()[s] / noise; });
  sum_matrix_rows(group, score_count, class_count, shares,
                  [&](int64_t s, int k) { return coefficients[s] * source.share_basis()[s * class_count + k]; });
  for_each(group, class_count,
           [&](int k) { shares[k] = maximum(source_shares[k] + shares[k], kMinShareRatio * source_shares[k]); });
  const double total = sum_terms(group, class_count, [&](int k) { return shares[k]; });
  for_each(group, class_count, [&](int k) {
    shares[k] /= total;
    state.source_shares()[k] = source_shares[k];
    state.shift()[k] = std::log(shares[k] / source_shares[k]);
    state.class_weight_bias()[k] = source.class_weight_bias()[k];
  });
  return sum_terms(group, score_count, [&](int s) { return source.basis_norms()[s] * get_posterior_variance(s); });
}

// From 0 to 1: the part of the probabilities' drift that lies beyond the source's own variation between batches.
template <class Group> PFT3A_HOST_DEVICE double compute_excess_fraction(const Group& group, const Correction& call) {
  const Source source = call.source();
  const int class_count = call.sizes.class_count;
  const int first = call.sizes.column_moment_count();
  const double excess = sum_terms(group, class_count, [&](int k) {
    return square_excess_drift(call, first + k, kShiftTolerance) / source.variance()[first + k];
  });
  const double drift = sum_terms(group, class_count, [&](int k) {
    return square(call.state().mean()[first + k] - source.mean()[first + k]) / source.variance()[first + k];
  });
  return std::sqrt(excess / (drift + kTiny));
}

// Significance: the scores moved by more than noise, and by more than the source's own batches do.
template <class Group>
PFT3A_HOST_DEVICE double test_significance(const Group& group, const Correction& call, double excess_fraction) {
  const State state = call.state();
  const double studentized = sum_terms(group, call.sizes.score_count(),
                                       [&](int s) { return square(state.scores()[s]) / state.score_variances()[s]; });
  return get_critical_value(call.sizes) * get_drift_noise(call) / (studentized * square(excess_fraction) + kTiny);
}

// Sufficiency: the posterior is sufficient for a label shift, so no column can then move more than the scores do. If
// rows are selected by a column, that column is sufficient and moves most.
template <class Group>
PFT3A_HOST_DEVICE double test_sufficiency(const Group& group, const Correction& call, double squared_scores) {
  const double column_drift = find_max(group, call.sizes.column_moment_count(), [&](int j) {
    return call.state().precision()[j] > 0 ? square_excess_drift(call, j) / call.source().variance()[j] : 0;
  });
  return column_drift / squared_scores;
}

// Goodness of fit: the mixture explains the columns' moments, up to the noise of the window and of the class means.
template <class Group> PFT3A_HOST_DEVICE double test_mixture_fit(const Group& group, const Correction& call) {
  const Source source = call.source();
  const State state = call.state();
  const int class_count = call.sizes.class_count;
  const int moment_count = call.sizes.column_moment_count();
  const double* shares = state.target_shares();
  sum_matrix_rows(group, class_count, moment_count, state.fitted_moments(),
                  [&](int64_t k, int j) { return shares[k] * source.class_means()[k * moment_count + j]; });
  const double residual = sum_terms(group, moment_count, [&](int j) {
    const double error = state.mean()[j] - state.fitted_moments()[j];
    return state.precision()[j] > 0 ? square_excess(error, get_tolerance(source, j, state.sampling_noise())) : 0;
  });
  const double expected = sum_terms(group, class_count, [&](int k) {
    const double noise = shares[k] * get_window_noise(state) + square(shares[k]) / source.class_row_counts()[k];
    return noise * source.class_variances()[k];
  });
  const double variance = sum_terms(group, moment_count, [&](int j) { return source.variance()[j]; });
  const double tested_variance =
      sum_terms(group, moment_count, [&](int j) { return state.precision()[j] > 0 ? source.variance()[j] : 0; });
  const double max_misfit = source.has_labels() > 0 ? kMaxMisfit : kMaxUnlabelledMisfit;
  double max_residual = max_misfit * expected * tested_variance / (variance + kTiny);
  if (find_max(group, call.sizes.column_count, [&](int c) { return state.is_excluded()[c]; }) > 0) {
    // An excluded column may itself have moved the scores, so the others must show the shift too.
    const double drift = sum_terms(group, moment_count,
                                   [&](int j) { return state.precision()[j] > 0 ? square_excess_drift(call, j) : 0; });
    max_residual = minimum(max_residual, kMaxUnexplained * drift);
  }
  return max_residual > 0 ? residual / max_residual : 1;
}

// From 0 to 1: how well the source's rows cover the classes that have grown.
template <class Group> PFT3A_HOST_DEVICE double compute_class_coverage(const Group& group, const Correction& call) {
  const State state = call.state();
  const int class_count = call.sizes.class_count;
  const auto get_growth = [&](int k) { return maximum(state.target_shares()[k] - state.source_shares()[k], 0); };
  const double uncovered = sum_terms(group, class_count, [&](int k) {
    return get_growth(k) * ramp(call.source().class_row_counts()[k], kReliableClassRows, 0);
  });
  return 1 - uncovered / (sum_terms(group, class_count, get_growth) + kTiny);
}

template <class Group> PFT3A_HOST_DEVICE void fit_mixture(const Group& group, const Correction& call) {
  const State state = call.state();
  const int column_count = call.sizes.column_count;
  for_each(group, column_count, [&](int c) {
    for (int j = c; j < 3 * column_count; j += column_count) {
      const double variance = maximum(call.source().variance()[j], get_window_variance(state, j));
      state.precision()[j] = state.is_excluded()[c] > 0 ? 0 : 1 / variance;
    }
  });
  compute_scores(group, call);
  const double squared_scores =
      sum_terms(group, call.sizes.score_count(), [&](int s) { return square(state.scores()[s]); }) + kTiny;
  const double share_variance = estimate_shares(group, call, squared_scores);
  const double excess_fraction = compute_excess_fraction(group, call);
  const double significance = test_significance(group, call, excess_fraction);
  const double sufficiency = test_sufficiency(group, call, squared_scores);
  const double misfit = test_mixture_fit(group, call);
  // Normal variation does not last until the next batch, so its part of the squared drift is not corrected.
  const double reliability = compute_class_coverage(group, call) * (1 - square(1 - excess_fraction));
  set_confidence(group, state, {significance, sufficiency, misfit}, reliability,
                 share_variance / square(kHalfStrengthError));
}

}  // namespace pft3a::correction
