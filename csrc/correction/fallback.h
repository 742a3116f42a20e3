// compute_fallback: a cautious offset towards equal shares, for a shift that fails the tests. It is meant for a weak
// model of two classes whose rare class has become common, and needs a large drift in several columns.
#pragma once
#include "correction/matching.h"

namespace pft3a::correction {

struct FallbackProposal {
  double offset;    // to the calibrated log odds of class 1
  double max_cost;  // in expected accuracy, if nothing has shifted
};

// The drift of the tested numeric columns' means, regressed on their covariance with class 1. That covariance is how a
// small offset to the log odds would move them.
struct DriftRegression {
  double column_count;
  double coefficient;  // shrunk by the residual variance
  double explained;    // adjusted R^2
  double total_drift;  // squared, in standard deviations
};

template <class Group> PFT3A_HOST_DEVICE DriftRegression regress_drift(const Group& group, const Correction& call) {
  const Source source = call.source();
  const State state = call.state();
  const int column_count = call.sizes.column_count;
  const double* covariance = state.last_class_covariance();
  const auto get_drift = [&](int c) {
    return std::copysign(std::sqrt(square_excess_drift(call, c)), state.mean()[c] - source.mean()[c]);
  };
  const auto sum_numeric = [&](auto term) {
    return sum_terms(group, column_count,
                     [&](int c) { return source.is_numeric()[c] * state.precision()[c] * term(c); });
  };
  DriftRegression result;
  result.column_count =
      sum_terms(group, column_count, [&](int c) { return source.is_numeric()[c] > 0 && state.precision()[c] > 0; });
  result.total_drift = sum_numeric([&](int c) { return square(get_drift(c)); }) + kTiny;

  const double leverage = sum_numeric([&](int c) { return square(covariance[c]); }) + kTiny;
  const double projection = sum_numeric([&](int c) { return covariance[c] * get_drift(c); });
  const double residual_variance =
      (result.total_drift - square(projection) / leverage) / maximum(result.column_count - 1, 1);
  result.coefficient = projection / (leverage + residual_variance / 2);
  result.explained = 1 - residual_variance * result.column_count / result.total_drift;
  return result;
}

// From 1 to 0, as one column's drift grows to that of a fault, or to most of the total, as when rows are selected by
// it.
template <class Group> PFT3A_HOST_DEVICE double gate_column_dominance(const Group& group, const Correction& call) {
  const int column_count = call.sizes.column_count;
  const double* precision = call.state().precision();
  const auto get_drift = [&](int c) { return square_excess_drift(call, c) * precision[c]; };
  const double max_drift = find_max(group, column_count, get_drift);
  const double fraction = max_drift / (sum_terms(group, column_count, get_drift) + kTiny);
  const bool can_compare = sum_terms(group, column_count, [&](int c) { return precision[c] > 0; }) > 2;
  return gate_softly(maximum(max_drift / kFaultDrift, can_compare * fraction / kDominantFraction));
}

template <class Group> PFT3A_HOST_DEVICE FallbackProposal propose_fallback(const Group& group, const Correction& call) {
  const State state = call.state();
  const DriftRegression regression = regress_drift(group, call);
  const double imbalance = get_mean_probabilities(state)[0] - get_mean_probabilities(state)[1];
  const double shift = state.shift()[1] - state.shift()[0];
  if (regression.column_count < 2 || regression.coefficient * imbalance <= 0 || shift * imbalance <= 0) return {0, 0};

  double offset = regression.coefficient * gate_significance(state.significance_ratio());
  offset *= ramp(regression.explained, 0, kFallbackExplained);
  offset *= gate_softly(kMinImbalance / std::fabs(imbalance));
  offset *= gate_column_dominance(group, call);
  if (call.source().assumes_standardized() > 0) {
    const ScalingEvidence evidence = compute_scaling_evidence(group, call);
    // No fit has confirmed the shift, so twice the evidence is needed, for half the offset.
    offset *= gate_softly(2 * maximum(kMinReshaping / evidence.reshaping, kMinMedianDrift / evidence.median_drift)) / 2;
  }
  const double mean_drift = regression.total_drift / regression.column_count;
  const double weakness = gate_softly(compute_explained_variance(group, state) / kStrongModel);
  const double max_cost = call.max_cost * weakness * square(ramp(mean_drift, 0, kLargeDrift));
  // A model of rare events is right most of the time by never predicting them, and has little to lose.
  return {offset, minimum(max_cost, (1 - std::fabs(imbalance)) / 4)};
}

// The fraction of the offset at which its expected cost reaches the cap. If nothing has shifted, changing a row's
// prediction loses |p_1 - p_0| = tanh(|log odds| / 2) in expectation.
template <class Group>
PFT3A_HOST_DEVICE double find_max_fraction(const Group& group, const Correction& call, FallbackProposal proposal) {
  const Source source = call.source();
  const double bias = source.calibration_bias()[1] - source.calibration_bias()[0];
  double previous_cost = 0;
  for (int i = 0; i < kCostGridSize; ++i) {
    const double offset = proposal.offset * (i + 1) / kCostGridSize;
    const double cost = average_sampled_rows(group, call, 1, [&](const SampledRow& row) {
      const double log_odds = source.calibration_scale() * (double(row[1]) - row[0]) + bias;
      return (log_odds > 0) != (log_odds + offset > 0) ? std::tanh(std::fabs(log_odds) / 2) : 0;
    });
    if (cost > proposal.max_cost)
      return (i + (proposal.max_cost - previous_cost) / (cost - previous_cost)) / kCostGridSize;
    previous_cost = cost;
  }
  return 1;
}

template <class Group> PFT3A_HOST_DEVICE void compute_fallback(const Group& group, const Correction& call) {
  const State state = call.state();
  double offset = 0;
  if (call.sizes.class_count == 2 && is_window_predictive(state) && state.significance_ratio() < 1 &&
      state.confidence() < 1 && call.max_cost > 0) {
    const FallbackProposal proposal = propose_fallback(group, call);
    if (proposal.offset != 0) offset = proposal.offset * find_max_fraction(group, call, proposal);
  }
  run_once(group, [&] {
    // It only tops up a partly confirmed correction, which has the same sign.
    const double confirmed = state.strength() * std::fabs(state.shift()[1] - state.shift()[0]);
    state.fallback() = (1 - state.confidence()) * std::copysign(maximum(std::fabs(offset) - confirmed, 0), offset);
  });
}

}  // namespace pft3a::correction
