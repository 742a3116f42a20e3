// update_window: exponentially weighted moments of the traffic, which restart after an abrupt change.
#pragma once
#include "correction/rows.h"

namespace pft3a::correction {

PFT3A_HOST_DEVICE double compute_variance(double mean, double mean_square) {
  return maximum(mean_square - mean * mean, kVarianceResolution * mean_square) + kTiny;
}

PFT3A_HOST_DEVICE double get_window_variance(const State& state, int j) {
  return compute_variance(state.mean()[j], state.mean_square()[j]);
}

// The window's mean calibrated probabilities.
PFT3A_HOST_DEVICE const double* get_mean_probabilities(const State& state) {
  return state.mean() + state.sizes.column_moment_count();
}

// Variance of a window mean, per unit of row variance.
PFT3A_HOST_DEVICE double get_window_noise(const State& state) { return state.sampling_noise() + state.repeat_noise(); }

// Variance of the difference between a window mean and a source mean, per unit of row variance.
PFT3A_HOST_DEVICE double get_drift_noise(const Correction& call) {
  return get_window_noise(call.state()) + 1 / call.source().row_count();
}

PFT3A_HOST_DEVICE double get_critical_value(const Sizes& sizes) {
  return square(std::sqrt(sizes.class_count - 1.0) + kCriticalOffset);
}

// A test passes if its ratio is below 1. The weight of its correction then rises gradually from 0 to 1.
PFT3A_HOST_DEVICE double gate_significance(double ratio) { return ramp(ratio, 1, 1 - kSignificanceGateWidth); }
PFT3A_HOST_DEVICE double gate_sufficiency(double ratio) { return ramp(ratio, 1, 1 - kSufficiencyGateWidth); }
PFT3A_HOST_DEVICE double gate_softly(double ratio) { return ramp(ratio, 1, 1 - kSoftGateWidth); }

// The source's own variation in moment j, between batches of 1 / `noise` rows.
PFT3A_HOST_DEVICE double get_tolerance(const Source& source, int j, double noise) {
  if (source.short_tolerance()[j] == source.long_tolerance()[j]) return source.long_tolerance()[j];
  const double weight = ramp(std::sqrt(noise), std::sqrt(source.long_batch_noise()), std::sqrt(1.0 / kShortBatchRows));
  return weight * source.short_tolerance()[j] + (1 - weight) * source.long_tolerance()[j];
}

// The square of what remains of `change` beyond `tolerance`.
PFT3A_HOST_DEVICE double square_excess(double change, double tolerance) {
  return square(maximum(std::fabs(change) - tolerance, 0));
}

// The same for the window's drift from the source.
PFT3A_HOST_DEVICE double square_excess_drift(const Correction& call, int j, double tolerance_fraction = 1) {
  const double drift = call.state().mean()[j] - call.source().mean()[j];
  return square_excess(drift, tolerance_fraction * get_tolerance(call.source(), j, call.state().sampling_noise()));
}

template <class Group> PFT3A_HOST_DEVICE double sum_probability_variances(const Group& group, const State& state) {
  const int first = state.sizes.column_moment_count();
  return sum_terms(group, state.sizes.class_count, [&](int k) { return get_window_variance(state, first + k); });
}

// The fraction of the labels' variance that the probabilities claim to explain.
template <class Group> PFT3A_HOST_DEVICE double compute_explained_variance(const Group& group, const State& state) {
  const int class_count = state.sizes.class_count;
  const double* mean = get_mean_probabilities(state);
  const double explained = sum_probability_variances(group, state);
  return explained / (sum_terms(group, class_count, [&](int k) { return mean[k] * (1 - mean[k]); }) + kTiny);
}

// A batch's means, from its statistics.
struct BatchMeans {
  Statistics sums;
  double noise;  // 1 / rows

  PFT3A_HOST_DEVICE explicit BatchMeans(const Statistics& sums) : sums(sums), noise(1 / sums.row_count()) {}

  PFT3A_HOST_DEVICE double get_class_mean(int sum, int k) const {
    return sums.class_sums()[sum * sums.sizes.class_count + k] * noise;
  }
  PFT3A_HOST_DEVICE double get_column_mean(int sum, int c) const {
    return sums.column_sums()[sum * sums.sizes.column_count + c] * noise;
  }
  PFT3A_HOST_DEVICE double get_mean(int j) const {
    const int k = j - sums.sizes.column_moment_count();
    return k >= 0 ? get_class_mean(kProbability, k) : get_column_mean(kU, j);  // kU, kU2 and kMissing are adjacent
  }
  PFT3A_HOST_DEVICE double get_mean_square(int j) const {
    const int column_count = sums.sizes.column_count;
    if (j < column_count) return get_column_mean(kU2, j);
    if (j < 2 * column_count) return get_column_mean(kU4, j - column_count);
    return j < 3 * column_count ? get_mean(j) : get_class_mean(kSquaredProbability, j - 3 * column_count);
  }
};

// The two-sample chi-square of moment j, between the batch and the window.
PFT3A_HOST_DEVICE double compute_change_chi_square(const Correction& call, const BatchMeans& batch, int j) {
  const State state = call.state();
  const double noise = batch.noise + state.sampling_noise();
  const double batch_variance = compute_variance(batch.get_mean(j), batch.get_mean_square(j));
  const double source_variance = call.sizes.has_source_rows ? call.source().variance()[j] : 0;
  const double variance = maximum(maximum(batch_variance, source_variance), get_window_variance(state, j));
  const double change = batch.get_mean(j) - state.mean()[j];
  return square_excess(change, get_tolerance(call.source(), j, batch.noise)) / (variance * noise);
}

template <class Group>
PFT3A_HOST_DEVICE bool detect_score_change(const Group& group, const Correction& call, const BatchMeans& batch) {
  const int class_count = call.sizes.class_count;
  const int first = call.sizes.column_moment_count();
  const double sum =
      sum_terms(group, class_count, [&](int k) { return compute_change_chi_square(call, batch, first + k); });
  return sum * (class_count - 1) / class_count > kDesignEffect * get_critical_value(call.sizes);
}

// A column that is excluded now may change freely. One that no longer is has left its far-off cells in the window.
template <class Group>
PFT3A_HOST_DEVICE bool detect_column_change(const Group& group, const Correction& call, const BatchMeans& batch) {
  const int column_count = call.sizes.column_count;
  const double chi_square = find_max(group, column_count, [&](int c) -> double {
    if (batch.sums.excluded_counts()[c] > 0) return 0;
    if (call.sizes.has_source_rows && call.state().is_excluded()[c] > 0) return INFINITY;
    double result = 0;
    for (int j = c; j < 3 * column_count; j += column_count)
      result = maximum(result, compute_change_chi_square(call, batch, j));
    return result;
  });
  return chi_square > kDesignEffect * kColumnCriticalValue;
}

// If the scores keep jumping back and forth, as with alternating tenants, one batch does not predict the next.
template <class Group> PFT3A_HOST_DEVICE void track_reversals(const Group& group, const State& state,
                                                              const BatchMeans& batch, bool have_scores_changed) {
  const int class_count = have_scores_changed ? state.sizes.class_count : 0;
  const auto get_change = [&](int k) {
    return batch.get_class_mean(kProbability, k) - get_mean_probabilities(state)[k];
  };
  const double alignment = sum_terms(group, class_count, [&](int k) { return get_change(k) * state.last_change()[k]; });
  for_each(group, class_count, [&](int k) { state.last_change()[k] = get_change(k); });
  run_once(group, [&] {
    const double step = state.steps();
    if (have_scores_changed && alignment <= 0) {
      const double interval = step - state.reversal_step();
      const bool recurs = state.reversal_step() > 0 && interval <= kMaxReversalInterval;
      // Two tenants may take turns of different lengths, so the longer of the last two intervals counts.
      if (recurs) state.resume_step() = step + kReversalTimeout * (maximum(interval, state.reversal_interval()) + 1);
      state.reversal_interval() = recurs ? interval : 0;
      state.reversal_step() = step;
    }
    state.is_unpredictable() = step < state.resume_step();
  });
}

template <class Group>
PFT3A_HOST_DEVICE void blend_batch(const Group& group, const State& state, const BatchMeans& batch) {
  const Sizes& sizes = state.sizes;
  const double rate = state.blend_rate();
  const auto blend = [&](double& running, double current) { running += rate * (current - running); };
  for_each(group, sizes.moment_count(), [&](int j) {
    blend(state.mean()[j], batch.get_mean(j));
    blend(state.mean_square()[j], batch.get_mean_square(j));
  });
  for_each(group, sizes.class_count,
           [&](int k) { blend(state.predicted_shares()[k], batch.get_class_mean(kPredicted, k)); });
  const double last_probability = batch.get_class_mean(kProbability, sizes.class_count - 1);
  for_each(group, sizes.column_count, [&](int c) {
    const double product = batch.get_column_mean(kLastClassU, c);
    blend(state.last_class_covariance()[c], product - last_probability * batch.get_column_mean(kU, c));
    state.is_excluded()[c] = batch.sums.excluded_counts()[c] > 0;
  });
  for_each(group, (sizes.column_sum_count() - kPositive) * sizes.column_count,
           [&](int i) { blend(state.cell_fractions()[i], batch.get_column_mean(kPositive, i)); });
  for_each(group, kHashBuckets, [&](int i) { blend(state.hash_means()[i], batch.sums.hash_sums()[i] * batch.noise); });
}

// Equal rows add to the same bucket with the same sign, so the buckets' sum of squares estimates the sum of the squared
// weights of the distinct rows (Alon, Matias and Szegedy). Rows that are equal by nature are independent, however.
template <class Group> PFT3A_HOST_DEVICE void estimate_repeat_noise(const Group& group, const Correction& call) {
  const Source source = call.source();
  const State state = call.state();
  const double total = sum_terms(group, kHashBuckets, [&](int i) { return square(state.hash_means()[i]); });
  run_once(group, [&] {
    const double excess = maximum(total - state.sampling_noise() - kTieGrowth * source.tie_rate(), 0);
    // Without source rows the natural rate is unknown, so the effect is bounded instead.
    const double bound = kTieGrowth * (state.sampling_noise() + 1 / source.row_count());
    state.repeat_noise() = call.sizes.has_source_rows ? excess : minimum(excess, bound);
  });
}

template <class Group> PFT3A_HOST_DEVICE void update_window(const Group& group, const Correction& call) {
  const State state = call.state();
  const double row_count = call.statistics().row_count();
  if (!(row_count > 0)) {
    return run_once(group, [&] {
      state.is_usable() = 0;
      state.weight_gate() = 0;
      state.unusable_batches() += 1;
    });
  }
  const BatchMeans batch(call.statistics());
  const bool has_history = state.window_rows() > 0;
  const bool have_scores_changed = has_history && detect_score_change(group, call, batch);
  const bool restarts = have_scores_changed || (has_history && detect_column_change(group, call, batch));
  track_reversals(group, state, batch, have_scores_changed);
  run_once(group, [&] {
    // Moment matching linearizes each batch at the shift of its time, so a long step outdates the earlier batches.
    const double decay = std::exp(-row_count / kWindowRows) / (1 + square(state.last_step() / kLinearRange));
    state.window_rows() = (restarts ? 0 : decay * state.window_rows()) + row_count;
    const double rate = row_count / state.window_rows();
    state.blend_rate() = rate;
    state.sampling_noise() = square(1 - rate) * state.sampling_noise() + square(rate) * batch.noise;
    state.clock() += row_count + have_scores_changed * kLabelHorizon;
    state.is_usable() = 1;
    state.steps() += 1;
  });
  blend_batch(group, state, batch);
  estimate_repeat_noise(group, call);
}

// Whether the window supports a test and a correction.
PFT3A_HOST_DEVICE bool is_window_large(const State& state) { return state.window_rows() >= kMinWindowRows; }
PFT3A_HOST_DEVICE bool is_window_predictive(const State& state) {
  return is_window_large(state) && !(state.is_unpredictable() > 0);
}

// Whether a call's own scores show that the shift which is being corrected has ended, or shrunk. Its statistics come
// too late for its output, so this runs before that. It compares the batch with the window along the window's drift.
template <class Group> PFT3A_HOST_DEVICE bool detect_ended_shift(const Group& group, const Correction& call) {
  const Source source = call.source();
  const State state = call.state();
  const bool is_corrected = state.strength() > 0 || state.fallback() != 0;
  if (!call.is_counted || !is_corrected || count_valid_rows(call) < kMinWindowRows) return false;
  const int class_count = call.sizes.class_count;
  const int first = call.sizes.column_moment_count();
  const double* mean = get_mean_probabilities(state);
  const auto get_drift = [&](int k) { return mean[k] - state.source_shares()[k]; };
  const double window_score = sum_terms(group, class_count, [&](int k) { return mean[k] * get_drift(k); });
  const double batch_score = average_sampled_rows(group, call, window_score, [&](const SampledRow& row) {
    const auto calibrate = [&](int k) { return source.calibration_scale() * row[k] + source.calibration_bias()[k]; };
    double max_logit = -INFINITY;
    for (int k = 0; k < class_count; ++k) max_logit = maximum(calibrate(k), max_logit);
    double total = 0;
    double score = 0;
    for (int k = 0; k < class_count; ++k) {
      const double odds = std::exp(float(calibrate(k) - max_logit));
      total += odds;
      score += odds * get_drift(k);
    }
    return score / total;
  });
  const double squared_drift = sum_terms(group, class_count, [&](int k) { return square(get_drift(k)); });
  const double variance = class_count / (class_count - 1.0) * sum_terms(group, class_count, [&](int k) {
                            return square(get_drift(k)) * get_window_variance(state, first + k);
                          });
  const double standard_error = std::sqrt(variance * (1.0 / count_sampled_rows(call) + state.sampling_noise()));
  return window_score - batch_score > maximum(kMaxShortfall * squared_drift, (1 + kCriticalOffset) * standard_error);
}

struct TestRatios {
  double significance;
  double sufficiency;
  double misfit;
};

// `reliability`, from 0 to 1, bounds the confidence. A `relative_variance` of 1 halves the strength.
template <class Group> PFT3A_HOST_DEVICE void set_confidence(const Group& group, const State& state, TestRatios ratios,
                                                             double reliability, double relative_variance) {
  run_once(group, [&] {
    const double gate = minimum(minimum(gate_significance(ratios.significance), gate_sufficiency(ratios.sufficiency)),
                                gate_softly(ratios.misfit));
    state.significance_ratio() = ratios.significance;
    state.sufficiency_ratio() = ratios.sufficiency;
    state.misfit_ratio() = ratios.misfit;
    state.confidence() = is_window_predictive(state) * reliability * gate;
    state.strength() = state.confidence() / (1 + relative_variance);
  });
}

}  // namespace pft3a::correction
