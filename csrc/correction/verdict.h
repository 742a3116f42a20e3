// classify_shift: each column's drift, the verdict, and whether the weights may be updated.
#pragma once
#include "correction/matching_fit.h"

namespace pft3a::correction {

// The largest chi-square of column c's moments against the source.
PFT3A_HOST_DEVICE double compute_source_chi_square(const Correction& call, int c) {
  const State state = call.state();
  const int column_count = call.sizes.column_count;
  double result = 0;
  for (int j = c; j < 3 * column_count; j += column_count) {
    double precision = state.precision()[j];
    if (call.sizes.has_source_rows)  // excluded columns get a score too
      precision = 1 / maximum(call.source().variance()[j], get_window_variance(state, j));
    else if (j >= column_count && !(state.mean()[j] > 1))
      continue;  // a window may lack the heavy tail that gave a standardized column its mean square
    result = maximum(result, square_excess_drift(call, j) * precision);
  }
  return result / get_drift_noise(call);
}

// The same against the stream's own first rows.
PFT3A_HOST_DEVICE double compute_baseline_chi_square(const State& state, int c) {
  if (!(state.baseline_rows() > 0)) return 0;
  return square_baseline_drift(state, c) / (get_window_noise(state) + 1 / state.baseline_rows());
}

// Columns that are only assumed to be standardized may have been scaled otherwise. Their distance from mean 0 and mean
// square 1 is then no drift, so only a change within the stream counts.
template <class Group> PFT3A_HOST_DEVICE void score_column_drift(const Group& group, const Correction& call) {
  const State state = call.state();
  const bool is_assumed = call.source().assumes_standardized() > 0;
  for_each(group, call.sizes.column_count, [&](int c) {
    const double chi_square =
        maximum(is_assumed ? 0 : compute_source_chi_square(call, c), compute_baseline_chi_square(state, c));
    state.drift_scores()[c] = std::sqrt(chi_square / kColumnCriticalValue);
  });
}

// Excluded, or without source rows, far from where the stream began.
PFT3A_HOST_DEVICE bool is_column_broken(const State& state, int c) {
  if (state.is_excluded()[c] > 0) return true;
  if (!(state.baseline_rows() > 0 && state.drift_scores()[c] > 1)) return false;
  const int missing = 2 * state.sizes.column_count + c;
  const double variance = state.baseline_variance()[c];
  const bool has_left = square(state.mean()[c] - state.baseline_mean()[c]) > square(kFarMean) * variance ||
                        get_window_variance(state, c) > square(kFarStd) * variance;
  return is_far_off(state, c) && (has_left || state.mean()[missing] > state.baseline_mean()[missing] + 0.5);
}

template <class Group> PFT3A_HOST_DEVICE Verdict choose_verdict(const Group& group, const Correction& call) {
  const State state = call.state();
  const int column_count = call.sizes.column_count;
  if (state.confidence() > 0) return kLabelShift;
  if (find_max(group, column_count, [&](int c) { return is_column_broken(state, c); }) > 0) return kBrokenColumns;
  if (!is_window_large(state)) return kUnknown;
  const bool has_column_drift = find_max(group, column_count, [&](int c) { return state.drift_scores()[c]; }) > 1;
  const int first = call.sizes.column_moment_count();
  const bool has_score_drift =
      call.sizes.has_source_rows && state.significance_ratio() < 1 &&
      find_max(group, call.sizes.class_count, [&](int k) { return square_excess_drift(call, first + k); }) > 0;
  if (has_column_drift || has_score_drift || state.fallback() != 0) return kOther;
  if (call.sizes.has_source_rows) return kNone;
  const bool has_tested_column = find_max(group, column_count, [&](int c) { return state.precision()[c]; }) > 0;
  const double chi_square = find_max(group, column_count, [&](int c) { return compute_source_chi_square(call, c); });
  return !has_tested_column || chi_square > kColumnCriticalValue ? kUnknown : kNone;
}

// The baseline follows the window until it holds kBaselineRows, or until a column drifts from it.
template <class Group> PFT3A_HOST_DEVICE void update_baseline(const Group& group, const State& state) {
  const double row_count = 1 / get_window_noise(state);
  const int column_count = state.sizes.column_count;
  if (state.baseline_rows() >= minimum(kBaselineRows, row_count) || state.verdict() > double(kNone)) return;
  for_each(group, 3 * column_count, [&](int j) {
    state.baseline_mean()[j] = state.mean()[j];
    state.baseline_variance()[j] = get_window_variance(state, j);
  });
  run_once(group, [&] { state.baseline_rows() = row_count; });
}

template <class Group> PFT3A_HOST_DEVICE void classify_shift(const Group& group, const Correction& call) {
  const State state = call.state();
  score_column_drift(group, call);
  const Verdict verdict = choose_verdict(group, call);
  // A step of the weights moves the logits in proportion to the size of the inputs.
  const bool has_far_off_column = find_max(group, call.sizes.column_count, [&](int c) {
    return state.is_excluded()[c] > 0 || (!call.sizes.has_source_rows && is_far_off(state, c));
  });
  run_once(group, [&] {
    const bool is_safe = is_window_predictive(state) && !has_far_off_column && !(call.source().has_large_inputs() > 0);
    state.verdict() = verdict;
    state.weight_gate() = is_safe && (verdict == kLabelShift || verdict == kOther);
  });
  if (!call.sizes.has_source_rows) update_baseline(group, state);
}

}  // namespace pft3a::correction
