// estimate_shift without source rows: the tests of the shift that moment matching has fitted.
#pragma once
#include "correction/matching_fit.h"

namespace pft3a::correction {

// Precision-weighted sums of squares over the tested moments.
struct MatchingResiduals {
  double drift;        // of the stream from the source
  double residual;     // of the weighted stream from the source
  double expected;     // the residual's expectation under a label shift
  double spare_count;  // tested moments, less the unknowns
};

PFT3A_HOST_DEVICE double square_standardized_drift(const Correction& call, int j) {
  return square(call.state().mean()[j] - call.source().mean()[j]) * call.state().precision()[j];
}

template <class Group>
PFT3A_HOST_DEVICE MatchingResiduals compute_matching_residuals(const Group& group, const Correction& call) {
  const State state = call.state();
  const int moment_count = call.sizes.matched_moment_count();
  const double* precision = state.precision();
  const double tested_count = sum_terms(group, moment_count, [&](int j) { return precision[j] > 0; });
  const double variance =
      sum_terms(group, moment_count, [&](int j) { return get_window_variance(state, j) * precision[j]; });
  MatchingResiduals result;
  result.drift = sum_terms(group, moment_count, [&](int j) { return square_standardized_drift(call, j); });
  result.residual = sum_terms(group, moment_count, [&](int j) {
    return square(state.fitted_moments()[j] - call.source().mean()[j]) * precision[j];
  });
  result.spare_count = tested_count - (call.sizes.class_count - 1);
  result.expected = get_matching_noise(call) * variance * maximum(result.spare_count, 1) / maximum(tested_count, 1);
  return result;
}

// The squared standardized drift of the probabilities, with the weighted stream as the source.
template <class Group> PFT3A_HOST_DEVICE double compute_score_drift(const Group& group, const State& state) {
  const int class_count = state.sizes.class_count;
  const int first = state.sizes.column_moment_count();
  const double drift =
      sum_terms(group, class_count, [&](int k) { return square(state.mean()[first + k] - state.source_shares()[k]); });
  return (class_count - 1) * drift / sum_probability_variances(group, state) + kTiny;
}

// Rows may also have been selected by a column whose source moments are unknown, such as a flag.
template <class Group> PFT3A_HOST_DEVICE double find_max_column_drift(const Group& group, const Correction& call) {
  const State state = call.state();
  const int column_count = call.sizes.column_count;
  return find_max(group, column_count, [&](int c) {
    if (state.precision()[c] > 0)
      return maximum(square_standardized_drift(call, c), square_standardized_drift(call, column_count + c));
    return is_far_off(state, c) || state.is_excluded()[c] > 0 ? 0 : square_baseline_drift(state, c);
  });
}

// Columns that were centered on the median, or merely off center, only look shifted. A label shift also moves the
// medians and changes the standard deviations.
struct ScalingEvidence {
  double median_drift;  // mean chi-square of the fraction of cells on one side of 0
  double reshaping;     // change of log standard deviation per unit change of the mean
};

template <class Group>
PFT3A_HOST_DEVICE ScalingEvidence compute_scaling_evidence(const Group& group, const Correction& call) {
  const State state = call.state();
  const auto sum_tested = [&](auto term) {
    return sum_terms(group, call.sizes.column_count, [&](int c) { return state.precision()[c] > 0 ? term(c) : 0.0; });
  };
  const double tested_count = sum_tested([](int) { return 1.0; });
  const double median_drift = sum_tested([&](int c) {
    const double majority = maximum(get_cell_fraction(state, kPositive, c), get_cell_fraction(state, kNegative, c));
    return square(maximum(2 * majority - 1, 0));
  });
  const double log_std_change =
      sum_tested([&](int c) { return std::fabs(std::log(maximum(get_window_variance(state, c), 1e-6))) / 2; });
  const double mean_change = sum_tested([&](int c) { return std::sqrt(square_standardized_drift(call, c)); });
  const double noise = state.weighted_noise() + 1 / call.source().row_count();
  return {median_drift / (noise * maximum(tested_count, 1)) + kTiny, log_std_change / (mean_change + kTiny) + kTiny};
}

// Sets the bias that would undo balanced class weights, or zeros if the scores rule such weights out. A model's mean
// probability follows the fraction `explained` of a change from its training shares, which the weights make equal.
template <class Group> PFT3A_HOST_DEVICE void estimate_class_weight_bias(const Group& group, const Correction& call) {
  const State state = call.state();
  const int class_count = call.sizes.class_count;
  const double* prior = call.source().prior();
  const double* mean = state.source_shares();
  const double explained = compute_explained_variance(group, state);
  const auto get_relative_share = [&](int k) { return 1 + (class_count * mean[k] - 1) / explained; };
  const double min_share = 1 - find_max(group, class_count, [&](int k) { return 1 - get_relative_share(k); });
  const bool has_prior = find_max(group, class_count, [&](int k) { return prior[k]; }) > 0;
  const double unweighted_error = sum_terms(group, class_count, [&](int k) { return square(mean[k] - prior[k]); });
  const double weighted_error = sum_terms(group, class_count, [&](int k) {
    return square(mean[k] - (1 + explained * (class_count * prior[k] - 1)) / class_count);
  });
  const bool is_weighted = has_prior ? weighted_error < unweighted_error : min_share > kMinWeightedShare;
  for_each(group, class_count, [&](int k) {
    const double share = has_prior ? class_count * prior[k] : get_relative_share(k);
    state.class_weight_bias()[k] = is_weighted ? std::log(maximum(share, kMinWeightedShare)) : 0;
  });
}

// The sum of the target shares' posterior variances, by the delta method.
template <class Group> PFT3A_HOST_DEVICE double compute_share_variance(const Group& group, const Correction& call) {
  const int class_count = call.sizes.class_count;
  const double* shares = call.state().target_shares();
  const double squared_norm = sum_terms(group, class_count, [&](int k) { return square(shares[k]); });
  return get_matching_noise(call) * sum_terms(group, class_count * class_count, [&](int index) {
           const int k = index / class_count;
           const int l = index % class_count;
           const double squared_jacobian = shares[k] * shares[l] * ((k == l) - shares[k] - shares[l] + squared_norm);
           return squared_jacobian * call.state().shift_covariance()[index];
         });
}

// The number of independent tests that the fit has passed. Columns that all follow the scores closely repeat each
// other.
template <class Group>
PFT3A_HOST_DEVICE double count_independent_tests(const Group& group, const State& state, double spare_count) {
  const Sizes& sizes = state.sizes;
  const double squared_covariance = sum_terms(group, sizes.column_count, [&](int c) {
    double sum = 0;
    for (int k = 0; k < sizes.class_count; ++k) sum += square(state.slope()[k * sizes.matched_moment_count() + c]);
    return sum * state.precision()[c];
  });
  const double overlap =
      squared_covariance / sum_probability_variances(group, state) * (1 - compute_explained_variance(group, state));
  return maximum(spare_count, 0) / maximum(overlap, 1);
}

// The largest source share of a class that the fit all but empties. A shift of the inputs alone is often fitted so.
template <class Group> PFT3A_HOST_DEVICE double compute_emptied_share(const Group& group, const State& state) {
  const int class_count = state.sizes.class_count;
  return find_max(group, class_count, [&](int k) {
    return state.source_shares()[k] * ramp(class_count * state.target_shares()[k], kNearlyEmptyShare, 0);
  });
}

// From 0 to 1: how far a good fit is evidence of a label shift, given how little is known of the source.
template <class Group>
PFT3A_HOST_DEVICE double compute_plausibility(const Group& group, const Correction& call, double spare_count) {
  const double test_count = count_independent_tests(group, call.state(), spare_count);
  const double emptied_share = compute_emptied_share(group, call.state());
  const double plausibility = ramp(test_count, 0, kMinIndependentTests) * ramp(emptied_share, 0.5, 0);
  if (!(call.source().assumes_standardized() > 0)) return plausibility;
  // Many independent columns do not line up with the classes by chance, so they need less reshaping.
  const ScalingEvidence evidence = compute_scaling_evidence(group, call);
  const double reshaping = evidence.reshaping / kMinReshaping + test_count / kConclusiveTests;
  return plausibility * gate_softly(kMinMedianDrift / evidence.median_drift) * gate_softly(1 / reshaping);
}

template <class Group> PFT3A_HOST_DEVICE void match_moments(const Group& group, const Correction& call) {
  const State state = call.state();
  select_columns(group, call);
  if (!call.sizes.matches_moments()) return;
  blend_linearization(group, call);
  solve_shift(group, call);
  estimate_class_weight_bias(group, call);

  const MatchingResiduals sums = compute_matching_residuals(group, call);
  const double score_drift = compute_score_drift(group, state);
  const double column_drift = find_max_column_drift(group, call);
  // Only the drift that the fit explains is evidence of a label shift.
  const double significant_drift = clamp(sums.drift - sums.residual, kTiny, score_drift);
  const double significance = get_critical_value(call.sizes) * get_drift_noise(call) / significant_drift;
  const double sufficiency = column_drift / score_drift;
  const double misfit = sums.residual / (minimum(kMaxMisfit * sums.expected, kMaxUnexplained * sums.drift) + kTiny);
  const double plausibility = compute_plausibility(group, call, sums.spare_count);
  const double share_variance = compute_share_variance(group, call);
  set_confidence(group, state, {significance, sufficiency, misfit}, plausibility,
                 share_variance / square(kMatchingHalfStrengthError));
}

}  // namespace pft3a::correction
