// The fit of moment matching, for an adapter without source rows. Weighting each row by r = 1 / sum_k exp(b_k) p_k
// undoes the label shift b. Each step takes one Gauss-Newton step towards the b that gives the weighted stream's
// standardized columns mean 0 and mean square 1.
#pragma once
#include "correction/window.h"

namespace pft3a::correction {

// `sum` is one of the counts of ColumnSum.
PFT3A_HOST_DEVICE double get_cell_fraction(const State& state, ColumnSum sum, int c) {
  return state.cell_fractions()[(sum - kPositive) * state.sizes.column_count + c];
}

PFT3A_HOST_DEVICE bool is_far_off(const State& state, int c) {
  const double variance = get_window_variance(state, c);
  const double missing_rate = state.mean()[2 * state.sizes.column_count + c];
  return missing_rate > 0.5 || variance > square(kFarStd) ||
         square(state.mean()[c]) > square(kFarMean) * maximum(variance, 1);
}

// The largest squared standardized drift of column c's moments from the stream's own first rows.
PFT3A_HOST_DEVICE double square_baseline_drift(const State& state, int c) {
  const int column_count = state.sizes.column_count;
  double result = 0;
  for (int j = c; j < 3 * column_count && state.baseline_rows() > 0; j += column_count) {
    const double variance = maximum(state.baseline_variance()[j], get_window_variance(state, j));
    result = maximum(result, square(state.mean()[j] - state.baseline_mean()[j]) / variance);
  }
  return result;
}

// Sets the precision of the columns whose source moments are known, and excludes those that are far off.
template <class Group> PFT3A_HOST_DEVICE void select_columns(const Group& group, const Correction& call) {
  const Source source = call.source();
  const State state = call.state();
  const int column_count = call.sizes.column_count;
  const auto has_cells = [&](ColumnSum sum, int c) { return get_cell_fraction(state, sum, c) > kMinCellFraction; };
  const auto is_signed = [&](int c) { return has_cells(kFractional, c) && has_cells(kNegative, c); };
  // Whole numbers may be codes. A third of the other columns must look standardized.
  const double fractional_count = sum_terms(group, column_count, [&](int c) { return has_cells(kFractional, c); });
  const double standardized_count =
      sum_terms(group, column_count, [&](int c) { return is_signed(c) && has_cells(kBeyondOne, c); });
  const bool is_assumed = source.assumes_standardized() > 0;
  for_each(group, column_count, [&](int c) {
    const bool is_known =
        is_assumed ? is_signed(c) && 3 * standardized_count >= fractional_count : source.is_numeric()[c] > 0;
    if (!is_assumed && is_known && is_far_off(state, c)) state.is_excluded()[c] = 1;
    const bool is_tested = is_known && !is_far_off(state, c) && !(state.is_excluded()[c] > 0);
    // A window may lack the tail of a skewed column, whose u^2 then varies more than the window shows.
    const double positive = clamp(get_cell_fraction(state, kPositive, c), 0.002, 0.998);
    const double min_variance = maximum(2, kSkewedVariance / square(positive * (1 - positive)));
    state.precision()[c] = is_tested / maximum(get_window_variance(state, c), 1);
    state.precision()[column_count + c] =
        is_tested / maximum(get_window_variance(state, column_count + c), min_variance);
  });
}

// Blends the batch's weighted moments, as a linear function of b, into the window's. The slope of a weighted moment in
// b_k is minus its weighted covariance with the corrected probability q_k.
template <class Group> PFT3A_HOST_DEVICE void blend_linearization(const Group& group, const Correction& call) {
  const State state = call.state();
  const BatchMeans batch(call.statistics());
  const int class_count = call.sizes.class_count;
  const int moment_count = call.sizes.matched_moment_count();
  const double rate = state.blend_rate();
  const double mean_weight =
      sum_terms(group, class_count, [&](int k) { return batch.get_class_mean(kWeightedProbability, k); });
  const double normalizer = batch.noise / mean_weight;
  const double* posterior_sums = batch.sums.posterior_sums();
  for_each(group, moment_count, [&](int j) {
    double weighted_mean = 0;
    for (int k = 0; k < class_count; ++k) weighted_mean += posterior_sums[k * moment_count + j] * normalizer;
    double intercept = weighted_mean;
    for (int k = 0; k < class_count; ++k) {
      const double posterior_mean = batch.get_class_mean(kWeightedPosterior, k) / mean_weight;
      const double slope = weighted_mean * posterior_mean - posterior_sums[k * moment_count + j] * normalizer;
      intercept -= slope * batch.sums.shift_sums()[k] * batch.noise;
      state.slope()[k * moment_count + j] += rate * (slope - state.slope()[k * moment_count + j]);
    }
    state.intercept()[j] += rate * (intercept - state.intercept()[j]);
  });
  for_each(group, class_count, [&](int k) {
    const double share = batch.get_class_mean(kWeightedProbability, k) / mean_weight;
    state.source_shares()[k] += rate * (share - state.source_shares()[k]);
  });
  run_once(group, [&] {
    const double batch_noise = batch.sums.squared_weight_sum() * square(normalizer);
    state.weighted_noise() = square(1 - rate) * state.weighted_noise() + square(rate) * batch_noise;
  });
}

// Variance of the difference between a weighted window mean and a source mean, per unit of row variance.
PFT3A_HOST_DEVICE double get_matching_noise(const Correction& call) {
  return call.state().weighted_noise() + call.state().repeat_noise() + 1 / call.source().row_count();
}

// Inverts a positive definite matrix in place, by Gauss-Jordan elimination.
template <class Group> PFT3A_HOST_DEVICE void invert_matrix(const Group& group, double* matrix, int size) {
  for (int p = 0; p < size; ++p) {
    const double inverse_pivot = 1 / matrix[p * size + p];
    for_each(group, size * size, [&](int index) {
      const int i = index / size;
      const int j = index % size;
      if (i != p && j != p) matrix[index] -= matrix[i * size + p] * matrix[p * size + j] * inverse_pivot;
    });
    for_each(group, size, [&](int i) {
      if (i != p) matrix[i * size + p] *= -inverse_pivot;
      matrix[p * size + i] = i == p ? inverse_pivot : matrix[p * size + i] * inverse_pivot;
    });
  }
}

// Solves the ridge regression for b, and moves `shift` towards it by at most kShiftPriorStd.
template <class Group> PFT3A_HOST_DEVICE void solve_shift(const Group& group, const Correction& call) {
  const State state = call.state();
  const Statistics sums = call.statistics();
  const int class_count = call.sizes.class_count;
  const int moment_count = call.sizes.matched_moment_count();
  const double* slope = state.slope();
  const double ridge = get_matching_noise(call) / square(kShiftPriorStd);
  double* covariance = state.shift_covariance();
  double* gradient = state.target_shares();  // overwritten below
  for_each(group, class_count * class_count, [&](int index) {
    const int k = index / class_count;
    const int l = index % class_count;
    double product = k == l ? ridge : 0;
    double projection = 0;
    for (int j = 0; j < moment_count; ++j) {
      const double weighted_slope = slope[k * moment_count + j] * state.precision()[j];
      product += weighted_slope * slope[l * moment_count + j];
      projection += weighted_slope * (call.source().mean()[j] - state.intercept()[j]);
    }
    covariance[index] = product;
    if (k == l) gradient[k] = projection;
  });
  invert_matrix(group, covariance, class_count);
  double* shift = state.shift();
  sum_matrix_rows(group, class_count, class_count, shift,
                  [&](int64_t l, int k) { return gradient[l] * covariance[l * class_count + k]; });

  const auto get_start = [&](int k) { return sums.shift_sums()[k] / sums.row_count(); };
  const double step = find_max(group, class_count, [&](int k) { return std::fabs(shift[k] - get_start(k)); });
  const double fraction = 1 / maximum(1, step / kShiftPriorStd);
  for_each(group, class_count, [&](int k) {
    shift[k] = clamp(get_start(k) + fraction * (shift[k] - get_start(k)), -kMaxShift, kMaxShift);
    state.shift_expm1()[k] = std::expm1(shift[k]);
  });
  const auto get_unnormalized_share = [&](int k) { return state.source_shares()[k] * (1 + state.shift_expm1()[k]); };
  const double total = sum_terms(group, class_count, get_unnormalized_share);
  for_each(group, class_count, [&](int k) { state.target_shares()[k] = get_unnormalized_share(k) / total; });
  for_each(group, moment_count, [&](int j) {
    state.fitted_moments()[j] = state.intercept()[j];
    for (int k = 0; k < class_count; ++k) state.fitted_moments()[j] += shift[k] * slope[k * moment_count + j];
  });
  run_once(group, [&] { state.last_step() = fraction * step; });
}

}  // namespace pft3a::correction
