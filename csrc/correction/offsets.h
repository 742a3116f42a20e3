// choose_correction: puts the estimated shift on the output's scale, and blends in what delayed labels have shown.
// estimate_accuracy: the accuracy that the corrected probabilities expect.
#pragma once
#include "correction/window.h"

namespace pft3a::correction {

// The correction of the calibrated logits, without labels.
PFT3A_HOST_DEVICE double get_log_ratio(const State& state, int k) {
  return state.strength() * state.shift()[k] + (k == 1 ? state.fallback() : 0);
}

// The factor that turns an offset of the calibrated logits into one of the output.
//
// A class-weighted model needs `direction` at a tuned threshold, and `direction + bias` at the argmax. Only the part on
// which both agree is applied, so neither use is harmed and the class weights are never undone.
template <class Group, class Direction>
PFT3A_HOST_DEVICE double compute_output_factor(const Group& group, const Source& source, const double* bias,
                                               Direction direction) {
  if (source.has_calibrated_output() > 0) return 1;
  const int class_count = source.sizes.class_count;
  const double projection = sum_terms(group, class_count, [&](int k) { return direction(k) * bias[k]; });
  const double squared_norm = sum_terms(group, class_count, [&](int k) { return square(direction(k)); });
  const double agreement = clamp(1 + projection / (squared_norm + kTiny), 0, 1);
  return agreement / maximum(source.calibration_scale(), kMinCalibrationScale);
}

// The traffic's class share, as far as it is known without labels.
PFT3A_HOST_DEVICE double get_traffic_share(const State& state, int k) {
  const double mean = get_mean_probabilities(state)[k];
  return mean + state.confidence() * (state.target_shares()[k] - mean);
}

// Whether the labelled rows differ from the traffic: by their scores, as a review queue does, or by their outcome.
template <class Group> PFT3A_HOST_DEVICE bool detect_unfair_labels(const Group& group, const State& state) {
  const int class_count = state.sizes.class_count;
  const int first = state.sizes.column_moment_count();
  const double* mean = get_mean_probabilities(state);
  const double noise = state.label_noise() + state.sampling_noise();
  const auto get_gap = [&](int k) { return state.label_mean()[k] - mean[k]; };
  const auto get_spread = [&](int k) {  // the labelled rows' mean squared distance from the traffic's mean
    return state.label_mean_square()[k] - square(state.label_mean()[k]) + square(get_gap(k));
  };
  const auto get_variance = [&](int k) {
    const double label_variance = compute_variance(state.label_mean()[k], state.label_mean_square()[k]);
    return maximum(get_window_variance(state, first + k), label_variance);
  };
  const double chi_square = find_max(group, class_count, [&](int k) {
    // A squared distance varies by at most the largest possible distance times the distance's own deviation.
    const double spread_gap = (get_spread(k) - get_window_variance(state, first + k)) / maximum(mean[k], 1 - mean[k]);
    return maximum(square(get_gap(k)), square(spread_gap)) / (get_variance(k) * noise);
  });
  const double critical_value = kUnfairChiSquare + 2 * std::log(double(class_count));

  // All labels in one class, where the traffic would give that a negligible probability.
  const double single_class_deviance = find_max(group, class_count, [&](int k) {
    const bool is_only_class = state.label_shares()[k] > 1 - 1e-9;
    return is_only_class ? -2 * std::log(get_traffic_share(state, k) + kTiny) / state.label_noise() : 0;
  });

  // Selection by outcome moves the mean probabilities by `explained` times the change in the class shares. A fair
  // sample leaves them at the traffic's, whatever its labels. This is the log likelihood ratio of the two. It
  // only matters if the labels' shares differ from the traffic's.
  const double explained = compute_explained_variance(group, state);
  const double log_odds = sum_terms(group, class_count, [&](int k) {
    const double expected_gap = explained * (state.label_shares()[k] - get_traffic_share(state, k));
    return expected_gap * (get_gap(k) - expected_gap / 2) / (get_variance(k) * noise) * (class_count - 1) / class_count;
  });
  const double share_chi_square = find_max(group, class_count, [&](int k) {
    const double share = get_traffic_share(state, k);
    return square(state.label_shares()[k] - share) / (share * (1 - share) * noise + kTiny);
  });
  const bool is_selected_by_outcome = share_chi_square > critical_value && log_odds > kMaxSelectionLogOdds;
  return maximum(chi_square, single_class_deviance) > critical_value || is_selected_by_outcome;
}

template <class Group>
PFT3A_HOST_DEVICE void compute_unsupervised_correction(const Group& group, const Correction& call) {
  const State state = call.state();
  const int class_count = call.sizes.class_count;
  const double mean_shift = sum_terms(group, class_count, [&](int k) { return state.shift()[k]; }) / class_count;
  const auto get_direction = [&](int k) { return state.shift()[k] - mean_shift; };
  const double factor = compute_output_factor(group, call.source(), state.class_weight_bias(), get_direction);
  const double mean_ratio = sum_terms(group, class_count, [&](int k) { return get_log_ratio(state, k); }) / class_count;
  for_each(group, class_count, [&](int k) {
    state.unsupervised_correction()[k] = call.max_cost > 0 ? factor * (get_log_ratio(state, k) - mean_ratio) : 0;
  });
}

// Labels count only once the traffic has shown that they are a fair sample of it, and fade as they age.
template <class Group> PFT3A_HOST_DEVICE void choose_correction(const Group& group, const Correction& call) {
  const State state = call.state();
  if (state.window_rows() > 0) compute_unsupervised_correction(group, call);  // or else a loaded one stays
  const double freshness = square(ramp(state.clock() - state.label_clock(), kLabelHorizon, 0));
  const bool has_labels = state.window_rows() > 0 && state.label_noise() > 0 && freshness > 0;
  const bool is_unfair = has_labels && detect_unfair_labels(group, state);
  double weight = 0;
  double factor = 0;
  if (has_labels && !is_unfair && !(state.is_unpredictable() > 0) && call.max_cost > 0) {
    const double fresh_weight = state.label_weight() * freshness;
    weight = state.label_probability() * fresh_weight / (fresh_weight + 1 - state.label_weight());
    factor = compute_output_factor(group, call.source(), call.source().calibration_bias(),
                                   [&](int k) { return state.label_target()[k]; });
  }
  for_each(group, call.sizes.class_count, [&](int k) {
    const double unsupervised = state.unsupervised_correction()[k];
    state.correction()[k] = unsupervised + weight * (factor * state.label_target()[k] - unsupervised);
  });
  run_once(group, [&] { state.is_label_sample_unfair() = is_unfair; });
}

// The corrected, calibrated probability of the predicted class, averaged over the window.
template <class Group> PFT3A_HOST_DEVICE void estimate_accuracy(const Group& group, const Correction& call) {
  const Source source = call.source();
  const State state = call.state();
  if (!(source.has_labels() > 0)) return;
  const int class_count = call.sizes.class_count;
  const bool is_calibrated = source.has_calibrated_output() > 0;
  const double accuracy = average_sampled_rows(group, call, state.estimated_accuracy(), [&](const SampledRow& row) {
    const auto calibrate = [&](int k) { return source.calibration_scale() * row[k] + source.calibration_bias()[k]; };
    int predicted = 0;
    double max_output = -INFINITY;
    for (int k = 0; k < class_count; ++k) {
      const double output = (is_calibrated ? calibrate(k) : row[k]) + state.correction()[k];
      predicted = output > max_output ? k : predicted;
      max_output = maximum(output, max_output);
    }
    const double predicted_logit = calibrate(predicted) + get_log_ratio(state, predicted);
    float total = 1;
    for (int k = 0; k < class_count; ++k)
      if (k != predicted) total += std::exp(float(calibrate(k) + get_log_ratio(state, k) - predicted_logit));
    return 1 / total;
  });
  run_once(group, [&] { state.estimated_accuracy() += state.blend_rate() * (accuracy - state.estimated_accuracy()); });
}

}  // namespace pft3a::correction
